"""Each way of solving the Newton system, checked by a Bellman residual computed with SciPy."""

import numba
import numpy as np
import pytest
from scipy import sparse

from klr_rl.exact import TabularMDP, solve
from klr_rl.exact.io.grid_map import parse_grid
from klr_rl.exact.operators import compiled
from klr_rl.exact.solvers import newton
from klr_rl.risk import risk

N_STATES = 1500


@pytest.fixture(autouse=True)
def use_three_threads(monkeypatch):
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 3)
    monkeypatch.setattr(compiled, "_OUTCOMES_PER_THREAD", 1000)
    monkeypatch.setattr(compiled, "_STATES_PER_THREAD", 100)


def sample_successors(kind, rng):
    pairs = np.arange(2 * N_STATES)[:, None]
    if kind == "random":
        return rng.integers(N_STATES, size=(len(pairs), 4))
    if kind == "cycles":
        return rng.permutation(N_STATES)[pairs // 2]
    width = {"narrow": 5, "wide": 60}[kind]
    return (pairs // 2 + rng.integers(-width, width + 1, size=(len(pairs), 3))).clip(
        0, N_STATES - 1
    )


@pytest.mark.parametrize("gamma", [0.99, 0.9999])
@pytest.mark.parametrize("kind", ["random", "narrow", "wide", "cycles"])
def test_linear_solver_reaches_the_fixed_point(kind, gamma):
    rng = np.random.default_rng(0)
    targets, rewards = sample_successors(kind, rng), rng.random((N_STATES, 2))
    p = rng.dirichlet(np.ones(targets.shape[1]), size=len(targets))
    offsets = np.arange(len(targets) + 1) * targets.shape[1]
    matrix = sparse.csr_array((p.ravel(), targets.ravel(), offsets), (len(targets), N_STATES))
    solution = solve(TabularMDP.from_arrays(matrix, rewards), gamma=gamma, tol=1e-6)
    q = rewards + gamma * (matrix @ solution.v).reshape(-1, 2)
    assert np.abs(q.max(axis=1) - solution.v).max() <= 2e-6 * (1 - gamma)
    assert solution.error_bound <= 1e-6


@pytest.mark.parametrize("damped", [True, False])
def test_newton_converges_where_undamped_steps_cycle(monkeypatch, damped):
    if not damped:  # Then it is the fallback, policy iteration, that must converge.
        monkeypatch.setattr(newton, "_INITIAL_DAMPING_HORIZON", 1e15)
        monkeypatch.setattr(newton, "_MAX_LINEARIZATION_ERROR", 1e30)
    cells = np.random.default_rng(0).choice([".", "m"], p=[0.98, 0.02], size=(30, 30))
    cells[0, 0], cells[-1, -1] = "S", "G"
    text = "step = -1\nslip = 0.2\nm = reward -9\n" + "\n".join(map("".join, cells))
    model = parse_grid(text).to_mdp()
    solution = solve(model, lambda_p=5, lambda_s=-0.3)
    q, next_values = np.empty(model.allowed.size), np.append(0.99 * solution.v, 0)
    for pairs, index in model.group_pairs_by_size():
        q[pairs] = risk(
            model.reward[index] + next_values[model.successor[index]],
            model.probability[index],
            -0.3,
        )
    np.testing.assert_allclose(risk(q.reshape(-1, 4), 0.25, 5), solution.v, rtol=0, atol=2e-10)
    assert np.array_equal(solve(model, lambda_p=5, lambda_s=-0.3).v, solution.v)


def test_newton_converges_despite_ties_between_closed_sets():
    field = parse_grid("slip = 0.2\nS" + "." * 29 + ("\n" + "." * 30) * 29).to_mdp()
    at_goal = field.pair_of_outcome() // 4 == 899
    model = field.replace(reward=at_goal, next_state=np.where(at_goal, 899, field.next_state))
    solution = solve(model, gamma=0.9999, lambda_s=-np.inf, tol=1e-6)
    expected = np.eye(900)[899] / (1 - 0.9999)  # The worst case never reaches the goal.
    assert np.abs(solution.v - expected).max() <= solution.error_bound <= 1e-6
