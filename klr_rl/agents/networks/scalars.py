"""Arithmetic on numbers that are floats on the CPU, and 0-d tensors in an update on a GPU.

Reading a tensor's value would stall the GPU, so an update may branch only on `is_nonzero`.
"""

import math
from functools import reduce
from typing import Any

import numpy as np
from torch import Tensor

Scalar = Any


def to_scalar(x: Any) -> Scalar:
    return x if isinstance(x, Tensor) else float(x)


def is_nonzero(x: Scalar) -> bool:
    """`DeviceRunner` passes 0 and ±inf as floats, so a tensor counts as neither."""
    return isinstance(x, Tensor) or x != 0


def invert_nonzero(x: Scalar, default: float) -> Scalar:
    return 1 / x if is_nonzero(x) else default


def minimum(*values: Scalar) -> Scalar:
    return reduce(_get_lower, values)


def maximum(a: Scalar, b: Scalar) -> Scalar:
    if isinstance(a, Tensor):
        return a.clip(min=b)
    return b.clip(min=a) if isinstance(b, Tensor) else max(a, b)


def exp(x: Scalar) -> Scalar:
    return x.exp() if isinstance(x, Tensor) else math.exp(x)


def log(x: Scalar) -> Scalar:
    return math.log(x) if isinstance(x, float) else x.log() if isinstance(x, Tensor) else np.log(x)


def copysign(x: Scalar, sign: Scalar) -> Scalar:
    """For x ≥ 0."""
    return x * (sign.sign() if isinstance(sign, Tensor) else math.copysign(1, sign))


def update_ema(average: Scalar, sample: Scalar, rate: float) -> Scalar:
    """An exponential moving average that starts at its first nonzero sample."""
    return average + rate * (sample - average) if is_nonzero(average) else sample


def _get_lower(a: Scalar, b: Scalar) -> Scalar:
    if isinstance(a, Tensor):
        return a.clip(max=b)
    return b.clip(max=a) if isinstance(b, Tensor) else min(a, b)
