"""The compiled Bellman backup, which restates `klr_rl.risk` for rows of unequal length.

States are taken a tile at a time, so that each pass is one long loop over data in the cache.
"""

from typing import NamedTuple

import numpy as np

from klr_rl.exact.kernels.ambiguity import minimize_rows
from klr_rl.exact.kernels.base import (
    Array,
    Jacobian,
    Outcomes,
    compute_exp_and_expm1,
    compute_log_total,
    inline,
    kernel,
    uint64,
)
from klr_rl.exact.tolerances import TIE_RTOL

_TILE_OUTCOMES, _TILE_STATES = 1024, 192
_MERGE_SLOTS = 256
_NEUTRAL = 1e-150  # A weight below this is 0 to machine precision.
_NEGLIGIBLE = 1e-16  # An action this unlikely is left out of the Jacobian, though not of the value.
_ONE = uint64(1)


class Scratch(NamedTuple):
    """One thread's buffers for one tile."""

    y: Array  # For each outcome.
    mass: Array  # τ*
    gap: Array
    total: Array  # For each row.
    row_excess: Array
    taken: Array  # The actions of one state that the policy takes.
    slots: Array  # A hash from successors to their index in a row of J, to merge repeats.


def make_scratch(widest_state: int) -> Scratch:
    """Buffers for one tile, given a bound on the outcomes that one state has."""
    size = max(widest_state, _TILE_OUTCOMES) + 16  # Keeps two threads off the same cache line.
    indices = np.empty(size, np.uint64), np.zeros(_MERGE_SLOTS, np.uint64)
    return Scratch._make([*np.empty((5, size)), *indices])


@kernel
def back_up(
    states: tuple[int, int],
    scratch: Scratch,
    model: Outcomes,
    next_values: Array,
    weights: tuple[float, float, float, int],
    per_pair: tuple[Array, Array, Array],
    results: tuple[Array, Array, Array, Array],
    jacobian: Jacobian,
) -> None:
    """Back up a block of states. Arrays over pairs are flat, and empty if they are not in use."""
    gamma, lambda_p, lambda_s, ambiguity = weights
    prior, radius, step_reward = per_pair
    v, q, policy, dual_weights = results
    is_neutral = abs(lambda_s) < _NEUTRAL and not len(radius)
    state_offsets, last = model.state_offsets, states[0]
    filled = model.offsets[state_offsets[last]]
    while last < states[1]:
        first, last = last, min(last + _TILE_STATES, states[1])
        limit = model.offsets[state_offsets[first]] + uint64(_TILE_OUTCOMES)
        while last > first + 1 and model.offsets[state_offsets[last]] > limit:
            last = (first + last) // 2
        rows = state_offsets[first : last + 1]
        pairs = slice(rows[0], rows[-1])
        starts = model.offsets[pairs.start : pairs.stop + 1]
        if is_neutral:
            _compute_means(model, starts, next_values, q[pairs])
        else:
            y, p = _gather_targets(model, starts, next_values, scratch.y)
            if len(radius):  # Both leave τ* in `scratch.mass`.
                outputs = q[pairs], dual_weights[pairs], scratch.mass
                minimize_rows(ambiguity, y, p, starts, radius[pairs], outputs)
            else:
                tilt_rows(y, p, starts, lambda_s, q[pairs], scratch.mass, scratch)
        for i in range(len(step_reward[pairs])):
            q[pairs.start + i] += step_reward[pairs.start + i]
        pi = policy[pairs]
        _compute_policy(q[pairs], prior[pairs], rows, lambda_p, v[first:last], pi, scratch)
        if len(jacobian.diagonal):
            successor = model.successor[starts[0] :]
            tau = model.probability[starts[0] :] if is_neutral else scratch.mass
            filled = _linearize(
                first, rows, starts, successor, gamma, pi, tau, jacobian, scratch, filled
            )


@inline
def _compute_means(model: Outcomes, starts: Array, next_values: Array, q: Array) -> None:
    """Q for a tile under the model's own dynamics."""
    for pair in range(uint64(len(q))):
        mean = 0.0
        for i in range(starts[pair], starts[pair + _ONE]):
            mean += model.probability[i] * (model.reward[i] + next_values[model.successor[i]])
        q[pair] = mean


@inline
def _gather_targets(
    model: Outcomes, starts: Array, next_values: Array, buffer: Array
) -> tuple[Array, Array]:
    """y and p for a tile's outcomes."""
    span = slice(starts[0], starts[-1])
    p, reward, successor = model.probability[span], model.reward[span], model.successor[span]
    y = buffer[: len(p)]
    for i in range(uint64(len(p))):
        y[i] = reward[i] + next_values[successor[i]]
    return y, p


@inline
def _compute_policy(
    q: Array, prior: Array, starts: Array, weight: float, v: Array, pi: Array, scratch: Scratch
) -> None:
    """V and π* for a tile."""
    if abs(weight) >= _NEUTRAL:
        tilt_rows(q, prior, starts, weight, v, pi, scratch)
        return
    for row in range(uint64(len(v))):
        v[row] = 0.0
        for i in range(starts[row] - starts[0], starts[row + _ONE] - starts[0]):
            pi[i] = prior[i]
            v[row] += prior[i] * q[i] if prior[i] > 0 else 0.0


@kernel
def tilt_rows(
    x: Array, p: Array, starts: Array, weight: float, value: Array, tilt: Array, scratch: Scratch
) -> None:
    """The risk of each row in `value`, and its tilt in `tilt`, for a weight other than 0."""
    base, n_rows, n = starts[0], uint64(len(value)), uint64(len(x))
    sign, strength = np.sign(weight), abs(weight)
    gap, total, row_excess = scratch.gap, scratch.total, scratch.row_excess
    for i in range(n):
        signed = sign * x[i]
        gap[i] = signed if p[i] > 0 else -np.inf
    for row in range(n_rows):
        first, last, best = starts[row] - base, starts[row + _ONE] - base, -np.inf
        for i in range(first, last):
            best = gap[i] if gap[i] > best else best
        value[row] = sign * best
        best -= TIE_RTOL * abs(best) if strength == np.inf else 0.0
        for i in range(first, last):
            gap[i] -= best
    if strength == np.inf:
        for i in range(n):
            tilt[i], gap[i] = p[i] * (gap[i] >= 0), 0.0
    else:
        for i in range(n):
            factor, excess = compute_exp_and_expm1(strength * gap[i])
            tilt[i], gap[i] = p[i] * factor, p[i] * excess
    for row in range(n_rows):
        first, last, mass, excess = starts[row] - base, starts[row + _ONE] - base, 0.0, 0.0
        for i in range(first, last):
            mass, excess = mass + tilt[i], excess + gap[i]
        total[row], row_excess[row] = mass, excess
        scale = 2.0**-64 / mass  # The inverse of a subnormal mass would overflow.
        for i in range(first, last):
            tilt[i] = (tilt[i] * 2.0**64) * scale
    if strength < np.inf:
        for row in range(n_rows):
            value[row] += compute_log_total(total[row], row_excess[row]) / weight


@kernel
def _linearize(
    first_state: int,
    rows: Array,
    starts: Array,
    successor: Array,
    gamma: float,
    pi: Array,
    tau: Array,
    J: Jacobian,
    scratch: Scratch,
    filled: int,
) -> int:
    """Write a tile's rows of J from index `filled` on, and return the next free index."""
    base, terminal, first_pair = starts[0], uint64(len(J.diagonal)), rows[0]
    taken, slots, column, data = scratch.taken, scratch.slots, J.column, J.data
    for row in range(uint64(len(rows) - 1)):
        state, start, diagonal, n_taken = uint64(first_state) + row, filled, 0.0, uint64(0)
        for pair in range(rows[row] - first_pair, rows[row + _ONE] - first_pair):
            taken[n_taken] = pair
            n_taken += uint64(pi[pair] > _NEGLIGIBLE)
        for k in range(n_taken):
            pair = taken[k]
            discounted_pi = gamma * pi[pair]
            for i in range(starts[pair] - base, starts[pair + _ONE] - base):
                target, entry = uint64(successor[i]), discounted_pi * tau[i]
                if target == state:
                    diagonal += entry
                elif target != terminal:
                    index = filled
                    if n_taken > _ONE:  # Several actions often share their successors.
                        slot = (target ^ (target >> uint64(8))) % uint64(_MERGE_SLOTS)
                        if slots[slot] - start < filled - start and column[slots[slot]] == target:
                            index = slots[slot]
                            entry += data[index]
                        slots[slot] = index
                    column[index], data[index] = target, entry
                    diagonal += entry - np.float32(entry)
                    filled += uint64(index == filled)
        J.first[state], J.last[state], J.diagonal[state] = start, filled, diagonal
    return filled
