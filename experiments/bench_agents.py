"""Speed at equal work beside SB3 and SBX, the cost of risk and MM, and the other calls.

python experiments/bench_agents.py [equal_work] [overheads] [calls] [collecting]
"""

import argparse
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from math import inf
from typing import Any

import gymnasium as gym
import numpy as np
from algorithms import COUNTERPARTS, LIBRARIES, dispatch_by_library, import_algorithm
from harness import print_table
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import FakeImageEnv
from stable_baselines3.common.evaluation import evaluate_policy

from klr_rl.experiments.evaluation import play

ROUNDS = 11
EVERY_STEP = {"learning_starts": 64, "train_freq": 1, "gradient_steps": 1}
# The environment, the work, and the steps in one timed workload.
WORK = {
    "KLAC": ("Pendulum-v1", EVERY_STEP, 64),
    "KLQ": ("CartPole-v1", EVERY_STEP, 192),
    "KLPO": ("CartPole-v1", {"n_steps": 1024, "n_epochs": 10}, 1024),
}
Workload = tuple[Callable[[], Any], int]  # Some work, and how many things it does.


def build_agent(
    library: str, name: str, env: Any = None, policy: str = "MlpPolicy", **settings: Any
) -> Any:
    default_env, work, _ = WORK[name]
    cls = import_algorithm(library, name if library == "klr" else COUNTERPARTS[name])
    return cls(policy, env or default_env, seed=0, device="cpu", **work | settings)


def compare_rates(workloads: Iterable[Workload]) -> tuple[float, np.ndarray]:
    """The first one's rate, and its ratio to each other's, as medians over rounds.

    They alternate, since a shared machine's speed drifts. A first round warms up and compiles.
    """
    workload_list = list(workloads)
    rates = np.array(
        [[measure_rate(*workload) for workload in workload_list] for _ in range(ROUNDS + 1)]
    )[1:]
    return float(np.median(rates[:, 0])), np.median(rates[:, :1] / rates[:, 1:], axis=0)


def measure_rate(work: Callable[[], Any], count: int) -> float:
    time.sleep(0.2)  # Threads that another library left spinning must first go to sleep.
    started = time.perf_counter()
    work()
    return count / (time.perf_counter() - started)


def format_rates(workloads: Iterable[Workload]) -> list[str]:
    ours, ratios = compare_rates(workloads)
    return [f"{ours:,.0f}", *(f"{ratio:.1f}" for ratio in ratios)]


def prepare_training(agent: Any, steps: int) -> Workload:
    agent.learn(128)
    return partial(agent.learn, steps, reset_num_timesteps=False), steps


def prepare_prediction(agent: Any, observation: np.ndarray) -> Workload:
    return lambda: [agent.predict(observation) for _ in range(300)], 300


def prepare_collection(library: str, n_envs: int) -> Workload:
    steps = max(2048, 32 * n_envs)
    # No rollout fills, so nothing trains.
    n_steps = (ROUNDS + 2) * steps // n_envs
    agent = build_agent(library, "KLPO", make_vec_env("CartPole-v1", n_envs), n_steps=n_steps)
    return lambda: agent.learn(10**7, lambda *_: agent.num_timesteps < steps), steps


def prepare_stepping(n_envs: int) -> Workload:
    """The same environments with no agent."""
    envs, rng = make_vec_env("CartPole-v1", n_envs), np.random.default_rng(0)
    actions = rng.integers(2, size=(max(2048 // n_envs, 32), n_envs))
    return lambda: [envs.reset(), *map(envs.step, actions)], actions.size


@cache
def get_training_workload(library: str, name: str, width: int, batch_size: int) -> Workload:
    agent = build_agent(
        library, name, batch_size=batch_size, policy_kwargs={"net_arch": [width] * 2}
    )
    return prepare_training(agent, WORK[name][2])


@dispatch_by_library
def run_training_workload(**case: Any) -> None:
    """The untimed first round builds the agent. A call to the SBX worker adds one pipe exchange."""
    get_training_workload(**case)[0]()


def report_equal_work() -> None:
    rows = []
    for name, (*_, steps) in WORK.items():
        for width, batch in ((64, 128), (256, 256)):
            run = partial(run_training_workload, name=name, width=width, batch_size=batch)
            columns = format_rates((partial(run, library=library), steps) for library in LIBRARIES)
            rows.append([f"{name} / {COUNTERPARTS[name]}", f"{width}×{width}", *columns])
    print_table(["Agents", "Network", "Our steps a second", "÷ SB3", "÷ SBX"], rows)


def report_overheads() -> None:
    """With default settings, and with `WORK`'s against an agent that has no MM either."""
    rows = []
    for name, (env, _, steps) in WORK.items():
        cls, cells = import_algorithm("klr", name), []
        for agents in (
            [cls("MlpPolicy", env, lambda_s=x, seed=0).learn(1024) for x in (0.0, -0.1)],
            [build_agent("klr", name, lambda_mm=inf), build_agent("klr", name, lambda_s=-0.1)],
        ):
            _, (ratio,) = compare_rates(prepare_training(agent, 6 * steps) for agent in agents)
            cells.append(f"{ratio - 1:.0%}")
        rows.append([name, *cells])
    print_table(["Agent", "Extra time with risk", "With risk and MM, at equal work"], rows)


def iterate_other_calls(library: str) -> Iterator[tuple[str, Workload]]:
    for name in WORK:
        agent = build_agent(library, name)
        x = np.zeros(agent.observation_space.shape, np.float32)
        yield f"`predict`, {name}", prepare_prediction(agent, x)
    for count in (100, 1000):
        yield f"`predict`, {count:,} at once", prepare_prediction(agent, np.tile(x, (count, 1)))
    for side in (84, 266):
        env = FakeImageEnv(screen_height=side, screen_width=side)
        work = {"buffer_size": 1000, "batch_size": 32, "train_freq": 4}
        images = build_agent(library, "KLQ", env, "CnnPolicy", **work)
        yield f"Training on {side}×{side} images", prepare_training(images, 32)
    agent = build_agent(library, "KLAC")
    for episodes in (10, 100):
        if library == "klr":
            evaluate = partial(play, agent, partial(gym.make, "Pendulum-v1"), episodes)
        else:
            evaluate = partial(evaluate_policy, agent, make_vec_env("Pendulum-v1", 10), episodes)
        yield f"Evaluating {episodes} episodes", (evaluate, episodes)


def report_calls() -> None:
    pairs = zip(iterate_other_calls("klr"), iterate_other_calls("sb3"), strict=True)
    rows = [
        [label, *format_rates([ours, peer_results])] for (label, ours), (_, peer_results) in pairs
    ]
    print_table(["Call", "Ours, a second", "÷ SB3"], rows)


def report_collecting() -> None:
    rows = [
        [
            count,
            *format_rates(
                [
                    prepare_collection("klr", count),
                    prepare_collection("sb3", count),
                    prepare_stepping(count),
                ]
            ),
        ]
        for count in (1, 8, 64, 640)
    ]
    print_table(["Environments", "Our steps a second", "÷ SB3", "÷ `VecEnv.step` alone"], rows)


if __name__ == "__main__":
    parts = {
        "equal_work": report_equal_work,
        "overheads": report_overheads,
        "calls": report_calls,
        "collecting": report_collecting,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    warnings.simplefilter("ignore")
    for part in parser.parse_args().parts:
        parts[part]()
