"""`klr validate`: train, then check the learned values against the exact ones."""

__lazy_modules__ = [
    "klr_rl.cli.output",
    "klr_rl.envs.tasks.benchmark.base",
    "klr_rl.envs.tasks.lqg",
    "klr_rl.envs.tasks.pomdp",
    "klr_rl.experiments.storage.directories",
    "klr_rl.experiments.validation.benchmark",
    "klr_rl.experiments.validation.lqg",
    "klr_rl.experiments.validation.start_value",
    "klr_rl.experiments.validation.tabular",
    "klr_rl.utils.file_io",
]

import math
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tyro.conf import Positional

from klr_rl.cli.options import Option
from klr_rl.cli.output import open_progress_bar, print_json, print_table, print_to_stderr
from klr_rl.cli.parsing import UsageError
from klr_rl.cli.recipe_options import TrainingOptions
from klr_rl.envs.tasks.benchmark.base import BenchmarkEnv
from klr_rl.envs.tasks.lqg import LQGEnv
from klr_rl.envs.tasks.pomdp import POMDPEnv
from klr_rl.experiments.storage.directories import (
    AGENT,
    LOGS,
    check_directory_unused,
    claim_directory,
)
from klr_rl.experiments.validation.benchmark import BenchmarkValidation, BenchmarkValidator
from klr_rl.experiments.validation.lqg import LqgValidation, LqgValidator
from klr_rl.experiments.validation.start_value import StartValueValidation, StartValueValidator
from klr_rl.experiments.validation.tabular import Validation, Validator
from klr_rl.utils.file_io import check_replaceable, open_output

PLOT = "validation.png"
_MAX_PRINTED_STATES = 20
_METRIC_LABELS = {
    "mean_error": "Q's mean error, on pairs tried 200 times",
    "max_error": "Q's largest error, on pairs tried 2,000 times",
    "v_error": "V's mean error, on states met 200 times",
    "regret": "The policy's exact regret at the start",
    "mean_regret": "Its mean regret over all states",
    "visited": "Pairs visited",
    "tried": "Pairs tried 200 times",
}
_BENCHMARK_LABELS = {
    "v_error": "V's error, as a fraction of the optimal value",
    "regret": "The regret, as a fraction of the optimal value",
    "gain_fraction": "The fraction of the optimum's gain over the risk-neutral policy",
    "weight_fraction": "The effective over the requested lambda_s",
}


@dataclass(kw_only=True)
class Args(TrainingOptions):
    """Train on a table, a benchmark task or klr_rl/LQG-v0, and compare with the exact solution.

    It exits with 1 if Q's mean error or the policy's regret is past the tolerance. For LQG it
    checks V's mean error, as a fraction of its size, and the gain's largest error. For a benchmark
    task, such as klr_rl/Wear-v0, it checks V's error and the regret, as fractions of the optimum.
    With --cvar it checks the policy's CVaR, and for a POMDP V at the start.
    """

    source: Positional[str]
    """An id, module:Id for your own, a recipe (.toml), a grid map, a table or a .pomdp file."""
    out: Option[Path] = None
    """The directory for the plot, the agent and the logs (default: a new one under runs/)."""
    tolerance: float = 0.05
    """The largest error and regret allowed, as a fraction (for a table, of Q's range)."""
    exploring_starts: bool = True
    """Start a table's training episodes in any state, so that all of them are learned."""


def run_command(args: Args) -> int:
    if not args.tolerance >= 0:
        raise UsageError(f"--tolerance must be at least 0, not {args.tolerance}")
    with redirect_stdout(sys.stderr):  # An environment may print, and --json must stay readable.
        result, directory = _run_validation(args)
    metrics = result.compute_metrics()
    failures = [
        f"{label} is {metrics[key]:.2%}, past the tolerance of {args.tolerance:.2%}"
        for key, label in result.CHECKED_METRICS.items()
        if metrics[key] > args.tolerance
    ]
    if math.isnan(metrics.get("mean_error", 0)):
        failures.append("no pair was tried often enough to judge: raise --steps")
    if args.json:
        print_json(
            {"passed": not failures, "plot": directory / PLOT} | metrics | result.get_arrays()
        )
    else:
        _print_result(result, metrics)
        print(f"\nPlot: {directory / PLOT}")
    if failures:
        print_to_stderr(f"klr: failed: {'; '.join(failures)}")
    elif not args.json:
        print(f"Passed, at a tolerance of {args.tolerance:.2%}.")
    return int(bool(failures))


def _run_validation(args: Args) -> tuple[Any, Path]:
    recipe = args.find_recipe(args.source, args.get_settings(), "n_envs", "policy")
    if args.out:
        check_directory_unused(args.out, PLOT)
    with recipe.make_env() as env:
        task = env.unwrapped
    validator: Any
    if isinstance(task, POMDPEnv) or recipe.settings.get("cvar") is not None:
        validator = StartValueValidator(recipe)
    elif isinstance(task, BenchmarkEnv):
        validator = BenchmarkValidator(recipe)
    elif isinstance(task, LQGEnv):
        validator = LqgValidator(recipe)
    else:
        validator = Validator(recipe, args.exploring_starts)
    with claim_directory(args.out, f"{recipe.env}-validate", PLOT) as directory:
        with open_progress_bar(recipe.env, recipe.steps) as on_progress:
            result = validator.run(directory / LOGS, on_progress=on_progress)
        check_replaceable(directory / AGENT)
        result.agent.save(directory / AGENT)
        figure = result.draw_plot()
        figure.suptitle(f"{type(result.agent).__name__} on {recipe.env}", parse_math=False)
        with open_output(directory / PLOT) as stream:
            figure.savefig(stream, format="png", dpi=130)
    return result, directory


def _print_result(result: Any, metrics: dict[str, float]) -> None:
    if isinstance(result, BenchmarkValidation):
        rows = [
            ("V at the start", result.predicted_value, result.optimal_value),
            ("The policy's exact value", result.policy_value, result.optimal_value),
            ("The risk-neutral policy's", "", result.neutral_policy_value),
        ]
        lines = [
            f"{label}: {_format_percentage(metrics[k])}" for k, label in _BENCHMARK_LABELS.items()
        ]
    elif isinstance(result, StartValueValidation):
        rows = [(label, *pair) for label, pair in result.rows.items()]
        lines = [f"The first row's error: {metrics['error']:.2%} of {result.scale_label}"]
    elif isinstance(result, LqgValidation):
        rows = [("Mean V", float(result.v.mean()), float(result.exact_v.mean()))]
        rows += [
            (f"Gain {list(index)}", float(gain), float(result.exact_gain[index]))
            for index, gain in np.ndenumerate(result.gain)
        ]
        lines = [
            f"V's mean error: {metrics['v_error']:.2%} of its size",
            f"The gain's largest error: {metrics['gain_error']:.4f}",
        ]
    else:
        _print_tabular(result, metrics)
        return
    print_table(["", "Learned", "Exact"], rows)
    print("", *lines, sep="\n")


def _format_percentage(fraction: float) -> str:
    return "none" if math.isnan(fraction) else f"{fraction:z.2%}"


def _print_tabular(result: Validation, metrics: dict[str, float]) -> None:
    first = 0 if result.exact.objective.horizon else ...
    arrays = (result.v, result.exact.v, result.regrets.round(9), result.visits.sum(-1))
    columns = [array[first] for array in arrays]
    labels = result.exact.model.state_labels
    states = result.reachable[first].nonzero()[0]
    shown = sorted(states[(-columns[-1][states]).argsort()[:_MAX_PRINTED_STATES]])
    print_table(
        ["State", "Learned V", "Exact V", "Regret", "Visits"],
        ([labels[state], *(column[state].item() for column in columns)] for state in shown),
        title=f"The {len(shown)} most visited of {len(states)} states",
    )
    title = f"\nErrors and regrets are fractions of Q's range, {metrics['q_range']:.5g}"
    rows = ((label, _format_percentage(metrics[key])) for key, label in _METRIC_LABELS.items())
    print_table(["Metric", "Fraction"], rows, title)
