"""Vector environments beside SB3, action masks beside MaskablePPO, and the outlier ablations.

    OMP_NUM_THREADS=1 python experiments/bench_integration.py --jobs 1 [collecting] [masks] ...

The EnvPool rows need `pip install envpool`.
"""

import argparse
import math
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from harness import parse_options, print_table, run_cases
from sb3_contrib import MaskablePPO
from sb3_contrib.common.envs import InvalidActionEnvDiscrete
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

import klr_rl
from klr_rl.experiments.evaluation import play
from klr_rl.experiments.jobs.budget import Stopwatch

ROUNDS = 7
VECTOR_ENVS = [
    ("Gymnasium, native", "CartPole-v1"),
    ("Gymnasium, sync", "CartPole-v1"),
    ("Gymnasium, sync", "HalfCheetah-v4"),
    ("EnvPool", "CartPole-v1"),
    ("EnvPool", "HalfCheetah-v4"),
]
# What makes each task, and MaskablePPO's budget in steps.
MASKED_TASKS: dict[str, tuple[Callable[[], gym.Env], int]] = {
    "Discrete(80), 60 illegal": (partial(InvalidActionEnvDiscrete, 80, 100, 60), 20_480),
    "Taxi-v4": (lambda: ActionMasker(gym.make("Taxi-v4"), get_taxi_mask), 40_960),
}
CURVE_INTERVAL = 2048


def make_vector_env(backend: str, task: str, count: int) -> Any:
    if backend == "EnvPool":
        import envpool

        return envpool.make_gymnasium(task, num_envs=count)
    return gym.make_vec(task, count, "sync" if "sync" in backend else "vector_entry_point")


def measure_collecting(backend: str, task: str, count: int, seed: int) -> list[float]:
    """Seconds for one step of all environments: alone, under KLPO, and under SB3's PPO."""
    env, steps = (
        make_vector_env(backend, task, count),
        max(12_800 // count // (1 if "Cart" in task else 4), 8),
    )
    actions = [
        np.array([env.single_action_space.sample() for _ in range(count)]) for _ in range(steps)
    ]
    # The rollouts never fill, so neither agent trains.
    ours = klr_rl.KLPO("MlpPolicy", env, n_steps=10**6, seed=seed)
    peer = PPO(
        "MlpPolicy", make_vec_env(task, count), n_steps=steps + 1, batch_size=count, seed=seed
    )

    def step_alone() -> float:
        env.reset()
        started = time.perf_counter()
        for batch in actions:
            env.step(batch)
        return (time.perf_counter() - started) / steps

    def collect(agent: Any) -> float:
        times: list[float] = []
        agent.learn(
            count * (steps + 1), lambda *_: times.append(time.perf_counter()) or len(times) <= steps
        )
        return (times[-1] - times[0]) / steps

    return np.median(
        [[step_alone(), collect(ours), collect(peer)] for _ in range(ROUNDS)], 0
    ).tolist()


def report_collecting(args: argparse.Namespace) -> None:
    keys = [
        (*x, n) for x in VECTOR_ENVS for n in (64, 640) if x[0] != "EnvPool" or find_spec("envpool")
    ]
    cases = [
        (measure_collecting, dict(zip(("backend", "task", "count"), x, strict=True))) for x in keys
    ]
    results = run_cases(cases, argparse.Namespace(**vars(args) | {"seeds": 1, "jobs": 1}))
    print_table(
        ["Environments", "Task", "Count", "Their step, µs", "KLPO's over it", "KLPO's over PPO's"],
        [
            [*key, f"{alone * 1e6:,.0f}", f"{ours / alone:.2f}", f"{ours / peer:.2f}"]
            for key, [(alone, ours, peer)] in zip(keys, results, strict=True)
        ],
    )


def get_taxi_mask(env: Any) -> np.ndarray:
    return env.unwrapped.action_mask(env.unwrapped.s)


def measure_masked_curve(task: str, name: str, target: float, seed: int) -> list[list[float]]:
    """CPU seconds of training and the mean return, at equal intervals of steps, until `target`."""
    make, steps = MASKED_TASKS[task]
    PPO("MlpPolicy", "CartPole-v1")  # torch imports for seconds at its first optimizer.
    stopwatch, curve = Stopwatch(), [[0.0, -math.inf]]
    algorithm = MaskablePPO if name == "MaskablePPO" else getattr(klr_rl, name)
    agent = algorithm("MlpPolicy", make(), seed=seed)
    while curve[-1][1] < target and agent.num_timesteps < (
        steps if target == math.inf else 3 * steps
    ):
        agent.learn(CURVE_INTERVAL, reset_num_timesteps=False)
        with stopwatch.pause() as seconds:
            curve.append([seconds["cpu"], float(play(agent, make, 20).returns.mean())])
    return curve


def report_masks(args: argparse.Namespace) -> None:
    """The target is MaskablePPO's median return at the end of its budget."""
    rows = []
    for task in MASKED_TASKS:
        keywords = {"task": task, "name": "MaskablePPO", "target": math.inf}
        results = run_cases([(measure_masked_curve, keywords)], args)
        target = float(np.median([curve[-1][1] for curve in results[0]]))
        changes = [{"name": name, "target": target} for name in ("KLQ", "KLPO")]
        results += run_cases([(measure_masked_curve, keywords | x) for x in changes], args)
        seconds = [
            [min((t for t, x in curve if x >= target), default=math.inf) for curve in curves]
            for curves in results
        ]
        rows.append([task, f"{target:.0f}", *(f"{np.median(x):.1f}" for x in seconds)])
    print_table(["Task", "Target", "CPU seconds: MaskablePPO", "KLQ", "KLPO"], rows)


class SwitchEnv(gym.Env):
    """One step. Each switch is rewarded for copying the sign of one input."""

    def __init__(self, count: int) -> None:
        self.observation_space, self.action_space = (
            spaces.Box(-1, 1, (count,)),
            spaces.MultiBinary(count),
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-1, 1, self.action_space.shape).astype(np.float32)
        return self.state, {}

    def step(self, action: np.ndarray) -> Any:
        return self.state, float(np.mean(action == (self.state > 0))), True, False, {}


def measure_switches(count: int, seed: int) -> list[float]:
    make, started = partial(SwitchEnv, count), time.process_time()
    agent = klr_rl.KLPO("MlpPolicy", make_vec_env(make, 8), seed=seed).learn(32_768)
    return [time.process_time() - started, float(play(agent, make, 500).returns.mean())]


def report_switches(args: argparse.Namespace) -> None:
    counts = (10, 20, 40)
    results = np.median(run_cases([(measure_switches, {"count": n}) for n in counts], args), axis=1)
    rows = [
        [n, f"{seconds:.1f}", f"{score:.2f}"]
        for n, (seconds, score) in zip(counts, results, strict=True)
    ]
    print_table(["Switches", "CPU seconds for 32,768 steps", "Fraction right"], rows)


class AddOutlier(gym.Wrapper):
    """Replaces one step's observation or reward."""

    def __init__(self, env: gym.Env, index: int, value: float) -> None:
        super().__init__(env)
        self.index, self.value, self.step_count = index, value, 0

    def step(self, action: Any) -> Any:
        result, self.step_count = list(self.env.step(action)), self.step_count + 1
        if self.step_count == 700:
            result[self.index] = result[self.index] * 0 + self.value
        return tuple(result)


class AlarmEnv(gym.Env):
    """An alarm, at a rate of 0.3%, costs 10 unless the action answers its level."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,)), spaces.Discrete(2)

    def __init__(self, noise: float, rate: float = 0.003) -> None:
        self.noise, self.rate = noise, rate

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        return self.draw_state(), {}

    def step(self, action: int) -> Any:
        reward = -10.0 * (self.level > 0 and action != self.level - 1)
        return self.draw_state(), reward, False, False, {}

    def draw_state(self) -> np.ndarray:
        self.level = int(self.np_random.integers(1, 3)) * (self.np_random.random() < self.rate)
        return np.float32([self.level + self.noise * self.np_random.normal()])


def measure_outlier(name: str, index: int, value: float, off: dict[str, float], seed: int) -> float:
    env = AddOutlier(gym.make("CartPole-v1"), index, value)
    agent = getattr(klr_rl, name)("MlpPolicy", env, seed=seed, hyperparameters=off).learn(15_000)
    return float(play(agent, partial(gym.make, "CartPole-v1"), 10).returns.mean())


def measure_alarm(noise: float, off: dict[str, float], seed: int) -> float:
    """The mean cost of an alarm."""
    agent = klr_rl.KLQ("MlpPolicy", AlarmEnv(noise), gamma=0, seed=seed, hyperparameters=off)
    episodes = play(agent.learn(10_000), partial(AlarmEnv, noise, 1.0), 10, max_steps=20)
    return float(-episodes.returns.mean() / 20)


def report_outliers(args: argparse.Namespace) -> None:
    inf, observation, reward = math.inf, {"index": 0, "value": -9999.0}, {"index": 1, "value": -1e6}
    ablations = [
        (measure_outlier, {"name": "KLPO"} | observation, "observation_outlier_factor", inf),
        (measure_outlier, {"name": "KLQ"} | reward, "reward_clip_factor", inf),
        (measure_alarm, {"noise": 1e-4}, "max_observation_sparsity", inf),
    ]
    rows = []
    for function, keywords, name, off in ablations:
        results = run_cases([(function, keywords | {"off": x}) for x in ({}, {name: off})], args)
        rows.append(
            [function.__name__, keywords, name, *(np.round(x, 1).tolist() for x in results)]
        )
    print_table(["Measure", "Case", "Mechanism", "On, by seed", "Off, by seed"], rows)


PARTS = {
    "collecting": report_collecting,
    "masks": report_masks,
    "switches": report_switches,
    "outliers": report_outliers,
}

if __name__ == "__main__":
    options = parse_options(__doc__, PARTS, seeds=3)
    for part in options.parts:
        PARTS[part](options)
