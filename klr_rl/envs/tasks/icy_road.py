"""Minimum-time driving on an icy road: continuous control with a rare catastrophe."""

import math
from typing import Any

import gymnasium as gym
import numpy as np

MIN_SPEED, MAX_SPEED = 0.5, 2.5
RESPONSE = 0.75  # The fraction of the gap to the commanded speed that one step closes.
BEND_SPACING = 15.0


class IcyRoadEnv(gym.Env):
    """The action commands a speed, and each step costs 1 until the end of the road.

    Up to the safe speed, which falls in the bends, the car never skids. Above it, the rate of
    crashes per unit of distance is `ice`·(speed/safe − 1)². A crash costs `crash_cost`, plus 1 for
    each unit left to walk, so that crashing early saves nothing.

    The observation is position, speed and safe speed, each scaled to [−1, 1].
    """

    def __init__(self, length: float = 30.0, ice: float = 0.0125, crash_cost: float = 20.0) -> None:
        if not (0 < length < math.inf and ice >= 0):
            raise ValueError("length must be positive and finite, and ice at least 0")
        self.length, self.ice, self.crash_cost = length, ice, crash_cost
        self.observation_space = gym.spaces.Box(-1, 1, (3,), np.float32)
        self.action_space = gym.spaces.Box(-1, 1, (1,), np.float32)
        self.position, self.speed = 0.0, MIN_SPEED

    @property
    def safe_speed(self) -> float:
        return 1 + 0.2 * self._compute_straightness()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.position, self.speed = 0.0, self.np_random.uniform(MIN_SPEED, 1.0)
        return self._get_observation(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        throttle = (min(max(np.asarray(action).item(), -1.0), 1.0) + 1) / 2
        self.speed += RESPONSE * (MIN_SPEED + throttle * (MAX_SPEED - MIN_SPEED) - self.speed)
        excess = max(self.speed / self.safe_speed - 1, 0.0)
        arrived = self.position + self.speed >= self.length
        distance = self.length - self.position if arrived else self.speed
        self.position += distance
        crashed = self.np_random.random() < -math.expm1(-self.ice * excess**2 * distance)
        cost = distance / self.speed
        if crashed:
            cost += self.crash_cost + self.length - self.position
        return self._get_observation(), -cost, arrived or crashed, False, {"catastrophe": crashed}

    def _compute_straightness(self) -> float:
        return math.cos(2 * math.pi * self.position / BEND_SPACING)

    def _get_observation(self) -> np.ndarray:
        speed = 2 * (self.speed - MIN_SPEED) / (MAX_SPEED - MIN_SPEED) - 1
        position = 2 * self.position / self.length - 1
        return np.array([position, speed, self._compute_straightness()], np.float32)
