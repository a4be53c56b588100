"""KLAC's exploration noise."""

from klr_rl.agents.config.hyperparameters import (
    KLACHyperparameters,
)
from klr_rl.agents.exploration.noise import ExplorationNoise


def test_correlated_noise_ends_only_after_sustained_value_signal():
    noise, config = ExplorationNoise(), KLACHyperparameters()
    for count, ratio in enumerate([0.1, 3.0, 2.0, 1.0, *[0.2] * 10]):
        noise.update_phase(ratio, count, config)
    assert noise.use_correlated_noise
    for count, ratio in enumerate([*[15.0] * 5, *[0.2] * 50], 100):
        noise.update_phase(ratio, count, config)
    assert not noise.use_correlated_noise


def test_correlated_noise_is_extended_in_proportion_to_its_duration():
    noise, config = ExplorationNoise(), KLACHyperparameters(correlated_noise_extension=1.0)
    active_count = 0
    for count in range(500):
        noise.update_phase(0.1 if count < 100 else 15.0, count, config)
        active_count += noise.use_correlated_noise
    assert active_count == 200
