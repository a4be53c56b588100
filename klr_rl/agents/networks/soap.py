"""SOAP (Vyas et al., arXiv 2409.11321): Adam in the eigenbases of each layer's gradients.

A layer's inputs are strongly correlated, so plain Adam learns their minor directions slowly.
"""

import math
from typing import Any

import torch

from klr_rl.agents.networks.adam import Adam
from klr_rl.agents.networks.arrays import get_namespace, to_device
from klr_rl.agents.networks.fused_mlp import FusedMLP
from klr_rl.agents.networks.network import Network

_COVARIANCE_DECAY = 0.95  # For each block.
_BASIS_INTERVAL = 200  # In updates. It is shorter at first.
_GRADIENT_FLOOR = 1e-15  # Keeps the moments of dead units out of the slow denormals.


class Soap(Adam):
    """With its initial bases it is Adam, so it also loads the state of an `Adam`.

    A layer's side with more than `max_size` units has no basis, since that would cost too much.
    """

    beta2 = 0.99

    def __init__(self, network: FusedMLP, max_size: int) -> None:
        super().__init__(network.get_parameters())
        self._split_layers = network.split_layers
        self._sides: list[tuple[str, str]] = []
        for index, (weight, _) in enumerate(network.split_layers(network.flat)):
            for side, size in zip(("output", "input"), weight.shape[1:], strict=True):
                names = f"{side}_basis_{index}", f"{side}_covariance_{index}"
                size = size if size <= max_size else 0
                self.register_buffer(names[0], torch.eye(size).repeat(len(weight), 1, 1))
                self.register_buffer(names[1], torch.zeros(len(weight), size, size))
                self._sides.append(names)
        self.register_load_state_dict_pre_hook(_add_initial_bases)

    def update_bases(
        self, gradients: list[torch.Tensor], update_count: int, block_size: int, is_noisy: bool
    ) -> None:
        """Take the last step's `gradients`, of a block of updates that began at `update_count`.

        Noisy targets get Adam's bases, since the minor directions would only fit the noise."""
        counts = (update_count, update_count + block_size)
        before, after = (int(4 * math.log1p(n) + n / _BASIS_INTERVAL) for n in counts)
        layers = self._get_views(gradients[0])
        for (weight, _), covariances in zip(layers, self._covariances, strict=True):
            for covariance, x in zip(covariances, (weight, weight.mT), strict=True):
                if covariance.shape[-1]:
                    covariance *= _COVARIANCE_DECAY
                    covariance += x @ x.mT
        if after > before:
            self._replace_bases(is_noisy)

    def _replace_bases(self, use_identity: bool) -> None:
        """The moments move to the new bases, as if their entries were uncorrelated."""
        moments = [self._split_layers(self.get_buffer(name)) for name in ("mean_0", "square_0")]
        for index, names in enumerate(self._sides):
            basis, covariance = map(self.get_buffer, names)
            if not basis.numel():
                continue
            scaled = covariance.cpu() / (covariance.amax((1, 2), keepdim=True).cpu() + 1e-30)
            eye = torch.eye(len(scaled[0]))
            eigenvectors = eye if use_identity else torch.linalg.eigh(scaled + 1e-6 * eye)[1]
            eigenvectors = eigenvectors.to(basis.device)
            change = eigenvectors.mT @ basis
            basis.copy_(eigenvectors)
            for layers, matrix in zip(moments, (change, change * change), strict=True):
                weight, bias = layers[index // 2]
                for moment in (weight.mT,) if index % 2 else (weight, bias):
                    moment.copy_(matrix @ moment)

    def _prepare_parameters(self) -> list[torch.Tensor]:
        """Adam updates a zeroed buffer, which then holds the step in the eigenbases."""
        flat = self.targets[0].detach()
        self._rotated, self._step = torch.zeros_like(flat), torch.zeros_like(flat)
        self._rotated_layers, self._step_layers = map(self._get_views, (self._rotated, self._step))
        arrays = [[to_device(self.get_buffer(n), flat.device) for n in x] for x in self._sides]
        pairs = [list(zip(*arrays[i : i + 2], strict=True)) for i in range(0, len(arrays), 2)]
        self._bases, self._covariances = zip(*pairs, strict=True)
        return [self._step]

    def _apply_gradients(self, gradients: list[torch.Tensor], learning_rate: Any) -> None:
        layers = self._get_views(gradients[0])
        _rotate_layers(layers, [(u.mT, v) for u, v in self._bases], self._rotated_layers)
        self._step.zero_()
        super()._apply_gradients([self._rotated.add_(_GRADIENT_FLOOR)], learning_rate)
        _rotate_layers(self._step_layers, [(u, v.mT) for u, v in self._bases], self._rotated_layers)
        self.targets[0].data.add_(self._rotated)

    def _get_views(self, flat: torch.Tensor) -> Any:
        return self._split_layers(to_device(flat, flat.device))


def create_optimizer(network: Network, max_soap_width: int) -> Adam:
    """SOAP, unless the rotations would cost too much or the network is the user's own."""
    widths = network.sizes[1:-1]
    if 0 < max(widths, default=0) <= max_soap_width and isinstance(network, FusedMLP):
        return Soap(network, max_soap_width)
    return Adam(network.get_parameters())


def _rotate_layers(layers: Any, matrices: Any, outputs: Any) -> None:
    for (weight, bias), (left, right), output in zip(layers, matrices, outputs, strict=True):
        if left.shape[-1]:
            weight, bias = left @ weight, left @ bias
        output[1][:] = bias
        if right.shape[-1]:
            get_namespace(weight).matmul(weight, right, out=output[0])
        else:
            output[0][:] = weight


def _add_initial_bases(soap: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    if prefix + "mean_0" in state:
        for basis, covariance in soap._sides:
            like = soap.get_buffer(basis)
            state.setdefault(prefix + basis, torch.eye(like.shape[-1]).expand_as(like))
            state.setdefault(prefix + covariance, torch.zeros_like(like))
