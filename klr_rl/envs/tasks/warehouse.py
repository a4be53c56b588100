"""Inventory control under Pareto demand, whose entropic risk is −inf at every averse weight."""

from typing import Any

import gymnasium as gym
import numpy as np

CAPACITY, ORDER_UNIT, MIN_DEMAND = 60.0, 4.0, 3.0
UNIT_COST, HOLDING_COST, SHORTAGE_COST = 1.0, 0.2, 5.0


class WarehouseEnv(gym.Env):
    """Each day, order 4 units for each step of the action. Unmet demand is lost, at a cost.

    The observation is the stock and the elapsed fraction of the season, which ends the episode.
    """

    def __init__(self, days: int = 20, tail_index: float = 2.5) -> None:
        if not (days >= 1 and tail_index > 1):
            raise ValueError("days must be at least 1, and tail_index above 1")
        self.days, self.tail_index, self.day, self.stock = days, tail_index, 0, 0.0
        self.observation_space = gym.spaces.Box(0, np.array([CAPACITY, 1], np.float32))
        self.action_space = gym.spaces.Discrete(8)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.day, self.stock = 0, 0.0
        return np.zeros(2, np.float32), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        order = ORDER_UNIT * int(action)
        demand = MIN_DEMAND * (1 + self.np_random.pareto(self.tail_index))
        balance = min(self.stock + order, CAPACITY) - demand
        self.day, self.stock = self.day + 1, max(balance, 0.0)
        cost = UNIT_COST * order + HOLDING_COST * self.stock + SHORTAGE_COST * max(-balance, 0.0)
        observation = np.array([self.stock, self.day / self.days], np.float32)
        return observation, -cost, self.day >= self.days, False, {}
