"""One step of the entropic backup, and of two upper bounds on it at other weights."""

import numpy as np

from klr_rl.exact.kernels.backup import Scratch, tilt_rows
from klr_rl.exact.kernels.base import Array, Outcomes, kernel, uint64


@kernel
def back_up_entropic_bounds(
    model: Outcomes,
    values: Array,
    weights: tuple[float, float, float, float],
    per_pair: tuple[Array, Array, Array],
    best_pairs: Array,
    scratch: Scratch,
) -> float:
    """Back up the rows of `values` (3, S + 1) in place, and return the first one's largest size.

    The first row takes risk(y; p, λ) = E_τ[y] + KL(τ‖p)/|λ|. The others keep that τ, and multiply
    its KL term by a ratio. `weights` are γ, λ and the two ratios. `per_pair` holds the prior, the
    step rewards or nothing, and a buffer (3, P).
    """
    (gamma, weight, first_ratio, second_ratio), (prior, step_reward, q) = weights, per_pair
    y, largest = scratch.y[: len(model.reward)], 0.0
    for i in range(uint64(len(y))):
        y[i] = model.reward[i] + gamma * values[0, model.successor[i]]
    tilt_rows(y, model.probability, model.offsets, weight, q[0], scratch.mass, scratch)
    for pair in range(len(prior)):
        penalty, first, second = np.float64(q[0, pair]), 0.0, 0.0
        for i in range(model.offsets[pair], model.offsets[pair + 1]):
            mass, target = scratch.mass[i], model.successor[i]
            penalty -= mass * y[i]
            first += mass * (model.reward[i] + gamma * values[1, target])
            second += mass * (model.reward[i] + gamma * values[2, target])
        q[1, pair], q[2, pair] = first + first_ratio * penalty, second + second_ratio * penalty
    for state in range(len(best_pairs)):
        for row in range(2, -1, -1):  # The first row comes last, and decides `best_pairs`.
            values[row, state] = -np.inf
            for pair in range(model.state_offsets[state], model.state_offsets[state + 1]):
                value = q[row, pair] + (step_reward[pair] if len(step_reward) else 0.0)
                if prior[pair] > 0 and value > values[row, state]:
                    values[row, state], best_pairs[state] = value, pair
        largest = max(largest, abs(values[0, state]))
    return largest
