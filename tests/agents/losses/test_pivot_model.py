"""The one-step model, on dynamics with a closed-form Q."""

import math
from functools import partial

import numpy as np
import pytest

from klr_rl.agents.config.hyperparameters import Hyperparameters
from klr_rl.agents.losses.critic import LinexLoss
from klr_rl.agents.losses.pivot_model import PivotModel


@pytest.mark.parametrize(("lambda_s", "unit"), [(-1.0, 1.0), (1.0, 1.0), (-1.0, 100.0)])
def test_estimate_converges_to_risk_of_target(lambda_s, unit):
    # x' = x/2 + a + N(0, 0.3²), r = x and V(x') = 2x', in multiples of `unit`.
    rng, gamma, count = np.random.default_rng(0), 0.9, 256
    model = PivotModel(1, 1, 1, Hyperparameters(), rng)
    gradient = partial(LinexLoss().compute_gradient, weight=lambda_s, max_exponent=math.inf)
    for step in range(1500):
        x, action = rng.uniform(-1, 1, (2, 1, count)).astype(np.float32)
        next_x = x / 2 + action + 0.3 * rng.standard_normal(count, np.float32)
        estimate = model.estimate_q(x, action, gamma, lambda x: 2 * unit * x[0])
        targets = unit * (x + 2 * gamma * next_x)[0]
        labels = next_x, unit * x[0], 0 * targets, targets
        noise_fraction = model.fit(estimate, *labels, gradient, unit, 3e-3 / (1 + step / 300))
    assert noise_fraction == pytest.approx(0.3**2 / (1 / 12 + 1 / 3 + 0.3**2), rel=0.1)
    premium = lambda_s * (2 * gamma * 0.3) ** 2 / 2
    error = estimate.q / unit - (x + 2 * gamma * (x / 2 + action) + premium)[0]
    assert np.abs(error).mean() < 0.3 * abs(premium)
