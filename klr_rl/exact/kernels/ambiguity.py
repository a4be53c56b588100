"""The worst case over each kind of ambiguity set, for one pair: min E_q[y] over q near p.

Each inner solver fills in q, may overwrite y, and returns the minimum and a guess for its next
call. No set reaches outside the support of p. See Ben-Tal et al. (2013), Robust Solutions of
Optimization Problems Affected by Uncertain Probabilities.
"""

import math

import numpy as np

from klr_rl.exact.kernels.base import Array, inline, kernel, uint64
from klr_rl.exact.kernels.kl_ball import minimize_over_kl_ball
from klr_rl.objective import AMBIGUITY_SETS

_KL, _CHI2, _TV = map(list(AMBIGUITY_SETS).index, ("kl", "chi2", "tv"))


@kernel
def minimize_rows(
    kind: int, y: Array, p: Array, starts: Array, radius: Array, results: tuple[Array, Array, Array]
) -> None:
    """`kind` is an index into `AMBIGUITY_SETS`. `results` are the minima, the guesses and q."""
    minima, guesses, q = results
    for pair in range(len(minima)):
        row = slice(starts[pair] - starts[0], starts[pair + 1] - starts[0])
        size, guess = radius[pair], guesses[pair]
        if kind == _KL:
            minima[pair], guess = minimize_over_kl_ball(y[row], p[row], size, guess, q[row])
        elif kind == _CHI2:
            minima[pair] = _minimize_over_chi2_ball(y[row], p[row], size, q[row])
        else:
            minima[pair], guess = _drop_best_mass(y[row], p[row], size, kind == _TV, guess, q[row])
        guesses[pair] = guess


@inline
def _minimize_over_chi2_ball(y: Array, p: Array, radius: float, q: Array) -> float:
    """q ∝ p·max(t − y, 0). Solving for t without the maximum overestimates it, so the outcomes
    above that estimate are dropped until none is left (Michelot, 1986)."""
    n, low, high, at_low = uint64(len(y)), np.inf, -np.inf, 0.0
    for i in range(n):
        low, high = y[i] if y[i] < low else low, y[i] if y[i] > high else high
    scale = 1 / max(high - low, 1e-280)
    for i in range(n):
        y[i] = (y[i] - low) * scale
        at_low += p[i] * (y[i] == 0)
    threshold = 2.0
    while at_low * (1 + radius) < 1:
        mass, dropped, mean, variance, top = 0.0, 0.0, 0.0, 0.0, 0.0
        for i in range(n):
            q[i] = p[i] * (y[i] < threshold)
            mass, dropped, mean = mass + q[i], dropped + (p[i] - q[i]), mean + q[i] * y[i]
            top = max(top, y[i] * (y[i] < threshold))
        mean /= mass
        for i in range(n):
            variance += q[i] * (y[i] - mean) ** 2
        if not variance > 0:
            break
        slope = math.sqrt(max(radius * mass - dropped, 0.0) * mass) / math.sqrt(variance)
        if slope * (top - mean) <= 1:
            for i in range(n):
                q[i] *= (1 - slope * (y[i] - mean)) / mass
            return low + (mean - slope * variance / mass) / scale
        threshold = max(min(mean + 1 / slope, top), 1e-300)
    for i in range(n):
        q[i] = p[i] * (y[i] == 0) / at_low
    return low


@inline
def _drop_best_mass(
    y: Array, p: Array, radius: float, moves_to_worst: bool, guess: float, q: Array
) -> tuple[float, float]:
    """Take the mass `radius` from the best outcomes. Total variation moves it to the worst one,
    and CVaR spreads it over the rest. The guess is the index of the outcome at the quantile."""
    n, kept = uint64(len(y)), max(1 - radius, 1e-300)
    index, below, above = uint64(guess), -np.inf, np.inf
    while True:  # Quickselect, with a bracket in place of reordering.
        pivot, lower, equal, count = y[index], 0.0, 0.0, uint64(0)
        for i in range(n):
            lower, equal = lower + p[i] * (y[i] < pivot), equal + p[i] * (y[i] == pivot)
        if lower < kept <= lower + equal:
            break
        below, above = (pivot, above) if lower < kept else (below, pivot)
        for i in range(n):
            count += uint64((below < y[i]) & (y[i] < above))
        if not count:  # Rounding has left the sums short of `kept`.
            break
        skipped = count >> uint64(1)
        for index in range(n):
            if below < y[index] < above:
                if not skipped:
                    break
                skipped -= uint64(1)
    fraction = min(max(kept - lower, 0.0) / equal, 1.0)
    scale, value, worst = 1.0 if moves_to_worst else 1 / (lower + fraction * equal), 0.0, uint64(0)
    for i in range(n):
        q[i] = scale * p[i] * ((y[i] < pivot) + fraction * (y[i] == pivot))
        value, worst = value + q[i] * y[i], i if y[i] < y[worst] else worst
    if moves_to_worst:
        q[worst] += 1 - kept
        value += (1 - kept) * y[worst]
    return value, float(index)
