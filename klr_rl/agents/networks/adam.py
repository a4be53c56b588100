"""Adam (Kingma and Ba, arXiv 1412.6980), on gradients that the caller supplies."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.optim.adam import adam

_OPTIONS: dict[str, Any] = {"beta1": 0.9, "eps": 1e-8, "fused": True}
# The weight decay keeps the moments of unused parameters out of the slow denormals.
_OPTIONS |= {"weight_decay": 1e-14, "amsgrad": False, "maximize": False}
# The fused kernel gives each tensor one of the GPU's multiprocessors for every 65,536 entries.
_GPU_CHUNK_COUNT = 32


class Adam(nn.Module):
    """A module, so that it is saved and moved with the networks. `torch.optim.Adam` would add a
    second to start-up."""

    beta2 = 0.999

    def __init__(self, parameters: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self.targets = list(parameters)
        for index, parameter in enumerate(self.targets):
            self.register_buffer(f"mean_{index}", torch.zeros_like(parameter))
            self.register_buffer(f"square_{index}", torch.zeros_like(parameter))
        self.register_buffer("steps", torch.zeros(()))
        self._address = 0
        self.extra_gradients: dict[torch.Tensor, torch.Tensor] = {}  # By parameter, for one step.

    def step(self, gradients: list[torch.Tensor], learning_rate: Any) -> None:
        if self._address != self.targets[0].data_ptr():  # The module is new, or was moved.
            self._address = self.targets[0].data_ptr()
            *moments, steps = islice(self.buffers(), 2 * len(self.targets) + 1)
            lists = self._prepare_parameters(), moments[0::2], moments[1::2]
            self._chunk_count = _GPU_CHUNK_COUNT if steps.is_cuda and len(self.targets) == 1 else 0
            self._arguments: Any = (*map(self._split_tensors, lists), steps)
        if extras := self.extra_gradients:
            pairs, self.extra_gradients = zip(self.targets, gradients, strict=True), {}
            gradients = [gradient + extras.get(parameter, 0) for parameter, gradient in pairs]
        self._apply_gradients(gradients, learning_rate)

    def _prepare_parameters(self) -> list[torch.Tensor]:
        return [target.detach() for target in self.targets]

    def _apply_gradients(self, gradients: list[torch.Tensor], learning_rate: Any) -> None:
        parameters, means, squares, steps = self._arguments
        # torch increments each tensor's counter, so they must not share one.
        counters = [steps, *steps.repeat(len(means) - 1)] if len(means) > 1 else [steps]
        gradients = self._split_tensors(gradients)
        options = {"lr": learning_rate, "beta2": self.beta2}
        adam(parameters, gradients, means, squares, [], counters, **options, **_OPTIONS)

    def _split_tensors(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        return list(tensors[0].detach().chunk(self._chunk_count)) if self._chunk_count else tensors
