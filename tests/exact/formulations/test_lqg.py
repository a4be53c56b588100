import numpy as np
import pytest
from scipy.linalg import solve_discrete_are

from klr_rl.exact import UnboundedError, breakdown_weight, solve_lqg

EYE = np.eye(2)


def test_solve_lqg_matches_the_riccati_solution():
    A, B = np.array([[1.0, 0.1], [0, 1.05]]), np.array([[0.0], [0.1]])
    solution = solve_lqg(A, B, EYE, 0.1, 0.01 * EYE, gamma=0.999)
    P = solve_discrete_are(0.999**0.5 * A, 0.999**0.5 * B, EYE, [[0.1]])
    np.testing.assert_allclose(solution.P, P, rtol=1e-10)
    assert solution.values([[1, 0]]) == pytest.approx([-P[0, 0] - 9.99 * np.trace(P)])


def test_breakdown_weight_matches_a_memoryless_closed_form():
    system = (0 * EYE, EYE, 2 * EYE, EYE, 0.25 * EYE)  # P = Q, so F = (1 + 0.9·λ)·I.
    assert breakdown_weight(*system, gamma=0.9) == pytest.approx(-1 / 0.9, rel=1e-6)
    with pytest.raises(UnboundedError, match="breakdown"):  # det F is positive here.
        solve_lqg(*system, gamma=0.9, lambda_s=-2)
    assert breakdown_weight(1, 1, 1, 1, 0) == -np.inf


@pytest.mark.parametrize("name", ["lambda_p", "lambda_s"])
@pytest.mark.parametrize(("limit", "near"), [(0, 1e-12), (np.inf, 1e12)])
def test_solve_lqg_is_continuous_at_limit_weights(name, limit, near):
    system = (0.9 * EYE + 0.05, EYE, EYE, EYE, np.diag([0.0, 0.1]))
    exact, close = (solve_lqg(*system, gamma=0.9, **{name: weight}) for weight in (limit, near))
    for field in "PcKS":
        np.testing.assert_allclose(getattr(exact, field), getattr(close, field), atol=1e-7)


def test_solve_lqg_rejects_invalid_problems():
    with pytest.raises(UnboundedError, match="stabilize"):
        solve_lqg(2, 0, 1, 1, 1)
    with pytest.raises(UnboundedError, match="gamma=1"):
        solve_lqg(1, 1, 1, 1, 1, gamma=1)
    with pytest.raises(ValueError, match="R must be positive definite"):
        solve_lqg(1, 1, 1, -1, 1)
    with pytest.raises(ValueError, match="radius"):
        solve_lqg(1, 1, 1, 1, 1, radius=0.1)
