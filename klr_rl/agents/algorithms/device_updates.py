"""Runs an agent's updates and its behavior policy on its device."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

import torch
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.utils import get_device
from torch import nn

from klr_rl.agents.algorithms.queries import ValueQueries
from klr_rl.agents.checkpoint.persistence import SCALAR_STATES
from klr_rl.agents.networks import arrays
from klr_rl.agents.networks.device_runner import (
    DeviceRunner,
    capture_cuda_graph,
    map_leaves,
    restore_precision,
)
from klr_rl.agents.networks.network import Network
from klr_rl.agents.networks.observations import Observations
from klr_rl.agents.policies.policy import Policy

_MIN_GPU_WIDTH = 128  # Of the widest layer, for device="auto".


class DeviceUpdates(ValueQueries):
    """On the CPU these are plain calls on NumPy arrays. On a GPU they go through `runner`."""

    batch_size: int
    networks: nn.ModuleDict
    runner: DeviceRunner | None = None

    @property
    def _prefers_gpu(self) -> bool:
        if self.policy.memory_size:  # With no graph, an LSTM's steps are bound by kernel launches.
            return self.policy.encoder.inner.is_trainable
        return self.policy.encoder.is_trainable or max(self.policy.network.sizes) >= _MIN_GPU_WIDTH

    @property
    def _is_capturable(self) -> bool:
        return self.policy.is_capturable

    def _register_module[Module: nn.Module](self, name: str, module: Module) -> Module:
        """Have `module` saved, and moved to the device."""
        self.networks[name] = module
        return module

    def _move_to_device(self, device: Any) -> None:
        stays_on_cpu = str(device) == "auto" and not self._prefers_gpu
        self.device = get_device("cpu" if stays_on_cpu else device)
        self.networks.to(self.device)
        if isinstance(self.settings.baseline, Policy | BasePolicy):
            self.settings.baseline.to(self.device)
        if self.device != arrays.NUMPY_DEVICE:
            can_capture = self.device.type == "cuda" and self._is_capturable
            self.runner = DeviceRunner(self.device, capture_cuda_graph if can_capture else None)

    def _compute_behavior(self, observations: Observations, network: Network) -> Any:
        """The distribution of the online `network`, in NumPy."""
        if self.runner is None:
            return self.policy.compute_distribution(observations, network)
        inputs = self.runner.run(self.policy.evaluate, observations, network, variant="behavior")
        to_host = lambda x: x.numpy(force=True) if isinstance(x, torch.Tensor) else x  # noqa: E731
        reference, output = map_leaves(to_host, inputs)
        if self.policy.masks:  # A graph cannot raise.
            rows = getattr(reference, "log_probabilities", reference)
            self.policy.reference.check_support(rows, observations)
        return self.policy.create_distribution(reference, output)

    def _run_on_device(self, update: Callable[..., Any], *arguments: Any, variant: Any = ()) -> Any:
        """`update(*arguments)`, which may change the networks and the agent's scalars.

        The host waits once, at the end, to read those scalars back.
        """
        if self.runner is None:
            return update(*arguments)

        def update_scalars(scalars: dict[str, Any], *arguments: Any) -> Any:
            self._set_scalars(scalars)
            result, scalars, leaves = update(*arguments), self._get_scalars(), list[Any]()
            map_leaves(leaves.append, scalars)
            tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
            return result, scalars, torch.stack(tensors)

        scalars = self._get_scalars()
        variant = update.__name__, self.gamma, self.batch_size, variant
        try:
            result, new, packed = self.runner.run(
                update_scalars, scalars, *arguments, variant=variant
            )
            values = iter(restore_precision(packed.tolist(), (scalars, arguments)))
            scalars = map_leaves(lambda x: next(values) if isinstance(x, torch.Tensor) else x, new)
        finally:
            self._set_scalars(scalars)
        self.value_normalizer.update_count = int(self.value_normalizer.update_count)
        return result

    def _get_scalars(self) -> dict[str, Any]:
        holders = {name: getattr(self, name) for name in SCALAR_STATES}
        scalars = {k: {f.name: getattr(x, f.name) for f in fields(x)} for k, x in holders.items()}
        return scalars | {"policy": {"logit_coefficients": self.policy.logit_coefficients}}

    def _set_scalars(self, scalars: dict[str, Any]) -> None:
        for name, values in scalars.items():
            vars(getattr(self, name)).update(values)
