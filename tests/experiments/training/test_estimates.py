import numpy as np
from stable_baselines3.common.logger import KVWriter, Logger

from klr_rl.experiments.training.estimates import Score, record_returns
from klr_rl.risk import cvar


def test_cvar_interval_covers_an_exponential_tail_from_50_episodes():
    rng, logger, intervals = np.random.default_rng(0), Logger(None, [KVWriter()]), []
    for _ in range(200):
        record_returns(logger, -rng.exponential(size=50))
        intervals.append([logger.name_to_value[f"eval/cvar_{name}"] for name in ("low", "high")])
    (low, high), exact = np.transpose(intervals), np.log(0.05) - 1
    assert np.mean((low <= exact) & (exact <= high)) >= 0.95  # A plain bootstrap has about 0.7.
    assert np.median(high - low) < 2 * abs(exact)


def test_score_comparison_ignores_noise_and_detects_a_paired_shift():
    samples = -np.random.default_rng(0).exponential(size=(201, 50))
    first, *scores = (Score.from_sample(sample, cvar) for sample in samples)
    pairs = zip(scores[::2], scores[1::2], strict=True)
    assert sum(a.is_significantly_above(b) for a, b in pairs) <= 15  # A plain maximum has 50.
    assert first.is_significantly_above(Score.from_sample(samples[0] - 0.01, cvar))
    assert not first.is_significantly_above(first)
