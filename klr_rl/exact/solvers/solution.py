"""The result of `solve` and `evaluate`."""

__lazy_modules__ = ["klr_rl.exact.operators.compiled"]

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from klr_rl.exact.mdp.model import TabularMDP
from klr_rl.exact.operators.compiled import compute_worst_case
from klr_rl.exact.operators.stage import Stage, build_stages
from klr_rl.objective import Formulation, Objective
from klr_rl.risk import tilt


@dataclass(frozen=True, eq=False)
class Solution:
    """Values, policy and tilted dynamics. With a horizon, time is the first axis of each array.

    Attributes:
        v: Soft values (S,).
        pair_q: Action values (P,), aligned with `model.pairs`.
        pair_policy: Probabilities (P,). At `lambda_p=inf`, tied actions share theirs.
        error_bound: A bound on the error of each entry of `v` and `q`, rounding included.
            An entry of `q` that is far larger than `v` also has its own relative rounding.
        pair_weights: The weight (P,) that tilts each pair's outcomes: `lambda_s`, or the one that
            `radius` implies, which is −inf where the ball holds the worst outcome alone. It is NaN
            for other ambiguity sets than the KL ball.
    """

    v: np.ndarray
    pair_q: np.ndarray
    pair_policy: np.ndarray
    error_bound: float
    pair_weights: np.ndarray = field(repr=False)
    model: TabularMDP
    objective: Objective = field(repr=False)
    # The successors' values that gave `q`. Tilting by `v` would magnify its error by the weight.
    _next_values: np.ndarray = field(repr=False)

    @cached_property
    def q(self) -> np.ndarray:
        """`pair_q` as (S, A); −inf where an action is not allowed."""
        return self.model.scatter_pairs(self.pair_q, -np.inf)

    @cached_property
    def policy(self) -> np.ndarray:
        """`pair_policy` as (S, A)."""
        return self.model.scatter_pairs(self.pair_policy, 0.0)

    @cached_property
    def transition_weights(self) -> np.ndarray:
        """`pair_weights` as (S, A); 0 where an action is not allowed."""
        return self.model.scatter_pairs(self.pair_weights, 0.0)

    @property
    def formulation(self) -> Formulation:
        """The name of the problem that was solved."""
        return self.objective.formulation(self.model.is_deterministic)

    @property
    def start_value(self) -> float:
        """The mean of `v` over the model's start states, at the first step."""
        return float(self.model.start @ (self.v[0] if self.objective.horizon else self.v))

    def tilted_probabilities(self, t: int = 0) -> np.ndarray:
        """τ* at step `t`, aligned with `model.probability`."""
        model, step = self.model, t if self.objective.horizon else ...
        next_values, weights = self._next_values[step], self.pair_weights[step]
        if self.objective.ambiguity not in (None, "kl"):
            return compute_worst_case(model, self._stages[0 if step is ... else t], next_values)
        tilted = np.empty_like(model.probability)
        for rows, index in model.group_pairs_by_size():
            y = model.reward[index] + next_values[model.successor[index]]
            tilted[index] = tilt(y, model.probability[index], weights[rows])
        return tilted

    def tilted_model(self, t: int | None = None) -> TabularMDP:
        """The model with the same rewards under the tilted dynamics τ*.

        With a horizon τ* changes with time. Give `t` for one step's dynamics, or leave it out for
        a model of the whole episode, whose state t·S + s is state s at step t.
        """
        if t is None and self.objective.horizon:
            return self._build_unrolled_model(self.objective.horizon)
        return self.model.replace(probability=self.tilted_probabilities(t or 0))

    @cached_property
    def _stages(self) -> list[Stage]:
        return build_stages(self.model, self.objective)

    def _build_unrolled_model(self, horizon: int) -> TabularMDP:
        model, objective = self.model, self.objective
        steps, pair = np.arange(horizon)[:, None], model.pair_of_outcome()
        reward = np.tile(model.reward, (horizon, 1))
        if objective.step_reward is not None:
            reward += objective.step_reward.reshape(horizon, -1)[:, pair]
        if objective.terminal_reward is not None:
            reward[-1] += objective.gamma * np.append(objective.terminal_reward, 0)[model.successor]
        next_steps = (steps + 1).clip(max=horizon - 1)
        return TabularMDP.from_outcomes(
            (steps * model.n_states * model.n_actions + pair).ravel(),
            n_states=horizon * model.n_states,
            n_actions=model.n_actions,
            next_state=(next_steps * model.n_states + model.next_state).ravel(),
            probability=np.concatenate([self.tilted_probabilities(t) for t in range(horizon)]),
            reward=reward.ravel(),
            terminated=(model.terminated | (steps == horizon - 1)).ravel(),
            start=np.pad(model.start, (0, (horizon - 1) * model.n_states)),
            action_labels=model.action_labels,
        )
