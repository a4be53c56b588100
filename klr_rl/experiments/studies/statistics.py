"""Interval estimates from few runs, after Agarwal et al. (2021, arXiv 2108.13264).

Each score comes with bootstrap replicates over its test episodes. A replicate of a statistic then
resamples the runs within each environment too. So an interval covers both sources of variance,
and has a width even when every seed has learned the same policy.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.stats import trim_mean

REPLICATES = 1000
CONFIDENCE = 0.95
_CHUNK_SIZE = 2**22  # Numbers held at once.

Scores = np.ndarray
"""Shape (1 + REPLICATES, runs) for one agent on one environment. Row 0 is what was observed."""


class Interval(NamedTuple):
    value: float
    low: float
    high: float


def compute_iqm(scores: np.ndarray) -> np.ndarray:
    """The mean of the middle half, over the last axis."""
    return trim_mean(scores, 0.25, axis=-1)


def compute_mean(scores: np.ndarray) -> np.ndarray:
    return scores.mean(axis=-1)


def bootstrap_episodes(
    values: np.ndarray, metric: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """`metric` of one run's episodes, then of each resample of them.

    Every run gets the same resamples, because every run played the same episodes.
    """
    rng, count = np.random.default_rng(0), len(values)
    rows = max(_CHUNK_SIZE // count, 1)
    sizes = (min(rows, REPLICATES - done) for done in range(0, REPLICATES, rows))
    resamples = (values[rng.integers(count, size=(size, count))] for size in sizes)
    return np.concatenate([metric(values[None]), *map(metric, resamples)])


def repeat_scores(scores: np.ndarray) -> Scores:
    """Scores of runs whose episodes were not kept."""
    return np.broadcast_to(scores, (1 + REPLICATES, len(scores)))


def estimate_interval(
    strata: Sequence[Scores], statistic: Callable[[np.ndarray], np.ndarray] = compute_iqm
) -> Interval:
    """A statistic of all runs of all environments, with its stratified bootstrap interval."""
    rng = np.random.default_rng(1)
    replicates = statistic(np.hstack([_resample_runs(scores, rng) for scores in strata]))
    return _get_percentile_interval(replicates, strata)


def estimate_improvement(pairs: Sequence[tuple[Scores, Scores]]) -> Interval:
    """The probability that a run of the first beats one of the second, averaged over `pairs`.

    A tie counts as half.
    """
    rng = np.random.default_rng(2)
    probabilities = [
        list(map(_compute_win_probability, _resample_runs(x, rng), _resample_runs(y, rng)))
        for x, y in pairs
    ]
    strata = [scores for pair in pairs for scores in pair]
    return _get_percentile_interval(np.mean(probabilities, axis=0), strata)


def _compute_win_probability(x: np.ndarray, y: np.ndarray) -> float:
    return (np.sign(x[:, None] - y).mean() + 1) / 2


def _resample_runs(scores: Scores, rng: np.random.Generator) -> Scores:
    indices = rng.integers(scores.shape[1], size=scores.shape)
    indices[0] = np.arange(scores.shape[1])
    return np.take_along_axis(scores, indices, axis=1)


def _get_percentile_interval(replicates: np.ndarray, strata: Sequence[Scores]) -> Interval:
    """The bounds are NaN for single runs, which do not metric the variance between seeds."""
    if all(scores.shape[1] < 2 for scores in strata):
        return Interval(float(replicates[0]), np.nan, np.nan)
    low, high = np.quantile(replicates[1:], [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return Interval(float(replicates[0]), float(low), float(high))
