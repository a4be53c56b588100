"""The return so far, as part of the observation."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class ObserveReturn(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Adds the sum of the episode's rewards, on which the best policy for CVaR depends.

    It is appended to a vector. A Dict gains the key "return", and any other observation, such as
    an index or an image, becomes a Dict of "observation" and "return".
    """

    def __init__(self, env: gym.Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)
        space, self.episode_return = env.observation_space, 0.0
        if isinstance(space, spaces.Box) and len(space.shape) <= 1:
            dtype: Any = np.promote_types(space.dtype, np.float32)
            low, high = np.append(space.low, -np.inf), np.append(space.high, np.inf)
            self.observation_space = spaces.Box(low.astype(dtype), high.astype(dtype), dtype=dtype)
            return
        subspaces = dict(space) if isinstance(space, spaces.Dict) else {"observation": space}
        if "return" in subspaces:
            raise ValueError("the observation already has the key 'return'")
        return_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
        self.observation_space = spaces.Dict(subspaces | {"return": return_space})

    def reset(self, **keywords: Any) -> tuple[Any, dict[str, Any]]:
        (observation, info), self.episode_return = self.env.reset(**keywords), 0.0
        return self._add_return(observation), info

    def step(self, action: Any) -> Any:
        observation, reward, *rest = self.env.step(action)
        self.episode_return += float(reward)
        return self._add_return(observation), reward, *rest

    def _add_return(self, observation: Any) -> Any:
        if isinstance(self.observation_space, spaces.Box):
            return np.append(observation, self.episode_return).astype(self.observation_space.dtype)
        if not isinstance(self.env.observation_space, spaces.Dict):
            observation = {"observation": observation}
        return {**observation, "return": np.array([self.episode_return])}
