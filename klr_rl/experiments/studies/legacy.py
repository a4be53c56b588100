"""Find the outputs of version 0.1, which recorded no digests, by their contents."""

import base64
import csv
import html
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from klr_rl.experiments.jobs.job import EVENTS
from klr_rl.experiments.plan.runs import Run, format_run_name, get_figure_path


def find_legacy_outputs(directory: Path, runs: list[Run]) -> set[Path]:
    return {path for path in _iterate_outputs(directory, runs) if not path.is_symlink()}


def _iterate_outputs(directory: Path, runs: list[Run]) -> Iterator[Path]:
    run_names, page = {run.name for run in runs}, ""
    with suppress(OSError, ValueError, LookupError, TypeError):
        tables = json.loads((directory / "results.json").read_bytes())
        run_names |= {format_run_name(r["env"], r["agent"], r["seed"]) for r in tables["runs"]}
        yield directory / "results.json"
        yield from (p for p in directory.glob("*.csv") if _matches_rows(p, tables.get(p.stem)))
    with suppress(OSError):
        page = (directory / "report.html").read_text("utf-8", errors="replace")
    if "<h2>Settings, versions and hardware</h2>" in page:
        yield directory / "report.html"
    for alt, content in re.findall(r'<img alt="(.*?)" src=".*?base64,(.*?)"', page):
        env, _, name = html.unescape(alt).rpartition(": ")
        path = directory / get_figure_path(env, name)
        if path.is_file() and path.read_bytes() == base64.b64decode(content):
            yield path
    logs = {hash(path.read_bytes()) for path in directory.glob(f"runs/*/{EVENTS}.[0-9]")}
    for name in run_names:
        copies = (directory / "tensorboard" / name).glob(f"{EVENTS}.[0-9]")
        yield from (path for path in copies if hash(path.read_bytes()) in logs)


def _matches_rows(path: Path, rows: list[dict[str, Any]] | None) -> bool:
    """Whether the CSV file holds exactly `rows`. JSON does not preserve a container's repr."""
    with suppress(OSError, ValueError, csv.Error), path.open(encoding="utf-8", newline="") as file:
        header, *lines = csv.reader(file)
        return header == list(dict.fromkeys(key for row in rows or () for key in row)) and all(
            isinstance(value := row.get(key), dict | list)
            or cell.lstrip("'") == ("" if value is None else str(value).lstrip("'"))
            for row, line in zip(rows or (), lines, strict=True)
            for key, cell in zip(header, line, strict=True)
        )
    return False
