"""The best entropic value-at-risk of the return G (Ahmadi-Javid, 2012; Hau et al., 2023).

    EVaR = sup over u > 0 of  f(u) = (the best risk(G; −1/u)) + u·log α

f is not concave, so branch and bound finds its maximum. Let τ be the tilted dynamics at one u. At
any other u', max over policies of E_τ[G + u'·KL(τ‖p)] + u'·log α bounds f from above. That bound is
convex in u' and touches f at u, so its values at the two ends of an interval cover the interval.
"""

import heapq
import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from klr_rl.exact.errors import ConvergenceError, UnboundedError
from klr_rl.exact.kernels.backup import make_scratch
from klr_rl.exact.kernels.entropic_bounds import back_up_entropic_bounds
from klr_rl.exact.mdp.model import TabularMDP
from klr_rl.exact.operators.compiled import flatten_for_kernel, view_outcomes
from klr_rl.exact.operators.stage import Stage
from klr_rl.exact.solvers.tails.problem import (
    TailProblem,
    select_likeliest_actions,
    solve_stationary,
)
from klr_rl.exact.solvers.tails.solution import DecisionRule, TailSolution
from klr_rl.exact.tolerances import DEFAULT_TOL
from klr_rl.risk import risk, tilt

_MAX_EVALUATIONS = 2000


@dataclass
class _Point:
    """The best risk(G; −1/u), and the upper bounds at two multiples of u. None has u·log α."""

    u: float
    value: float
    bounds: np.ndarray
    error: float
    actions: Any  # (T, S)


def solve_evar(problem: TailProblem, tol: float | None) -> TailSolution:
    target = (tol or DEFAULT_TOL) * min(problem.scale, 1.0)
    evaluate = partial(_evaluate_steps, problem, target)
    if problem.is_first_exit:
        evaluate = partial(_evaluate_first_exit, {math.inf: (problem.model, problem.stages[0])})
    final_rules = [] if problem.is_first_exit else problem.final_rules
    log_alpha = math.log(problem.alpha)

    def get_score(point: _Point) -> float:
        return point.value + (log_alpha and point.u * log_alpha)

    best = neutral = evaluate(math.inf, (1.0, 1.0))
    intervals, u = [], problem.scale
    if log_alpha:
        while (best := evaluate(u, (1.0, 1.0))).value == -math.inf:
            u *= 8
        # Beyond this u, even the best mean cannot make up for u·log α.
        intervals = [(-neutral.value, 0.0, (get_score(best) - neutral.value) / log_alpha)]
    for _ in range(_MAX_EVALUATIONS):
        gap = max(-intervals[0][0] - get_score(best), 0.0) if intervals else 0.0
        if gap <= max(target / 2, 2 * best.error):
            break
        parent_bound, low, high = heapq.heappop(intervals)
        u = (low + high) / 2
        point = evaluate(u, (low / u, high / u))
        best = max(best, point, key=get_score)
        for end, bound in zip((low, high), point.bounds, strict=True):
            bound = min(max(bound + end * log_alpha, get_score(point)), -parent_bound)
            if end == low:  # The risk rises with u.
                bound = min(bound, point.value + low * log_alpha)
            heapq.heappush(intervals, (-bound, min(end, u), max(end, u)))
    else:
        raise ConvergenceError(f"tol cannot be met with evar: the error is {gap:.1e}; raise tol")
    return TailSolution(
        "evar",
        problem.alpha,
        get_score(best),
        gap + best.error,
        problem.model,
        problem.objective,
        [*map(DecisionRule.from_actions, best.actions), *final_rules],
        lambda_s=-1 / best.u,
    )


def _evaluate_steps(
    problem: TailProblem, target: float, u: float, ratios: tuple[float, float]
) -> _Point:
    """By backward induction at the weights −γ^t/u."""
    model, gamma = problem.model, problem.objective.gamma
    truncation = problem.remaining_range**2 / (8 * u)  # Hoeffding's lemma.
    stages = problem.list_stages(truncation, target / 4, power=2)
    outcomes, scratch = view_outcomes(model), make_scratch(len(model.reward))
    values, q = np.zeros((3, model.n_states + 1)), np.empty((3, len(model.pairs)))
    values[:, :-1], error = problem.final_values, problem.final_error
    pairs = np.empty((len(stages), model.n_states), np.int64)
    for t, stage in reversed(list(enumerate(stages))):
        weights = gamma, -max(gamma**t / u, 1e-100 / problem.scale), *ratios
        per_pair = flatten_for_kernel(stage.prior), flatten_for_kernel(stage.step_reward), q
        largest = back_up_entropic_bounds(outcomes, values, weights, per_pair, pairs[t], scratch)
        error = gamma * error + problem.rounding * (problem.scale + largest)
    error += gamma ** (2 * len(stages)) * truncation
    return _Point(
        u,
        *_mix_start_states(model, values[:, :-1], u, ratios),
        error,
        model.pairs[pairs] % model.n_actions,
    )


def _evaluate_first_exit(
    problems: dict[float, tuple[TabularMDP, Stage]], u: float, ratios: tuple[float, float]
) -> _Point:
    """From fixed points, over the states whose risk is finite.

    `problems` keeps the exclusions that each u needed, since every smaller u needs them too.
    """
    model, stage = problems[min(key for key in problems if key >= u)]
    while True:
        try:
            solution = solve_stationary(model, stage, lambda_s=-1 / u)
            break
        except UnboundedError as error:
            model, stage, is_excluded = _exclude_state(model, stage, error.state)
            if model.start[is_excluded].any():
                return _Point(u, -math.inf, np.array([-math.inf, math.inf]), 0.0, None)
            problems[u] = model, stage
    tilted, values = solution.tilted_probabilities(), [solution.v]
    y = model.reward + np.append(solution.v, 0.0)[model.successor]
    penalty = solution.pair_q - np.add.reduceat(tilted * y, model.pair_offsets[:-1])
    penalty[penalty <= 4 * solution.error_bound] = 0.0  # Rounding must not reward a loop.
    for ratio in ratios:
        reward = model.reward + ratio * model.repeat_by_outcome(penalty)
        try:
            bound = solve_stationary(model.replace(probability=tilted, reward=reward), stage)
            values.append(bound.v + bound.error_bound)
        except (UnboundedError, ConvergenceError):
            values.append(np.full(model.n_states, np.inf))
    mixed = _mix_start_states(model, np.array(values), u, ratios)
    return _Point(u, *mixed, solution.error_bound, [select_likeliest_actions(solution)])


def _exclude_state(
    model: TabularMDP, stage: Stage, state: int
) -> tuple[TabularMDP, Stage, np.ndarray]:
    """Forbid the pairs that can reach `state` or a state left with no pair. Also those states."""
    is_excluded, count = np.arange(model.n_states + 1) == state, 0
    while count < (count := is_excluded.sum()):
        is_forbidden = np.logical_or.reduceat(is_excluded[model.successor], model.pair_offsets[:-1])
        prior = stage.prior * ~is_forbidden
        is_excluded[:-1] |= model.reduce_by_state(prior) == 0
    is_unused = is_excluded[model.pair_states]
    prior = np.where(is_unused, 1.0, prior)
    model = model.replace(terminated=model.terminated | model.repeat_by_outcome(is_unused))
    prior /= model.reduce_by_state(prior)[model.pair_states]
    return model, replace(stage, prior=prior), is_excluded[:-1]


def _mix_start_states(
    model: TabularMDP, values: np.ndarray, u: float, ratios: tuple[float, float]
) -> tuple[float, np.ndarray]:
    """The risk of the first row of `values` over the start states, and the bounds of the rest."""
    value, tilted = (
        float(risk(values[0], model.start, -1 / u)),
        tilt(values[0], model.start, -1 / u),
    )
    means = values[:, tilted > 0] @ tilted[tilted > 0]
    return value, means[1:] + np.array(ratios) * (value - means[0])
