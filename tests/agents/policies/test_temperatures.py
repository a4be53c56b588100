"""The controller of lambda_p."""

import pytest

from klr_rl.agents.config.hyperparameters import (
    Hyperparameters,
)
from klr_rl.agents.policies.temperatures import InverseTemperatures


def test_kl_controller_reaches_target_without_overshoot():
    config = Hyperparameters(kl_ema_rate=0.12, kl_integral_gain=0.12, kl_proportional_gain=2.0)
    temperatures, mean, divergences = InverseTemperatures(advantage_std=1.0), 0.0, []
    for _ in range(300):
        temperatures.update_reference_kl(mean**2 / 2, config)
        temperatures.lambda_p = temperatures.update_kl_controller(0.1, 0.1, config)
        mean += 0.1 * (
            temperatures.lambda_p - mean
        )  # A Gaussian that lags its tilt by a unit slope.
        divergences.append(mean**2 / 2)
    assert max(divergences) < 0.13
    assert divergences[-1] == pytest.approx(0.1, rel=0.01)
