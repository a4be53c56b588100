"""An LSTM (Hochreiter and Schmidhuber, 1997) over observations, last actions and last rewards."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from klr_rl.agents.config.hyperparameters import PolicyHyperparameters
from klr_rl.agents.networks.adam import Adam
from klr_rl.agents.networks.arrays import convert_like, get_namespace, to_float32, to_numpy
from klr_rl.agents.networks.encoders import Encoder
from klr_rl.agents.networks.observations import (
    MEMORY_KEY,
    SEQUENCE_START_KEY,
    Observations,
    select_rows,
)
from klr_rl.agents.networks.standardizer import Standardizer
from klr_rl.risk import Array


class RecurrentEncoder(Encoder):
    """Its features are the LSTM's inputs above its output, so a reactive policy needs no memory.

    A row of memory is the hidden state, the cell state, the last action's features, the last
    reward, and 1 if that reward is known. It is 0 at an episode's start.
    """

    is_trainable = True

    def __init__(
        self, inner: Encoder, action_size: int, hidden_size: int, config: PolicyHyperparameters
    ) -> None:
        super().__init__({}, None, config)
        self.inner, self.hidden_size = inner, hidden_size
        self.reward_encoder = Standardizer(spaces.Box(-np.inf, np.inf, (1,)), config)
        self.lstm = nn.LSTM(inner.size + action_size + 2, hidden_size)
        self.size = self.lstm.input_size + hidden_size
        self.memory_size = 2 * hidden_size + action_size + 2
        self.optimizer = Adam(self.lstm.parameters())
        self._graph: Any = None

    @torch.no_grad()
    def forward(self, observations: Observations) -> Array:
        return self._step_cell(self.inner.forward(observations), observations)[0]

    def forward_with_grad(self, observations: Observations) -> torch.Tensor:
        return self._step_cell(self.inner.forward_with_grad(observations), observations)[0]

    @torch.no_grad()
    def compute_next_state(self, observations: Observations, action_features: Array) -> Array:
        """The next memory, before its reward."""
        _, hidden, cell = self._step_cell(self.inner.forward(observations), observations)
        return get_namespace(cell).concatenate([hidden, cell, action_features]).T

    def join_memory(self, state: Array, rewards: Array) -> Array:
        """A reward of NaN is unknown."""
        xp = get_namespace(state)
        is_known = ~xp.isnan(rewards)
        columns = xp.stack([xp.where(is_known, rewards, 0.0), to_float32(is_known)], 1)
        return xp.concatenate([state, columns], 1)

    def update_moments(self, observations: Observations) -> tuple[np.ndarray, np.ndarray]:
        self.inner.update_moments(observations)
        rewards, is_known = observations[MEMORY_KEY][:, -2:].T
        if is_known.any():
            self.reward_encoder.update_moments(rewards[is_known > 0, None])
        return np.ones(self.size, np.float32), np.zeros(self.size, np.float32)

    def iterate_minibatches(
        self, observations: Observations, features: Array, size: int
    ) -> Iterator[tuple[slice, Array]]:
        """Rows are consecutive steps, but where SEQUENCE_START_KEY marks another sequence."""
        inner_features = features[: self.inner.size]
        for columns, x in self.inner.iterate_minibatches(observations, inner_features, size):
            minibatch = select_rows(observations, columns)
            inputs = self._join_inputs(x, minibatch[MEMORY_KEY])
            leaf = torch.as_tensor(inputs).T.requires_grad_(self.inner.is_trainable)
            with torch.enable_grad():
                hidden = self._unroll_sequences(leaf, minibatch)
            self._graph = leaf, hidden
            yield (
                columns,
                get_namespace(x).concatenate([inputs, convert_like(hidden.detach(), x).T]),
            )

    def step(self, grad_features: Array, learning_rate: float) -> None:
        (leaf, hidden), self._graph, parameters = self._graph, None, self.optimizer.targets
        upstream = convert_like(grad_features[-self.hidden_size :].T, hidden)
        gradients = torch.autograd.grad(hidden, parameters + [leaf] * leaf.requires_grad, upstream)
        self.optimizer.step([x.contiguous() for x in gradients[: len(parameters)]], learning_rate)
        if self.inner.is_trainable:
            grad = grad_features[: leaf.shape[1]] + convert_like(gradients[-1], grad_features).T
            self.inner.step(grad, learning_rate)

    def _join_inputs(self, features: Array, memory: Array) -> Array:
        actions, is_known = memory[:, 2 * self.hidden_size : -2].T, memory[:, -1:].T
        rewards = self.reward_encoder.forward(memory[:, -2:-1]) * is_known
        return get_namespace(features).concatenate([features, actions, rewards, is_known])

    def _step_cell(self, features: Array, observations: Observations) -> tuple[Array, Array, Array]:
        """The features, and the two states. For one step, `nn.LSTM` takes several times as long."""
        xp, size, memory = get_namespace(features), self.hidden_size, observations[MEMORY_KEY]
        inputs, weights = self._join_inputs(features, memory), self.lstm.all_weights[0]
        input_weight, hidden_weight, *biases = map(to_numpy, weights) if xp is np else weights
        z = input_weight @ inputs + hidden_weight @ memory[:, :size].T
        z = z + (biases[0] + biases[1])[:, None]
        gates = 0.5 + 0.5 * xp.tanh(0.5 * z)
        cell = gates[size : 2 * size] * memory[:, size : 2 * size].T
        cell = cell + gates[:size] * xp.tanh(z[2 * size : 3 * size])
        hidden = gates[3 * size :] * xp.tanh(cell)
        return xp.concatenate([inputs, hidden]), hidden, cell

    def _unroll_sequences(self, inputs: torch.Tensor, minibatch: Observations) -> torch.Tensor:
        """(n, hidden_size), with each sequence starting from its first row's memory."""
        is_first, size = to_numpy(minibatch[SEQUENCE_START_KEY]).copy(), self.hidden_size
        is_first[0] = True
        firsts, sequences = np.flatnonzero(is_first), is_first.cumsum() - 1
        times = np.arange(len(is_first)) - firsts[sequences]
        index = convert_like(times, inputs), convert_like(sequences, inputs)
        padded = inputs.new_zeros(times.max() + 1, len(firsts), inputs.shape[1])
        memory = convert_like(minibatch[MEMORY_KEY][firsts], inputs)[None]
        state = memory[..., :size].contiguous(), memory[..., size : 2 * size].contiguous()
        self.lstm.train()  # cuDNN has no backward pass in evaluation mode.
        return self.lstm(padded.index_put(index, inputs), state)[0][index]
