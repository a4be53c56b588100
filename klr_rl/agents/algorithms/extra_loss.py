"""A term that a user's subclass adds to the losses of every update."""

from typing import Any

import torch

from klr_rl.agents.algorithms.assignments import Assignments
from klr_rl.agents.networks.adam import Adam
from klr_rl.agents.networks.observations import Observations, from_observation_dict


class ExtraLoss(Assignments):
    extra_loss_batch: tuple[Any, Observations] | None = None  # While `compute_extra_loss` runs.

    def compute_extra_loss(self, observations: Any) -> torch.Tensor | None:
        """Override this to return a scalar that is added to each minibatch's losses.

        `observations` are tensors. During this call the methods of `self.policy` evaluate the
        networks that are being trained, so the term may depend on any of them.
        """
        return None

    @property
    def _is_capturable(self) -> bool:
        return super()._is_capturable and not self._has_extra_loss

    @property
    def _has_extra_loss(self) -> bool:
        return type(self).compute_extra_loss is not ExtraLoss.compute_extra_loss

    def _add_extra_gradients(self, observations: Observations, rows: Any) -> None:
        """Give each optimizer the term's gradient at these `rows`, for its next step."""
        if not self._has_extra_loss:
            return
        batch = {key: torch.as_tensor(value[rows]) for key, value in observations.items()}
        self.extra_loss_batch = from_observation_dict(batch), batch
        try:
            with torch.enable_grad():
                loss = self.compute_extra_loss(self.extra_loss_batch[0])
        finally:
            self.extra_loss_batch = None
        optimizers = [module for module in self.networks.modules() if isinstance(module, Adam)]
        parameters = [p for adam in optimizers for p in adam.targets if p.requires_grad]
        gradients: Any = ()
        if loss is not None:
            if not (isinstance(loss, torch.Tensor) and loss.requires_grad and loss.numel() == 1):
                raise ValueError("compute_extra_loss must return a scalar tensor with a gradient")
            gradients = torch.autograd.grad(loss, parameters, allow_unused=True)
        by_parameter = {p: g for p, g in zip(parameters, gradients, strict=False) if g is not None}
        for adam in optimizers:
            adam.extra_gradients = by_parameter
