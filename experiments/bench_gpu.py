"""Speed on a GPU beside SB3 and beside the CPU, and accuracy on both devices.

python experiments/bench_gpu.py [speed] [devices] [accuracy]
"""

import argparse
import statistics
import time
import warnings
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env

from klr_rl import KLAC, KLPO, KLQ, solve, solve_lqg

ROUND_COUNT, SEEDS = 5, range(100, 103)
OFF_POLICY = {"learning_starts": 256, "buffer_size": 50_000, "train_freq": 1, "gradient_steps": 1}
ON_POLICY = {"n_steps": 128, "n_epochs": 4}
IMAGE_REPLAY = OFF_POLICY | {"train_freq": 4, "batch_size": 32}
Row = list[Any]


class FrameEnv(gym.Env):
    """Atari's spaces at almost no cost, so that the agent takes all of the time."""

    observation_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = gym.spaces.Discrete(6)
    frames = np.random.default_rng(0).integers(256, size=(64, 4, 84, 84), dtype=np.uint8)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        return self.frames[0], {}

    def step(self, action: Any) -> Any:
        index = int(self.np_random.integers(64))
        return self.frames[index], float(index % 6 == action), index == 0, False, {}


def build_agent(cls: Any, env: Any, width: int, device: str = "cuda", **settings: Any) -> Any:
    is_on_policy = cls in (KLPO, PPO)
    defaults = (ON_POLICY if is_on_policy else OFF_POLICY) | {"batch_size": max(width, 128)}
    if env is not FrameEnv:
        defaults |= {"policy_kwargs": {"net_arch": [width, width]}}
    policy, vec_env = (
        "CnnPolicy" if env is FrameEnv else "MlpPolicy",
        make_vec_env(env, 8 if is_on_policy else 1),
    )
    return cls(policy, vec_env, seed=0, device=device, **defaults | settings)


def measure_rates(agents: list[Any], steps: int) -> list[float]:
    """Each agent's median steps a second. They take turns, and the first round warms up."""
    rates: list[list[float]] = [[] for _ in agents]
    for round_index in range(ROUND_COUNT + 1):
        for agent, samples in zip(agents, rates, strict=True):
            start = time.perf_counter()
            agent.learn(steps if round_index else 2 * steps, reset_num_timesteps=False)
            torch.cuda.synchronize()
            samples.append(steps / (time.perf_counter() - start))
    return [statistics.median(samples[1:]) for samples in rates]


def measure_speed() -> Iterator[Row]:
    yield ["Agents", "Task", "Steps a second", "With risk", "SB3's", "÷ SB3", "With risk ÷ SB3"]
    for cls, peer, env, steps, settings in [
        (KLAC, SAC, "HalfCheetah-v5", 512, {}),
        (KLQ, DQN, "CartPole-v1", 512, {}),
        (KLPO, PPO, "HalfCheetah-v5", 4096, {}),
        (KLQ, DQN, FrameEnv, 1024, IMAGE_REPLAY),
        (KLPO, PPO, FrameEnv, 4096, {}),
    ]:
        variants = (cls, {}), (cls, {"lambda_s": -0.1}), (peer, {})
        agents = [build_agent(kind, env, 256, **settings | extra) for kind, extra in variants]
        rates = measure_rates(agents, steps)
        names = (
            f"{cls.__name__} / {peer.__name__}",
            env if env is not FrameEnv else "84×84×4 images",
        )
        yield [*names, *(f"{x:,.0f}" for x in rates), *(f"{x / rates[2]:.1f}" for x in rates[:2])]


def measure_devices() -> Iterator[Row]:
    yield ["Agent", "Network", "CPU steps a second", "GPU", '"auto" takes']
    tasks = (KLAC, "HalfCheetah-v5", 256), (KLQ, "CartPole-v1", 256), (KLPO, "HalfCheetah-v5", 2048)
    for cls, env, steps in tasks:
        for width in (64, 128, 256):
            *agents, auto = (build_agent(cls, env, width, x) for x in ("cpu", "cuda", "auto"))
            rates = (f"{rate:,.0f}" for rate in measure_rates(agents, steps))
            yield [cls.__name__, f"{width}×{width}", *rates, auto.device.type]


def measure_table_error(cls: Any, device: str, seed: int) -> float:
    """Q's mean error over its range, on a random table."""
    problem = {"gamma": 0.9, "lambda_p": 2.0, "lambda_s": -1.0}
    env = make_vec_env("klr_rl/RandomTable-v0", 8, env_kwargs={"seed": 7})
    expected = solve(gym.make("klr_rl/RandomTable-v0", seed=7), **problem).q
    agent = cls("MlpPolicy", env, seed=seed, device=device, **problem).learn(50_000)
    return np.abs(agent.q_values(np.arange(len(expected))) - expected).mean() / np.ptp(expected)


def measure_lqg_error(cls: Any, device: str, seed: int) -> float:
    """V's mean relative error. At lambda_p=inf the baseline does not matter."""
    problem, env = {"gamma": 0.9, "lambda_s": -0.3}, gym.make("klr_rl/LQG-v0", max_action=3)
    states = np.linspace(-1, 1, 21)[:, None]
    expected = solve_lqg(**env.unwrapped.system, **problem).values(states)
    agent = cls("MlpPolicy", env, seed=seed, device=device, **problem).learn(12_000)
    return np.abs(agent.values(states) / expected - 1).mean()


def measure_accuracy() -> Iterator[Row]:
    yield ["Agent", "Error", "CPU", "GPU"]
    table, lqg = ("Q on a random table", measure_table_error), ("V on LQG", measure_lqg_error)
    for cls, (label, measure) in [(KLQ, table), (KLPO, table), (KLAC, lqg)]:
        errors = [[measure(cls, device, seed) for seed in SEEDS] for device in ("cpu", "cuda")]
        yield [cls.__name__, label, *(f"{np.mean(x):.1%} ({max(x):.1%})" for x in errors)]


if __name__ == "__main__":
    parts = {"speed": measure_speed, "devices": measure_devices, "accuracy": measure_accuracy}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    names = parser.parse_args().parts
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    warnings.simplefilter("ignore")
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    for name in names:
        for cells in parts[name]():
            print("| " + " | ".join(map(str, cells)) + " |", flush=True)
        print()
