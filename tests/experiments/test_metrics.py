import numpy as np
import pytest
from scipy import stats as scipy_stats

from klr_rl.experiments.metrics import compute_entropic_risk, cvar


def test_cvar_counts_the_boundary_episode_in_part():
    assert cvar(np.array([3.0, -10, 5, 0]), 0.375) == pytest.approx((-10 + 0.5 * 0) / 1.5)
    assert cvar(np.array([3.0, -10, 5, 0]), 1.0) == pytest.approx(-0.5)


def test_metrics_match_a_gaussians_closed_forms():
    sample = scipy_stats.norm.ppf((np.arange(100_000) + 0.5) / 100_000, loc=1, scale=2)
    tail_mean = 1 - 2 * scipy_stats.norm.pdf(scipy_stats.norm.ppf(0.05)) / 0.05
    assert cvar(sample, 0.05) == pytest.approx(tail_mean, rel=1e-3)
    assert compute_entropic_risk(sample, -0.25) == pytest.approx(1 - 0.25 * 2**2 / 2, rel=1e-3)
