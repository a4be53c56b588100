"""Laws of the Bellman operator, and the compiled kernels against the NumPy equations."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import brentq
from scipy.special import rel_entr

from klr_rl.exact import ConvergenceError, TabularMDP, evaluate, solve
from klr_rl.exact.operators.bellman import bound_rounding
from klr_rl.exact.operators.compiled import CompiledOperator
from klr_rl.exact.operators.dense import DenseOperator
from klr_rl.exact.operators.stage import build_stages
from klr_rl.objective import Objective
from klr_rl.risk import tilt

seeded = settings(max_examples=40, deadline=None, derandomize=True, database=None)
seeds = st.integers(0, 1000)
sizes = st.floats(-12, 5).map(lambda power: 10**power) | st.sampled_from([0.0, np.inf])
weights = st.fixed_dictionaries({"lambda_p": sizes, "lambda_s": sizes | sizes.map(lambda x: -x)})
problems = weights | st.fixed_dictionaries({"lambda_p": sizes, "radius": sizes})


@pytest.mark.parametrize("lambda_s", [0, -math.inf, math.inf])
def test_solve_needs_few_backups_on_a_stopping_chain(monkeypatch, lambda_s):
    count, calls, original = 2000, [], CompiledOperator.backup
    monkeypatch.setattr(CompiledOperator, "backup", lambda *a: calls.append(1) or original(*a))
    stop = [(1, 0, 1e-3, True)]
    table = {s: [stop, [(1, s + 1, s == count - 1, s == count - 1)]] for s in range(count)}
    solution = solve(TabularMDP.from_table(table), gamma=1, lambda_s=lambda_s)
    assert solution.start_value == pytest.approx(1)
    assert len(calls) < count / 10


@seeded
@given(seeds, weights)
def test_compiled_operator_matches_dense_operator(random_model, seed, problem):
    model, rng = (
        random_model(seed, n_states=7, n_actions=3, n_outcomes=4),
        np.random.default_rng(seed),
    )
    baseline = rng.dirichlet(np.full(3, 0.1), size=7) + 1e-250
    (stage,) = build_stages(model, Objective(baseline=baseline, **problem))
    next_values, b = np.append(rng.normal(size=7) * 30, 0), rng.normal(size=7)
    dense, compiled = DenseOperator(model), CompiledOperator(model)
    expected, actual = dense.backup(stage, next_values), compiled.backup(stage, next_values)
    rounding = bound_rounding(model, stage, expected)
    np.testing.assert_allclose(actual.v, expected.v, rtol=0, atol=rounding)
    np.testing.assert_allclose(actual.q, expected.q, rtol=0, atol=rounding)
    np.testing.assert_allclose(actual.policy, expected.policy, atol=1e-9)
    np.testing.assert_allclose(compiled.propagate(b, b), dense.propagate(b, b), atol=1e-6)


@seeded
@given(seeds, problems)
def test_backup_is_a_monotone_contraction(random_model, seed, problem):
    model = random_model(seed)
    x, y = np.random.default_rng(seed).normal(size=(2, 3)) * 5

    def backup(v):
        return solve(model, gamma=0.9, horizon=1, terminal_reward=v, **problem).v[0]

    assert np.abs(backup(x) - backup(y)).max() <= 0.9 * np.abs(x - y).max() + 1e-12
    assert (backup(np.maximum(x, y)) >= backup(x) - 1e-12).all()


@seeded
@given(seeds, problems)
def test_solve_is_translation_equivariant_and_optimal(random_model, seed, problem):
    model = random_model(seed, p_end=0)
    best = solve(model, gamma=0.9, **problem)
    shifted = solve(model.replace(reward=model.reward + 3), gamma=0.9, **problem)
    np.testing.assert_allclose(shifted.v, best.v + 30, rtol=0, atol=2e-8)
    np.testing.assert_allclose(
        evaluate(model, best.policy, gamma=0.9, **problem).v, best.v, atol=1e-6
    )
    assert (evaluate(model, model.uniform_policy, gamma=0.9, **problem).v <= best.v + 2e-8).all()


@seeded
@given(seeds, problems)
def test_solve_ignores_risk_in_deterministic_models(random_model, seed, problem):
    model = random_model(seed, n_outcomes=1)
    risky, neutral = solve(model, **problem), solve(model, lambda_p=problem["lambda_p"])
    np.testing.assert_allclose(risky.v, neutral.v, rtol=0, atol=2e-8)
    assert risky.formulation in ("DOC", "SP-DOC")


@seeded
@given(seeds, problems, st.sampled_from([10, 0.1, 1e-4]), st.sampled_from([0, 0.2]))
def test_error_bound_covers_the_actual_error(random_model, seed, problem, tol, p_end):
    model = random_model(seed, n_states=5, p_end=p_end)
    rough, fine = (solve(model, tol=t, **problem) for t in (tol, 1e-10))
    assert rough.error_bound <= tol
    errors = np.append(rough.v - fine.v, rough.q[model.allowed] - fine.q[model.allowed])
    assert np.abs(errors).max() <= rough.error_bound + fine.error_bound


@pytest.mark.usefixtures("each_operator")
def test_solve_converges_when_the_policy_is_constant():
    model = TabularMDP.from_table({0: {0: [(1, 0, 1.0, False)]}, 1: {0: [(1, 1, 0.0, False)]}})
    solution = solve(model, gamma=0.9999)
    assert np.abs(solution.v - [1 / (1 - 0.9999), 0]).max() <= solution.error_bound < 1e-6
    with pytest.raises(ConvergenceError, match="cannot be met"):
        solve(model, tol=1e-30)


@seeded
@given(seeds, st.floats(-6, 0.5))
def test_kl_ball_matches_a_root_finder(random_model, seed, power):
    model, radius = random_model(seed, n_outcomes=4), 10**power
    solution = solve(model, horizon=1, radius=radius)
    y, p = model.reward[:4], model.probability[:4]

    def excess(b):
        return rel_entr(tilt(y, p, -b), p).sum() - radius

    worst = tilt(y, p, -np.inf if excess(1e9) < 0 else -brentq(excess, 0, 1e9, xtol=1e-14))
    assert solution.q[0, 0, 0] == pytest.approx(worst @ y, abs=1e-9)
    np.testing.assert_allclose(solution.tilted_probabilities()[:4], worst, atol=1e-7)
    np.testing.assert_allclose(tilt(y, p, solution.transition_weights[0, 0, 0]), worst, atol=1e-7)


def test_kl_ball_sums_ties_and_takes_a_radius_for_each_pair():
    outcomes = [(0.25, 0, 0.0, True), (0.25, 0, 0.0, True), (0.5, 0, 1.0, True)]
    model = TabularMDP.from_table({0: dict.fromkeys(range(4), outcomes)})
    solution = solve(model, radius=[[0, 1e-12, np.log(2) - 0.01, np.log(2)]])
    assert solution.q[0, [0, 1, 3]] == pytest.approx([0.5, 0.5 - 0.5e-12**0.5, 0], abs=1e-12)
    assert 0 < solution.q[0, 2] < 0.01
    assert solution.transition_weights[0, [0, 3]].tolist() == [0, -np.inf]
    by_step = solve(model, horizon=2, radius=[0, 1])
    assert by_step.v[:, 0].tolist() == [0.5, 0]


@pytest.mark.parametrize("horizon", [None, 4])
def test_tilted_model_attains_the_robust_value(random_model, horizon):
    model = random_model(1, n_states=5, n_outcomes=3)
    extras = {"terminal_reward": np.arange(5), "step_reward": np.ones((4, 5, 2))} if horizon else {}
    robust = solve(model, gamma=0.9, radius=0.1, horizon=horizon, **extras)
    results = evaluate(robust.tilted_model(), robust.policy.reshape(-1, 2), gamma=0.9)
    np.testing.assert_allclose(results.v, robust.v.ravel(), atol=1e-7)


PENALTY, CERTAIN_ZERO = [(1.0, -1e12)], [(1.0, 0.0)]
RARE_GAIN, RARE_LOSS = ([(1e-20, reward), (1.0, 0.0)] for reward in (1e6, -1e6))


@pytest.mark.parametrize(
    ("actions", "problem", "magnitude"),
    [
        ([[(0.5, 1e6), (0.5, -1e6)], PENALTY], {}, 1e6),
        ([RARE_LOSS, PENALTY], {}, 1e-14),
        ([RARE_LOSS, PENALTY], {"lambda_s": -1e-9}, 1e6),
        ([RARE_LOSS, PENALTY], {"lambda_s": 1e-9}, 1e-14),
        ([RARE_GAIN, PENALTY], {"lambda_s": 1e-9}, 1e6),
        ([RARE_LOSS, PENALTY], {"radius": 1e-9}, 1e6),
        ([[(1.0, 100.0)], CERTAIN_ZERO], {"lambda_p": 1, "baseline": [1e-200, 1]}, 100),
        ([[(1.0, 1e6)], [(1.0, 1.0)]], {"lambda_p": 1, "baseline": [0, 1]}, 1),
        ([[(1.0, 1e6)], CERTAIN_ZERO], {"horizon": 1, "step_reward": [[[-1e6, -1e6]]]}, 1e6),
    ],
)
def test_rounding_bound_follows_the_largest_contributing_term(actions, problem, magnitude):
    outcomes = [[(p, 0, reward, True) for p, reward in action] for action in actions]
    model = TabularMDP.from_table({0: outcomes})
    (stage,) = build_stages(model, Objective(**problem))
    backup = DenseOperator(model).backup(stage, np.zeros(2))
    assert 1 <= bound_rounding(model, stage, backup) / (np.finfo(float).eps * magnitude) <= 50
