"""CVaR as a risk-neutral problem, on a state that carries a budget (Bäuerle and Ott, 2011).

    CVaR = max over z of  z − E[max(z − G, 0)]/α

A reward r changes the budget z to (z − r)/γ, and pays max(z, 0) − max(z − r, 0). The value of
those payments is W = max(z, 0) − E[max(z − G, 0)]. The networks get the budget in the entry of the
observation where `ObserveReturn` puts the return.
"""

import math
import warnings
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from klr_rl.agents.networks.arrays import get_namespace, to_float32
from klr_rl.agents.networks.observations import DEFAULT_KEY, Observations
from klr_rl.risk import Array

MISSING_RETURN_MESSAGE = (
    "the best policy for cvar depends on the return so far: pass klr_rl.envs.ObserveReturn(env), "
    "with no wrapper outside it that changes the observations or the rewards"
)


class ReturnBudget(nn.Module):
    """`threshold` is the first budget. With gamma below 1, budgets stay within ±`limit`."""

    def __init__(self, space: spaces.Space, alpha: float, gamma: float) -> None:
        super().__init__()
        self.key = "return" if isinstance(space, spaces.Dict) else DEFAULT_KEY
        part = space.spaces.get(self.key) if isinstance(space, spaces.Dict) else space
        if not (isinstance(part, spaces.Box) and len(part.shape) == 1):
            raise ValueError(MISSING_RETURN_MESSAGE)
        self.alpha, self.gamma, self.threshold, self.limit = alpha, gamma, 0.0, math.inf

    def get_entries(self, observations: Observations) -> Array:
        return observations[self.key][:, -1]

    def replace_entries(self, observations: Observations, entries: Array) -> Observations:
        rows, xp = observations[self.key], get_namespace(entries)
        entries = entries.astype(rows.dtype) if xp is np else entries.to(rows.dtype)
        return observations | {self.key: xp.concatenate([rows[:, :-1], entries[:, None]], 1)}

    def spend(self, budgets: Array, rewards: Array, limit: Any) -> Array:
        """The next budgets. Past every possible return, their size changes nothing."""
        return ((budgets - rewards) / max(self.gamma, 1e-6)).clip(-limit, limit)

    def compute_payments(self, budgets: Array, rewards: Array) -> Array:
        return to_float32(budgets.clip(0.0, None) - (budgets - rewards).clip(0.0, None))

    def convert_values(self, values: np.ndarray, budgets: np.ndarray) -> np.ndarray:
        """From W to z − E[max(z − G, 0)]/α, which is the CVaR if z is G's α-quantile."""
        return budgets + (values - budgets.clip(0.0, None)) / self.alpha

    def insert_budgets(self, observations: Observations) -> Observations:
        """With no record of when each reward came, which only gamma=1 makes exact."""
        return self.replace_entries(observations, self.threshold - self.get_entries(observations))

    def track_budgets(self, returns: np.ndarray, state: Any, is_start: Any) -> tuple[Any, Any]:
        """The budgets and the `returns`, from those of the previous step in `state`."""
        budgets = self.threshold - returns
        if self.gamma < 1 and state is not None:
            budgets = np.where(
                is_start, budgets, self.spend(state[0], returns - state[1], self.limit)
            )
        elif self.gamma < 1 and returns.any():
            warnings.warn(
                f"with cvar and gamma={self.gamma:g}, the budget is exact only if you pass back "
                "the state that predict returns. For the tail of whole episodes, set gamma=1",
                stacklevel=4,
            )
        return budgets, returns

    def get_extra_state(self) -> torch.Tensor:
        return torch.tensor([self.threshold, self.limit], dtype=torch.float64)

    def set_extra_state(self, state: torch.Tensor) -> None:
        self.threshold, self.limit = state.tolist()
