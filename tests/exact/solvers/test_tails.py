"""CVaR and EVaR against enumeration, and the policies against their own values."""

import gymnasium as gym
import numpy as np
import pytest
from scipy.optimize import minimize_scalar

from klr_rl.envs import ObserveReturn, TabularEnv
from klr_rl.exact import ConvergenceError, TabularMDP, solve
from klr_rl.experiments.evaluation import play
from klr_rl.risk import cvar, risk


def list_outcomes(model, state, action):
    span = model.get_outcome_slice(state, action)
    columns = model.probability, model.next_state, model.reward, model.terminated
    return list(zip(*(column[span] for column in columns), strict=True))


def optimize_utility(model, gamma, steps, utility, state, total=0.0, discount=1.0):
    """The best E[utility(G)] over history-dependent policies. `utility` may return an array."""
    if not steps:
        return utility(total)
    values = [
        sum(
            p
            * optimize_utility(
                model,
                gamma,
                0 if end else steps - 1,
                utility,
                s,
                total + discount * r,
                discount * gamma,
            )
            for p, s, r, end in list_outcomes(model, state, action)
        )
        for action in np.flatnonzero(model.allowed[state])
    ]
    return np.max(values, axis=0)


def optimize_from_start(model, gamma, steps, utility):
    starts = enumerate(model.start)
    return sum(p * optimize_utility(model, gamma, steps, utility, s) for s, p in starts if p)


def enumerate_cvar(model, gamma, steps, alpha):
    returns = []
    optimize_from_start(model, gamma, steps, lambda total: returns.append(total) or 0.0)
    z = np.unique(returns)
    return (
        z + optimize_from_start(model, gamma, steps, lambda g: np.minimum(g - z, 0)) / alpha
    ).max()


def list_policy_returns(solution, steps):
    """The probabilities and discounted returns of the episodes that `predict` plays."""
    model, rows = solution.model, []

    def extend(state, memory, p, total, discounted, step):
        action, memory = solution.predict({"observation": state, "return": [total]}, memory)
        for q, target, r, end in list_outcomes(model, state, action):
            value = discounted + solution.objective.gamma**step * r
            if end or step + 1 == steps:
                rows.append((p * q, value))
            else:
                extend(target, memory, p * q, total + r, value, step + 1)

    for state in np.flatnonzero(model.start):
        extend(state, None, model.start[state], 0.0, 0.0, 0)
    return np.array(rows).T


def compute_cvar(p, returns, alpha):
    return (returns - np.maximum(returns[:, None] - returns, 0) @ p / alpha).max()


def compute_evar(p, returns, alpha):
    def get_loss(u):
        return -risk(returns, p, -1 / u) - u * np.log(alpha)

    return -minimize_scalar(get_loss, bounds=(1e-12, 100), options={"xatol": 1e-12}).fun


def make_layered_model(seed):
    """Every episode ends within four steps."""
    rng = np.random.default_rng(seed)
    table = {
        s: {
            a: [
                (p, min(s // 2 * 2 + 2 + k, 7), rng.normal(), s >= 6)
                for k, p in enumerate(rng.dirichlet([2, 2]))
            ]
            for a in range(2)
        }
        for s in range(8)
    }
    return TabularMDP.from_table(table, start=[0.3, 0.7] + [0] * 6)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("gamma", "horizon"), [(1, 3), (0.8, 4), (0.9, None), (1, None)])
def test_tails_match_enumeration(gamma, horizon, seed):
    model, steps, alpha = make_layered_model(seed), horizon or 4, (0.05, 0.3, 0.6, 0.9)[seed]
    best = solve(model, gamma=gamma, horizon=horizon, cvar=alpha)
    expected = enumerate_cvar(model, gamma, steps, alpha)
    assert abs(best.start_value - expected) <= best.error_bound <= 1e-8
    assert compute_cvar(*list_policy_returns(best, steps), alpha) == pytest.approx(expected)

    best, u = solve(model, gamma=gamma, horizon=horizon, evar=alpha), np.geomspace(0.03, 30, 500)
    moments = -optimize_from_start(model, gamma, steps, lambda g: -np.exp(-g / u))
    assert (u * np.log(alpha / moments)).max() <= best.start_value + 1e-8 <= expected + 2e-8
    attained = compute_evar(*list_policy_returns(best, steps), alpha)
    assert attained == pytest.approx(best.start_value, abs=1e-7)
    assert best.error_bound <= 1e-8


@pytest.mark.parametrize("seed", range(3))
def test_cvar_bound_holds_when_functions_are_simplified(random_model, seed):
    model = random_model(seed, p_end=0.0)
    rough = solve(model, gamma=0.9, horizon=6, cvar=0.2, tol=0.3)
    expected = enumerate_cvar(model, 0.9, 6, 0.2)
    assert max(abs(rough.start_value - expected), 1e-3) <= rough.error_bound <= 0.3
    attained = compute_cvar(*list_policy_returns(rough, 6), 0.2)
    assert abs(attained - rough.start_value) <= rough.error_bound


def test_discounted_coin_flips_have_the_cvar_of_a_uniform_return():
    model = TabularMDP.from_table({0: {0: [(0.5, 0, 0.0, False), (0.5, 0, 1.0, False)]}})
    solution = solve(model, gamma=0.5, cvar=0.3, tol=1e-5)
    assert abs(solution.start_value - 0.3) <= solution.error_bound <= 1e-5


def test_geometric_costs_have_finite_tails_though_large_weights_diverge():
    # State 1 is never worth entering, and its risk is −inf at almost any weight.
    loops = [(0.5, 0, -1.0, False), (0.5, 0, -1.0, True)]
    trap = [(0.99, 1, -9.0, False), (0.01, 1, 0.0, True)]
    model = TabularMDP.from_table({0: {0: loops, 1: [(1.0, 1, 0.0, False)]}, 1: {0: trap}})
    counts = np.arange(1.0, 900)
    assert solve(model, gamma=1, cvar=0.25).start_value == pytest.approx(-4)
    expected = compute_evar(0.5**counts, -counts, 0.25)
    assert solve(model, gamma=1, evar=0.25).start_value == pytest.approx(expected)


@pytest.mark.parametrize(("alpha", "expected"), [(0.1, 0), (0.5, 0.6)])
@pytest.mark.parametrize("measure", ["cvar", "evar"])
def test_policy_stays_in_a_loop_if_leaving_is_too_risky(measure, alpha, expected):
    gamble = [(0.1, 0, -1.0, True), (0.9, 0, 1.0, True)]
    model = TabularMDP.from_table({0: {0: [(1.0, 0, 0.0, False)], 1: gamble}})
    if measure == "evar":
        expected = max(compute_evar(np.array([0.1, 0.9]), np.array([-1.0, 1.0]), alpha), 0)
    solution = solve(model, gamma=1, **{measure: alpha})
    assert solution.start_value == pytest.approx(expected, abs=1e-7)
    assert len(list_policy_returns(solution, 50)[0]) == (2 if expected else 1)


def test_cvar_policy_attains_its_value_in_the_environment(random_model):
    model = random_model(1, n_states=4, n_actions=3)

    def make_env():
        return ObserveReturn(gym.wrappers.TimeLimit(TabularEnv(model), 6))

    solution = solve(make_env(), gamma=1, horizon=6, cvar=0.25)
    realized = cvar(play(solution, make_env, 4000).returns, 0.25)
    assert realized == pytest.approx(solution.start_value, abs=0.1)
    with pytest.raises(ValueError, match="ObserveReturn"):
        solution.predict(0)


@pytest.mark.parametrize("measure", ["cvar", "evar"])
def test_whole_tail_is_the_neutral_value(random_model, measure):
    model, rng = random_model(2), np.random.default_rng(0)
    problem = {"gamma": 0.7, "horizon": 4, "baseline": [[0, 1], [0.5, 0.5], [0, 1]]}
    problem |= {"terminal_reward": rng.normal(size=3), "step_reward": rng.normal(size=(4, 3, 2))}
    expected = solve(model, **problem).start_value
    assert solve(model, **problem, **{measure: 1}).start_value == pytest.approx(expected)


@pytest.mark.parametrize("name", ["evar", "lambda_s", "lambda_p", "radius"])
def test_contradictory_keywords_are_both_named(random_model, name):
    with pytest.raises(ValueError, match=f"cvar or {name}"):
        solve(random_model(), cvar=0.1, **{name: 0.5})


@pytest.mark.parametrize("alpha", [0, 5, -0.1, [0.1], "low"])
def test_invalid_fraction_is_rejected(random_model, alpha):
    with pytest.raises(ValueError, match="cvar must be"):
        solve(random_model(), cvar=alpha)


def test_unreachable_tolerance_is_an_error(random_model, monkeypatch):
    monkeypatch.setattr("klr_rl.exact.solvers.tails.cvar._MAX_WORK_LIMIT", 10**5)
    with pytest.raises(ConvergenceError, match="raise tol"):
        solve(random_model(), gamma=0.9, cvar=0.1, tol=1e-9)
