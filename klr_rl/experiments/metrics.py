"""Metrics of a sample of returns. Each reduces the last axis."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from klr_rl.experiments.evaluation import Episodes
from klr_rl.risk import cvar, risk

Metric = Literal["mean", "cvar", "entropic"]
TAIL_EPISODES = 50  # With fewer in the tail, the CVaR estimate is too noisy.


def compute_entropic_risk(returns: np.ndarray, weight: float) -> np.ndarray:
    """(1/weight)·log mean exp(weight·return)."""
    count = np.shape(returns)[-1]
    return risk(returns, np.full(count, 1 / count), weight)


@dataclass(frozen=True)
class Tail:
    """How the tail is measured: the CVaR's fraction, and the entropic risk's weight."""

    alpha: float = 0.05
    weight: float = -0.1

    def __post_init__(self) -> None:
        if not 0 < self.alpha <= 1:
            raise ValueError(f"alpha must be above 0 and at most 1, such as 0.05, not {self.alpha}")
        if math.isnan(self.weight):
            raise ValueError("the entropic risk's weight must be a number, not NaN")

    def get_episode_count(self, requested: int | None) -> int:
        """`requested`, or by default enough episodes to estimate the tail."""
        return math.ceil(TAIL_EPISODES / self.alpha) if requested is None else requested

    def compute_metric(self, metric: Metric, returns: np.ndarray) -> np.ndarray:
        if metric == "entropic":
            return compute_entropic_risk(returns, self.weight)
        return cvar(returns, self.alpha) if metric == "cvar" else returns.mean(axis=-1)

    def summarise(self, episodes: Episodes) -> dict[str, float]:
        """Every metric of these episodes. The catastrophe rate is NaN if none is defined."""
        returns = episodes.returns
        return {
            "mean": float(returns.mean()),
            "std": float(returns.std(ddof=1)) if len(returns) > 1 else math.nan,
            "cvar": float(cvar(returns, self.alpha)),
            "entropic": float(compute_entropic_risk(returns, self.weight)),
            "worst": float(returns.min()),
            "catastrophes": float(episodes.catastrophes.mean()),
            "length": float(episodes.lengths.mean()),
            "capped": float(episodes.capped.mean()),
        }
