"""Each target equals a closed form, an enumeration or the exact solver's result."""

import math
from math import inf

import numpy as np
import pytest
from scipy.special import logsumexp, softmax

from klr_rl import TabularMDP, solve
from klr_rl.agents.losses import targets


@pytest.mark.parametrize("length", [1, 2, 7, 16])
def test_gae_equals_recursion(length):
    residuals, decays = np.random.default_rng(0).random((2, length, 3))
    expected, next_sum = np.zeros_like(residuals), 0
    for t in reversed(range(length)):
        expected[t] = next_sum = residuals[t] + decays[t] * next_sum
    np.testing.assert_allclose(targets.compute_gae(residuals, decays), expected)


Q = np.random.default_rng(0).normal(size=(3, 5))
REFERENCE, PREVIOUS = np.random.default_rng(1).dirichlet(np.ones(3), (2, 5)).swapaxes(1, 2)


def test_td_target_bootstraps_unless_terminated():
    rewards, next_values = np.array([1.0, -2.0]), np.array([10.0, 10.0])
    actual = targets.compute_td_target(rewards, np.array([False, True]), next_values, 0.5)
    assert actual.tolist() == [6.0, -2.0]


@pytest.mark.parametrize("lambda_mm", [0.7, inf])
def test_soft_value_equals_regularized_maximum(lambda_mm):
    lambda_p, weight = 2.0, 1 / (1 / 2.0 + 1 / lambda_mm)
    log_reference, log_previous = np.log(REFERENCE), np.log(PREVIOUS)
    values, log_ratio = targets.compute_soft_value(
        Q, log_reference, log_previous - log_reference + 3, 1 / lambda_mm, weight
    )
    policy = softmax(weight * (Q + log_reference / lambda_p + log_previous / lambda_mm), axis=0)
    penalty = np.log(policy / REFERENCE) / lambda_p + np.log(policy / PREVIOUS) / lambda_mm
    assert REFERENCE * np.exp(log_ratio) == pytest.approx(policy)
    assert values == pytest.approx((policy * (Q - penalty)).sum(axis=0))
    log_ratio = targets.compute_policy_log_ratio(
        Q, log_reference, log_previous - log_reference + 3, 1 / lambda_mm, weight
    )
    assert REFERENCE * np.exp(log_ratio) == pytest.approx(policy)


def test_soft_value_iteration_converges_to_solve():
    next_states, rewards = np.random.default_rng(2).integers(5, size=(3, 5)), Q
    terminated = np.eye(3, 5, dtype=bool)
    table = {
        s: {a: [(1.0, next_states[a, s], rewards[a, s], terminated[a, s])] for a in range(3)}
        for s in range(5)
    }
    exact = solve(TabularMDP.from_table(table), gamma=0.5, lambda_p=2, baseline=REFERENCE.T)
    values, log_ratio = np.zeros(5), np.zeros((3, 5))
    for _ in range(100):
        q = targets.compute_td_target(rewards, terminated, values[next_states], 0.5)
        values, log_ratio = targets.compute_soft_value(q, np.log(REFERENCE), log_ratio, 0.5, 1.0)
    assert values == pytest.approx(exact.v, abs=1e-6)
    assert pytest.approx(exact.policy, abs=1e-6) == (REFERENCE * np.exp(log_ratio)).T


def test_soft_value_at_infinite_weight_is_greedy():
    values, log_ratio = targets.compute_soft_value(Q, np.log(REFERENCE), 0 * Q, 0.0, inf)
    assert values == pytest.approx(Q.max(axis=0))
    assert (np.exp(log_ratio) > 0).tolist() == (Q.max(axis=0) == Q).tolist()


def test_soft_value_clips_log_ratios_for_float32():
    q, log_reference = np.float32([[0], [1000]]), np.float32([[0], [-np.inf]])
    values, log_ratio = targets.compute_soft_value(q, log_reference, 0 * q, 0.0, 1.0)
    assert (values.tolist(), log_ratio.tolist()) == ([0], [[0], [30]])
    log_ratio = targets.compute_policy_log_ratio(q, log_reference, 0 * q, 0.0, 1.0)
    assert log_ratio.tolist() == [[0], [30]]
    extreme, log_uniform = np.float32([[500], [-500]]), np.log(np.float32([[0.5], [0.5]]))
    log_ratio = targets.compute_soft_value(0 * q, log_uniform, extreme, 1.0, 1.0)[1]
    assert log_ratio[:, 0] == pytest.approx(math.log(2) + np.array([0, -60]), abs=1e-4)


def test_double_q_value_evaluates_other_policy_with_target_q():
    other_q, values = Q[::-1], np.array([9.0, -9.0, 9.0, -9.0, 9.0])
    other_policy = softmax(other_q + np.log(REFERENCE), axis=0)
    other_values = logsumexp(other_q, b=REFERENCE, axis=0)
    actual = targets.compute_double_q_value(values, other_values, other_policy, Q - other_q)
    evaluated = (other_policy * (Q - np.log(other_policy / REFERENCE))).sum(axis=0)
    assert actual == pytest.approx(np.where(values < 0, values, evaluated))


@pytest.mark.parametrize("pessimism", [0.0, 0.3, 1.0])
def test_pessimistic_value_interpolates_mean_and_minimum(pessimism):
    expected = (1 - pessimism) * Q[:2].mean(axis=0) + pessimism * Q[:2].min(axis=0)
    assert targets.compute_pessimistic_value(Q[:2], pessimism) == pytest.approx(expected)


def test_sampled_soft_value_equals_expectation_over_enumerated_samples():
    policy, samples = np.array([[0.5], [0.25], [0.25]]), [0, 0, 1, 2]
    log_ratio = np.log(policy / REFERENCE)
    actual = targets.compute_sampled_soft_value(Q[samples], log_ratio[samples], 0.4)
    assert actual == pytest.approx((policy * (Q - 0.4 * log_ratio)).sum(axis=0))


def test_action_gaps_skip_ties_and_disallowed_actions():
    q = np.array([[1.0, 5, 2], [4, 5, 9], [0, 3, 2]])
    is_allowed = np.array([[1, 1, 1], [1, 1, 0], [1, 1, 1]], bool)
    assert targets.compute_action_gaps(q, is_allowed).tolist() == [3, 2, 0]


def test_immediate_fraction_is_high_only_for_dense_independent_rewards():
    rng = np.random.default_rng(0)
    noise = rng.standard_normal(20_000)
    sparse, smooth = noise * (rng.random(20_000) < 0.01), np.sin(np.arange(20_000) / 30)
    fractions = [
        targets.compute_immediate_fraction(rewards, np.diff(rewards, prepend=0))
        for rewards in (noise, sparse, smooth, np.zeros(9))
    ]
    assert fractions == pytest.approx([1, 0.02, 0, 0], abs=0.015)
