"""The laws of the risk operator."""

from decimal import Decimal, localcontext

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from klr_rl.risk import cvar, risk, tilt

seeded = settings(max_examples=60, deadline=None, derandomize=True, database=None)
finite_weights = st.builds(
    lambda sign, power: sign * 10**power, st.sampled_from([-1, 1]), st.floats(-12, 4)
)
weights = finite_weights | st.sampled_from([0.0, np.inf, -np.inf])


@st.composite
def lotteries(draw):
    entries = st.tuples(st.floats(-100, 100), st.floats(-30, 0))
    x, log_p = np.array(draw(st.lists(entries, min_size=1, max_size=6))).T
    return x, np.exp(log_p) / np.exp(log_p).sum()


@seeded
@given(lotteries(), finite_weights)
def test_risk_matches_sixty_digit_arithmetic(lottery, weight):
    with localcontext(prec=60):
        x, p = ([Decimal(entry) for entry in column] for column in lottery)
        mean = sum(pi * (Decimal(weight) * xi).exp() for xi, pi in zip(x, p, strict=True)) / sum(p)
        expected = float(mean.ln() / Decimal(weight))
    assert risk(*lottery, weight) == pytest.approx(expected, abs=1e-12)


@seeded
@given(lotteries(), weights, weights, st.floats(-100, 100))
def test_risk_is_translation_equivariant_and_monotone(lottery, weight, other, shift):
    x, p = lottery
    value = risk(x, p, weight)
    assert risk(x + shift, p, weight) == pytest.approx(value + shift, abs=1e-12)
    assert risk(np.maximum(x, shift), p, weight) >= value - 1e-12
    assert risk(x, p, max(weight, other)) >= value - 1e-12


@seeded
@given(lotteries(), finite_weights.filter(lambda weight: abs(weight) > 1e-3))
def test_tilt_attains_the_dual_optimum(lottery, weight):
    x, p = lottery

    def compute_penalized_mean(q):
        return q @ x - q[q > 0] @ np.log(q[q > 0] / p[q > 0]) / weight

    assert compute_penalized_mean(tilt(x, p, weight)) == pytest.approx(risk(x, p, weight), abs=1e-9)
    uniform = np.full(len(x), 1 / len(x))
    assert np.sign(weight) * (risk(x, p, weight) - compute_penalized_mean(uniform)) >= -1e-9


def test_risk_ignores_zero_probability_outcomes():
    x, p = np.array([1.0, 3.0, 3.0, -np.inf, 1e9]), np.array([0.5, 0.125, 0.375, 0.0, 0.0])
    assert risk(x, p, np.array([-np.inf, 0.0, np.inf])).tolist() == [1, 2, 3]
    assert tilt(x, p, np.inf).tolist() == [0, 0.25, 0.75, 0, 0]


@pytest.mark.parametrize("weight", [0.0, 1e-8, -1e-40, 2.0, -1e4, np.inf])
def test_risk_gradient_equals_tilt_for_float32_tensors(weight):
    x, p = (
        np.array([[0.0, 6.0, 9.0], [-5.0, 1.0, 2.0]]),
        np.array([[0.5, 0.5, 0], [1e-12, 0.5, 0.5]]),
    )
    tensor = torch.tensor(x, dtype=torch.float32, requires_grad=True)
    value = risk(tensor, torch.tensor(p), weight)
    value.sum().backward()
    np.testing.assert_allclose(value.detach(), risk(x, p, weight), atol=1e-5)
    np.testing.assert_allclose(tensor.grad, tilt(x, p, weight), atol=1e-5)


@pytest.mark.parametrize(("alpha", "expected"), [(0.1, 1), (0.375, 4 / 3), (0.5, 1.5), (1, 4)])
def test_cvar_weights_the_return_at_the_quantile_fractionally(alpha, expected):
    assert cvar(np.array([9.0, 2.0, 1.0, 4.0]), alpha) == pytest.approx(expected)
