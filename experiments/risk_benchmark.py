"""The agents on the benchmark tasks, with default settings. Cells are: mean (worst seed).

OMP_NUM_THREADS=1 python experiments/risk_benchmark.py [TASK ...] [--agents KLQ,KLAC,KLPO]
"""

import argparse
from collections.abc import Callable
from typing import Any

import numpy as np
from harness import Case, parse_options, print_table, run_cases

from klr_rl.agents.config.registry import get_default_agent
from klr_rl.envs import make_env
from klr_rl.experiments.recipes import Recipe
from klr_rl.experiments.validation.benchmark import BenchmarkValidator
from klr_rl.utils.validation import check_keys

TUNING_TASKS = ("Wear", "Inventory", "Queue", "Throttle", "Portfolio", "Underwriting")
HELD_OUT_TASKS = ("Reservoir", "Harvest")
BUDGETS = {"KLQ": (60_000, 1), "KLAC": (60_000, 1), "KLPO": (200_000, 8)}  # steps, n_envs


def measure_task(task: str, agent: Any, steps: int = 0, **settings: Any) -> dict[str, float]:
    budget, n_envs = BUDGETS[agent]
    env, steps = f"klr_rl/{task}-v0", steps or budget
    recipe = Recipe(env=env, agent=agent, steps=steps, n_envs=n_envs, settings=settings)
    return BenchmarkValidator(recipe).run().compute_metrics()


def list_cases(tasks: list[str], agents: list[str]) -> list[Case]:
    check_keys(tasks, TUNING_TASKS + HELD_OUT_TASKS, "task")
    check_keys(agents, BUDGETS, "agent")
    envs: dict[str, Any] = {task: make_env(f"klr_rl/{task}-v0").unwrapped for task in tasks}
    return [
        (measure_task, {"task": task, "agent": agent, "gamma": env.gamma, "lambda_s": weight})
        for task, env in envs.items()
        for weight in env.risk_weights
        for agent in (get_default_agent(env.action_space), "KLPO")
        if agent in agents
    ]


def format_cell(values: list[float], select_worst: Callable[..., float], spec: str) -> str:
    return f"{np.mean(values):{spec}} ({select_worst(values):{spec}})"


def report_benchmark(args: argparse.Namespace) -> None:
    cases = list_cases(args.parts, args.agents.split(","))
    columns = [
        ("weight_fraction", min, "z.0%"),
        ("gain_fraction", min, ".0%"),
        ("signed_v_error", lambda errors: max(errors, key=abs), "+.1%"),
    ]
    rows = [
        [case["task"], f"{case['lambda_s']:+g}", case["agent"]]
        + [format_cell([result[key] for result in results], *style) for key, *style in columns]
        for (_, case), results in zip(cases, run_cases(cases, args), strict=True)
    ]
    print_table(["Task", "lambda_s", "Agent", "Weight", "Gain", "V's error"], rows)


if __name__ == "__main__":
    report_benchmark(
        parse_options(__doc__, TUNING_TASKS + HELD_OUT_TASKS, agents=",".join(BUDGETS))
    )
