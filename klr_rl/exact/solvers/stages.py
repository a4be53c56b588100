"""Solve a list of stages: backward induction with a horizon, a fixed point without one."""

import math

import numpy as np

from klr_rl.exact.errors import ConvergenceError
from klr_rl.exact.mdp.model import TabularMDP
from klr_rl.exact.operators.factory import make_operator
from klr_rl.exact.operators.stage import Backup, Stage
from klr_rl.exact.solvers.backward_induction import solve_finite_horizon
from klr_rl.exact.solvers.newton import solve_discounted
from klr_rl.exact.solvers.shortest_path import solve_shortest_path
from klr_rl.exact.solvers.solution import Solution
from klr_rl.objective import Objective
from klr_rl.utils.validation import validate_numbers


def solve_stages(
    model: TabularMDP,
    objective: Objective,
    stages: list[Stage],
    tol: float,
    must_meet_tol: bool = True,
) -> Solution:
    """Solve the problem that `stages` define, and check the error bound against `tol`."""
    check_tol(tol)
    if objective.horizon:
        backup, bound = solve_finite_horizon(model, stages, objective.terminal_reward)
    elif objective.gamma == 1:
        backup, bound = solve_shortest_path(model, stages[0])
    else:
        backup, bound = solve_discounted(make_operator(model, stages[0]), stages[0], tol)
    if (
        must_meet_tol
        and not bound <= tol
        and not bound <= tol * _compute_value_scale(model, backup)
    ):
        raise ConvergenceError(
            f"tol={tol:g} cannot be met: rounding leaves an error of up to {bound:.1e}; raise tol"
        )
    weights = np.broadcast_to(backup.weights, backup.q.shape)
    return Solution(*backup[:3], bound, weights, model, objective, backup.next_values)


def check_tol(tol: float) -> None:
    if not (validate_numbers("tol", tol).ndim == 0 and 0 < tol < math.inf):
        raise ValueError(f"tol must be a number above 0, not {tol!r}")


def _compute_value_scale(model: TabularMDP, backup: Backup) -> float:
    return model.max_reward + np.abs(backup.v).max() + np.abs(backup.next_values).max()
