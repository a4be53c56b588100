"""The protocol between an agent's update and its networks."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from klr_rl.risk import Array


class Network(nn.Module, ABC):
    """An ensemble that maps (inputs, n), or (ensemble, inputs, n), to (ensemble, outputs, n).

    It ends in a linear layer that starts at zero, and returns the kind of array that it is given.
    """

    sizes: list[int]  # The widths, from the input to the output.
    is_ema = False

    @abstractmethod
    def forward_with_cache(self, x: Array, is_training: bool = True) -> tuple[Array, Any]:
        """The output, and what `backward` needs. A plain call is in evaluation mode."""

    @abstractmethod
    def backward(
        self, cache: Any, grad_output: Array, *, to_parameters: bool = True, to_input: bool = False
    ) -> Array:
        """Set `get_gradients()` if `to_parameters`, and return the input's if `to_input`."""

    @abstractmethod
    def get_parameters(self) -> Sequence[torch.Tensor]:
        """The trainable tensors."""

    @abstractmethod
    def get_gradients(self) -> list[torch.Tensor]:
        """Those of the last backward pass, aligned with `get_parameters()`."""

    @abstractmethod
    def get_output_layer(self, gradient: bool = False) -> tuple[Array, Array]:
        """Views of its weight (ensemble, outputs, width) and bias, or of their gradients."""

    def rescale_input_layer(self, factor: np.ndarray, shift: np.ndarray) -> None:
        """Return at x what factor·x + shift returned until now, if the architecture allows it."""

    def rescale_output_layer(self, outputs: slice, factor: float, shift: float) -> None:
        """Replace these outputs y by factor·y + shift."""
        weight, bias = self.get_output_layer()
        bias[:, outputs] = bias[:, outputs] * factor + shift
        weight[:, outputs] *= factor

    def amplify_mean_gradient(self, outputs: slice, gain: float) -> None:
        """Add `gain` times their mean gradient to each of these outputs' weights."""
        for gradient in self.get_output_layer(gradient=True):
            rows = gradient[0, outputs]
            rows += rows.sum(axis=0) * (gain / len(rows))

    def apply_weight_decay(self, fraction: float) -> None:
        for parameter in self.get_parameters():
            parameter.data.mul_(1 - fraction)

    def polyak_update(self, source: Self, tau: float) -> None:
        """θ ← θ + tau·(the source's θ − θ)."""
        for own, other in zip(self.get_parameters(), source.get_parameters(), strict=True):
            own.data.lerp_(other.data, tau)

    def make_ema_copy(self) -> Self:
        """A copy that only `polyak_update` will change."""
        network = copy.deepcopy(self)
        network.is_ema = True
        return network
