"""Stochastic shortest paths: γ = 1 until termination (Bertsekas and Tsitsiklis, 1991).

At γ = 1 the operator T is monotone but need not contract, so the residual alone bounds nothing.
A bracket does: if T(V + εw) < V + εw and T(V − εw) > V − εw in every state, then backups from any
start finish between the two. The expected number of steps to the exit serves as w. V itself comes
from discounted problems with γ ever nearer 1, whose values grow without limit if V is infinite.
Optimistic value iteration (Hartmanns and Kaminski, 2020) verifies its upper bound in the same way.
"""

__lazy_modules__ = ["klr_rl.exact.solvers.end_components"]  # It imports SciPy.

from dataclasses import replace

import numpy as np

from klr_rl.exact.errors import ConvergenceError, UnboundedError
from klr_rl.exact.mdp.model import TabularMDP
from klr_rl.exact.operators.bellman import BellmanOperator, bound_state_rounding, share_ties
from klr_rl.exact.operators.factory import make_operator
from klr_rl.exact.operators.stage import Backup, Stage
from klr_rl.exact.solvers.end_components import collapse_end_components, prefer_exits
from klr_rl.exact.solvers.newton import NewtonSolver, find_min_reward
from klr_rl.exact.tolerances import EPSILON

_DISCOUNT_RATES = (1e-2, 1e-4, 1e-6, 1e-8, 1e-10)  # Values of 1 − γ.
_BRACKET_STEPS = 30
_MAX_SWEPT_OUTCOMES = 1e9  # The budget of plain value iteration.
_UNDEFINED_MESSAGE = (
    "at gamma=1 the value is unbounded or undefined: episodes can cycle forever with zero net "
    "reward, or last too many steps to converge; set a horizon or gamma below 1"
)

ValueBounds = tuple[np.ndarray, np.ndarray]  # V, and a bound on the error of each entry.


def solve_shortest_path(model: TabularMDP, stage: Stage) -> tuple[Backup, float]:
    """The total reward until termination. Staying in a zero-reward loop forever has value 0."""
    stage = replace(stage, is_statewise=True)
    reduced, reduced_stage, representative = collapse_end_components(model, stage)
    operator = make_operator(reduced, reduced_stage)
    try:
        v, error = _solve_by_continuation(operator, reduced_stage)
    except ConvergenceError:
        v, error = _find_monotone_limit(operator, reduced_stage)
    v, error, operator = v[representative], error[representative], make_operator(model, stage)
    upper_q = _back_up(operator, stage, v + error).q.copy()
    backup = _back_up(operator, stage, v)
    rounding = bound_state_rounding(model, stage, backup)
    error = error + rounding
    if stage.lambda_p == np.inf:
        # A tie within the error bound can lose that much at each of very many steps.
        policy = share_ties(model, backup.q, stage.prior, rounding[model.pair_states])
        if reduced.n_actions > model.n_actions:
            # Staying in an end component ties with leaving it, but only leaving attains V.
            margin = upper_q - backup.q + error[model.pair_states]
            loose = share_ties(model, backup.q, stage.prior, margin)
            policy = prefer_exits(model, stage, policy, loose, np.abs(v) <= error)
        backup = backup._replace(policy=policy)
    return backup, float(error.max())


def _solve_by_continuation(operator: BellmanOperator, stage: Stage) -> ValueBounds:
    model = operator.model
    v = growth = np.zeros(model.n_states)
    scale = np.abs(_back_up(operator, stage, v).v).max()  # Of the rewards that a policy takes.
    if not scale:
        return v, v
    is_growing, min_scale = False, min(scale, find_min_reward(model))
    for rate in _DISCOUNT_RATES:
        discounted = replace(stage, gamma=1 - rate, is_statewise=model.terminates)
        solver = NewtonSolver(operator, discounted)
        try:
            point = solver.solve(solver.back_up(v), 1e-4 * min_scale * rate)
        except ConvergenceError:
            break
        next_v = point.backup.v + point.midrange * (1 - rate) / rate
        previous, growth, v = growth, next_v - v, next_v
        is_growing = bool(np.abs(growth).max() > max(0.9 * np.abs(previous).max(), 1e-3 * scale))
        if not is_growing and model.terminates:
            try:
                return _solve_undiscounted(operator, stage, v, EPSILON * min_scale)
            except ConvergenceError:
                continue
    if is_growing:
        state = int(np.abs(growth).argmax())
        raise UnboundedError(
            f"the value is unbounded ({np.sign(growth[state]) * np.inf:+}) in state "
            f"{model.state_labels[state]!r}: at gamma=1, rewards or costs accumulate forever "
            "there, or |lambda_s| is too large; set a horizon or gamma below 1",
            state,
        )
    raise ConvergenceError("no upper and lower bounds on the value could be verified")


def _solve_undiscounted(
    operator: BellmanOperator, stage: Stage, guess: np.ndarray, target: float
) -> ValueBounds:
    """Solve at γ = 1 down to rounding or `target`, and bound the error of each state."""
    solver = NewtonSolver(operator, stage)
    point = solver.solve(solver.back_up(guess), target, use_fallback=False)
    gaps = [_find_bracket(operator, stage, point.v, side, target) for side in (-1, 1)]
    return point.v, np.maximum(*gaps)


def _find_bracket(
    operator: BellmanOperator, stage: Stage, v: np.ndarray, side: int, target: float
) -> np.ndarray:
    """The distances from `v` to values that every backup moves strictly back towards it."""
    solver, bound = NewtonSolver(operator, stage), v
    for step in range(_BRACKET_STEPS):
        point = solver.back_up(bound)
        excess = side * (point.backup.v - bound) + point.state_rounding
        if (excess < 0).all():
            return np.abs(bound - v)
        # The margin widens the bracket, so it grows only if rounding defeats a small one.
        margin = min(2, 2**step / 4) * point.state_rounding + target
        rhs = np.where(excess > -margin / 2, excess + margin, 0.0)
        # Damping keeps the step short in a loop with no exit.
        bound = bound + side * operator.compute_step(rhs, 1 - _DISCOUNT_RATES[-1], 1e-3)
    raise ConvergenceError("no upper and lower bounds on the value could be verified")


def _find_monotone_limit(operator: BellmanOperator, stage: Stage) -> ValueBounds:
    """Value iteration from 0, for zero-reward loops that the tilted dynamics can enforce.

    If the first backup has one sign, it moves one way only, and its limit is the total reward.
    Otherwise the limits from the costs alone and from the rewards alone bound it on each side.
    """
    model, zeros = operator.model, np.zeros(operator.model.n_states)
    first = _back_up(operator, stage, zeros).v
    if not first.min() < 0 < first.max():
        return _iterate_values(operator, stage, zeros)
    limits, sides = [], [(np.minimum, stage.penalty), (np.maximum, None)]
    if not stage.is_game:  # Exact: the lower limit for a maximizer, the upper for a minimizer.
        del sides[0 if stage.lambda_s < 0 or stage.radius is not None else 1]
    for clip, penalty in sides:
        clipped = make_operator(model.replace(reward=clip(model.reward, 0)), stage)
        start, _ = _iterate_values(clipped, replace(stage, penalty=penalty), zeros)
        limits.append(_iterate_values(operator, stage, start))
    (low, low_error), (high, high_error) = limits[0], limits[-1]
    if (high - low > low_error + high_error).any():
        raise ConvergenceError(_UNDEFINED_MESSAGE)
    return low, 2 * (low_error + high_error)


def _iterate_values(operator: BellmanOperator, stage: Stage, v: np.ndarray) -> ValueBounds:
    """Back up `v` until no value changes, and bound the rounding of each state."""
    for steps in range(1, int(min(_MAX_SWEPT_OUTCOMES / len(operator.model.reward), 50_000))):
        backup = _back_up(operator, stage, v)
        if np.array_equal(backup.v, v):
            return v, steps * bound_state_rounding(operator.model, stage, backup)
        v = backup.v.copy()
    raise ConvergenceError(_UNDEFINED_MESSAGE)


def _back_up(operator: BellmanOperator, stage: Stage, v: np.ndarray) -> Backup:
    return operator.backup(stage, np.append(v, 0.0))
