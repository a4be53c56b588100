"""Operations on NumPy arrays, which the CPU uses, and on torch tensors alike.

A NumPy call costs a third of a torch call, which decides the speed of small networks. The batch is
the last axis throughout the agents, so that sums over features run along contiguous rows.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from threadpoolctl import ThreadpoolController

from klr_rl.agents.networks.scalars import Scalar, to_scalar
from klr_rl.risk import Array

NUMPY_DEVICE = torch.device("cpu")
_get_thread_pools = cache(ThreadpoolController)


class DeviceConstant:
    """A NumPy array with a copy at a fixed address on the device, which a CUDA graph can read."""

    def __init__(self, array: np.ndarray) -> None:
        self.array, self._tensor = array, torch.empty(0, device="meta")

    def get(self, like: Array) -> Array:
        if isinstance(like, np.ndarray):
            return self.array
        if torch.compiler.is_exporting():
            return torch.as_tensor(self.array)
        if self._tensor.device != like.device:
            self._tensor = torch.tensor(self.array, device=like.device)
        return self._tensor

    def set(self, array: np.ndarray) -> None:
        self.array = array
        if not self._tensor.is_meta:
            self._tensor.copy_(torch.as_tensor(array))


def get_namespace(x: Array) -> Any:
    """`numpy` or `torch`. The agents use only calls that the two spell alike."""
    return np if isinstance(x, np.ndarray) else torch


def to_numpy(x: Array) -> np.ndarray:
    return x if isinstance(x, np.ndarray) else x.numpy(force=True)


def to_device(x: Array, device: torch.device) -> Array:
    """`x` as the kind of array that `device` computes with."""
    return to_numpy(x) if device == NUMPY_DEVICE else torch.as_tensor(x, device=device)


def convert_like(x: Array, other: Array) -> Array:
    """`x` as the same kind of array as `other`, sharing its memory where possible."""
    if isinstance(other, np.ndarray):
        return x if isinstance(x, np.ndarray) else x.numpy(force=True)
    return torch.as_tensor(x, device=other.device)


def to_float32(x: Array) -> Array:
    return x.astype(np.float32, copy=False) if isinstance(x, np.ndarray) else x.float()


def get_indices(count: int, like: Array) -> Array:
    """0, 1, ..., count − 1."""
    return get_namespace(like).arange(count, device=like.device)


def compute_mean_product(a: Array, b: Array) -> Scalar:
    """Of two arrays of one shape."""
    flat = a.reshape(-1)
    return to_scalar(flat @ b.reshape(-1)) / len(flat)


def compute_rms(x: Array) -> Scalar:
    """The root mean square."""
    return compute_mean_product(x, x) ** 0.5


def sum_by_index(indices: Array, values: Array, size: int) -> Array:
    if isinstance(values, np.ndarray):
        return np.bincount(indices, values, size)
    return values.new_zeros(size).index_add_(0, indices, values)  # bincount would synchronize.


def encode_one_hot(indices: Array, count: int) -> Array:
    """(n,) -> (count, n)."""
    return to_float32(indices == get_indices(count, indices)[:, None])


def compute_log_softmax(logits: Array) -> Array:
    """Normalize each column."""
    xp = get_namespace(logits)
    shifted = logits - xp.amax(logits, axis=0)
    return shifted - xp.log(xp.exp(shifted).sum(axis=0))


def compute_log_sum_exp(x: Array) -> Array:
    """Of each column."""
    xp = get_namespace(x)
    largest = xp.amax(x, axis=0)
    return largest + xp.log(xp.exp(x - largest).sum(axis=0))


def split_batch(total: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, total, size)]


@contextmanager
def limit_thread_pools(prefer_blas: bool) -> Iterator[None]:
    """Give the threads to BLAS or to torch. Two busy pools slow each other down."""
    # After freeing one large block, glibc keeps a batch's temporaries and does not unmap them.
    np.empty(30_000_000, np.uint8)
    limits = {"blas": torch.get_num_threads(), "openmp": 1} if prefer_blas else {"blas": 1}
    with _get_thread_pools().limit(limits=limits), np.errstate():  # That restores the buffer size.
        np.setbufsize(128)  # Otherwise NumPy copies a broadcast bias through its buffer.
        yield
