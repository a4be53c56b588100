"""Sweeps over the linear system (I − βJ)·x = b, and the vector arithmetic between them."""

from typing import Any

import numpy as np

from klr_rl.exact.kernels.base import (
    Array,
    Jacobian,
    Outcomes,
    inline,
    kernel,
    reassociating_kernel,
    uint64,
)
from klr_rl.exact.tolerances import REGULARIZED_DIAGONAL


@kernel
def sweep_jacobi(
    states: tuple[int, int], J: Jacobian, beta: float, b: Array, x: Array, out: Array
) -> tuple[float, float]:
    """out = b + βJ·x on a block of states. Returns the range of out − x."""
    low, high = np.inf, -np.inf
    for state in range(uint64(states[0]), uint64(states[1])):
        total = J.diagonal[state] * x[state]
        for i in range(J.first[state], J.last[state]):
            total += J.data[i] * x[J.column[i]]
        out[state] = b[state] + beta * total
        change = out[state] - x[state]
        low, high = change if change < low else low, change if change > high else high
    return low, high


@kernel
def sweep_gauss_seidel(
    states: tuple[int, int], J: Jacobian, beta: float, b: Array, x: Array, out: Array
) -> float:
    """From x, sweep a block upwards and downwards in `out`. Returns the squared length of out − x.

    The two sweeps advance together, since each alone stalls on its previous result.
    Other blocks are read from x, so the result never depends on how threads interleave.
    An empty `b` means zeros.
    """
    first, count = uint64(states[0]), uint64(states[1] - states[0])
    for state in range(first, first + count):
        out[state] = x[state]
    for k in range(count):
        _relax_state(first + k, first, count, J, beta, b, x, out)
        _relax_state(first + count - k - uint64(1), first, count, J, beta, b, x, out)
    return _compute_squared_distance(out[first : first + count], x[first : first + count])


@inline
def _relax_state(
    state: int, first: int, count: int, J: Jacobian, beta: float, b: Array, x: Array, out: Array
) -> None:
    scale, total = 1 / (REGULARIZED_DIAGONAL - beta * J.diagonal[state]), 0.0
    for i in range(J.first[state], J.last[state]):
        target = uint64(J.column[i])
        total += J.data[i] * (out[target] if target - first < count else x[target])
    out[state] = (b[state] * scale if len(b) else 0.0) + beta * scale * total


@reassociating_kernel
def _compute_squared_distance(x: Array, y: Array) -> float:
    total = 0.0
    for i in range(uint64(len(x))):
        total += (x[i] - y[i]) ** 2
    return total


@kernel
def sweep_greedy(
    states: tuple[int, int],
    model: Outcomes,
    prior: Array,
    weights: tuple[float, float],
    shift: Array,
    next_values: Array,
    out: Array,
    upwards: bool,
) -> None:
    """One Gauss-Seidel sweep of out = shift + γ·max Q, with `next_values` and `out` as in a backup.

    `weights` is γ and the sign of `lambda_s`, which must be 0 or infinite.
    """
    gamma, sign = weights
    first, count, one = uint64(states[0]), uint64(states[1] - states[0]), uint64(1)
    for k in range(count):
        state, best = first + k if upwards else first + count - k - one, -np.inf
        for pair in range(model.state_offsets[state], model.state_offsets[state + one]):
            q = -sign * np.inf if sign else 0.0
            for i in range(model.offsets[pair], model.offsets[pair + one]):
                target = uint64(model.successor[i])
                next_value = out[target] if target - first < count else next_values[target]
                y = model.reward[i] + next_value
                q = sign * max(sign * q, sign * y) if sign else q + model.probability[i] * y
            q = q if prior[pair] > 0 else -np.inf
            best = q if q > best else best
        out[state] = shift[state] + gamma * best


@kernel
def compute_bandwidths(J: Jacobian) -> tuple[int, int]:
    """The lower and upper bandwidths of J."""
    below, above = 0, 0
    for state in range(len(J.diagonal)):
        for i in range(J.first[state], J.last[state]):
            move: Any = np.int64(J.column[i]) - state
            below, above = max(below, -move), max(above, move)
    return below, above


@kernel
def solve_banded(J: Jacobian, beta: float, b: Array, x: Array, factor: Array, row: Array) -> None:
    """Gaussian elimination within the band. A dominant diagonal makes pivoting unnecessary.

    `factor` (S, above) receives the upper triangle, and `row` is one row of the band.
    """
    n, above = uint64(len(b)), uint64(factor.shape[1])
    one = uint64(1)
    below = uint64(len(row)) - above - one
    for state in range(n):
        for k in range(uint64(len(row))):
            row[k] = 0.0
        row[below], right = REGULARIZED_DIAGONAL - beta * J.diagonal[state], b[state]
        for i in range(J.first[state], J.last[state]):
            row[J.column[i] + below - state] -= beta * J.data[i]
        for k in range(below - min(below, state), below):
            pivot, multiple = state + k - below, row[k]
            if multiple != 0:
                right -= multiple * x[pivot]
                for j in range(above):
                    row[k + one + j] -= multiple * factor[pivot, j]
        scale = 1 / max(row[below], REGULARIZED_DIAGONAL - 1)
        x[state] = right * scale
        for j in range(above):
            factor[state, j] = row[below + one + j] * scale
    for k in range(n):
        state, total = n - one - k, 0.0
        for j in range(min(above, k)):
            total += factor[state, j] * x[state + one + j]
        x[state] -= total


@reassociating_kernel
def dot(x: Array, y: Array) -> float:
    """x·y. BLAS would wake threads of its own, which then compete with the sweeps."""
    total = 0.0
    for i in range(uint64(len(x))):
        total += x[i] * y[i]
    return total


@kernel
def axpy(out: Array, x: Array, scale: float, y: Array) -> None:
    """out = x + scale·y, with no temporary."""
    for i in range(uint64(len(out))):
        out[i] = x[i] + scale * y[i]
