"""A recurrent policy's memory during training, and the sequences that it learns from."""

from typing import Any

import numpy as np

from klr_rl.agents.data.replay_buffer import Transitions
from klr_rl.agents.data.trackers import EpisodeTracker
from klr_rl.agents.networks.arrays import to_numpy
from klr_rl.agents.networks.observations import MEMORY_KEY, Observations, move_observations
from klr_rl.agents.policies.policy import Policy


class MemoryTracker(EpisodeTracker):
    """Each transition stores its memory, as in R2D2 (Kapturowski et al., 2019).

    sb3-contrib's `predict` takes no reward, so a fraction `reward_dropout` of episodes hide theirs.
    """

    def __init__(self, policy: Policy, reward_dropout: float, rng: np.random.Generator) -> None:
        super().__init__(rng)
        self.policy, self.reward_dropout = policy, reward_dropout
        self._observations: Observations = {}

    def start_episodes(self, count: int) -> dict[str, np.ndarray]:
        return {
            "memory": np.zeros((count, self.policy.memory_size), np.float32),
            "has_rewards": self.rng.random(count) >= self.reward_dropout,
        }

    def augment_observations(self, observations: Observations) -> Observations:
        self._observations = observations | {MEMORY_KEY: self.episodes["memory"]}
        return self._observations

    def record_step(self, transitions: Transitions, actions: Any) -> Transitions:
        policy, previous = self.policy, self.episodes["memory"]
        batch = move_observations(self._observations, policy.device)
        state = to_numpy(policy.compute_next_state(batch, actions))
        rewards = np.where(self.episodes["has_rewards"], transitions.rewards, np.float32("nan"))
        self.episodes["memory"] = memory = policy.encoder.join_memory(state, rewards)
        return transitions._replace(
            observations=transitions.observations | {MEMORY_KEY: previous},
            next_observations=transitions.next_observations | {MEMORY_KEY: memory},
        )


def split_sequences(is_valid: np.ndarray, dones: np.ndarray, max_length: int) -> list[np.ndarray]:
    """The rows of each run of consecutive steps of one episode, cut at `max_length`.

    Args:
        is_valid: (steps, environments), which marks the rows.
        dones: For each row, in time order.
        max_length: Where backpropagation through time is truncated.
    """
    rows = (is_valid.cumsum() - 1).reshape(is_valid.shape).T[is_valid.T]
    follows_row = np.pad(is_valid[:-1], ((1, 0), (0, 0))).T[is_valid.T]
    is_first, positions = ~follows_row | np.roll(dones[rows], 1), np.arange(len(rows))
    offsets = positions - np.maximum.accumulate(positions * is_first)
    return np.split(rows, np.flatnonzero(offsets % max_length == 0)[1:])
