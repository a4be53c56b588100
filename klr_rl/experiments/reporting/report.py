"""Write a study's results: one self-contained page, and the same numbers as CSV and JSON."""

import base64

import jinja2

from klr_rl.experiments.plan.runs import Run, get_figure_path
from klr_rl.experiments.reporting import tables
from klr_rl.experiments.reporting.charts import EnvCharts
from klr_rl.experiments.studies.results import Results
from klr_rl.experiments.studies.store import Store
from klr_rl.utils.json_io import format_json
from klr_rl.utils.text_io import write_csv


def list_report_paths(runs: list[Run]) -> set[str]:
    """The relative paths that the report on `runs` may write."""
    envs = {run.env: run.conditions for run in runs}
    names = ["summary", "curves", "distributions", "frontier", "runs", "agents", "machines"]
    names += ["aggregate"] * (len(envs) > 1)
    names += ["improvement"] * (len({run.training.is_peer for run in runs}) > 1)
    names += ["robustness"] * any(len(conditions) > 1 for conditions in envs.values())
    paths = {"report.html", "results.json", *(f"{name}.csv" for name in names)}
    for env, conditions in envs.items():
        sweeps = [f"robustness to {next(iter(c.changes))}" for c in conditions[1:]]
        paths |= {get_figure_path(env, name) for name in ("tails", "learning", *sweeps)}
    return paths


def write_report(results: Results, store: Store) -> None:
    """report.html, results.json, a CSV file for each table, and each chart as SVG."""
    store.write_output("results.json", format_json(vars(results), indent=1).encode())
    csv_files = {f"{name}.csv": rows for name, rows in results.get_tables().items() if rows}
    for name, rows in csv_files.items():
        header = list(dict.fromkeys(key for row in rows for key in row))
        write_csv(store.register_output(name), [header, *(map(row.get, header) for row in rows)])
    charts = {env: dict(EnvCharts(results, env).render_all()) for env in results.envs}
    files = {get_figure_path(e, name): svg for e in charts for name, svg in charts[e].items()}
    files["report.html"] = _render_page(results, charts)
    for name, text in files.items():
        store.write_output(name, text.encode())
    store.remove_stale_report({"results.json", *csv_files, *files})


def _render_page(results: Results, charts: dict[str, dict[str, str]]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda text: base64.b64encode(text.encode()).decode()
    template = environment.get_template("report.html")
    return template.render(results=results, study=results.study, charts=charts, tables=tables)
