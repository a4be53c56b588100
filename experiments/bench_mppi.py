"""MPPI beside pytorch-mppi on Pendulum-v1, with the same model, samples, horizon and weight.

Overhead is the time of a decision less the time spent inside the model's two functions. Both
controllers run without gradients, from the same starts. Prints a Markdown table.
"""

import argparse
import math
import time
from collections.abc import Callable

import gymnasium as gym
import numpy as np
import pytorch_mppi
import torch
from torch import Tensor

from klr_rl.planning import MPPI

SPREAD, WEIGHT = 2.0, 1.0

Controller = Callable[[np.ndarray], np.ndarray]
Model = Callable[[Tensor, Tensor], Tensor]


class Pendulum:
    """Gymnasium's equations on (angle, speed), with a timer."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.dynamics = self._add_timer(dynamics)

    def _add_timer(self, function: Model) -> Model:
        def call(x: Tensor, u: Tensor) -> Tensor:
            start_time = time.perf_counter()
            result = function(x, u)
            self.seconds += time.perf_counter() - start_time
            return result

        return call

    def make_objective(self, sign: float) -> Model:
        """The cost, or at −1 the reward, by the same operations."""
        return self._add_timer(lambda x, u: sign * cost(x, u))


def dynamics(x: Tensor, u: Tensor) -> Tensor:
    speed = (x[:, 1] + 0.75 * x[:, 0].sin() + 0.15 * u[:, 0]).clamp(-8, 8)
    return torch.stack([x[:, 0] + 0.05 * speed, speed], dim=1)


def cost(x: Tensor, u: Tensor) -> Tensor:
    angle = (x[:, 0] + math.pi) % (2 * math.pi) - math.pi
    return angle**2 + 0.1 * x[:, 1] ** 2 + 0.001 * u[:, 0] ** 2


def make_klr_controller(
    model: Pendulum, env: gym.Env, samples: int, horizon: int, seed: int
) -> Controller:
    settings = {"n_samples": samples, "horizon": horizon, "spread": SPREAD, "lambda_p": WEIGHT}
    reward, zero_actions = model.make_objective(-1), torch.zeros(samples, 1)
    # The peer charges each step for the state that it reaches, so it counts the last one too.
    settings["terminal_reward"] = lambda x: reward(x, zero_actions)
    planner = MPPI(model.dynamics, reward, env.action_space, seed=seed, **settings)
    return lambda state: planner.predict(state)[0]


def make_pytorch_mppi_controller(
    model: Pendulum, env: gym.Env, samples: int, horizon: int, seed: int
) -> Controller:
    torch.manual_seed(seed)
    settings = {"num_samples": samples, "horizon": horizon, "lambda_": 1 / WEIGHT}
    bounds = {"u_max": torch.tensor(env.action_space.high)}
    variance = torch.tensor([[SPREAD**2]])
    planner = pytorch_mppi.MPPI(
        model.dynamics, model.make_objective(1), 2, variance, **settings, **bounds
    )
    return torch.no_grad()(lambda state: planner.command(state).numpy())


def run_episode(
    build: Callable[..., Controller], *size: int, seed: int
) -> tuple[float, float, float]:
    """The return, and a decision's median overhead and total time in microseconds."""
    env, model = gym.make("Pendulum-v1"), Pendulum()
    act = build(model, env, *size, seed)
    env.reset(seed=seed)
    total, times, truncated = 0.0, [], False
    while not truncated:
        model.seconds, start_time = 0.0, time.perf_counter()
        action = act(env.unwrapped.state)
        elapsed = time.perf_counter() - start_time
        times.append((elapsed - model.seconds, elapsed))
        _, reward, _, truncated, _ = env.step(action)
        total += float(reward)
    return total, *np.median(times, axis=0) * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=100)
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(
        "| Samples | Horizon | Return | Peer's | Difference ± s.e. | Overhead (µs) | Peer's "
        "| Ratio | Decision (µs) | Peer's |\n" + "| --- " * 10 + "|"
    )
    seeds = range(args.first_seed, args.first_seed + args.episodes)
    builders = make_klr_controller, make_pytorch_mppi_controller
    for size in [(100, 15), (1000, 30)]:
        runs = np.array([[run_episode(b, *size, seed=seed) for b in builders] for seed in seeds])
        returns, (overhead, total) = runs[:, :, 0], np.median(runs[:, :, 1:], axis=0).T
        difference = returns[:, 0] - returns[:, 1]
        print(
            f"| {size[0]} | {size[1]} | {returns[:, 0].mean():.1f} | {returns[:, 1].mean():.1f} "
            f"| {difference.mean():+.1f} ± {difference.std(ddof=1) / len(difference) ** 0.5:.1f} "
            f"| {overhead[0]:.0f} | {overhead[1]:.0f} | {overhead[0] / overhead[1]:.2f} "
            f"| {total[0]:.0f} | {total[1]:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
