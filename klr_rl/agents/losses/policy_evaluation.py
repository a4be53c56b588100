"""A policy's value from logged transitions, with a confidence interval.

Q is the agent's own plus a linear correction, which solves E[φ·(exp(λδ) − 1)/λ] = 0. At λ = 0 that
is LSTD-Q (Lagoudakis and Parr, 2003). The interval is from that equation's sandwich variance, since
its terms are martingale differences. It covers sampling noise, but not what φ cannot fit.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import solve
from scipy.sparse.linalg import spsolve

from klr_rl.agents.losses.critic import compute_linex_residual

_RIDGE, _MAX_ITERATIONS, _MAX_EXPONENT_STEP = 1e-7, 40, 3.0
_NORMAL_QUANTILE = 1.959964


class Interval(NamedTuple):
    estimate: float
    low: float
    high: float


def estimate_value(
    features: Any,
    next_features: Any,
    td_errors: np.ndarray,
    start_features: Any,
    start_values: np.ndarray,
    weight: float,
    q_table: np.ndarray | None = None,
) -> Interval:
    """The mean over the starts of the nested risk, with a 95% interval.

    Args:
        features: φ at each logged pair, (n, k), dense or sparse.
        next_features: γ·(1 − terminated)·φ at s' and the policy's action there.
        td_errors: δ with no correction.
        start_features: φ at each episode's start and the policy's action there.
        start_values: Q there with no correction.
        weight: λ.
        q_table: If φ is one-hot in the pair, Q with no correction, (states, actions).
    """
    differences, (count, size) = features - next_features, features.shape
    is_sparse, correction = sparse.issparse(features), np.zeros(size)
    solve_system: Any = spsolve if is_sparse else solve
    ridge = _RIDGE * count * (sparse.eye_array(size, format="csc") if is_sparse else np.eye(size))
    max_exponent = math.log(count) + 1
    for _ in range(_MAX_ITERATIONS):
        errors = td_errors - differences @ correction
        residuals = compute_linex_residual(errors, weight, max_exponent)
        mass = np.exp((weight * errors).clip(-_MAX_EXPONENT_STEP, max_exponent))
        jacobian = (features * mass[:, None]).T @ differences + ridge
        step = solve_system(jacobian, features.T @ residuals - ridge @ correction)
        largest = abs(weight) * abs(differences @ step).max()
        correction += step / max(largest / _MAX_EXPONENT_STEP, 1)
        if largest < 1e-2:
            break
    residuals = compute_linex_residual(td_errors - differences @ correction, weight, max_exponent)
    values = start_values + start_features @ correction
    sensitivity = solve_system(jacobian.T, start_features.mean(axis=0))
    variance = np.square(features @ sensitivity * residuals).sum() + values.var() / len(values)
    mean, radius = float(values.mean()), _NORMAL_QUANTILE * math.sqrt(variance)
    bias = 0.0
    if q_table is not None:
        counts = features.sum(axis=0)
        variances = features.T @ residuals**2 / np.maximum(counts, 1) ** 2
        q = np.where(counts > 0, q_table.ravel() + correction, np.nan)
        tables = (x.reshape(q_table.shape) for x in (q, variances, sensitivity * counts))
        bias = estimate_selection_bias(*tables)
    return Interval(mean, mean - bias - radius, mean + radius)


def estimate_selection_bias(q: np.ndarray, variances: np.ndarray, occupancy: np.ndarray) -> float:
    """How far a policy's value is overrated by the log that it was selected on.

    Of two estimates whose difference has the mean g and the standard deviation s, the larger has
    the mean error s·N(g/s; 0, 1), by Stein's lemma. All arrays are (states, actions).

    Args:
        q: NaN for a pair that the log lacks.
        variances: Of the estimates `q`.
        occupancy: The policy's discounted visits.
    """
    rows, selected = np.arange(len(q))[:, None], occupancy.argmax(axis=1)[:, None]
    std = np.sqrt(variances + variances[rows, selected]) + 1e-150
    errors = std * np.exp(-0.5 * ((q - q[rows, selected]) / std).clip(-40, 40) ** 2)
    errors[rows, selected] = 0.0
    return float(np.nansum(errors * occupancy[rows, selected])) / math.sqrt(2 * math.pi)
