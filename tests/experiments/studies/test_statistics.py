import numpy as np
import pytest
from scipy import stats as scipy_stats

from klr_rl.experiments.studies import statistics as stats


def make_scores(*scores):
    return stats.repeat_scores(np.array(scores, dtype=float))


def test_iqm_ignores_the_outer_quartiles():
    assert stats.estimate_interval([make_scores(-100, 1, 2, 3, 4, 5, 6, 900)]).value == 3.5


def test_estimate_interval_matches_scipys_bootstrap():
    scores = np.random.default_rng(0).normal(size=40)
    reference = scipy_stats.bootstrap(
        (scores,),
        lambda x, axis: scipy_stats.trim_mean(x, 0.25, axis=axis),
        method="percentile",
        rng=0,
    )
    assert stats.estimate_interval([make_scores(*scores)])[1:] == pytest.approx(
        reference.confidence_interval, abs=0.04
    )


def test_estimate_interval_resamples_within_environments():
    assert stats.estimate_interval(
        [make_scores(0, 0, 0), make_scores(1, 1, 1)], stats.compute_mean
    ) == (0.5, 0.5, 0.5)


def test_estimate_interval_includes_episode_variance():
    returns = np.random.default_rng(0).normal(size=400)
    scores = np.column_stack([stats.bootstrap_episodes(returns, stats.compute_mean)] * 5)
    _, low, high = stats.estimate_interval([scores])
    assert high - low == pytest.approx(2 * 1.96 / 20, rel=0.15)


def test_estimate_improvement_averages_the_mann_whitney_statistic():
    x, y = [1, 2, 3, 5], [2, 2, 4]
    fraction = scipy_stats.mannwhitneyu(x, y).statistic / 12
    probability = stats.estimate_improvement(
        [(make_scores(*x), make_scores(*y)), (make_scores(9), make_scores(0))]
    )
    assert probability.value == pytest.approx((fraction + 1) / 2)
    assert 0.5 <= probability.low < probability.value < probability.high <= 1
