"""The entropic risk operator and its tilt, for NumPy arrays and torch tensors.

    risk(x; p, λ) = (1/λ) log Σ p·exp(λx)       λ = 0: the mean;  λ = ±inf: max or min where p > 0
    tilt(x; p, λ) ∝ p·exp(λx)

Both reduce the last axis. `p` sums to 1 along it and broadcasts against `x`. `weight` is a number,
or an array with one entry for each row. `x` is ignored where p = 0, so it may be infinite there.
See Howard and Matheson (1972), Risk-Sensitive Markov Decision Processes.
"""

import math
from typing import Any

import numpy as np
from array_api_compat import array_namespace, device, is_torch_array

Array = Any  # A NumPy array or a torch tensor. Naming the second would import torch.


def risk(x: Array, p: Array, weight: float | Array) -> Array:
    """The certainty equivalent of outcomes `x` with probabilities `p`: (..., n) -> (...)."""
    xp, x, p, weight = _convert_arrays(x, p, weight)
    extreme, shifted = _shift_by_extreme(xp, x, p, weight)
    # Below this, exp is linear to machine precision, and dividing by λ would only lose digits.
    is_neutral = xp.abs(weight) < xp.finfo(x.dtype).smallest_normal ** 0.5
    is_extreme = xp.isinf(weight)
    weight = xp.where(is_neutral | is_extreme, xp.sign(weight), weight)
    premium = _compute_log_mean_exp(xp, weight * shifted, p) / xp.where(is_neutral, 1.0, weight)
    mean = xp.sum(p * xp.where(p > 0, x, 0.0), axis=-1, keepdims=True)
    return xp.where(is_neutral, mean, xp.where(is_extreme, extreme, extreme + premium))[..., 0]


def tilt(x: Array, p: Array, weight: float | Array) -> Array:
    """The distribution at which `risk` is attained, and its gradient: (..., n) -> (..., n).

    At an infinite weight, tied extremes divide the mass in proportion to `p`.
    """
    xp, x, p, weight = _convert_arrays(x, p, weight)
    _, shifted = _shift_by_extreme(xp, x, p, weight)
    is_extreme = xp.isinf(weight)
    mass = p * xp.exp(xp.where(is_extreme, 0.0, weight) * shifted)
    mass = xp.where(is_extreme & (shifted != 0), 0.0, mass)
    return mass / xp.sum(mass, axis=-1, keepdims=True)


def cvar(returns: np.ndarray, alpha: float = 0.05) -> np.ndarray:
    """The mean of the worst fraction `alpha` of `returns` (Rockafellar and Uryasev, 2000).

    The return at the quantile has a fractional weight.
    """
    count = alpha * np.shape(returns)[-1]
    worst = np.sort(returns, axis=-1)[..., : math.ceil(count)]
    return worst @ np.clip(count - np.arange(worst.shape[-1]), 0, 1) / count


def _convert_arrays(x: Array, p: Array, weight: float | Array) -> tuple[Any, Array, Array, Array]:
    if is_torch_array(x):
        xp = array_namespace(x)
        x = x if x.is_floating_point() else x.float()
        p, weight = (xp.as_tensor(a, dtype=x.dtype, device=device(x)) for a in (p, weight))
        return xp, x, p, weight[..., None]
    x = np.asarray(x)
    x = x if x.dtype.kind == "f" else x.astype(float)
    return np, x, np.asarray(p, dtype=x.dtype), np.asarray(weight, dtype=x.dtype)[..., None]


def _shift_by_extreme(xp: Any, x: Array, p: Array, weight: Array) -> tuple[Array, Array]:
    """Shift by the possible outcome that the weight favors, so that no exponent is positive."""
    sign = xp.where(weight < 0, -1.0, xp.ones_like(weight))
    extreme = sign * xp.max(xp.where(p > 0, sign * x, -xp.inf), axis=-1, keepdims=True)
    return extreme, xp.where(p > 0, x, extreme) - extreme


def _compute_log_mean_exp(xp: Any, exponent: Array, p: Array) -> Array:
    """log Σ p·exp(exponent). log1p keeps tiny weights exact; log keeps rare outcomes finite."""
    total = xp.sum(p * xp.exp(exponent), axis=-1, keepdims=True)
    excess = xp.sum(p * xp.expm1(exponent), axis=-1, keepdims=True)
    is_near_one = total > 0.5
    return xp.where(is_near_one, xp.log1p(xp.where(is_near_one, excess, 0.0)), xp.log(total))
