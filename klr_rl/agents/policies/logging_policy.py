"""The policy that wrote a log, fitted by maximum likelihood, as the reference policy ρ."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from klr_rl.agents.config.hyperparameters import OffPolicyHyperparameters
from klr_rl.agents.networks.adam import Adam
from klr_rl.agents.networks.arrays import (
    compute_log_softmax,
    convert_like,
    get_namespace,
    to_device,
)
from klr_rl.agents.networks.encoders import Encoder
from klr_rl.agents.networks.network import Network
from klr_rl.agents.networks.observations import (
    DEFAULT_KEY,
    MASK_KEY,
    Observations,
    move_observations,
    select_rows,
)
from klr_rl.agents.policies.action_codecs import DiscreteActionCodec
from klr_rl.agents.policies.distributions import Categorical, ReferenceGaussian
from klr_rl.agents.policies.reference_policy import mask_logits
from klr_rl.risk import Array

LOGGED_BASELINE = "log"  # The value of `baseline` that stands for this policy.
_MAX_TABLE_SIZE = 10**7
_LOG_STD_RANGE = (-4.6, 1.0)  # A deterministic log still leaves 1% of the range to move in.
_BOUND, _MAX_BOUND_FRACTION = 1 - 1e-4, 0.005


class LoggingPolicy(nn.Module):
    """Frequencies in a table, and else a network with an encoder of its own, which then stay fixed.

    A Gaussian is squashed by tanh, or clipped if the log has many actions on the bounds.
    """

    log_table: torch.Tensor

    def __init__(
        self,
        space: spaces.Space,
        codec: Any,
        encoder: Encoder,
        network: Network,
        min_support_ratio: float,
    ) -> None:
        super().__init__()
        self.min_support_ratio = min_support_ratio
        self.codec, self.is_discrete = codec, isinstance(codec, DiscreteActionCodec)
        self.is_fitted, self.uses_tanh, self.first_state = False, True, None
        if (
            self.is_discrete
            and isinstance(space, spaces.Discrete)
            and space.n * codec.size <= _MAX_TABLE_SIZE
        ):
            self.first_state = int(space.start)
            self.register_buffer(
                "log_table", torch.full((int(space.n), codec.size), -math.log(codec.size))
            )
        else:
            self.encoder, self.network = encoder, network

    def to_reference(self, observations: Observations) -> Any:
        if self.first_state is not None:
            states = observations[DEFAULT_KEY]
            table = self.log_table.numpy() if isinstance(states, np.ndarray) else self.log_table
            return table[states - self.first_state].T
        output = self.network(self.encoder.forward(observations))[0]
        if self.is_discrete:
            return self._drop_rare_actions(self._mask_logits(output, observations))
        mean, log_std = output[: self.codec.size], output[self.codec.size :]
        std = get_namespace(output).exp(log_std.clip(*_LOG_STD_RANGE))
        return ReferenceGaussian(mean, std, self.uses_tanh)

    def fit(
        self,
        observations: Observations,
        actions: np.ndarray,
        config: OffPolicyHyperparameters,
        rng: np.random.Generator,
    ) -> None:
        """`actions` are encoded, one row each."""
        self.is_fitted = True
        if self.first_state is not None:
            self._count_actions(observations[DEFAULT_KEY] - self.first_state, actions)
            return
        network, encoder, size = self.network, self.encoder, config.cloning_batch_size
        self.uses_tanh = bool((abs(actions) >= _BOUND).mean() <= _MAX_BOUND_FRACTION)
        encoder.update_moments(select_rows(observations, rng.integers(len(actions), size=50_000)))
        device = network.get_parameters()[0].device
        optimizer = Adam(network.get_parameters()).to(device)
        count = int(
            np.clip(config.cloning_epochs * len(actions) / size, *config.cloning_update_range)
        )
        for update in range(count):
            rows, rate = (
                rng.integers(len(actions), size=size),
                config.cloning_rate * (1 - update / count),
            )
            batch = move_observations(select_rows(observations, rows), device)
            _, features = next(encoder.iterate_minibatches(batch, encoder(batch), size))
            output, cache = network.forward_with_cache(features)
            grad = self._compute_gradient(output[0], to_device(actions[rows].T, device), batch)
            grad_x = network.backward(cache, grad[None] / size, to_input=encoder.is_trainable)
            optimizer.step(network.get_gradients(), rate)
            encoder.step(grad_x, config.extractor_learning_rate_scale * rate)

    def get_extra_state(self) -> torch.Tensor:
        return torch.tensor([self.is_fitted, self.uses_tanh], dtype=torch.float64)

    def set_extra_state(self, state: torch.Tensor) -> None:
        self.is_fitted, self.uses_tanh = map(bool, state)

    def _mask_logits(self, logits: Array, observations: Observations) -> Array:
        masks = observations.get(MASK_KEY)
        return logits if masks is None else mask_logits(logits, self.codec.join_masks(masks))

    def _drop_rare_actions(self, logits: Array) -> Array:
        """log ρ. Nothing corrects the Q of an action that the log hardly has, and no finite KL
        penalty outweighs every such error (Fujimoto et al., arXiv 1910.01708)."""
        xp = get_namespace(logits)
        is_kept = xp.exp(logits - xp.amax(logits, axis=0)) >= self.min_support_ratio
        return compute_log_softmax(mask_logits(logits, is_kept))

    def _count_actions(self, states: np.ndarray, actions: np.ndarray) -> None:
        shape = self.log_table.shape
        counts = np.bincount(states * shape[1] + actions, minlength=shape.numel()).reshape(shape)
        counts[~counts.any(axis=1)] = 1
        self.log_table.copy_(torch.tensor(counts / counts.sum(axis=1, keepdims=True)).log())

    def _compute_gradient(self, output: Array, actions: Array, batch: Observations) -> Array:
        """Of the negative log-likelihood, with respect to `output`."""
        if self.is_discrete:
            return Categorical(0.0, self._mask_logits(output, batch)).compute_log_prob_gradient(
                actions, -1.0
            )
        (mean, raw), targets = torch.as_tensor(output).chunk(2), torch.as_tensor(actions)
        log_std = raw.clip(*_LOG_STD_RANGE)
        std = log_std.exp()
        z = ((targets.clip(-_BOUND, _BOUND).atanh() if self.uses_tanh else targets) - mean) / std
        score, second_moment = z, z * z
        if not self.uses_tanh:  # A clipped action lies anywhere beyond its bound (Tobin, 1958).
            sign, is_clipped = targets.sign(), targets.abs() >= _BOUND
            mills = (
                sign
                * math.sqrt(2 / math.pi)
                / torch.special.erfcx((sign * z / math.sqrt(2)).clip(min=-9))
            )
            score = torch.where(is_clipped, mills, z)
            second_moment = torch.where(is_clipped, 1 + z * mills, second_moment)
        grad_log_std = (1 - second_moment) * ((raw - log_std) * (1 - second_moment) >= 0)
        return convert_like(torch.cat([-score / std, grad_log_std]), output)
