"""What the CVaR and EVaR solvers share: the problem, and its risk-neutral solution."""

import math
from dataclasses import replace

import numpy as np

from klr_rl.exact.mdp.model import MAX_RESULT_SIZE, TabularMDP
from klr_rl.exact.operators.stage import Stage, build_stages
from klr_rl.exact.solvers.solution import Solution
from klr_rl.exact.solvers.stages import solve_stages
from klr_rl.exact.solvers.tails.solution import DecisionRule
from klr_rl.exact.tolerances import EPSILON
from klr_rl.objective import MAX_HORIZON, Objective


class TailProblem:
    """Without a horizon, the policy turns risk-neutral once the remaining steps cannot matter."""

    def __init__(self, model: TabularMDP, objective: Objective, alpha: float) -> None:
        self.model, self.objective, self.alpha = model, objective, alpha
        self.stages = build_stages(model, objective)
        self.is_first_exit = objective.gamma == 1 and not objective.horizon
        self.neutral = solve_stationary(model, self.stages[0]) if not objective.horizon else None
        if self.neutral:
            self.final_values, self.final_error = self.neutral.v, self.neutral.error_bound
            self.final_rules = [DecisionRule.from_actions(select_likeliest_actions(self.neutral))]
        else:
            rewards = objective.terminal_reward
            self.final_values = np.zeros(model.n_states) if rewards is None else rewards
            self.final_error, self.final_rules = 0.0, []
        extra = 0.0 if objective.step_reward is None else np.abs(objective.step_reward).max()
        self.scale = float(model.max_reward + extra + np.abs(self.final_values).max()) or 1.0
        self.rounding = (model.max_outcomes + 8) * EPSILON  # Of one step, relative to its values.

    @property
    def remaining_range(self) -> float:
        """A bound on the range of the return that follows the last step that is solved for."""
        rewards = np.append(self.model.reward, [0.0] * self.model.terminates)
        return 0.0 if self.objective.horizon else np.ptp(rewards) / (1 - self.objective.gamma)

    def list_stages(self, remaining_error: float, tolerance: float, power: int = 1) -> list[Stage]:
        """The horizon's, or enough to discount `remaining_error` to `tolerance`."""
        if self.objective.horizon:
            return self.stages
        ratio, gamma = tolerance / max(remaining_error, tolerance), self.objective.gamma
        count = max(math.ceil(math.log(ratio) / math.log(gamma) / power), 1) if gamma else 1
        if count > MAX_HORIZON or count * self.model.n_states > MAX_RESULT_SIZE:
            raise ValueError(
                f"gamma={gamma:g} needs a policy for each of {count:,} steps, but the limits are "
                f"{MAX_HORIZON:,} steps and {MAX_RESULT_SIZE:,} for steps × states: set a horizon"
            )
        return self.stages * count


def solve_stationary(model: TabularMDP, stage: Stage, **changes: object) -> Solution:
    """The fixed point of `stage` with `changes`, as accurately as rounding allows."""
    stage = replace(stage, **changes)  # type: ignore[arg-type]
    objective = Objective(gamma=stage.gamma, lambda_s=stage.lambda_s)
    return solve_stages(model, objective, [stage], 1e-12, must_meet_tol=False)


def select_best_pairs(model: TabularMDP, scores: np.ndarray) -> np.ndarray:
    """(S,): the index into `model.pairs` of each state's first pair with the highest score."""
    is_best = scores == model.reduce_by_state(scores, np.maximum)[model.pair_states]
    return model.reduce_by_state(np.where(is_best, np.arange(len(scores)), len(scores)), np.minimum)


def select_likeliest_actions(solution: Solution) -> np.ndarray:
    model = solution.model
    return model.pairs[select_best_pairs(model, solution.pair_policy)] % model.n_actions
