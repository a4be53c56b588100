"""The last few steps as the observation, for an agent with no memory of its own."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from klr_rl.utils.validation import validate_integer

MAX_SIZE = 10_000_000


class ObserveHistory(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """One vector of the last `length` steps, oldest first, with zeros before the episode's start.

    Each step has its observation, then the action and the reward that led to it. Discrete values
    are one-hot. The rewards matter under a risk weight, and whenever they reveal the state.
    """

    def __init__(self, env: gym.Env, length: int = 1) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, length=length)
        super().__init__(env)
        length, parts = (
            validate_integer("length", length),
            (env.observation_space, env.action_space),
        )
        if not all(space.is_np_flattenable for space in parts):
            raise ValueError(f"ObserveHistory needs spaces of a fixed size, not {parts}")
        self._step_size = sum(map(spaces.flatdim, parts)) + 1
        if length * self._step_size > MAX_SIZE:
            raise ValueError(f"length={length} gives over the limit of {MAX_SIZE:,} numbers")
        boxes: Any = [spaces.flatten_space(space) for space in parts]
        dtype: Any = np.float64 if any(box.dtype == np.float64 for box in boxes) else np.float32
        low = np.concatenate([*(box.low for box in boxes), [-np.inf]]).clip(max=0)
        high = np.concatenate([*(box.high for box in boxes), [np.inf]]).clip(min=0)
        bounds = (np.tile(bound, length).astype(dtype) for bound in (low, high))
        self.observation_space = spaces.Box(*bounds, dtype=dtype)  # type: ignore[call-overload]
        self._history = np.zeros(length * self._step_size, dtype)
        self._no_action = np.zeros(boxes[1].shape)

    def reset(self, **keywords: Any) -> tuple[np.ndarray, dict[str, Any]]:
        observation, info = self.env.reset(**keywords)
        self._history = np.zeros_like(self._history)
        return self._append_step(observation, self._no_action, 0.0), info

    def step(self, action: Any) -> Any:
        features = spaces.flatten(self.env.action_space, action)
        observation, reward, *rest = self.env.step(action)
        return self._append_step(observation, features, reward), reward, *rest

    def _append_step(self, observation: Any, action: Any, reward: Any) -> np.ndarray:
        features = spaces.flatten(self.env.observation_space, observation)
        parts: Any = self._history[self._step_size :], features, action, np.ravel(reward)
        self._history = np.concatenate(parts, dtype=self._history.dtype)
        return self._history.copy()
