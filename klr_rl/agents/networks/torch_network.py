"""Any `nn.Module` as a `Network`, trained through autograd."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import nn

from klr_rl.agents.networks.arrays import convert_like
from klr_rl.agents.networks.network import Network
from klr_rl.risk import Array


class TorchNetwork(Network):
    """`create_module(input_size)` maps (n, input_size) to (n, width), below the output layer."""

    def __init__(
        self, create_module: Callable[[int], nn.Module], sizes: list[int], ensemble_size: int
    ) -> None:
        super().__init__()
        self.members = nn.ModuleList(create_module(sizes[0]) for _ in range(ensemble_size)).eval()
        try:
            for member in self.members:  # This also gives lazy modules their parameters.
                width = member(torch.zeros(2, sizes[0])).flatten(1).shape[1]
        except RuntimeError as error:
            message = f"network_class(input_size) must return a module that takes (n, {sizes[0]})"
            raise ValueError(f"{message}: {error}") from error
        self.sizes = [sizes[0], width, sizes[-1]]
        self.weight = nn.Parameter(torch.zeros(ensemble_size, sizes[-1], width))
        self.bias = nn.Parameter(torch.zeros(ensemble_size, sizes[-1], 1))
        self._gradients: list[torch.Tensor] = []

    @torch.no_grad()
    def forward(self, x: Array) -> Array:
        return convert_like(self._compute_output(convert_like(x, self.weight), False), x)

    @torch.enable_grad()
    def forward_with_cache(self, x: Array, is_training: bool = True) -> tuple[Array, Any]:
        leaf = convert_like(x, self.weight).detach().requires_grad_()
        output = self._compute_output(leaf, is_training)
        return convert_like(output.detach(), x), (leaf, output)

    def backward(
        self, cache: Any, grad_output: Array, *, to_parameters: bool = True, to_input: bool = False
    ) -> Array:
        leaf, output = cache
        inputs = [leaf, *(p for p in self.parameters() if p.requires_grad and to_parameters)]
        upstream = convert_like(grad_output, output)
        grad_input, *grads = torch.autograd.grad(output, inputs, upstream, materialize_grads=True)
        self._gradients = [gradient.contiguous() for gradient in grads] or self._gradients
        return convert_like(grad_input, grad_output) if to_input else None

    def get_parameters(self) -> list[torch.Tensor]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def get_gradients(self) -> list[torch.Tensor]:
        return self._gradients

    def get_output_layer(self, gradient: bool = False) -> tuple[Array, Array]:
        weight, bias, *_ = self._gradients if gradient else self.get_parameters()
        return weight.detach(), bias.detach()

    def polyak_update(self, source: Self, tau: float) -> None:
        super().polyak_update(source, tau)
        for own, other in zip(self.buffers(), source.buffers(), strict=True):
            own.copy_(other)  # Batch normalization's statistics are averages already.

    def _compute_output(self, x: torch.Tensor, is_training: bool) -> torch.Tensor:
        members = zip(self.members, x.expand(len(self.members), -1, -1), strict=True)
        is_training = is_training and x.shape[-1] > 1  # Batch normalization needs two samples.
        hidden = [member.train(is_training)(columns.T).flatten(1).T for member, columns in members]
        return self.weight @ torch.stack(hidden) + self.bias
