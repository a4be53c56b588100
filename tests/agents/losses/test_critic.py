"""Each critic loss has the minimizer that it states."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import brentq

from klr_rl import TabularMDP, solve
from klr_rl.agents.losses.critic import CriticLoss, KLBallLoss, LinexLoss, compute_linex_residual
from klr_rl.risk import risk

OUTCOMES = st.lists(st.integers(-30, 30), min_size=3, max_size=6, unique=True).map(
    lambda values: np.array(values) / 10
)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(OUTCOMES, st.floats(-3, 3))
def test_linex_residual_vanishes_at_entropic_risk(y, weight):
    q = risk(y, np.full(len(y), 1 / len(y)), weight)
    assert compute_linex_residual(y - q, weight, 50.0).mean() == pytest.approx(0, abs=1e-9)


@settings(derandomize=True, deadline=None, max_examples=20)
@given(OUTCOMES, st.floats(0.01, 0.5))
def test_kl_ball_gradient_vanishes_at_worst_case(y, radius):
    loss, weight = KLBallLoss(radius), np.full(len(y), -1e6)

    def compute_mean_gradient(q, b):
        outputs = np.tile([[[q], [math.log(b)]]], len(y))
        return loss.compute_gradient(outputs, y, weight, 700.0)[0].mean(axis=1)

    def solve_q(b):
        return brentq(lambda q: compute_mean_gradient(q, b)[0], y.min() - 1e-9, y.max())

    multiplier = brentq(lambda b: compute_mean_gradient(solve_q(b), b)[1], 1e-3, 100)
    model = TabularMDP.from_table({0: {0: [(1 / len(y), 0, reward, True) for reward in y]}})
    assert solve_q(multiplier) == pytest.approx(solve(model, radius=radius).v[0], abs=1e-6)


def compute_scalar_loss(loss, outputs, y, weight, max_exponent):
    outputs, y = torch.tensor(outputs).double().view(1, -1, 1), torch.tensor([y]).double()
    weight = weight and torch.tensor([weight]).double()
    return float(loss.compute_loss(outputs, y, weight, max_exponent))


@pytest.mark.parametrize(
    ("weight", "expected"),
    [(0.0, 2.0), (-0.5, 4 / math.e), (0.5, 4 * (math.e - 2)), (2.0, (2 * math.exp(3) - 5) / 4)],
)
def test_linex_loss_equals_closed_form(weight, expected):
    assert compute_scalar_loss(LinexLoss(), [1.0], 3.0, weight, 3.0) == pytest.approx(expected)


def test_linex_residual_clips_exponent_for_scalar_weight():
    residual = compute_linex_residual(np.array([-5.0, 5.0]), -2.0, 3.0)
    assert residual == pytest.approx(np.expm1([3.0, -10.0]) / -2)


@pytest.mark.parametrize("radius", [0.25, 4.0])
def test_kl_ball_loss_equals_closed_form(radius):
    loss, scale = KLBallLoss(radius), min(radius, 1) ** 0.5
    # log b = 1 is capped at log 2, and δ = 0.5, so w = 1/e and ∫ w·δ dδ = (1 − 2/e)/4.
    slack = 1 - (1 - 2 / math.e) / (1 - math.exp(-radius))
    expected = (1 - 2 / math.e) / 4 + scale * ((1 - math.log(2)) ** 2 / 2 - slack)
    assert compute_scalar_loss(loss, [1.0, 1.0], 1.5, -2.0, 50.0) == pytest.approx(expected)


def test_tilt_weight_is_capped_multiplier_or_linex_weight():
    outputs, weight = np.array([[[0.0] * 4, [-99, 0.5, 3, 99]]]), -np.array([2, 2, 2, 1e30])
    tilt = KLBallLoss(0.1).get_tilt_weight(outputs, weight)
    assert np.log(-tilt[0, 0]) == pytest.approx([-20, 0.5, math.log(2), 20])
    assert LinexLoss().get_tilt_weight(outputs[:, :1], -2.0) == -2.0


@pytest.mark.parametrize("weight", [0.0, np.float32([-1, -0.5, -2])])
def test_default_gradient_differentiates_loss_under_no_grad(weight):
    loss, y = LinexLoss(), np.float32([1, -3, 0.5])
    arguments = np.float32([[[0, 1, 2]]] * loss.head_count), y, weight, 1.5
    with torch.no_grad():
        actual = CriticLoss.compute_gradient(loss, *arguments)
    assert isinstance(actual, np.ndarray)
    assert actual == pytest.approx(loss.compute_gradient(*arguments))
    assert loss.head_count == 1
