"""The protocol for what an agent remembers of each environment's open episode."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from klr_rl.agents.data.replay_buffer import Transitions
from klr_rl.agents.networks.observations import Observations


class EpisodeTracker(ABC):
    """`episodes` has an array with a row for each environment, under each name."""

    episodes: dict[str, np.ndarray]

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng, self.episodes = rng, {}

    def reset(self, env_count: int) -> None:
        self.episodes = self.start_episodes(env_count)

    def restart_episodes(self, is_start: np.ndarray) -> None:
        if count := int(np.count_nonzero(is_start)):
            for name, rows in self.start_episodes(count).items():
                self.episodes[name] = array = self.episodes[name].copy()  # Transitions share it.
                array[is_start] = rows

    @abstractmethod
    def start_episodes(self, count: int) -> dict[str, np.ndarray]:
        """`episodes` at the start of `count` new ones."""

    @abstractmethod
    def augment_observations(self, observations: Observations) -> Observations:
        """What the policy acts on."""

    @abstractmethod
    def record_step(self, transitions: Transitions, actions: Any) -> Transitions:
        """`transitions` as they are stored. `actions` are encoded, with the batch last."""
