"""The effective risk weight, and the critic's gradient about a pivot."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from klr_rl.agents.config.hyperparameters import Hyperparameters
from klr_rl.agents.losses.critic import LinexLoss
from klr_rl.agents.losses.risk_scheduler import RiskHints, RiskWeightScheduler

OUTCOMES = np.array([-1.0, 0.0, 0.0, 0.5])  # Equally likely.
NO_HINTS = RiskHints()


def compute_gradient(scheduler, q, targets, hints=NO_HINTS, std=1.0, **hyperparameters):
    outputs = np.broadcast_to(q, (1, 1, len(targets)))
    config = Hyperparameters(**hyperparameters)
    return scheduler.compute_critic_gradient(LinexLoss(), outputs, targets, hints, std, config)


def build_scheduler(lambda_s, **fields):
    return RiskWeightScheduler(lambda_s, abs(lambda_s), **{"max_exponent": 50.0} | fields)


@given(st.sampled_from([-2.0, -0.3, 1.5]), st.floats(-3, 3))
def test_exact_pivot_makes_mean_gradient_the_error_of_q(lambda_s, q):
    expected = math.log(np.exp(lambda_s * OUTCOMES).mean()) / lambda_s
    scheduler = build_scheduler(lambda_s, model_fraction=1.0)
    gradient = compute_gradient(scheduler, q, OUTCOMES, RiskHints(np.full(4, expected)))
    assert gradient.mean() == pytest.approx(q - expected, abs=1e-9)


def test_pivot_keeps_critic_error_from_being_read_as_risk():
    # Four states with certain outcomes, which a constant Q fits best at their mean.
    q, scheduler = OUTCOMES.mean(), build_scheduler(-2.0, model_fraction=1.0)
    assert compute_gradient(scheduler, q, OUTCOMES, RiskHints(OUTCOMES)).mean() == pytest.approx(0)
    assert compute_gradient(build_scheduler(-2.0), q, OUTCOMES).mean() > 0.3


def test_weight_factors_select_squared_error():
    hints = RiskHints(weight_factors=np.array([1e-9, 1e-9, 1.0, 1.0]))
    gradient = compute_gradient(build_scheduler(-2.0), 0.25, OUTCOMES, hints)[0, 0]
    assert gradient == pytest.approx([1.25, 0.25, math.expm1(0.5) / 2, math.expm1(-0.5) / 2])


def test_count_of_pair_limits_its_gradient():
    hints = RiskHints(log_counts=np.log([2.0, 100.0, 1000.0, 1e9]))
    gradient = compute_gradient(build_scheduler(1.0), 0.0, np.full(4, 10.0), hints)[0, 0]
    assert -gradient == pytest.approx([math.expm1(4), 99, 999, math.expm1(10)])


@pytest.mark.parametrize("error_ratio", [0.0, 0.5, 2.0])
def test_model_fraction_converges_to_inverse_variance_weight(error_ratio):
    # The critic's errors have a variance of 1 and the model's of error_ratio², uncorrelated.
    critic_error, model_error = 0.01 * np.array([[1, 1, -1, -1], [1, -1, 1, -1]])
    scheduler, hints = build_scheduler(-0.1), RiskHints(error_ratio * model_error)
    for _ in range(1000):
        compute_gradient(scheduler, critic_error, np.zeros(4), hints)
    assert scheduler.model_fraction == pytest.approx(1 / (1 + error_ratio**2), abs=1e-3)


@pytest.mark.parametrize(("noise_fraction", "exponent"), [(0.0, 0.03), (0.2, 0.2), (1.0, 0.5)])
def test_weight_is_capped_by_model_disagreement(noise_fraction, exponent):
    scheduler = build_scheduler(-10.0, noise_fraction=noise_fraction)
    for _ in range(2):
        compute_gradient(scheduler, 0.0, np.zeros(4), RiskHints(np.full(4, 0.125)), std=2.0)
    assert scheduler.effective_lambda_s == pytest.approx(-exponent / 0.25)
    assert scheduler.get_diagnostics(2.0)["risk/weight_fraction"] == pytest.approx(exponent / 2.5)
