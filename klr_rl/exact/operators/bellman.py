"""The Bellman operator of a model, and its linearization for Newton's method.

The operator's Jacobian is J(s, s') = γ Σ_a π*(a|s)·τ*(s'|s,a): the discounted chain of the tilted
policy under the tilted dynamics. A Newton step solves (I − J)·d = TV − V.
"""

from typing import Protocol

import numpy as np

from klr_rl.exact.mdp.model import TabularMDP
from klr_rl.exact.operators.stage import Backup, Stage
from klr_rl.exact.tolerances import EPSILON, TIE_RTOL

# A reward this many times the values may belong to an action that is never taken.
_MAX_REWARD_RATIO = 100


class BellmanOperator(Protocol):
    """The interface between the solvers and an operator."""

    model: TabularMDP

    def backup(self, stage: Stage, next_values: np.ndarray) -> Backup:
        """Back up y = reward + next_values[successor]. The next call may overwrite the result."""

    def compute_step(self, residual: np.ndarray, beta: float, accuracy: float, /) -> np.ndarray:
        """Solve (I − βJ)·d = residual at the last backup, to about that relative accuracy."""

    def propagate(self, residual: np.ndarray, step: np.ndarray, /) -> np.ndarray:
        """residual + J·step, at the last backup."""


def bound_rounding(model: TabularMDP, stage: Stage, backup: Backup) -> float:
    """A bound on the floating-point error of `backup.v`."""
    values = _compute_max_abs(backup.next_values) + _compute_max_abs(stage.penalty)
    rewards = model.max_reward + _compute_max_abs(stage.step_reward)
    threshold = rewards / _MAX_REWARD_RATIO
    if values < threshold and _compute_max_abs(backup.v) < threshold:
        return float(bound_state_rounding(model, stage, backup).max())
    return _compute_relative_rounding(model, stage) * (rewards + values)


def bound_state_rounding(model: TabularMDP, stage: Stage, backup: Backup) -> np.ndarray:
    """`bound_rounding` for each state, from only the terms that contribute to its value."""
    next_values, q = backup.next_values[model.successor], backup.q

    def sum_terms(sign: int) -> np.ndarray:
        terms = np.maximum(sign * model.reward, 0) + np.maximum(sign * next_values, 0)
        return np.maximum.reduceat(terms, model.pair_offsets[:-1])

    # A term exceeds |Q| only if it cancels against the other sign, or is the shift of a risk.
    side = -1 if stage.radius is not None else int(np.sign(stage.lambda_s))
    size = np.abs(q) + 2 * (sum_terms(side) if side else np.minimum(sum_terms(1), sum_terms(-1)))
    if stage.step_reward is not None:
        size += 2 * np.abs(stage.step_reward)
    relative = _compute_relative_rounding(model, stage)
    total = model.reduce_by_state(backup.policy * size)
    if stage.lambda_p:  # The extreme action counts in full, as does any that rounding could hide.
        excess = np.sign(stage.lambda_p) * (q - backup.v[model.pair_states]) + relative * size
        size *= (excess >= 0) & (stage.prior > 0)
        total = np.maximum(total, model.reduce_by_state(size, np.maximum))
    return relative * (total if stage.penalty is None else total + stage.penalty)


def _compute_relative_rounding(model: TabularMDP, stage: Stage) -> float:
    if stage.lambda_p == np.inf and stage.lambda_s == 0 and stage.radius is None:
        return (model.max_outcomes + 4) * EPSILON / 2  # A mean and a maximum need no exp or log.
    summed_actions = 0 if stage.lambda_p == np.inf else model.max_actions
    return (model.max_outcomes + summed_actions + 8) * EPSILON / 2


def _compute_max_abs(x: np.ndarray | None) -> float:
    return 0.0 if x is None else float(max(x.max(), -x.min()))


def share_ties(
    model: TabularMDP, q: np.ndarray, prior: np.ndarray, margin: np.ndarray | float = 0.0
) -> np.ndarray:
    """The greedy policy, with pairs within `margin` of the best weighted as in the prior."""
    best = model.reduce_by_state(np.where(prior > 0, q, -np.inf), np.maximum)[model.pair_states]
    mass = prior * (q >= best - TIE_RTOL * np.abs(best) - margin)
    return mass / model.reduce_by_state(mass)[model.pair_states]
