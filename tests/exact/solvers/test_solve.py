"""Reward scales, large penalties, and models whose states have their own actions."""

import math
import subprocess
import sys
import tracemalloc

import gymnasium as gym
import numpy as np
import pytest

from klr_rl.exact import TabularMDP, UnboundedError, evaluate, solve

PROBLEMS = [
    {"gamma": 0.99},
    {"gamma": 1},
    {"gamma": 1, "horizon": 12},
    {"gamma": 0.9, "radius": 0.02},
    {"gamma": 1, "lambda_s": -0.5},
    {"gamma": 1, "lambda_s": math.inf},
]


@pytest.fixture(scope="module")
def lake():
    return TabularMDP.from_env(gym.make("FrozenLake-v1"))


def scale_weights(problem, scale):
    return {k: x / scale if k.startswith("lambda") else x for k, x in problem.items()}


@pytest.mark.usefixtures("each_operator")
@pytest.mark.parametrize("scale", [1e-30, 1e-10, 1e30])
@pytest.mark.parametrize("problem", [*PROBLEMS, {"lambda_p": 30, "lambda_s": -1}])
def test_solve_is_homogeneous_in_reward_scale(lake, problem, scale):
    expected = solve(lake, **problem)
    model, scaled_problem = lake.replace(reward=lake.reward * scale), scale_weights(problem, scale)
    solution = solve(model, **scaled_problem)
    earned = evaluate(model, solution.policy, **scaled_problem)
    np.testing.assert_allclose(solution.v / scale, expected.v, atol=1e-7)
    np.testing.assert_allclose(earned.v / scale, expected.v, atol=1e-7)
    assert solution.error_bound < 1e-7 * scale


@pytest.mark.usefixtures("each_operator")
@pytest.mark.parametrize("scale", [1, 1e-20])
@pytest.mark.parametrize("is_deferred", [False, True])
@pytest.mark.parametrize("problem", PROBLEMS)
def test_solve_ignores_penalty_on_unused_action(lake, problem, is_deferred, scale):
    table = lake.replace(reward=lake.reward * scale).to_table()
    for actions in table.values():
        actions[4] = [(1, 16, 0, False) if is_deferred else (1, 0, -1e20, False)]
    if is_deferred:
        table[16] = {0: [(1, 16, -1e20, True)]}
    model, scaled_problem = TabularMDP.from_table(table), scale_weights(problem, scale)
    solution, expected = solve(model, **scaled_problem), solve(lake, **problem)
    earned = evaluate(model, solution.policy, **scaled_problem)
    np.testing.assert_allclose(solution.v[..., :16] / scale, expected.v, atol=1e-7)
    np.testing.assert_allclose(earned.v[..., :16] / scale, expected.v, atol=1e-7)
    assert is_deferred or solution.error_bound < 1e-7 * scale


@pytest.mark.usefixtures("each_operator")
def test_solve_resolves_small_values_beside_an_absorbing_penalty():
    diagonal, leave, penalty = (1, 0, 1.0, False), (1, 1, 5.0, False), (1, 1, -1e20, False)
    model = TabularMDP.from_table({0: {0: [diagonal], 1: [leave]}, 1: {0: [penalty]}})
    assert solve(model, gamma=0.99).v == pytest.approx([100, -1e22], rel=1e-9)
    assert solve(model, gamma=0.99, lambda_p=2).v[0] == pytest.approx(100 - 50 * math.log(2))


@pytest.mark.parametrize("problem", [{"gamma": 0.5}, {"gamma": 1}, {"horizon": 2}, {"lambda_p": 0}])
def test_solve_memory_is_linear_with_distinct_action_labels(problem):
    count = 2000  # An (S, A) array of floats takes 128 MB.
    table = {"hub": {f"to{i}": [(1, f"s{i}", 0, False)] for i in range(count)}}
    table |= {f"s{i}": {f"exit{i}": [(1, f"end{i}", i, True)]} for i in range(count)}
    solve(TabularMDP.from_table(table), **problem)  # Loads the kernels.
    tracemalloc.start()
    model = TabularMDP.from_table(table)
    solution = solve(model, **problem)
    earned = evaluate(model, solution.pair_policy, **problem)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    expected = problem.get("gamma", 0.99) * (count - 1) / (2 if "lambda_p" in problem else 1)
    assert [solution.start_value, earned.start_value] == pytest.approx([expected] * 2)
    assert peak_bytes < 10e6


def test_evaluate_accepts_any_action_in_a_terminal_only_state():
    model = TabularMDP.from_table({0: {a: [(1, a + 1, a, True)] for a in range(200)}})
    assert len(model.reward) == 400
    assert evaluate(model, np.full(201, 7)).start_value == 7
    assert evaluate(model, np.full((201, 200), 1 / 200)).start_value == pytest.approx(99.5)
    assert solve(model, baseline=np.eye(200)[3]).start_value == 3


@pytest.mark.usefixtures("each_operator")
def test_solve_excludes_disallowed_actions():
    model = TabularMDP.from_arrays([[[1], [0], [1], [1]]], [[-1, 9, -np.inf, -1]])
    solution = solve(model, gamma=0.5, lambda_p=1, baseline=[0.1, 0.3, 0.3, 0.3])
    assert solution.q[0] == pytest.approx([-2, -np.inf, -np.inf, -2])
    assert solution.policy[0] == pytest.approx([0.25, 0, 0, 0.75])
    with pytest.raises(ValueError, match="state 0, action 1, which is not allowed"):
        evaluate(model, [1])
    with pytest.raises(ValueError, match="no probability to any action"):
        solve(model, baseline=[0, 1, 0, 0])
    with pytest.raises(UnboundedError, match="leaves the baseline"):
        evaluate(model, [3], lambda_p=1, baseline=[1, 0, 0, 0])


def test_solve_rejects_a_horizon_above_the_limit(random_model):
    with pytest.raises(ValueError, match="too long"):
        solve(random_model(), horizon=10**9)


@pytest.mark.skipif(sys.version_info < (3, 15), reason="imports are eager")
def test_solve_imports_no_heavy_library_for_a_small_model():
    script = (
        "import sys; from klr_rl.cli import main; status = main(['solve', 'FrozenLake-v1']);"
        "import klr_rl.planning; heavy = {'torch', 'numba', 'scipy', 'matplotlib'};"
        "sys.exit(status or sorted(heavy & set(sys.modules)) or 0)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")
