"""Sampled scores: their intervals, and the comparison of two of them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.logger import Logger

from klr_rl.agents.algorithms.sb3_algorithm import draw_resamples, record_with_interval
from klr_rl.experiments.metrics import compute_entropic_risk
from klr_rl.risk import cvar


@dataclass(frozen=True)
class Score:
    """An exact value, or else the `statistic` of `returns`, which are ordered by seed."""

    value: float
    returns: Any = None
    statistic: Any = None

    @classmethod
    def from_sample(cls, returns: np.ndarray, statistic: Callable[..., np.ndarray]) -> "Score":
        return cls(float(statistic(returns)), returns, statistic)

    def is_significantly_above(self, other: "Score") -> bool:
        """A sampled score must be higher in 97.5% of paired resamples of the common episodes."""
        if self.value <= other.value or self.returns is None or other.returns is None:
            return self.value > other.value
        indices = draw_resamples(min(len(self.returns), len(other.returns)))
        is_higher = self.statistic(self.returns[indices]) > other.statistic(other.returns[indices])
        return bool(is_higher.mean() >= 0.975)


def estimate_risk(rewards: list[list[float]], problem: dict[str, Any]) -> Score:
    """The risk that `problem` states, taken of each episode's whole discounted return."""
    discounts = [problem["gamma"] ** np.arange(len(episode)) for episode in rewards]
    returns = np.array([d @ episode for d, episode in zip(discounts, rewards, strict=True)])
    if alpha := problem.get("cvar"):
        return Score.from_sample(returns, partial(cvar, alpha=alpha))
    if not problem["radius"]:
        return Score.from_sample(
            returns, partial(compute_entropic_risk, weight=problem["lambda_s"])
        )
    # The dual of one KL ball, whose radius is that of all the steps together.
    radius = problem["radius"] * np.mean([discount.sum() for discount in discounts])

    def compute_dual(weight: float, sample: np.ndarray) -> np.ndarray:
        return compute_entropic_risk(sample, -weight) - radius / weight

    weights = np.geomspace(1e-4, 1e4, 100) / (returns.std() or 1.0)
    weight = max(weights, key=lambda w: float(compute_dual(w, returns)))
    return Score.from_sample(returns, partial(compute_dual, weight))


def record_returns(logger: Logger, returns: np.ndarray, alpha: float = 0.05) -> None:
    logger.record("eval/episodes", len(returns))
    logger.record("eval/mean_reward", float(returns.mean()))
    record_with_interval(logger, "eval/cvar", returns, partial(cvar, alpha=alpha))


def record_prediction(logger: Logger, values: Any, lambda_s: float, realized: Score) -> None:
    """`values` are V at each episode's start. The returns count a random start as risk, too."""
    logger.record("eval/predicted_risk", float(compute_entropic_risk(values, lambda_s)))
    record_with_interval(logger, "eval/realized_risk", realized.returns, realized.statistic)
