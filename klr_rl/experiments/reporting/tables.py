"""The results as tables of text, shared by the terminal and the HTML report."""

import math
from typing import Any, NamedTuple

from klr_rl.experiments.studies.results import Results, Row, group_by

RUN_COUNTS = ("failed", "untrained")


class Table(NamedTuple):
    headers: list[str]
    rows: list[list[str]]


def format_cvar_label(results: Results) -> str:
    return f"{100 * results.study['alpha']:g}% CVaR"


def build_summary_table(results: Results, env: str, is_brief: bool = False) -> Table:
    """One row for each agent. `is_brief` fits a terminal."""
    columns = {"Agent": "agent", "Mean": "mean", format_cvar_label(results): "cvar"}
    columns["Catastrophes"] = "catastrophes"
    if is_brief:
        columns |= {"Steps": "steps"} if results.study["seconds"] else {"Seconds": "seconds"}
    else:
        columns[f"Entropic at {results.study['entropic_weight']:g}"] = "entropic"
        columns |= {"Std": "std", "Worst": "worst", "Steps": "steps", "Seconds": "seconds"}
        columns |= {"Final lambda_p": "lambda_p", "Final lambda_s": "lambda_s"}
    return _build_table([row for row in results.summary if row["env"] == env], columns)


def build_robustness_tables(results: Results, env: str) -> dict[str, Table]:
    """A table for each swept parameter."""
    rows = [row | {"value": str(row["value"])} for row in results.robustness if row["env"] == env]
    columns = {"Agent": "agent", "At": "value", "Mean": "mean", format_cvar_label(results): "cvar"}
    columns["Catastrophes"] = "catastrophes"
    swept = group_by(rows, lambda row: row["parameter"])
    return {parameter: _build_table(points, columns) for parameter, points in swept.items()}


def build_improvement_table(results: Results, env: str) -> Table:
    columns = {"Agent": "agent", "Against": "against", "In the mean": "mean"}
    columns[f"In the {format_cvar_label(results)}"] = "cvar"
    return _build_table([row for row in results.improvement if row["env"] == env], columns)


def build_aggregate_table(results: Results) -> Table:
    columns = {"Agent": "agent", "Mean": "mean", format_cvar_label(results): "cvar"}
    return _build_table(results.aggregate, columns)


def build_provenance_tables(results: Results) -> list[Table]:
    """The environments, the agents' settings and the machines."""
    entries, machines = results.study["envs"], results.machines
    envs = [[e["name"] or e["env"], e["env"], format_keywords(e["env_kwargs"])] for e in entries]
    agents = [
        [a["env"], a["agent"], a["source"], format_keywords(a["settings"])] for a in results.agents
    ]
    return [
        Table(["Environment", "Id", "Keywords"], envs),
        Table(["Environment", "Agent", "Settings from", "Settings"], agents),
        Table(list(machines[0]) if machines else [], [list(row.values()) for row in machines]),
    ]


def format_keywords(keywords: Row) -> str:
    return ", ".join(f"{key}={value}" for key, value in keywords.items())


def _build_table(rows: list[Row], columns: dict[str, str]) -> Table:
    """A column with no values, such as failures when there were none, is omitted."""
    columns = columns | {key.title(): key for key in RUN_COUNTS}
    visible = {t: key for t, key in columns.items() if any(_has_value(row, key) for row in rows)}
    return Table(list(visible), [[_format_cell(r, key) for key in visible.values()] for r in rows])


def _has_value(row: Row, key: str) -> bool:
    return bool(row[key]) if key in RUN_COUNTS else not _is_missing(row[key])


def _is_missing(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)


def _format_cell(row: Row, key: str) -> str:
    value = row[key]
    if key in RUN_COUNTS:
        return f"{value} of {row['runs']}"
    if isinstance(value, str) or _is_missing(value):
        return value if isinstance(value, str) else "n/a"
    ends = [row[f"{key}_{end}"] for end in ("low", "high") if f"{key}_{end}" in row]
    ends = [end for end in ends if not _is_missing(end)]
    size = max(abs(number) for number in (value, *ends))
    digits = max(2 - math.floor(math.log10(size)), 0) if 0 < size < math.inf else 0
    style = {"catastrophes": ".1%", "steps": ",.0f"}.get(key, f"z,.{digits}f")
    text = format(value, style)
    return f"{text} [{ends[0]:{style}}, {ends[1]:{style}}]" if ends else text
