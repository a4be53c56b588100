"""The result of `solve` with `cvar` or `evar`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from klr_rl.exact.mdp.model import TabularMDP
from klr_rl.objective import Objective

STAY = -1  # In place of an action, and then of the step: keep to a zero-reward loop forever.


class DecisionRule(NamedTuple):
    """One step's policy. State s has the rows `offsets[s] : offsets[s + 1]`, and takes the action
    of the last one whose budget is at most its own."""

    offsets: np.ndarray
    budgets: np.ndarray
    actions: np.ndarray

    @classmethod
    def from_actions(cls, actions: np.ndarray) -> "DecisionRule":
        """The rule that ignores the budget."""
        return cls(np.arange(len(actions) + 1), np.broadcast_to(-np.inf, len(actions)), actions)

    def select_action(self, state: int, budget: float) -> int:
        start, end = self.offsets[state : state + 2]
        return int(
            self.actions[start + self.budgets[start + 1 : end].searchsorted(budget, "right")]
        )


@dataclass(frozen=True, eq=False)
class TailSolution:
    """The best tail of the discounted return, with the start state inside the risk.

    Attributes:
        measure: "cvar" or "evar".
        alpha: The tail's fraction.
        start_value: That measure of the optimal return.
        error_bound: A bound on its distance from the optimum, and from the policy's own measure.
        rules: The policy at each step. The last one applies from its step on.
        threshold: For CVaR, the first budget: the return's α-quantile. A reward r changes the
            budget z to (z − r)/γ.
        lambda_s: For EVaR, the weight at which the policy maximizes the return's entropic risk.
    """

    measure: str
    alpha: float
    start_value: float
    error_bound: float
    model: TabularMDP
    objective: Objective = field(repr=False)
    rules: list[DecisionRule] = field(repr=False)
    threshold: float | None = None
    lambda_s: float | None = None
    stay_actions: Any = field(default=None, repr=False)  # (S,), if a rule may hold STAY.

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = True,
    ) -> tuple[Any, Any]:
        """As in Stable-Baselines3, for one observation or a batch. Pass `state` back at each step.

        The CVaR policy takes the observations of `klr_rl.envs.ObserveReturn(env)`.
        """
        states, returns = self._split_observation(observation)
        steps, budgets = np.zeros(len(returns), int), np.full(len(returns), self.threshold or 0.0)
        if state is not None:
            is_running = np.logical_not(episode_start)
            with np.errstate(all="ignore"):  # An infinite budget selects the right action too.
                next_budgets = (state[1] - (returns - state[2])) / self.objective.gamma
            steps, budgets = state[0] * is_running, np.where(is_running, next_budgets, budgets)
        elif returns.any():
            raise ValueError("the episode is under way: pass the state that predict last returned")
        actions = np.full(len(returns), STAY)
        for row in np.flatnonzero(steps != STAY):
            rule = self.rules[min(steps[row], len(self.rules) - 1)]
            actions[row] = rule.select_action(states.flat[row], budgets[row])
        if (is_staying := actions == STAY).any():
            actions[is_staying] = self.stay_actions[states.ravel()[is_staying]]
        next_state = np.where(is_staying, STAY, steps + 1), budgets, returns
        return actions.reshape(states.shape)[()], next_state

    def _split_observation(self, observation: Any) -> tuple[np.ndarray, np.ndarray]:
        if not isinstance(observation, Mapping):
            if self.measure == "cvar":
                raise ValueError(
                    "the CVaR policy depends on the return so far: "
                    "wrap the environment in klr_rl.envs.ObserveReturn"
                )
            observation = {"observation": observation, "return": np.zeros(np.size(observation))}
        states = np.asarray(observation["observation"])
        if not 0 <= states.min() <= states.max() < self.model.n_states:
            raise ValueError(f"observations must be from 0 to {self.model.n_states - 1}")
        return states, np.array(observation["return"], float).ravel()
