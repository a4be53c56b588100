"""The linear-quadratic-Gaussian problem in closed form.

    x' = Ax + Bu + w,  w ~ N(0, W)        reward = −(xᵀQx + uᵀRu)        baseline = N(K0·x, S0)
    V(x) = −(xᵀPx + c)                    π = N(Kx, S)

Both risk operators map a quadratic to a quadratic, so one backup is a Riccati-like step, as in
linear-exponential-quadratic-Gaussian control (Jacobson, 1973).
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from klr_rl.exact.errors import ConvergenceError, UnboundedError
from klr_rl.objective import Objective
from klr_rl.utils.validation import validate_numbers

_MAX_STEPS = 200_000
_MAX_P = 1e100


class _System(NamedTuple):
    A: np.ndarray
    B: np.ndarray
    Q: np.ndarray
    R: np.ndarray
    W: np.ndarray
    K0: np.ndarray
    S0: np.ndarray


@dataclass(frozen=True, eq=False)
class LQGSolution:
    """V(x) = −(xᵀPx + c) and π = N(Kx, S). With a horizon, time is the first axis of each."""

    P: np.ndarray
    c: Any
    K: np.ndarray
    S: np.ndarray

    def values(self, states: ArrayLike) -> np.ndarray:
        """V for a batch of states (n, d): shape (n,), or (T, n) with a horizon."""
        x = np.asarray(states, dtype=float)
        return -np.einsum("ni,...ij,nj->...n", x, self.P, x) - np.asarray(self.c)[..., None]


def solve_lqg(
    A: ArrayLike,
    B: ArrayLike,
    Q: ArrayLike,
    R: ArrayLike,
    W: ArrayLike,
    K0: ArrayLike | None = None,
    S0: ArrayLike | None = None,
    **problem: Any,
) -> LQGSolution:
    """Solve to rounding, for `gamma`, `lambda_p`, `lambda_s` and `horizon`.

    The baseline is N(0, I) unless `K0` and `S0` are given.

    Raises:
        UnboundedError: The value is −inf, as it is for `lambda_s` past `breakdown_weight`.
    """
    system, objective = _validate_system(A, B, Q, R, W, K0, S0), _validate_objective(problem)
    if objective.horizon:
        return _solve_horizon(system, objective)
    step = _find_fixed_point(system, objective)
    if objective.gamma == 1 and step.c > 0:
        raise UnboundedError("the value is unbounded at gamma=1: set a horizon or gamma below 1")
    return replace(step, c=step.c and step.c / (1 - objective.gamma))


def breakdown_weight(*matrices: Any, **keywords: Any) -> float:
    """The averse `lambda_s` past which `solve_lqg` finds a value of −inf, to six digits."""

    def is_finite(weight: float) -> bool:
        try:
            solve_lqg(*matrices, **keywords | {"lambda_s": weight})
        except (UnboundedError, ConvergenceError):
            return False
        return True

    solve_lqg(*matrices, **keywords | {"lambda_s": 0.0})  # Raises if lambda_s is not the cause.
    if is_finite(-1e100):
        return -math.inf
    finite, unbounded = -100.0, 100.0  # Powers of ten.
    while unbounded - finite > 1e-7:
        middle = (finite + unbounded) / 2
        finite, unbounded = (middle, unbounded) if is_finite(-(10**middle)) else (finite, middle)
    return -(10**finite)


def _solve_horizon(system: _System, objective: Objective) -> LQGSolution:
    P, c, steps = np.zeros_like(system.Q), 0.0, []
    for t in reversed(range(objective.horizon or 0)):
        step = _back_up(system, P, objective.gamma, *objective.get_weights(t))
        P, c = step.P, objective.gamma * c + step.c
        steps.append((P, c, step.K, step.S))
    return LQGSolution(*map(np.array, zip(*reversed(steps), strict=True)))


def _find_fixed_point(system: _System, objective: Objective) -> LQGSolution:
    """P increases monotonically from 0, so it has converged when the increase is rounding."""
    P = np.zeros_like(system.Q)
    for _ in range(_MAX_STEPS):
        step = _back_up(system, P, objective.gamma, objective.lambda_p, objective.lambda_s)
        if (np.diag(step.P) <= np.diag(P) * (1 + 1e-15)).all():
            return step
        P = step.P
    raise ConvergenceError(
        f"P still grows after {_MAX_STEPS:,} steps: the value may be unbounded; lower gamma"
    )


def _back_up(
    system: _System, P: np.ndarray, gamma: float, lambda_p: float, lambda_s: float
) -> LQGSolution:
    """One step back from V' = −xᵀPx. The `c` returned is this step's term alone."""
    A, B, Q, R, W, K0, S0 = system
    F_inverse, noise_cost = _compute_gaussian_risk(W, gamma * P, lambda_s)
    Pt = gamma * P @ F_inverse
    H, G = R + B.T @ Pt @ B, B.T @ Pt @ A
    greedy = -np.linalg.solve(H, G)
    N_inverse, policy_cost = _compute_gaussian_risk(S0, H, lambda_p)
    D = K0 - greedy
    closed_loop = A + B @ greedy
    P = Q + greedy.T @ R @ greedy + closed_loop.T @ Pt @ closed_loop + D.T @ H @ N_inverse @ D
    if not np.abs(P).max() < _MAX_P:
        raise UnboundedError("the value is unbounded: the policy cannot stabilize the system")
    return LQGSolution(
        (P + P.T) / 2, noise_cost + policy_cost, greedy + N_inverse @ D, N_inverse @ S0
    )


def _compute_gaussian_risk(
    covariance: np.ndarray, curvature: np.ndarray, weight: float
) -> tuple[np.ndarray, float]:
    """F⁻¹ and logdet(F)/2λ for F = I + 2λ·covariance·curvature, with their limits in λ."""
    product = covariance @ curvature
    identity = np.eye(len(product))
    if weight == 0 or not product.any():
        return identity, float(np.trace(product))
    if weight == math.inf:  # The directions that noise reaches are chosen freely.
        if _is_definite(product):
            return 0 * identity, 0.0
        free = covariance @ np.linalg.pinv(product @ covariance) @ covariance
        return identity - free @ curvature, 0.0
    eigenvalues = np.linalg.eigvals(product).real.clip(min=0)
    if 2 * weight * eigenvalues.max() <= -1:
        raise UnboundedError(
            f"the value is unbounded: lambda_s={weight:g} is past the breakdown weight, "
            "where the noise's exponential cost has no mean"
        )
    log_det = np.log1p(2 * weight * eigenvalues).sum()
    return np.linalg.inv(identity + 2 * weight * product), float(log_det / (2 * weight))


def _is_definite(matrix: np.ndarray) -> bool:
    eigenvalues = np.linalg.eigvals(matrix).real
    return bool(eigenvalues.min() > 1e-14 * eigenvalues.max())


def _validate_objective(problem: dict[str, Any]) -> Objective:
    objective = Objective.from_keywords(**problem)
    for name in ("radius", "baseline", "terminal_reward", "step_reward"):
        if getattr(objective, name) is not None:
            raise ValueError(f"the LQG closed form does not take {name}")
    return objective


def _validate_system(*values: ArrayLike | None) -> _System:
    matrices = {
        name: np.atleast_2d(validate_numbers(name, value))
        for name, value in zip(_System._fields, values, strict=True)
        if value is not None
    }
    n, m = len(matrices["A"]), matrices["B"].shape[1]
    matrices = {"K0": np.zeros((m, n)), "S0": np.eye(m)} | matrices
    shapes = {"B": (n, m), "R": (m, m), "K0": (m, n), "S0": (m, m)}
    for name, matrix in matrices.items():
        shape = shapes.get(name, (n, n))
        if matrix.shape != shape or not np.isfinite(matrix).all():
            raise ValueError(f"{name} must be a finite matrix of shape {shape}, not {matrix.shape}")
    for name in ("Q", "R", "W", "S0"):
        matrix, size = matrices[name], np.abs(matrices[name]).max()
        if np.abs(matrix - matrix.T).max() > 1e-6 * size:
            raise ValueError(f"{name} must be symmetric")
        if name in ("R", "S0") and not _is_definite(matrix):
            raise ValueError(f"{name} must be positive definite")
        if np.linalg.eigvalsh(matrix).min() < -1e-10 * size:
            raise ValueError(f"{name} must be positive semidefinite")
    return _System(**matrices)
