"""A one-step model, whose estimate of Q is the pivot of the risk loss.

Dynamics are far easier to fit than Q. One network predicts the next features x̂', the termination
d̂, and u = risk(y − γ·(1 − d̂)·V(x̂')), which is the reward plus the risk premium. Its estimate

    u + γ·(1 − d̂)·V(x̂')

shares the errors of V with the target y, so they cancel in y − pivot and are not read as risk.
Only real outcomes enter y, so a poor model costs only that cancellation.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from klr_rl.agents.config.hyperparameters import Hyperparameters
from klr_rl.agents.networks.adam import Adam
from klr_rl.agents.networks.arrays import get_namespace, split_batch, to_device
from klr_rl.agents.networks.fused_mlp import FusedMLP
from klr_rl.agents.networks.scalars import Scalar, to_scalar
from klr_rl.risk import Array


class ModelEstimate(NamedTuple):
    """For a batch, in reward units."""

    inputs: Array  # The features above the actions' features.
    continuation: Array  # γ·(1 − d̂)·V(x̂')
    q: Array


class PivotModel(nn.Module):
    """Its outputs are x̂' − x, r̂, d̂, u, each over its scale, then the loss's other heads."""

    mean_squares: torch.Tensor
    residual_fractions: torch.Tensor

    def __init__(
        self,
        feature_count: int,
        action_size: int,
        head_count: int,
        config: Hyperparameters,
        rng: np.random.Generator,
    ) -> None:
        super().__init__()
        self.size, self.config = feature_count, config
        sizes = [feature_count + action_size, *config.model_widths, feature_count + 2 + head_count]
        self.network = FusedMLP(sizes, rng, activation=config.model_activation)
        self.optimizer = Adam(self.network.get_parameters())
        # Sums over the batches, with the total weight of those batches in the last row.
        self.register_buffer("mean_squares", torch.full((feature_count + 4, 1), 1e-30))
        # Of each feature's change and of the reward: the mean square that the model misses.
        self.register_buffer("residual_fractions", torch.zeros(feature_count + 1))

    def estimate_q(
        self,
        features: Array,
        actions: Array,
        gamma: float,
        compute_values: Callable[[Array], Array],
    ) -> ModelEstimate:
        """`compute_values` must be the function of the next features that gave y its V."""
        inputs = get_namespace(features).concatenate([features, actions])
        outputs = self.network(inputs)[0, : self.size + 3] * self._get_scales()
        survival = 1 - outputs[-2].clip(0.0, 1.0)
        continuation = gamma * survival * compute_values(features + outputs[: self.size])
        return ModelEstimate(inputs, continuation, outputs[-1] + continuation)

    def fit(
        self,
        estimate: ModelEstimate,
        next_features: Array,
        rewards: Array,
        terminated: Array,
        targets: Array,
        compute_gradient: Callable[[Array, Array], Array],
        std: Any,
        learning_rate: Any,
    ) -> Scalar:
        """Returns the largest residual fraction, which is near 0 for deterministic dynamics.

        `compute_gradient(outputs, targets)` is the critic loss's, for values over `std`.
        """
        xp, size, batch_size = get_namespace(targets), self.size, self.config.model_batch_size
        change, residuals = next_features - estimate.inputs[:size], targets - estimate.continuation
        labels = xp.concatenate([change, rewards[None], terminated[None], residuals[None]])
        scales, risk_row = self._update_scales(labels), size + 2
        fractions = to_device(self.residual_fractions, self.residual_fractions.device)
        for rows in split_batch(len(targets), batch_size)[: self.config.model_step_count]:
            output, cache = self.network.forward_with_cache(estimate.inputs[:, rows])
            grad = xp.empty_like(output)
            grad[0, :risk_row] = output[0, :risk_row] - labels[:-1, rows] / scales[:-1]
            fractions += self.config.model_fraction_rate * (
                (grad[0, : size + 1] ** 2).mean(axis=1) - fractions
            )
            output[0, risk_row] *= scales[-1] / std
            grad[:, risk_row:] = compute_gradient(output[:, risk_row:], residuals[rows] / std)
            grad[0, risk_row] *= std / scales[-1]
            self.network.backward(cache, grad / batch_size)
            self.optimizer.step(self.network.get_gradients(), learning_rate)
        return to_scalar(fractions.max())

    def _get_scales(self) -> Array:
        sums = to_device(self.mean_squares, self.mean_squares.device)
        return (sums[:-1] / sums[-1]) ** 0.5

    def _update_scales(self, labels: Array) -> Array:
        """Track the labels' root mean squares, and rescale the outputs to keep their meaning."""
        sums, previous = to_device(self.mean_squares, self.mean_squares.device), self._get_scales()
        sums *= 1 - self.config.model_scale_rate
        sums[:-1] += (labels * labels).mean(axis=1)[:, None] + 1e-30
        sums[-1] += 1
        scales = self._get_scales()
        factor = (previous / scales).clip(0.0, 2.0)  # Only a first estimate falls further.
        for array in self.network.get_output_layer():
            array[0, : len(factor)] *= factor
        return scales
