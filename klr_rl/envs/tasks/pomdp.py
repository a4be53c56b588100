"""A partially observable model as a Gymnasium environment."""

import hashlib
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from klr_rl.exact import TabularPOMDP, read_pomdp


class POMDPEnv(gym.Env):
    """Samples a `TabularPOMDP`, or the one in a .pomdp file. Episodes never terminate.

    Nothing has been observed at a reset, which returns the extra index `model.n_observations`.
    """

    def __init__(self, model: TabularPOMDP | str | Path) -> None:
        self.model = model = read_pomdp(model) if isinstance(model, str | Path) else model
        if not isinstance(model, TabularPOMDP):
            raise ValueError(f"model must be a TabularPOMDP or a path, not {type(model).__name__}")
        self.observation_space = gym.spaces.Discrete(model.n_observations + 1)
        self.action_space = gym.spaces.Discrete(model.n_actions)
        pairs = model.action * model.n_states + model.state
        self._offsets = pairs.searchsorted(np.arange(pairs[-1] + 2)).tolist()
        self.state = int(model.start.argmax())

    @property
    def fingerprint(self) -> str:
        """Changes with the model, which may have come from a file that was edited since."""
        m = self.model
        arrays = m.transitions, m.emissions, m.reward, m.start
        return hashlib.sha256(
            b"".join([repr(m.gamma).encode(), *map(np.ndarray.tobytes, arrays)])
        ).hexdigest()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self.state = self._sample_index(self.model.start)
        return self.model.n_observations, {}

    def step(self, action: Any) -> tuple[int, float, bool, bool, dict[str, Any]]:
        model = self.model
        if not 0 <= action < model.n_actions:
            raise ValueError(f"action {action} is not in {self.action_space}")
        pair = int(action) * model.n_states + self.state
        first, last = self._offsets[pair : pair + 2]
        outcome = first + self._sample_index(model.probability[first:last])
        self.state = int(model.next_state[outcome])
        return int(model.observation[outcome]), float(model.reward[outcome]), False, False, {}

    def _sample_index(self, probabilities: np.ndarray) -> int:
        edges = probabilities.cumsum()
        return int(edges.searchsorted(edges[-1] * self.np_random.random(), side="right"))


class TigerEnv(POMDPEnv):
    """Listen (0), or open the left (1) or right (2) door (Kaelbling, Littman and Cassandra, 1998).

    Listening costs 1. The tiger's door costs 100 and the other pays 10, and then it hides anew.
    """

    def __init__(self, accuracy: float = 0.85) -> None:
        unknown, hearing = np.full((2, 2), 0.5), np.where(np.eye(2), accuracy, 1 - accuracy)
        rewards = np.array([[-1, -1], [-100, 10], [10, -100]])[..., None, None]
        labels = ["left", "right"], ["listen", "open-left", "open-right"], ["left", "right"]
        transitions, emissions = [np.eye(2), unknown, unknown], [hearing, unknown, unknown]
        super().__init__(TabularPOMDP(transitions, emissions, rewards, None, 0.95, *labels))
