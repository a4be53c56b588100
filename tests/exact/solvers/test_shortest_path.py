"""γ = 1 with no horizon."""

import gymnasium as gym
import numpy as np
import pytest

from klr_rl.exact import ConvergenceError, TabularMDP, UnboundedError, evaluate, solve
from klr_rl.exact.solvers import shortest_path

pytestmark = pytest.mark.usefixtures("each_operator")


def load_model(env_id):
    return TabularMDP.from_env(gym.make(env_id))


def make_geometric_model(p_exit, reward=-1.0):
    return TabularMDP.from_table(
        {0: {0: [(p_exit, 0, reward, True), (1 - p_exit, 0, reward, False)]}}
    )


@pytest.mark.parametrize(
    ("p_exit", "weight"), [(0.5, -0.69), (0.5, 3), (1e-4, -1e-5), (1e-4, 1e-9)]
)
def test_solve_matches_the_geometric_closed_form(p_exit, weight):
    expected = -np.log1p(np.expm1(weight) / p_exit) / weight
    solution = solve(make_geometric_model(p_exit), gamma=1, lambda_s=weight)
    assert abs(solution.v[0] - expected) <= solution.error_bound < 1e-7 * abs(expected)


@pytest.mark.parametrize(
    ("model", "problem", "sign"),
    [
        (make_geometric_model(0.0), {}, "-"),
        (make_geometric_model(0.0, reward=1e-6), {}, "+"),
        (make_geometric_model(0.5), {"lambda_s": -0.7}, "-"),
        (make_geometric_model(0.5), {"radius": 0.7}, "-"),
        (make_geometric_model(0.5, reward=1.0), {"lambda_s": 0.7}, "+"),
    ],
)
def test_solve_rejects_unbounded_values(model, problem, sign):
    with pytest.raises(UnboundedError, match=rf"unbounded \(\{sign}inf\)"):
        solve(model, gamma=1, **problem)


def test_evaluate_rejects_a_policy_that_never_terminates():
    cliff = load_model("CliffWalking-v1")
    assert solve(cliff, gamma=1).v[36] == pytest.approx(-13, abs=1e-8)
    with pytest.raises(UnboundedError):
        evaluate(cliff, np.zeros(48, dtype=int), gamma=1)


def test_solve_rejects_rewards_that_cancel_forever(monkeypatch):
    monkeypatch.setattr(shortest_path, "_MAX_SWEPT_OUTCOMES", 1000)
    cycle = TabularMDP.from_table({0: {0: [(1, 1, 1.0, False)]}, 1: {0: [(1, 0, -1.0, False)]}})
    with pytest.raises(ConvergenceError, match="unbounded or undefined"):
        solve(cycle, gamma=1)


@pytest.mark.parametrize(
    "problem",
    [
        {},
        {"lambda_s": -2},
        {"lambda_s": np.inf},
        {"lambda_s": -np.inf},
        {"radius": 0.001},
        {"lambda_p": 9},
    ],
)
def test_solve_equals_the_limit_of_long_horizons(problem):
    lake = load_model("FrozenLake-v1")
    solution = solve(lake, gamma=1, **problem)
    long = solve(lake, gamma=1, horizon=1000, **problem)
    np.testing.assert_allclose(solution.v, long.v[0], atol=1e-6)
    np.testing.assert_allclose(
        evaluate(lake, solution.policy, gamma=1, **problem).v, solution.v, atol=1e-7
    )


def test_solve_treats_absorbing_states_as_terminal():
    transitions = [[[1, 0, 0], [0, 1, 0]], [[0, 0, 1], [0, 0, 1]], [[0, 0, 1], [0, 0, 1]]]
    model = TabularMDP.from_arrays(transitions, [[0, 1], [-3, -2], [0, 0]])
    solution = solve(model, gamma=1)
    assert solution.v == pytest.approx([0, -2, 0], abs=1e-12)
    assert solution.policy[0].tolist() == [1, 0]
