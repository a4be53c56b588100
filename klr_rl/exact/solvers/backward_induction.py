"""Finite-horizon problems: one Bellman backup for each step, from the last to the first."""

import numpy as np

from klr_rl.exact.errors import ConvergenceError
from klr_rl.exact.mdp.model import TabularMDP
from klr_rl.exact.operators.bellman import bound_rounding
from klr_rl.exact.operators.factory import make_operator
from klr_rl.exact.operators.stage import Backup, Stage


def solve_finite_horizon(
    model: TabularMDP, stages: list[Stage], terminal_reward: np.ndarray | None
) -> tuple[Backup, float]:
    """The backups of all steps, stacked along a first axis, and their error bound."""
    operator = make_operator(model, stages[0], linearize=False)
    steps, n_states, n_pairs = len(stages), model.n_states, len(model.pairs)
    result = Backup(
        v=np.empty((steps, n_states)),
        q=np.empty((steps, n_pairs)),
        policy=np.empty((steps, n_pairs)),
        weights=np.empty((steps, 1 if stages[0].radius is None else n_pairs)),
        next_values=np.empty((steps, n_states + 1)),
    )
    v = np.zeros(n_states) if terminal_reward is None else terminal_reward
    error = bound = 0.0
    for t, stage in reversed(list(enumerate(stages))):
        backup = operator.backup(stage, np.append(stage.gamma * v, 0.0))
        for whole, part in zip(result, backup, strict=True):
            np.asarray(whole)[t] = part
        v = result.v[t]
        error = stage.gamma * error + bound_rounding(model, stage, backup)
        bound = max(bound, error)
    if not np.isfinite(result.v).all():
        raise ConvergenceError("the values overflowed")
    return result, bound
