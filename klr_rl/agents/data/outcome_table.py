"""How often each state-action pair has occurred, and whether with more than one outcome.

The risk of a single outcome is that outcome. So on the other pairs, squared error has the same
minimizer as the risk loss, and does not read the critic's error as risk.
"""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from klr_rl.agents.data.replay_buffer import Transitions
from klr_rl.agents.networks.arrays import DeviceConstant, to_numpy
from klr_rl.agents.networks.observations import DEFAULT_KEY, STEP_KEY
from klr_rl.risk import Array

NEUTRAL_FACTOR = 1e-9  # Stands for 0, by which the losses would divide.


class OutcomeTable(nn.Module):
    """For Discrete observations and discrete actions."""

    def __init__(self, space: spaces.Discrete, action_count: int) -> None:
        super().__init__()
        self.first_state, self.action_count = int(space.start), action_count
        # The last step of a horizon always terminates, so it has rows of its own.
        self.first_outcomes = np.full((2 * int(space.n) * action_count, 3), -1.0)  # s', r, d
        self.counts = np.zeros(len(self.first_outcomes))
        # For each pair, the factor on the risk weight and the limit of the exponent.
        self.hints = DeviceConstant(np.zeros((2, len(self.counts)), np.float32))
        self.hints.array[0] = NEUTRAL_FACTOR

    def update(self, batch: Transitions, is_recount: bool = False) -> None:
        """With `is_recount`, `batch` may repeat transitions of earlier calls."""
        rows, hints = self._get_rows(batch), self.hints.array
        outcomes = np.array(
            [batch.next_observations[DEFAULT_KEY], batch.rewards, batch.terminated]
        ).T
        is_new = self.first_outcomes[rows, 2] < 0
        self.first_outcomes[rows[is_new]] = outcomes[is_new]
        if is_recount:
            self.counts = np.maximum(self.counts, np.bincount(rows, minlength=len(self.counts)))
        else:
            np.add.at(self.counts, rows, 1)
        previous = hints[:, rows]
        hints[0, rows[(self.first_outcomes[rows] != outcomes).any(axis=1)]] = 1.0
        # Rounded up to a power of 2, so that a device's copy seldom changes.
        hints[1, rows] = np.frexp(self.counts[rows])[1] * math.log(2)
        if (hints[:, rows] != previous).any():
            self.hints.set(hints)

    def get_hints(self, batch: Transitions) -> tuple[Array, Array]:
        """For each transition: 1 if its pair is random and else about 0, and at least the log of
        the pair's count."""
        hints = self.hints.get(batch.rewards)[:, self._get_rows(batch)]
        return hints[0], hints[1]

    def get_extra_state(self) -> torch.Tensor:
        return torch.tensor(np.column_stack([self.first_outcomes, self.counts, self.hints.array.T]))

    def set_extra_state(self, state: Any) -> None:
        state = to_numpy(state)
        self.first_outcomes[:], self.counts[:] = state[:, :3], state[:, 3]
        self.hints.set(state[:, 4:].T.astype(np.float32))

    def _get_rows(self, batch: Transitions) -> Array:
        states = batch.observations[DEFAULT_KEY] - self.first_state
        is_last = batch.next_observations.get(STEP_KEY, 1) == 0
        return 2 * (batch.actions + self.action_count * states) + is_last
