"""The kernels' compiler options and array types, and vectorizable exp and log.

numba calls the C library's exp and log one number at a time, which takes most of a risk backup.
Written out as arithmetic, they compile to vector instructions and keep full precision.

Each kernel releases the GIL and works on one block of states, so that threads can divide a sweep.
Indices are unsigned, which removes numba's test for a negative one at each access.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import njit

Array = np.ndarray
uint64: Any = np.uint64

# Reference counting is off unless a kernel allocates. Sums keep their order, as the bounds assume.
_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    "_nrt": False,
    "fastmath": {"nsz", "contract"},
}


def _make_decorator(**overrides: Any) -> Any:
    def compile_kernel(function: Callable[..., Any]) -> Any:
        try:
            return njit(cache=True, **_OPTIONS | overrides)(function)
        except RuntimeError:  # No cache directory is writable, so each process compiles.
            return njit(**_OPTIONS | overrides)(function)

    return compile_kernel


kernel = _make_decorator()
reassociating_kernel = _make_decorator(fastmath={"reassoc", "nsz"})  # For sums outside the bounds.
allocating_kernel = _make_decorator(_nrt=True)
inline = njit(forceinline=True, **_OPTIONS)

_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10  # k·high is exact.
_ROUNDER = 1.5 * 2.0**52  # Adding this leaves the nearest integer in a float's lowest bits.
_ROUNDER_BITS = int(np.float64(_ROUNDER).view(np.int64))
_ROOT_HALF_BITS = int(np.float64(0.5**0.5).view(np.int64))
_EXP_SERIES = tuple(1 / math.factorial(n) for n in range(2, 14))
_ATANH_SERIES = tuple(1 / n for n in range(1, 24, 2))


class Outcomes(NamedTuple):
    """The arrays of a `TabularMDP`."""

    state_offsets: Array
    offsets: Array  # Of the allowed pairs.
    successor: Array
    probability: Array
    reward: Array


class Jacobian(NamedTuple):
    """J by rows: `diagonal` is the diagonal, and the rest of row s lies at `first[s]:last[s]`.

    `data` is float32. What it rounds away goes to `diagonal`, so that each row's sum is kept: near
    γ = 1 a step depends on that sum far more than on any one entry.
    """

    first: Array
    last: Array
    column: Array
    data: Array
    diagonal: Array


@inline
def _evaluate_polynomial(c: tuple[float, ...], x: float) -> float:
    """c[0] + c[1]·x + … + c[11]·x¹¹, by Estrin's scheme, whose terms evaluate in parallel."""
    x2 = x * x
    low = (c[0] + c[1] * x) + x2 * (c[2] + c[3] * x)
    middle = (c[4] + c[5] * x) + x2 * (c[6] + c[7] * x)
    high = (c[8] + c[9] * x) + x2 * (c[10] + c[11] * x)
    return low + x2 * x2 * (middle + x2 * x2 * high)


@inline
def compute_exp_and_expm1(x: float) -> tuple[float, float]:
    """exp(x) and exp(x) − 1 for x ≤ 0, from x = k·ln 2 + r (Cody and Waite, 1980)."""
    x = x if x > -746.0 else -746.0
    shifted = x * (1 / math.log(2)) + _ROUNDER
    k = shifted - _ROUNDER
    r = x - k * _LN2_HIGH - k * _LN2_LOW
    excess = r + r * r * _evaluate_polynomial(_EXP_SERIES, r)
    exponent = np.float64(shifted).view(np.int64) + 1023 + 64  # The 64 handles subnormals.
    power = np.int64(exponent << 52).view(np.float64) * 2.0**-64
    return power + power * excess, (power - 1) + power * excess


@inline
def compute_log_total(total: float, excess: float) -> float:
    """log(total), where `excess` is total − 1 as summed without cancellation, and total ≤ 1."""
    u = 1 + excess if total > 0.5 else total
    rounding_error = excess - (u - 1) if total > 0.5 else 0.0
    bits = np.float64(u * 2.0**64).view(np.int64)
    exponent = np.uint64(bits - _ROOT_HALF_BITS + (1023 << 52)) >> np.uint64(52)
    mantissa = np.int64(bits - ((np.int64(exponent) - 1023) << 52)).view(np.float64)
    k = np.int64(_ROUNDER_BITS + np.int64(exponent)).view(np.float64) - (_ROUNDER + 1023 + 64)
    s = (mantissa - 1) / (mantissa + 1)
    series = _evaluate_polynomial(_ATANH_SERIES, s * s)
    return k * math.log(2) + (2 * s * series + rounding_error / u)
