"""What a benchmark task offers beyond `gym.Env`."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np


class BenchmarkEnv(gym.Env, ABC):
    """A policy is given by its deterministic actions at `test_observations`, with no KL term."""

    gamma: ClassVar[float]
    risk_weights: ClassVar[tuple[float, float]]
    """An averse and a seeking `lambda_s` at which, with `gamma`, the optimal policy changes."""
    test_observations: np.ndarray  # (n, d)
    start_probabilities: np.ndarray  # (n,)

    @abstractmethod
    def compute_optimal_actions(self, gamma: float, lambda_s: float) -> np.ndarray:
        """An optimal policy's actions at `test_observations`."""

    @abstractmethod
    def evaluate_actions(self, actions: Any, gamma: float, lambda_s: float) -> np.ndarray:
        """The values at `test_observations` of the policy that takes `actions` there."""
