import itertools
import math

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.toy_text.frozen_lake import generate_random_map

from klr_rl.exact import TabularMDP, evaluate, solve
from klr_rl.exact.solvers import end_components


def test_solve_policy_attains_the_undiscounted_value_of_long_episodes():
    env = gym.make("FrozenLake-v1", desc=generate_random_map(50, 0.9, seed=4))
    model = TabularMDP.from_env(env)
    solution = solve(model, gamma=1)
    evaluation = evaluate(model, solution.policy, gamma=1)
    assert np.abs(evaluation.v - solution.v).max() <= solution.error_bound + evaluation.error_bound


def test_solve_meets_default_tol_on_a_long_gamblers_ruin():
    goal = 12_000
    table = {
        s: [[(0.5, t, t == goal, t in (0, goal)) for t in (s - 1, s + 1)]] for s in range(1, goal)
    }
    solution = solve(TabularMDP.from_table(table), gamma=1)
    assert np.abs(solution.v[:goal] - np.arange(goal) / goal).max() <= solution.error_bound


def sample_table(rng, sign):
    """Four states, with rewards on termination only, so that no loop has a reward."""

    def sample_outcomes():
        probabilities = rng.dirichlet(np.full(rng.integers(1, 3), 5.0))
        ends = rng.random(len(probabilities)) < 0.3
        return [
            (p, int(rng.integers(4)), float(sign * rng.integers(3) * end), end)
            for p, end in zip(probabilities, ends, strict=True)
        ]

    return {state: {action: sample_outcomes() for action in range(2)} for state in range(4)}


def compute_policy_value(table, actions, lambda_s):
    """The total reward of a deterministic policy, without the solver."""
    rows, v = [table[state][action] for state, action in enumerate(actions)], [0.0] * 4
    if lambda_s:
        select = max if lambda_s > 0 else min
        for _ in range(5):
            v = [select(r if end else v[target] for _, target, r, end in row) for row in rows]
        return v
    chain = np.diag([0.0, 0, 0, 0, 1])  # The last column accumulates the reward.
    for state, row in enumerate(rows):
        for p, target, reward, end in row:
            chain[state, 4 if end else target] += p * (reward if end else 1)
    return np.linalg.matrix_power(chain, 2**16)[:4, 4]


@pytest.mark.usefixtures("each_operator")
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("lambda_s", [0, -math.inf, math.inf])
def test_solve_matches_policy_enumeration_without_discount(lambda_s, sign):
    for seed in range(12):
        table = sample_table(np.random.default_rng(seed), sign)
        policies = itertools.product(range(2), repeat=4)
        expected = np.max([compute_policy_value(table, p, lambda_s) for p in policies], axis=0)
        model = TabularMDP.from_table(table)
        solution = solve(model, gamma=1, lambda_s=lambda_s)
        earned = evaluate(model, solution.policy, gamma=1, lambda_s=lambda_s)
        np.testing.assert_allclose([solution.v, earned.v], [expected, expected], atol=1e-8)


@pytest.mark.parametrize("lambda_s", [0, -math.inf])
def test_solve_policy_excludes_a_tied_zero_reward_reset(lambda_s):
    table = {s: {0: [(1, 0, 0, False)], 1: [(1, s + 1, s == 79, s == 79)]} for s in range(80)}
    model = TabularMDP.from_table(table)
    solution = solve(model, gamma=1, lambda_s=lambda_s)
    assert evaluate(model, solution.policy, gamma=1).start_value == pytest.approx(1)


def test_solve_best_case_handles_loops_with_mixed_rewards():
    gamble = [(0.5, 0, 0, False), (0.5, 1, 1, False)]
    model = TabularMDP.from_table({0: {0: gamble}, 1: {0: [(1, 1, -2, True)]}})
    assert solve(model, gamma=1, lambda_s=math.inf).v == pytest.approx([0, -2], abs=1e-12)
    assert evaluate(model, [0, 0], gamma=1, lambda_s=math.inf).v == pytest.approx([0, -2])
    negated = model.replace(reward=-model.reward)
    assert evaluate(negated, [0, 0], gamma=1, lambda_s=-math.inf).v == pytest.approx([0, 2])


def test_solve_collapses_a_chain_in_few_passes(monkeypatch):
    count, calls, original = 300, [], end_components.connected_components
    monkeypatch.setattr(
        end_components, "connected_components", lambda *a, **k: calls.append(1) or original(*a, **k)
    )
    table = {
        s: {
            "wait": [(1, s, 0, False)],
            "bet": [(0.5, t, t == count, t in (0, count)) for t in (s - 1, s + 1)],
        }
        for s in range(1, count)
    }
    solution = solve(TabularMDP.from_table(table), gamma=1)
    np.testing.assert_allclose(solution.v[1:count], np.arange(1, count) / count, atol=1e-9)
    assert len(calls) <= 3
