"""Hold a position in an asset whose price steps are N(μ, σ²) (Udovichenko et al., 2505.16925).

The reward is position × price step. At lambda_s = −α and γ = 1 the best position is μ/(ασ²), and
each step is worth μ²/(2ασ²).
"""

import math
from typing import Any

import gymnasium as gym
import numpy as np


class TradingEnv(gym.Env):
    """The observation is the elapsed fraction of the episode; the action is the position."""

    def __init__(
        self, mean: float = 0.03, variance: float = 0.004, steps: int = 10, max_position: float = 15
    ) -> None:
        if not (variance > 0 and steps >= 1 and 0 < max_position < math.inf):
            raise ValueError("variance, steps and max_position must be positive and finite")
        self.mean, self.variance = mean, variance
        self.steps, self.max_position = steps, max_position
        self.observation_space = gym.spaces.Box(0, 1, (1,), np.float32)
        self.action_space = gym.spaces.Box(-max_position, max_position, (1,), np.float32)
        self._time = 0

    def optimum(self, lambda_s: float) -> tuple[float, float]:
        """The best position, and the entropic risk of an episode that holds it."""
        if lambda_s < 0:
            position = self._clip_position(self.mean / (-lambda_s * self.variance))
        else:
            position = math.copysign(self.max_position, self.mean)
        per_step = position * self.mean + lambda_s * position**2 * self.variance / 2
        return position, self.steps * per_step

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._time = 0
        return self._get_observation(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        position = self._clip_position(np.asarray(action).item())
        price_step = self.mean + math.sqrt(self.variance) * self.np_random.standard_normal()
        self._time += 1
        return self._get_observation(), position * price_step, self._time >= self.steps, False, {}

    def _clip_position(self, position: float) -> float:
        return min(max(position, -self.max_position), self.max_position)

    def _get_observation(self) -> np.ndarray:
        return np.array([self._time / self.steps], np.float32)
