"""Keeps one freak reward from setting the scale of every value."""

import math
import warnings
from dataclasses import dataclass

import numpy as np

MAX_REWARD = 1e15  # The squares of larger values overflow float32.
TERMINAL_ALLOWANCE = 10  # A terminal reward may be a goal, which the agent must want to revisit.


@dataclass
class RewardLimit:
    """The two largest magnitudes that different steps have had.

    Rewards are stored as they are and clipped when they are used. So once a similar reward occurs
    again, the limit rises and both count in full.
    """

    largest: float = 0.0
    second_largest: float = 0.0
    is_largest_terminal: bool = False

    def get_limit(self, factor: float) -> float:
        """inf unless the largest reward is an outlier: over `factor` times every other."""
        threshold = factor * self.second_largest if self.second_largest else math.inf
        if self.is_largest_terminal:
            limit = threshold = threshold * TERMINAL_ALLOWANCE
        else:
            limit = self.second_largest if self.largest > threshold else threshold
        return min(limit, MAX_REWARD) if self.largest > min(threshold, MAX_REWARD) else math.inf

    def update(self, rewards: np.ndarray, terminated: np.ndarray) -> bool:
        """With one step of the environments. Returns whether either magnitude changed."""
        if not len(rewards):
            return False
        index = abs(rewards).argmax() if len(rewards) > 1 else 0
        if (magnitude := abs(float(rewards[index]))) <= self.second_largest:
            return False
        if magnitude > self.largest:
            self.is_largest_terminal = bool(terminated[index])
        self.second_largest, self.largest = sorted((magnitude, self.largest))
        if self.second_largest > MAX_REWARD:
            raise ValueError(
                f"rewards of magnitude {magnitude:g} exceed {MAX_REWARD:g}: scale them down"
            )
        return True

    def warn_if_clipping(self, factor: float) -> None:
        if (limit := self.get_limit(factor)) < math.inf:
            warnings.warn(
                f"one reward has the magnitude {self.largest:g}, and no other exceeds "
                f"{self.second_largest:g}. It counts as {limit:g} until a similar one occurs",
                stacklevel=3,
            )
