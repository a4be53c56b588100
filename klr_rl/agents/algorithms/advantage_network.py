"""KLPO's estimate of Q − V, learned from each transition's TD error y − V."""

from collections.abc import Callable
from typing import Any

from torch import nn

from klr_rl.agents.networks.adam import Adam
from klr_rl.agents.networks.arrays import get_namespace, split_batch
from klr_rl.agents.networks.network import Network
from klr_rl.agents.policies.policy import Policy
from klr_rl.risk import Array


class AdvantageNetwork(nn.Module):
    """Its `inputs` are the observations' features above the actions' features."""

    def __init__(self, policy: Policy, activation: str, batch_size: int) -> None:
        super().__init__()
        self.codec, self.is_discrete, self.batch_size = policy.codec, policy.is_discrete, batch_size
        inputs, outputs = (0, self.codec.size) if self.is_discrete else (self.codec.size, 1)
        self.network = policy.create_critic(inputs, outputs, activation, policy.config.use_rms_norm)
        self.ema_network = self.network.make_ema_copy()
        self.optimizer = Adam(self.network.get_parameters())

    def join_inputs(self, features: Array, actions: Array) -> Array:
        return get_namespace(features).concatenate([features, self.codec.to_features(actions)])

    def forward(self, inputs: Array, network: Network | None = None) -> Array:
        x, mask = self._split_inputs(inputs)
        output, _ = (network or self.network).forward_with_cache(x, is_training=False)
        return (output[0] * mask).sum(axis=0)

    def fit(
        self,
        inputs: Array,
        compute_gradient: Callable[[Array, slice], Array],
        learning_rate: float,
    ) -> None:
        """One pass. `compute_gradient(outputs, rows)` is that of the summed loss."""
        for rows in split_batch(inputs.shape[1], self.batch_size):
            x, mask = self._split_inputs(inputs[:, rows])
            output, cache = self.network.forward_with_cache(x)
            grad = compute_gradient((output * mask).sum(axis=1)[:, None], rows)
            self.network.backward(cache, grad * (1 / self.batch_size) * mask)
            self.optimizer.step(self.network.get_gradients(), learning_rate)

    def _split_inputs(self, inputs: Array) -> tuple[Array, Any]:
        """The network's input, and a mask of the output that belongs to each action."""
        size = self.network.sizes[0]
        return inputs[:size], inputs[size:] if self.is_discrete else 1.0
