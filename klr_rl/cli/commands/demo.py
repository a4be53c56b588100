"""`klr demo`: three risk weights on one grid, and a timed comparison on Pendulum."""

__lazy_modules__ = [
    "klr_rl.cli.output",
    "klr_rl.experiments.reporting.demo",
    "klr_rl.experiments.storage.directories",
]

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from klr_rl.cli.options import Option, OutputOptions
from klr_rl.cli.output import format_tensorboard_command, open_progress_bar, print_json, print_table
from klr_rl.cli.parsing import UsageError
from klr_rl.experiments.reporting.demo import (
    RISK_WEIGHTS,
    save_routes,
    train_on_grid,
    train_on_pendulum,
)
from klr_rl.experiments.storage.directories import LOGS, claim_directory

_ROUTES = "routes.png"
_ALGORITHMS = ("KLAC", "SAC", "PPO")
_GRID_COLUMNS = {
    "lambda_s": "{lambda_s:g}",
    "Learned V": "{learned:.2f}",
    "Exact V": "{exact:.2f}",
    "Q's error": "{mean_error:.1%}",
    "Mean return": "{mean_return:.2f}",
    "Falls": "{catastrophes:.1%}",
}
_PENDULUM_COLUMNS = {"Steps": "{steps:,}", "Mean return": "{mean_return:.0f}"}


@dataclass(kw_only=True)
class Args(OutputOptions):
    """Train averse, neutral and seeking agents on a grid, then KLAC, SAC and PPO on Pendulum."""

    out: Option[Path] = None
    """The directory for the plot and the logs (default: a new one under runs/)."""
    steps: int = 40_000
    """Training steps of each agent on the grid."""
    seconds: float = 10.0
    """Training time of each agent on Pendulum."""
    seed: int = 100
    """The seed of every agent."""


def run_command(args: Args) -> None:
    if not 0 < args.seconds < float("inf"):
        raise UsageError(f"--seconds must be above 0, not {args.seconds}")
    with claim_directory(args.out, "demo", _ROUTES) as directory:
        logs, routes = directory / LOGS, directory / _ROUTES
        grid, pendulum = _run_grid(args, logs / "grid", routes), _run_pendulum(args, logs)
    if args.json:
        print_json({"grid": grid, "race": pendulum, "picture": routes, "logs": logs})
    else:
        print(f"\nRoutes: {routes}\nCurves: {format_tensorboard_command(logs)}")


def _run_grid(args: Args, logs: Path, routes: Path) -> dict[str, Any]:
    rows, policies = {}, {}
    for name in RISK_WEIGHTS:
        with open_progress_bar(f"KLQ, {name:<7}", args.steps) as on_progress:
            rows[name], policies[name] = train_on_grid(
                name, args.steps, args.seed, logs / name, on_progress
            )
    save_routes(policies, routes)
    title = f"KLQ on a hazardous grid, from the start, after {args.steps:,} steps"
    _print_rows(args, title, _GRID_COLUMNS, rows)
    return rows


def _run_pendulum(args: Args, logs: Path) -> dict[str, Any]:
    rows: dict[str, Any] = {}
    label = f"{', '.join(_ALGORITHMS)} on Pendulum-v1"
    with open_progress_bar(label, len(_ALGORITHMS)) as on_progress:
        for name in _ALGORITHMS:
            rows[name] = train_on_pendulum(name, args.seconds, args.seed, logs / "pendulum")
            on_progress(len(rows))
    title = f"Pendulum-v1 after {args.seconds:g} seconds each (-200 is a good swing-up)"
    _print_rows(args, title, _PENDULUM_COLUMNS, rows)
    return rows


def _print_rows(args: Args, title: str, columns: dict[str, str], rows: dict[str, Any]) -> None:
    if not args.json:
        cells = ([name, *(c.format(**row) for c in columns.values())] for name, row in rows.items())
        print_table(["Agent", *columns], cells, f"\n{title}")
