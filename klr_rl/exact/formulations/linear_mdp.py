"""The synchronized case, lambda_p = lambda_s = λ > 0, where the Bellman equation is linear.

In the desirability z = exp(λV), it reads z_t = M·z_{t+1} + b. So solutions superpose (Todorov,
2009, Efficient Computation of Optimal Actions; Theorem 9 of Bhole et al.).
"""

__lazy_modules__ = ["scipy.sparse"]

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from klr_rl.exact.operators.stage import build_reference_policy, build_stages
from klr_rl.exact.solvers.solution import Solution
from klr_rl.exact.solvers.solve import solve, validate_problem
from klr_rl.risk import risk, tilt
from klr_rl.utils.validation import validate_numbers


@dataclass(frozen=True, eq=False)
class Desirability:
    """z = exp(λV), held as `log_z`: over a long horizon z itself leaves the range of a float."""

    log_z: np.ndarray
    solution: Solution

    @property
    def z(self) -> np.ndarray:
        """The desirability itself."""
        return np.exp(self.log_z)

    def equation(self, t: int = 0) -> tuple[Any, np.ndarray]:
        """The sparse matrix M and the vector b of step `t`. b holds the outcomes that terminate."""
        model = self.solution.model
        stage = build_stages(model, self.solution.objective)[t]
        n, repeat = model.n_states, model.repeat_by_outcome
        reward = model.reward + (0 if stage.step_reward is None else repeat(stage.step_reward))
        entries = repeat(stage.prior) * model.probability * np.exp(stage.lambda_s * reward)
        indices = repeat(model.pair_states), model.successor
        matrix = csr_array((entries, indices), shape=(n, n + 1))
        return matrix[:, :n], matrix[:, [n]].toarray().ravel()


@dataclass(frozen=True, eq=False)
class Composition(Solution):
    """A composed task's solution. Its policy mixes the components' by `mixture`, (..., S, N)."""

    mixture: np.ndarray


def desirability(model: Any, *, tol: float = 1e-8, **problem: Any) -> Desirability:
    """Solve the linear Bellman equation. Each product M·z is taken as a log-sum-exp."""
    solution = solve_synchronized(model, problem, "the linear Bellman equation", tol)
    return Desirability(np.asarray(solution.objective.lambda_p)[..., None] * solution.v, solution)


def solve_synchronized(model: Any, problem: dict[str, Any], result: str, tol: float) -> Solution:
    """Solve a linear problem, or raise an error that names `result`."""
    model, objective = validate_problem(model, problem)
    if model.is_deterministic:  # SP-DOC: the transition weight is free to match.
        objective = replace(objective, lambda_s=objective.lambda_p, radius=None, ambiguity=None)
    objective.get_synchronized_weight(result)
    return solve(model, tol=tol, **objective.keywords())


def compose(solutions: Sequence[Solution], weights: ArrayLike | None = None) -> Composition:
    """The solution of a mixture of solved tasks, without solving again.

    The tasks may differ only in how they end: in `terminal_reward`, and in the rewards of outcomes
    that terminate. The new task has reward (1/λ) log Σ wₙ·exp(λ·rewardₙ) there. The weights are
    equal by default, and scaled to sum to 1: a common factor only adds a constant to those rewards.
    """
    weights = np.ones(len(solutions)) if weights is None else weights
    probabilities = validate_numbers("weights", weights)
    is_positive = (probabilities > 0) & (probabilities < np.inf)
    if not solutions or probabilities.shape != (len(solutions),) or not is_positive.all():
        raise ValueError("compose needs at least one solution, each with a finite weight above 0")
    probabilities, first = probabilities / probabilities.sum(), solutions[0]
    weight = _validate_tasks(solutions)

    def mix_values(arrays: Sequence[np.ndarray]) -> np.ndarray:
        return risk(np.stack(arrays, axis=-1), probabilities, weight)

    objective, model = first.objective, first.model
    if objective.horizon:
        terminal_rewards = [s.objective.terminal_reward for s in solutions]
        terminal_rewards = [np.zeros(model.n_states) if r is None else r for r in terminal_rewards]
        objective = replace(objective, terminal_reward=mix_values(terminal_rewards))
    mixture = tilt(np.stack([s.v for s in solutions], axis=-1), probabilities, weight)
    policies = np.stack([s.pair_policy for s in solutions], axis=-1)
    rounding = 8 * len(solutions) * max(np.spacing(np.abs(s.v).max()) for s in solutions)
    return Composition(
        v=mix_values([s.v for s in solutions]),
        pair_q=mix_values([s.pair_q for s in solutions]),
        pair_policy=(mixture[..., model.pair_states, :] * policies).sum(axis=-1),
        error_bound=max(s.error_bound for s in solutions) + float(rounding),
        pair_weights=first.pair_weights,
        model=model.replace(reward=mix_values([s.model.reward for s in solutions])),
        objective=objective,
        _next_values=mix_values([s._next_values for s in solutions]),
        mixture=mixture,
    )


def _validate_tasks(solutions: Sequence[Solution]) -> float:
    model, objective = solutions[0].model, solutions[0].objective
    if objective.gamma != 1:
        raise ValueError("composition needs gamma=1: discounting makes the equation nonlinear")
    if model.is_deterministic:
        objective = replace(objective, lambda_s=objective.lambda_p, radius=None, ambiguity=None)
    weight = objective.get_synchronized_weight("composition")
    shared = _get_shared_fields(solutions[0])
    reference = model.scatter_pairs(build_reference_policy(model, objective), 0.0)
    for index, other in enumerate(solutions):
        for name, part in _get_shared_fields(other).items():
            if not np.array_equal(part, shared[name]):
                raise ValueError(
                    f"tasks may differ only in their final rewards, but task {index} differs "
                    f"from task 0 in its {name}"
                )
        if not np.allclose(other.policy, tilt(other.q, reference, weight), atol=1e-6):
            raise ValueError(f"task {index} holds an evaluated policy; compose results of solve")
    return weight


def _get_shared_fields(solution: Solution) -> dict[str, Any]:
    model, problem = solution.model, solution.objective.keywords()
    return problem | {
        "terminal_reward": None,
        "actions": model.pair_of_outcome(),
        "next states": model.successor,
        "probabilities": model.probability,
        "non-terminal rewards": model.reward[~model.terminated],
    }
