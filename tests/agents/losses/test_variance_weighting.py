"""The weighted loss against closed forms, on pairs that each have their own Q and variance."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from klr_rl.agents.losses.critic import LinexLoss
from klr_rl.agents.losses.variance_weighting import apply_variance_weights

OUTCOMES = np.array([[-3.0, 1.0, 1.0, 1.0], [0.5, 0.5, 1.0, 2.0]])  # A row for each pair.


def compute_gradient(parameters, weight, exponent):
    """`parameters` holds Q and the log variance in its rows."""
    outputs, targets = parameters.repeat(4, axis=1)[None], OUTCOMES.ravel()
    gradient = LinexLoss().compute_gradient(outputs[:, :1], targets, weight, np.inf)
    td_errors = targets - outputs[:, :1]
    weighted = apply_variance_weights(gradient, td_errors, outputs[:, 1:], 2.0, exponent)
    return weighted[0].reshape(2, 2, 4).mean(axis=2)


@pytest.mark.parametrize("weight", [-0.5, 0.0, 0.5])
def test_each_pair_keeps_its_risk_and_learns_its_variance(weight):
    parameters = np.zeros((2, 2))
    for _ in range(1000):
        parameters -= [[0.1], [20.0]] * compute_gradient(parameters, weight, 0.7)
    expected = np.log(np.exp(weight * OUTCOMES).mean(1)) / weight if weight else OUTCOMES.mean(1)
    assert_allclose(parameters[0], expected, atol=1e-6)
    variances = ((OUTCOMES - expected[:, None]) ** 2).mean(axis=1)
    assert_allclose(2 * np.exp(parameters[1]), variances, rtol=1e-5)


def test_a_pair_with_less_variance_gets_more_weight():
    parameters = np.array([OUTCOMES.mean(axis=1) + 1, np.log([3.9, 0.9])])
    assert_allclose(compute_gradient(parameters, 0.0, 0.5)[0], [2 / 3, 4 / 3])
