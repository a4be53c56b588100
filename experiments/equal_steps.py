"""Final scores at equal steps: RL Zoo's budget for the peer, and at most 100,000.

    OMP_NUM_THREADS=1 python experiments/equal_steps.py [KLAC] [KLQ] [KLPO]

A run's score is the mean return of 100 episodes. Cells are the interquartile mean over seeds, and
the range. Each agent's last row pools its runs, with random actions at 0 and the target at 1.
"""

import argparse
from collections.abc import Iterator
from types import SimpleNamespace

import numpy as np
from algorithms import COUNTERPARTS, dispatch_by_library, set_up_agent
from harness import parse_options, print_table, run_cases
from time_to_target import TASKS

from klr_rl.envs import make_env
from klr_rl.experiments.evaluation import play
from klr_rl.experiments.studies.statistics import compute_iqm

MAX_STEPS = 98_304  # Every PPO rollout divides this.
DISCRETE = ("CartPole-v1", "Acrobot-v1", "LunarLander-v3")
CONTINUOUS = ("Pendulum-v1", "LunarLanderContinuous-v3", "HalfCheetah-v5", "Hopper-v5")
BUDGETS = {
    "KLAC": dict.fromkeys(CONTINUOUS, MAX_STEPS) | {"Pendulum-v1": 20_000},
    "KLQ": dict.fromkeys(DISCRETE, MAX_STEPS) | {"CartPole-v1": 50_000},
    "KLPO": dict.fromkeys(DISCRETE + CONTINUOUS, MAX_STEPS),
}
PEER_LIBRARIES = {"SAC": "sbx", "DQN": "sb3", "PPO": "sb3"}  # SBX's SAC takes half the time.


@dispatch_by_library
def measure_final_score(task: str, library: str, name: str, steps: int, seed: int) -> float:
    build, make = set_up_agent(task, library, name)
    return float(play(build(seed=seed).learn(steps), make, 100).returns.mean())


def measure_random_score(task: str) -> float:
    actions = make_env(task).action_space
    actions.seed(0)
    random_policy = SimpleNamespace(
        predict=lambda batch, **_: (np.array([actions.sample() for _ in batch]), None)
    )
    return float(play(random_policy, lambda: make_env(task), 20).returns.mean())


def format_cell(scores: np.ndarray, digits: int) -> str:
    middle, low, high = (
        f"{x:.{digits}f}" for x in (compute_iqm(scores), *np.sort(scores)[[0, -1]])
    )
    return f"{middle} ({low} to {high})"


def iterate_rows(name: str, args: argparse.Namespace) -> Iterator[list[str]]:
    peer, budgets = COUNTERPARTS[name], BUDGETS[name]
    cases = [
        (measure_final_score, {"task": task, "library": library, "name": algorithm, "steps": steps})
        for task, steps in budgets.items()
        for library, algorithm in (("klr", name), (PEER_LIBRARIES[peer], peer))
    ]
    results = np.array(run_cases(cases, args)).reshape(len(budgets), 2, -1)
    label, normalized = f"{name} / {peer}", []
    for (task, steps), scores in zip(budgets.items(), results, strict=True):
        yield [label, task, f"{steps:,}", *(format_cell(side, 0) for side in scores)]
        floor = measure_random_score(task)
        normalized.append((scores - floor) / (TASKS[task][0] - floor))
    yield [label, "All", "", *(format_cell(side, 2) for side in np.concatenate(normalized, axis=1))]


if __name__ == "__main__":
    arguments = parse_options(__doc__, BUDGETS, seeds=3)
    print_table(
        ["Agents", "Task", "Steps", "Ours", "Peer"],
        [cells for name in arguments.parts for cells in iterate_rows(name, arguments)],
    )
