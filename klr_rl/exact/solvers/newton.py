"""The fixed point V = TV of a stationary problem, by Newton's method.

T is a monotone γ-contraction, so the residual TV − V bounds the error for any V (MacQueen, 1966):

    V* − TV  lies within  γ/(1−γ)·[min(TV − V), max(TV − V)]

where the range must include 0 if episodes can end. If they cannot, only the differences between
states need finding. V is then centered on 0 and its offset added last, so that rounding follows
the differences and not the offset, which grows as 1/(1−γ).

One tolerance cannot serve values of very different magnitudes, such as those beside a state worth
−1e20. A second, statewise pass then drops the centering, and ignores each residual that is within
its own state's rounding error.

Newton's method is policy iteration (Puterman and Brumelle, 1979), and converges when T is convex or
concave. With a maximizing policy and minimizing dynamics it can cycle, as on a slippery grid. There
each step is damped: (I − βJ)·d = TV − V with β = 1 − 1/damping_horizon. That horizon grows while
the linearization predicts the next backup well. A horizon of 1 is value iteration.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from klr_rl.exact.errors import ConvergenceError
from klr_rl.exact.mdp.model import TabularMDP
from klr_rl.exact.operators.bellman import BellmanOperator, bound_rounding, bound_state_rounding
from klr_rl.exact.operators.stage import Backup, Stage

_MAX_STALLED_STEPS = 100  # Without halving the residual, before the fallback starts.
_EXACT_ACCURACY = 1e-9  # The accuracy at which a Newton step counts as a full policy evaluation.
_LOOSE_ACCURACY = 0.1
_MIN_RESOLUTION = 1e3  # A value or reward below this many error bounds is unresolved.
_NOISY_STEPS, _REFINEMENT_STEPS = 8, 200
_INITIAL_DAMPING_HORIZON = 4.0
_MAX_LINEARIZATION_ERROR = 0.1  # The shortfall of a damped step's backup, relative to its residual.


class Iterate(NamedTuple):
    """An estimate of V, backed up once."""

    v: np.ndarray
    backup: Backup
    residual: np.ndarray  # TV − V
    midrange: float  # The part of the residual that a constant offset of V removes.
    size: float  # The largest |residual − midrange|.
    rounding: float  # The part of the rounding error that counts towards the target.
    state_rounding: np.ndarray | float  # Of each state if the stage is statewise.


def solve_discounted(operator: BellmanOperator, stage: Stage, tol: float) -> tuple[Backup, float]:
    """Solve at γ < 1, to `tol` or as near as rounding allows."""
    model, gamma = operator.model, stage.gamma
    solver = NewtonSolver(operator, stage)
    first = solver.back_up(np.zeros(model.n_states))
    # |T0| ≤ 2·|V|, so this makes `tol` relative to values that are far below 1.
    scale = min(1.0, 10 * (first.size + abs(first.midrange)))
    last = solver.solve(first, target=tol * scale * (1 - gamma))
    backup, value_offset = last.backup, gamma * last.midrange / (1 - gamma)
    if value_offset:
        np.add(backup.v, value_offset, out=backup.v)
        np.add(backup.q, value_offset, out=backup.q)
    bound = (gamma * last.size + last.rounding) / (1 - gamma) + 4 * math.ulp(value_offset)
    if not _has_unresolved_states(model, backup.v, bound, tol):
        return backup, bound
    solver = NewtonSolver(operator, replace(stage, is_statewise=True))
    target = tol * min(scale, find_min_reward(model)) * (1 - gamma) / 2
    last = solver.solve(solver.back_up(backup.v.copy()), target)
    error = gamma * np.abs(last.backup.v - last.v) + last.state_rounding
    return last.backup, float(error.max()) / (1 - gamma)


def find_min_reward(model: TabularMDP) -> float:
    """The smallest magnitude of a nonzero reward, or 1 if that is smaller."""
    return float(np.abs(model.reward).min(where=model.reward != 0, initial=1.0))


def _has_unresolved_states(model: TabularMDP, v: np.ndarray, bound: float, tol: float) -> bool:
    """Whether `bound`, which the largest values set, is too coarse for the smallest."""
    size, limit = np.abs(v), _MIN_RESOLUTION * bound
    if bound > tol:
        return bool(size.min() < min(bound / tol, size.max() / _MIN_RESOLUTION))
    states = np.flatnonzero(size < limit)
    if not states.size:
        return False
    first, end = model.pair_offsets[model.state_offsets[[states[0], states[-1] + 1]]]
    rewards = np.abs(model.reward[first:end])
    outcomes = first + np.flatnonzero((rewards > 0) & (rewards < limit))
    if not outcomes.size:
        return False
    return size[model.pair_of_outcome()[outcomes] // model.n_actions].min() < limit


class NewtonSolver:
    """Finds the fixed point of `operator` at one stage."""

    def __init__(self, operator: BellmanOperator, stage: Stage) -> None:
        self._operator, self._stage, self._model = operator, stage, operator.model
        self._is_centered = stage.is_centered(operator.model)

    def back_up(self, v: np.ndarray) -> Iterate:
        """Apply T to `v`, and measure the residual."""
        next_values = np.zeros(len(v) + 1)
        np.multiply(v, self._stage.gamma, out=next_values[:-1])
        backup = self._operator.backup(self._stage, next_values)
        residual = backup.v - v
        low, high = float(residual.min()), float(residual.max())
        if not math.isfinite(high - low):
            raise ConvergenceError("the values overflowed")
        if self._stage.is_statewise:
            noise, error = bound_state_rounding(self._model, self._stage, backup), np.abs(residual)
            residual[error <= noise / 2] = 0.0  # Below the stopping threshold, to give hysteresis.
            size = float(error.max(where=error > noise, initial=0.0))
            return Iterate(v, backup, residual, 0.0, size, 0.0, noise)
        midrange = (high + low) / 2 if self._is_centered else 0.0
        size = max(high - midrange, midrange - low)
        rounding = bound_rounding(self._model, self._stage, backup)
        return Iterate(v, backup, residual, midrange, size, rounding, rounding)

    def solve(self, point: Iterate, target: float, use_fallback: bool = True) -> Iterate:
        """An iterate whose residual and rounding sum to at most `target`, or is all rounding."""
        point, is_done = self._iterate(point, target, exact=False)
        if is_done:
            return point
        # Full policy evaluation makes the value increase at every step (Hoffman and Karp, 1966).
        for _ in range(1000 + self._model.n_states if use_fallback else 0):
            stage, previous = self._stage, point.size
            if stage.lambda_p > 0:
                stage = stage.with_fixed_policy(self._model, point.backup.policy.copy())
            inner = NewtonSolver(self._operator, stage)
            point, is_evaluated = inner._iterate(inner.back_up(point.v), target / 4, exact=True)
            point = self.back_up(point.v)
            if _is_done(point, previous, target):
                return point
            if not is_evaluated and not point.size < previous:
                break
        raise ConvergenceError(f"the values did not converge: the residual is {point.size:g}")

    def _iterate(self, point: Iterate, target: float, exact: bool) -> tuple[Iterate, bool]:
        """Take steps until done (True) or stalled (False)."""
        best = previous = math.inf
        stalled, self._damping_horizon = 0, _INITIAL_DAMPING_HORIZON
        self._residual_offset = -math.inf if self._is_centered else 0.0
        take_step = self._take_damped_step if self._stage.is_game else self._take_full_step
        while not _is_done(point, previous, target):
            best, stalled = (point.size, 0) if point.size < best / 2 else (best, stalled + 1)
            if stalled > _MAX_STALLED_STEPS:
                return point, False
            scaled_size = point.size * (1 - self._stage.gamma)
            if stalled == _NOISY_STEPS and 0 < scaled_size < 10 * np.max(point.state_rounding):
                point, is_done = self._refine_solution(point, target)
                if is_done:
                    break
            accuracy = _EXACT_ACCURACY if exact else _select_accuracy(point.size, previous, target)
            previous, point = point.size, take_step(point, accuracy)
        return point, True

    def _take_full_step(self, point: Iterate, accuracy: float) -> Iterate:
        """An undamped step. If V is centered, it may target any constant residual.

        Starting at the lowest one makes V increase from below, where inexact solves are safe.
        """
        offset = self._residual_offset
        if self._is_centered:
            offset = min(max(offset, point.midrange - point.size), point.midrange + point.size)
        step = self._operator.compute_step(point.residual - offset, 1.0, accuracy)
        v = self._center_values(point.v + step)
        self._residual_offset = offset + (1 - self._stage.gamma) * (point.v[0] + step[0] - v[0])
        return self.back_up(v)

    def _take_damped_step(self, point: Iterate, accuracy: float) -> Iterate:
        """A damped step, whose linearization error sets the next step's damping horizon."""
        horizon = self._damping_horizon
        rhs = point.residual - (point.residual.mean() if self._is_centered else 0.0)
        step = self._operator.compute_step(rhs, 1 - 1 / horizon, accuracy)
        v = self._center_values(point.v + step)
        expected = self._operator.propagate(point.backup.v, v - point.v)
        next_point = self.back_up(v)
        shortfall = np.maximum(expected - next_point.backup.v - next_point.state_rounding, 0)
        error = math.sqrt(np.square(shortfall).sum() / (np.square(rhs).sum() + 1e-300))
        growth = max(0.1, math.sqrt(_MAX_LINEARIZATION_ERROR / (error + 1e-9)))
        if growth < 1:  # Beyond 1/(1−γ), the horizon has no damping effect.
            horizon = min(horizon, 1 / (1 - self._stage.gamma + 1e-6))
        growth = min(growth, max(2.0, point.size / (next_point.size + 1e-300)))
        self._damping_horizon = min(max(1.0, horizon * growth), 1e15)
        return next_point

    def _refine_solution(self, point: Iterate, target: float) -> tuple[Iterate, bool]:
        """Damped steps, for a residual that full steps do not reduce.

        A full step magnifies rounding by up to 1/(1−γ), which breaks ties between closed sets of
        states differently each time.
        """
        beta = 1 - 1 / _INITIAL_DAMPING_HORIZON
        for _ in range(_REFINEMENT_STEPS):
            previous, rhs = point.size, point.residual - point.midrange
            step = self._operator.compute_step(rhs, beta, _LOOSE_ACCURACY)
            point = self.back_up(self._center_values(point.v + step))
            if _is_done(point, previous, target):
                return point, True
        return point, False

    def _center_values(self, v: np.ndarray) -> np.ndarray:
        return v - (v.max() + v.min()) / 2 if self._is_centered else v


def _select_accuracy(size: float, previous: float, target: float) -> float:
    """Solve loosely while the policy changes, and no more tightly than the target needs."""
    if previous == math.inf:
        return _LOOSE_ACCURACY
    forcing_term = min(size / previous, 1) ** 2 / 4  # Eisenstat and Walker (1996).
    return min(_LOOSE_ACCURACY, max(forcing_term, min(target, size) / size / 4, _EXACT_ACCURACY))


def _is_done(point: Iterate, previous_size: float, target: float) -> bool:
    is_all_rounding = previous_size / 2 <= point.size <= point.rounding or point.size == 0
    return point.size + point.rounding <= 0.99 * target or is_all_rounding
