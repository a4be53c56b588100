"""Each ambiguity set against SciPy's optimizers."""

import numpy as np
import pytest
from scipy.optimize import linprog, minimize_scalar

from klr_rl.exact import TabularMDP, evaluate, solve

KINDS = ["chi2", "tv", "cvar"]


def minimize_with_scipy(kind, y, p, radius):
    n, identity = len(y), np.eye(len(y))
    if kind == "chi2":  # The dual, which is concave in its one variable.

        def get_loss(t):
            return np.sqrt((1 + radius) * p @ np.maximum(t - y, 0) ** 2) - t

        bounds = y.min() - 1, y.max() + 1e3
        return max(-minimize_scalar(get_loss, bounds=bounds, options={"xatol": 1e-12}).fun, y.min())
    if kind == "cvar":
        bounds = [(0, x / max(1 - radius, 1e-9)) for x in p]
        return linprog(y, A_eq=np.ones((1, n)), b_eq=[1], bounds=bounds).fun
    halves = np.repeat([0, 0.5], n)  # Over q, and |q − p|.
    rows = np.vstack([np.block([[identity, -identity], [-identity, -identity]]), halves])
    return linprog(np.append(y, 0 * y), rows, [*p, *-p, radius], [1 - 2 * halves], [1]).fun


@pytest.mark.parametrize("radius", [1e-4, 0.1, 0.7, 1, 30])
@pytest.mark.parametrize("kind", KINDS)
def test_worst_case_matches_scipy_and_lies_in_the_set(kind, radius):
    rng = np.random.default_rng(0)
    rows = [
        (rng.normal(size=n).round(digits), rng.dirichlet(np.ones(n)))
        for n in (1, 2, 5, 40)
        for digits in (0, 9)  # With ties, and without.
    ]
    table = [[(x, 0, r, True) for r, x in zip(*row, strict=True)] for row in rows]
    model = TabularMDP.from_table({0: dict(enumerate(table))})
    solution = solve(model, radius=radius, ambiguity=kind)
    worst_case = np.split(solution.tilted_probabilities(), model.pair_offsets[1:-1])
    for (y, p), value, q in zip(rows, solution.q[0], worst_case, strict=True):
        assert value == pytest.approx(minimize_with_scipy(kind, y, p, radius), abs=1e-7)
        assert (q @ y, q.sum(), min(q.min(), 0)) == pytest.approx((value, 1, 0), abs=1e-9)
        distances = {"chi2": ((q - p) ** 2 / p).sum(), "tv": abs(q - p).sum() / 2}
        assert distances.get(kind, 1 - 1 / (q / p).max()) <= radius + 1e-9


@pytest.mark.parametrize("problem", [{"gamma": 0.9}, {"gamma": 1}, {"lambda_p": 2, "gamma": 0.9}])
@pytest.mark.parametrize("kind", KINDS)
def test_robust_value_is_the_neutral_value_of_the_worst_dynamics(random_model, kind, problem):
    model = random_model(3, n_states=5, n_outcomes=4, p_end=0.6)
    model = model.replace(reward=-abs(model.reward))
    robust = solve(model, radius=0.1, ambiguity=kind, **problem)
    assert evaluate(robust.tilted_model(), robust.policy, **problem).v == pytest.approx(robust.v)
    assert solve(model, radius=0, ambiguity=kind, **problem).v == pytest.approx(
        solve(model, **problem).v
    )


def test_ambiguity_needs_a_known_name_and_a_radius(random_model):
    with pytest.raises(ValueError, match=r"ambiguity .* radius"):
        solve(random_model(), ambiguity="tv")
    with pytest.raises(ValueError, match="did you mean 'chi2'"):
        solve(random_model(), ambiguity="chi", radius=0.1)
