"""The fast `Network`: perceptrons in one flat parameter, with a closed-form backward pass.

At these sizes autograd's bookkeeping costs more than the arithmetic.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import nn

from klr_rl.agents.networks.arrays import (
    convert_like,
    get_namespace,
    split_batch,
    to_device,
    to_float32,
)
from klr_rl.agents.networks.network import Network
from klr_rl.risk import Array

# A large batch is processed in chunks whose activations stay in the processor's cache.
_CACHED_FLOATS, _MIN_CHUNK_SIZE = 2**16, 256
Layers = list[tuple[Array, Array]]


def _apply_sigmoid(x: Array) -> Array:
    return 0.5 + 0.5 * get_namespace(x).tanh(0.5 * x)


def _apply_squareplus(x: Array) -> Array:
    """x + √(x² + ½): a smooth ReLU with no exponential (Barron, arXiv 2112.11687)."""
    y = x * x
    y += 0.5
    y **= 0.5
    y += x
    return y


# Each activation, and its derivative as a function of the input x and the output y.
ACTIVATIONS: dict[str, tuple[Callable[..., Array], Callable[..., Array]]] = {
    "Squareplus": (_apply_squareplus, lambda x, y: y / (y - x)),
    "ReLU": (lambda x: x.clip(0.0, math.inf), lambda x, y: x > 0),
    "Tanh": (lambda x: get_namespace(x).tanh(x), lambda x, y: 1 - y * y),
    "LeakyReLU": (
        lambda x: get_namespace(x).maximum(x, 0.01 * x),
        lambda x, y: 0.01 + 0.99 * to_float32(x > 0),
    ),
    "ELU": (
        lambda x: x.clip(0.0, math.inf) + get_namespace(x).expm1(x.clip(-math.inf, 0.0)),
        lambda x, y: 1 + y.clip(-1.0, 0.0),
    ),
    "SiLU": (lambda x: x * _apply_sigmoid(x), lambda x, y: y + _apply_sigmoid(x) * (1 - y)),
}


class FusedMLP(Network):
    """`use_rms_norm` applies RMSNorm (Zhang and Sennrich, arXiv 1910.07467) to the last hidden
    layer, which keeps bootstrapped values bounded."""

    def __init__(
        self,
        sizes: Sequence[int],
        rng: np.random.Generator,
        ensemble_size: int = 1,
        activation: str = "ReLU",
        use_rms_norm: bool = False,
    ) -> None:
        super().__init__()
        self.sizes, self.ensemble_size, self.activation = list(sizes), ensemble_size, activation
        self.normalized_layer = len(sizes) - 3 if use_rms_norm else None
        count = sum(ensemble_size * outputs * (inputs + 1) for inputs, outputs in pairwise(sizes))
        self.flat = nn.Parameter(torch.zeros(count))
        self._tensors, self._address = [self.flat], 0  # A list avoids nn.Module's slow lookup.
        for weight, bias in self.split_layers(self.flat.numpy(force=True))[:-1]:
            bound = weight.shape[-1] ** -0.5
            weight[:] = rng.uniform(-bound, bound, weight.shape)
            bias[:] = rng.uniform(-bound, bound, bias.shape)

    def forward(self, x: Array) -> Array:
        if not isinstance(x, np.ndarray) or x.shape[-1] <= _MIN_CHUNK_SIZE:
            return self.forward_with_cache(x)[0]
        size = max(_CACHED_FLOATS // (self.ensemble_size * max(self.sizes)), _MIN_CHUNK_SIZE)
        chunks = [self.forward_with_cache(x[..., s])[0] for s in split_batch(x.shape[-1], size)]
        return np.concatenate(chunks, axis=-1)

    def forward_with_cache(self, x: Array, is_training: bool = True) -> tuple[Array, Any]:
        layers = (
            self._get_views()[0]
            if isinstance(x, np.ndarray)
            else self.split_layers(self.flat.detach())
        )
        activate = ACTIVATIONS[self.activation][0]
        inputs, preactivations, inverse_rms = [x], [], None
        for index, (weight, bias) in enumerate(layers[:-1]):
            z = weight @ x
            z += bias
            if index == self.normalized_layer:
                inverse_rms = (_average_product(z, z) + 1e-5) ** -0.5
                z *= inverse_rms
            x = activate(z)
            preactivations.append(z)
            inputs.append(x)
        return layers[-1][0] @ x + layers[-1][1], (layers, inputs, preactivations, inverse_rms)

    def backward(
        self, cache: Any, grad_output: Array, *, to_parameters: bool = True, to_input: bool = False
    ) -> Array:
        (layers, inputs, preactivations, inverse_rms), grad = cache, grad_output
        xp, derivative = get_namespace(grad), ACTIVATIONS[self.activation][1]
        outputs = self._get_views()[1] if xp is np else self.split_layers(self.get_gradients()[0])
        for index in reversed(range(len(layers))):
            if to_parameters:
                xp.matmul(grad, inputs[index].mT, out=outputs[index][0])
                _sum_columns(grad, outputs[index][1])
            if index == 0:
                break
            weight, z = layers[index][0].mT, preactivations[index - 1]
            # BLAS is slow at outer products.
            grad = weight * grad if weight.shape[-1] == 1 else weight @ grad
            grad *= derivative(z, inputs[index])
            if index - 1 == self.normalized_layer:
                grad -= z * _average_product(grad, z)
                grad *= inverse_rms
        return (layers[0][0].mT @ grad).sum(axis=0) if to_input else None

    def get_parameters(self) -> Sequence[torch.Tensor]:
        return self._tensors

    def get_gradients(self) -> list[torch.Tensor]:
        return self._get_views()[2]

    def get_output_layer(self, gradient: bool = False) -> tuple[Array, Array]:
        return self._get_views()[gradient][-1]

    def rescale_input_layer(self, factor: np.ndarray, shift: np.ndarray) -> None:
        weight, bias = self._get_views()[0][0]
        columns = weight[..., : len(factor)]  # The others take the action.
        bias += columns @ convert_like(shift[:, None], weight)
        columns *= convert_like(factor, weight)

    def _get_views(self) -> Any:
        """The layers and their gradients, in NumPy on the CPU, and the flat gradient."""
        flat = self._tensors[0]
        if self._address != flat.data_ptr():  # The module is new, or was moved.
            gradient = torch.zeros_like(flat)
            arrays = (to_device(x, flat.device) for x in (flat.detach(), gradient))
            self._views = (*map(self.split_layers, arrays), [gradient])
            self._address = flat.data_ptr()
        return self._views

    def split_layers(self, flat: Array) -> Layers:
        layers, start, count = [], 0, self.ensemble_size
        for inputs, outputs in pairwise(self.sizes):
            middle = start + count * outputs * inputs
            weight, start = flat[start:middle], middle + count * outputs
            bias = flat[middle:start].reshape(count, outputs, 1)
            layers.append((weight.reshape(count, outputs, inputs), bias))
        return layers

    def __getstate__(self) -> dict[str, Any]:
        # A copied view would not share the copied parameter's memory.
        return vars(self) | {"_views": None, "_address": 0}


def _average_product(a: Array, b: Array) -> Array:
    """The mean of a·b over each layer's units."""
    if isinstance(a, np.ndarray):
        return _get_filled((1, a.shape[1]), 1 / a.shape[1]) @ (a * b)
    return (a * b).mean(1, keepdim=True)


def _sum_columns(x: Array, out: Array) -> None:
    if isinstance(x, np.ndarray):
        np.matmul(x, _get_filled((x.shape[-1], 1), 1.0), out=out)
    else:
        torch.sum(x, -1, keepdim=True, out=out)


@lru_cache
def _get_filled(shape: tuple[int, int], value: float) -> np.ndarray:
    """A product with this sums along an axis several times faster than `sum` does."""
    return np.full(shape, value, np.float32)
