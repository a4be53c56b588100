"""Count-based exploration for Discrete observations (Strehl and Littman, MBIE-EB, 2008).

Random actions seldom get far past a hazard, and a network makes the unseen look like the seen.
"""

from typing import Any

import numpy as np
from gymnasium import spaces

from klr_rl.agents.config.hyperparameters import KLQHyperparameters


class CountBasedExploration:
    """A pair's bonus is 1/√(its visits), or its successor's discounted bonus if that is more."""

    def __init__(
        self, space: spaces.Discrete, action_count: int, config: KLQHyperparameters
    ) -> None:
        self.first_state, self.config = int(space.start), config
        self.visit_counts = np.zeros((space.n, action_count))
        self.bonus_values = np.full((space.n, action_count), config.initial_bonus)

    def select_actions(
        self, states: np.ndarray, rng: np.random.Generator, is_allowed: Any = True
    ) -> np.ndarray:
        bonus = np.where(is_allowed, self.bonus_values[states - self.first_state], -1.0)
        return (bonus * rng.uniform(self.config.min_bonus_jitter, 1.0, bonus.shape)).argmax(axis=1)

    def update(
        self,
        states: np.ndarray,
        actions: np.ndarray,
        next_states: np.ndarray,
        terminated: Any,
        is_next_allowed: Any = True,
    ) -> None:
        pairs, config = (states - self.first_state, actions), self.config
        np.add.at(self.visit_counts, pairs, 1)
        next_bonus = self.bonus_values[next_states - self.first_state] * is_next_allowed
        next_bonus = config.bonus_discount * next_bonus.max(axis=1)
        target = np.maximum(self.visit_counts[pairs] ** -0.5, next_bonus * ~terminated)
        self.bonus_values[pairs] += config.bonus_learning_rate * (target - self.bonus_values[pairs])

    def get_state(self) -> dict[str, Any]:
        return {"visit_counts": self.visit_counts.copy(), "bonus_values": self.bonus_values.copy()}

    def set_state(self, state: dict[str, Any]) -> None:
        self.visit_counts[:], self.bonus_values[:] = state["visit_counts"], state["bonus_values"]
