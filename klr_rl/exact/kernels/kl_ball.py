"""The worst case over a KL ball, the ambiguity set of Iyengar (2005), for one pair.

    min { E_q y : KL(q‖p) ≤ η } = sup_{b>0} risk(y; p, −b) − η/b,      q = tilt(y; p, −b)

KL(q‖p) rises with b, and the best b is where it meets η. The dual is stationary there, so an error
in b is of second order in the value. Once η admits the worst outcome alone, that is the minimum.
"""

import math

import numpy as np

from klr_rl.exact.kernels.base import (
    Array,
    compute_exp_and_expm1,
    compute_log_total,
    inline,
    kernel,
    uint64,
)
from klr_rl.exact.tolerances import EPSILON

_NO_RADIUS = 1e-40  # Moves the mean by less than rounding does.
_GROWTH = 50.0  # The most that b changes in one step, as a factor.
_SERIES_LIMIT = 1e-4  # A last step this small is taken by Taylor series, and q lags behind it.


@kernel
def minimize_over_kl_ball(
    y: Array, p: Array, radius: float, guess: float, q: Array
) -> tuple[float, float]:
    """Fill in q; return its mean and the weight −b. `guess` is the last weight. Overwrites y."""
    n = uint64(len(y))
    low, high, mean, at_low = np.inf, -np.inf, 0.0, 0.0
    for i in range(n):
        low, high = y[i] if y[i] < low else low, y[i] if y[i] > high else high
    for i in range(n):
        mean, at_low = mean + p[i] * (y[i] - low), at_low + p[i] * (y[i] == low)
        q[i] = p[i]
    if radius < _NO_RADIUS:
        return low + mean, 0.0
    y_range = high - low
    if y_range < 1e-280:
        return low, -np.inf
    if radius >= 1 - at_low and radius >= -math.log(at_low):  # The first test avoids most logs.
        for i in range(n):
            q[i] = p[i] * (y[i] == low) / at_low
        return low, -np.inf

    variance = 0.0
    for i in range(n):
        y[i] = (y[i] - low) / y_range
        variance += p[i] * (y[i] - mean / y_range) ** 2
    b, quadratic = -guess * y_range, math.sqrt(2 * radius / max(variance, 1e-8))
    b = b if quadratic / 2 < b < 4 * quadratic else quadratic
    b, value = _maximize_dual(y, p, radius, b, q)
    return low + y_range * value, -b / y_range


@inline
def _maximize_dual(y: Array, p: Array, radius: float, b: float, q: Array) -> tuple[float, float]:
    """b and the dual's value for y in [0, 1], by Halley's method on √KL inside a bracket."""
    below, above, t, gain = 0.0, np.inf, 0.0, 0.0
    for _ in range(500):
        total, excess, first, second, third = 0.0, 0.0, 0.0, 0.0, 0.0
        for i in range(uint64(len(y))):
            z = b * y[i]
            factor, change = compute_exp_and_expm1(-z)
            q[i] = p[i] * factor
            total, excess = total + q[i], excess + p[i] * change
            first, second = first + q[i] * z, second + q[i] * z * z
            third += q[i] * z * z * z
        log_total, first, second = compute_log_total(total, excess), first / total, second / total
        divergence = max(-first - log_total, 1e-300)
        variance = max(second - first * first, 1e-300)
        residual = divergence - radius
        if abs(residual) <= 1e-9 * min(radius, variance) + 8 * EPSILON * abs(log_total):
            break
        # KL at b·(1 + t) is about divergence + variance·t + curvature·t²/2.
        curvature = variance - (third / total - first * (3 * variance + first * first))
        if abs(residual) * (1 + b) <= _SERIES_LIMIT * variance:
            t = -residual / (variance - residual * curvature / (2 * variance))
            gain = t * t * (variance / 2 + t * (curvature - variance) / 3)
            break
        below, above = (b, above) if residual < 0 else (below, b)
        step = 2 * (math.sqrt(radius * divergence) - divergence) / variance
        correction = step * (curvature / variance - variance / (2 * divergence)) / 2
        step /= 1 + correction if abs(correction) < 0.5 else 1.0
        b *= min(max(1 + step, 1 / _GROWTH), _GROWTH)
        if not below < b < above:
            b = math.sqrt(below) * math.sqrt(above) if above < np.inf else 2 * below
    for i in range(uint64(len(y))):
        q[i] /= total
    return b * (1 + t), (gain - log_total - radius) / b
