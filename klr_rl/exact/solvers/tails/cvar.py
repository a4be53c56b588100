"""The best conditional value-at-risk of the return G (Bäuerle and Ott, 2011).

    CVaR = max over z of  z − U(z)/α,        U(z) = min over policies of E[max(z − G, 0)]

U comes from backward induction over piecewise linear functions. They are exact while the returns
take few values. Otherwise they are simplified, ever less until `tol` or a work limit is reached.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from klr_rl.exact.errors import ConvergenceError
from klr_rl.exact.kernels.base import Outcomes
from klr_rl.exact.kernels.shortfall import Shortfall, back_up_shortfall, compute_pair_nodes
from klr_rl.exact.mdp.model import TabularMDP
from klr_rl.exact.operators.compiled import view_outcomes
from klr_rl.exact.operators.stage import Stage
from klr_rl.exact.solvers.end_components import (
    collapse_end_components,
    find_end_components,
    terminate_in_absorbing_states,
)
from klr_rl.exact.solvers.tails.problem import TailProblem, select_best_pairs, solve_stationary
from klr_rl.exact.solvers.tails.solution import STAY, DecisionRule, TailSolution
from klr_rl.exact.tolerances import DEFAULT_TOL, EPSILON

# Work is counted in merged atoms. A refinement starts only if the last pass was below the limit.
_DEFAULT_WORK_LIMIT, _MAX_WORK_LIMIT, _STEP_WORK, _PAIR_WORK = 10**7, 10**9, 300, 20
_REFINEMENT_FACTOR = 16  # Of the tolerance. It costs about its square root.


@dataclass
class _Pass:
    """One backward induction."""

    value: float
    threshold: float
    error: float
    work: int
    rules: list[DecisionRule]


def solve_cvar(problem: TailProblem, tol: float | None) -> TailSolution:
    """Without `tol`, the accuracy is the default one or what the default work limit allows."""
    target = (tol or DEFAULT_TOL) * min(problem.scale, 1.0)
    limit = _MAX_WORK_LIMIT if tol else _DEFAULT_WORK_LIMIT
    solver = _FirstExitSolver(problem, limit) if problem.is_first_exit else _Solver(problem)
    tolerance, floor = 0.02 * problem.scale, 8 * EPSILON * problem.scale
    best = last = solver.run(tolerance)
    while best.error > target and last.work < limit and tolerance > floor:
        factor = min(max(2 * last.error / target, 4), _REFINEMENT_FACTOR)
        tolerance /= factor
        last = solver.run(tolerance)
        best = min(best, last, key=lambda result: result.error)
    if tol and best.error > tol * max(problem.scale * (tolerance <= floor), 1.0):
        raise ConvergenceError(
            f"tol={tol:g} cannot be met with cvar: the error bound is {best.error:.1e}; raise tol"
        )
    return TailSolution(
        "cvar",
        problem.alpha,
        best.value,
        best.error,
        problem.model,
        problem.objective,
        best.rules + problem.final_rules,
        threshold=best.threshold,
        stay_actions=solver.stay_actions,
    )


class _Solver:
    """For a horizon or a discount."""

    def __init__(self, problem: TailProblem) -> None:
        self.problem, self.stay_actions = problem, np.empty(0, int)

    def run(self, tolerance: float) -> _Pass:
        problem, gap = self.problem, self.problem.remaining_range / 4  # The most of E|G − V|/2.
        stages = problem.list_stages(gap, tolerance / 4)
        result = self._run_steps(problem.model, stages, problem.final_values, 0.0, tolerance)
        result.error += problem.objective.gamma ** len(stages) * gap / problem.alpha
        return result

    def _run_steps(
        self,
        model: TabularMDP,
        stages: list[Stage],
        final_values: np.ndarray,
        final_floor: float,
        tolerance: float,
    ) -> _Pass:
        """From U = final_floor + max(z − final_values, 0) after the last of `stages`."""
        problem, outcomes, size = self.problem, view_outcomes(model), model.n_states
        atoms = np.column_stack([np.append(final_values, 0.0), np.ones(size + 1)])
        shortfall = Shortfall(np.append(np.full(size, final_floor), 0), np.arange(size + 2), atoms)
        # Where the tail is indifferent, the action with the best mean is preferred.
        y = model.reward + stages[0].gamma * atoms[model.successor, 0]
        means = np.add.reduceat(model.probability * y, model.pair_offsets[:-1])
        order, zeros = np.lexsort((-means, model.pair_states)), np.zeros(len(means))
        actions = model.pairs % model.n_actions
        actions[actions >= problem.model.n_actions] = STAY
        error, work, rules = problem.final_error, 0, []
        for t, stage in reversed(list(enumerate(stages))):
            rounding = problem.rounding * float(np.abs(shortfall.atoms[:, 0]).max() + problem.scale)
            # The error of step t counts γ^t, and its work falls as the tolerance's square root.
            chord = max(tolerance / max(stage.gamma ** (2 * t / 3), 1e-30), rounding)
            shortfall, offsets, switches, step_error, count = back_up_shortfall(
                outcomes,
                np.where(stage.prior[order] > 0, order, -1),
                zeros if stage.step_reward is None else np.array(stage.step_reward),
                stage.gamma,
                shortfall,
                (chord, rounding),
            )
            rounding *= model.max_actions + math.sqrt(np.diff(shortfall.offsets).max())
            error = stage.gamma * error + step_error + rounding
            work += count + _PAIR_WORK * len(order) + _STEP_WORK
            step_actions = actions[switches[:, 1].astype(int)]
            rules.append(DecisionRule(offsets.copy(), switches[:, 0].copy(), step_actions))
        z, values = _mix_start_states(model, shortfall)
        scores = z - values / problem.alpha
        best = scores.argmax()
        return _Pass(float(scores[best]), float(z[best]), error / problem.alpha, work, rules[::-1])


class _FirstExitSolver(_Solver):
    """Two finite horizons bound the value. One ends with the neutral optimum's mean as a certain
    reward, and the other with what the neutral policy attains at least, given its variance."""

    def __init__(self, problem: TailProblem, work_limit: int) -> None:
        super().__init__(problem)
        self.work_limit = work_limit
        assert problem.neutral is not None
        (stage,), v, self.step_count = problem.stages, problem.final_values, 8
        model = terminate_in_absorbing_states(problem.model, stage)
        y = model.reward + np.append(v, 0.0)[model.successor]
        deviations = y - model.repeat_by_outcome(v[model.pair_states])
        deviations[np.abs(deviations) <= 2 * problem.final_error] = 0.0
        is_taken = np.zeros(len(model.pairs))
        is_taken[select_best_pairs(model, problem.neutral.pair_policy)] = 1.0
        variance = solve_stationary(model.replace(reward=deviations**2), stage, prior=is_taken).v
        self.lower = *self._add_stay_action(model, stage), math.sqrt(max(variance.max(), 0)) / 2
        # A zero-reward loop would let a policy wait for the certain reward at the horizon.
        reduced, stage, roots = collapse_end_components(problem.model, stage)
        reduced = reduced.replace(start=np.bincount(roots, model.start, model.n_states))
        self.upper = reduced, stage, solve_stationary(reduced, stage).v

    def run(self, tolerance: float) -> _Pass:
        while True:
            (model, stage, floor), count = self.lower, self.step_count
            low = self._run_steps(
                model, [stage] * count, self.problem.final_values, floor, tolerance
            )
            model, stage, values = self.upper
            high = self._run_steps(model, [stage] * count, values, 0.0, tolerance)
            gap, error = max(high.value - low.value, 0.0), max(low.error, high.error)
            work = low.work + high.work
            if gap <= 2 * error or work > 3 * self.work_limit:
                return replace(low, error=gap + error, work=work)
            self.step_count *= 2

    def _add_stay_action(self, model: TabularMDP, stage: Stage) -> tuple[TabularMDP, Stage]:
        """In each zero-reward loop, one more action, which terminates with the 0 of staying."""
        is_inner, count = find_end_components(model, stage)[0], model.n_actions
        self.stay_actions = model.pairs[select_best_pairs(model, is_inner * 1.0)] % count
        states = np.unique(model.pair_states[is_inner])
        ones = np.ones(len(states))
        extended = TabularMDP.from_outcomes(
            np.append(
                model.repeat_by_outcome(model.pairs + model.pair_states),
                states * (count + 1) + count,
            ),
            n_states=model.n_states,
            n_actions=count + 1,
            next_state=np.append(model.next_state, states),
            probability=np.append(model.probability, ones),
            reward=np.append(model.reward, 0 * ones),
            terminated=np.append(model.terminated, ones > 0),
            start=model.start,
        )
        prior = np.ones(len(extended.pairs))
        prior[extended.pairs % (count + 1) < count] = stage.prior
        return extended, replace(stage, prior=prior)


def _mix_start_states(model: TabularMDP, shortfall: Shortfall) -> tuple[np.ndarray, np.ndarray]:
    """The nodes z of U from the start distribution, and U there."""
    states = np.flatnonzero(model.start)
    offsets = np.array([[0, 1], [0, len(states)]], np.uint64)
    columns = states.astype(np.uint32), model.start[states], np.zeros(len(states))
    nodes = compute_pair_nodes(Outcomes._make([*offsets, *columns]), 0, 0.0, 1.0, shortfall)[0]
    return nodes[1:, 0], nodes[1:, 1]
