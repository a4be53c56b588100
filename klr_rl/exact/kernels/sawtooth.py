"""The inner loop of the sawtooth upper bound on a convex function of beliefs."""

import numpy as np

from klr_rl.exact.kernels.base import Array, allocating_kernel


@allocating_kernel
def compute_sawtooth_gains(beliefs: Array, points: Array, excess: Array, gains: Array) -> None:
    """Lower each gain to c·excess[i], for the largest c with c·points[i] ≤ the belief."""
    columns, fractions = beliefs.T.copy(), np.empty(len(beliefs))
    for point in range(len(points)):
        if excess[point] < 0:
            fractions[:] = 1.0
            for state in range(points.shape[1]):
                if points[point, state] > 0:
                    inverse = 1 / max(points[point, state], 1e-300)
                    for row in range(len(fractions)):
                        fractions[row] = min(fractions[row], columns[state, row] * inverse)
            for row in range(len(fractions)):
                gains[row] = min(gains[row], fractions[row] * excess[point])
