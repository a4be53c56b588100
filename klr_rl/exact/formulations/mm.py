"""Majorization-minimization (MM): soft problems, each regularized towards the last one's policy.

Step k penalizes KL(π‖ρ)/lambda_p + KL(π‖π_k)/lambda_mm. With 1/λ = 1/lambda_p + 1/lambda_mm and
κ = λ/lambda_mm, that is a soft problem at weight λ against the unnormalized baseline π_k^κ·ρ^(1−κ).
The second term is 0 at π_k and positive elsewhere, so the objective never decreases.
See Bhole et al., Unifying Entropy Regularization in Optimal Control, equations 28, 32 and 48.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from klr_rl.exact.errors import ConvergenceError
from klr_rl.exact.mdp.model import TabularMDP
from klr_rl.exact.operators.stage import Stage, build_reference_policy, build_stages
from klr_rl.exact.solvers.solution import Solution
from klr_rl.exact.solvers.solve import evaluate, trajectory_risk, validate_problem
from klr_rl.exact.solvers.stages import solve_stages
from klr_rl.objective import Objective
from klr_rl.risk import risk, tilt
from klr_rl.utils.validation import validate_integer, validate_numbers

_MAX_ROUNDS = 10_000
_MIN_PROBABILITY = 1e-200  # An action whose probability underflowed could never be chosen again.


@dataclass(frozen=True, eq=False)
class Trace:
    """The history of MM or EM. Row 0 is the baseline, and row k the policy after k rounds.

    Attributes:
        values: Each policy's objective in every state, at the first step: (rounds + 1, S).
        gaps: Each policy's largest suboptimality over states: (rounds + 1,).
        last: The last policy and its values.
    """

    values: np.ndarray
    gaps: np.ndarray
    last: Solution


def iterate_mm(
    model: Any, *, lambda_mm: float, rounds: int | None = None, tol: float = 1e-6, **problem: Any
) -> Trace:
    """Iterate from the baseline, for `rounds` or else until within `tol` of the optimum.

    At the default `lambda_p=inf`, the limit is the classical SOC, RSOC or DRC optimum over the
    actions that the baseline takes.
    """
    step = validate_numbers("lambda_mm", lambda_mm)
    if step.ndim or not 0 < step < math.inf:
        raise ValueError(f"lambda_mm must be a finite number above 0, not {lambda_mm!r}")
    return _run_iterations(*validate_problem(model, problem), step, evaluate, rounds, tol)


def iterate_em(
    model: Any, *, rounds: int | None = None, tol: float = 1e-6, **problem: Any
) -> Trace:
    """Expectation-maximization of the likelihood E[exp(λ·return)], at λ = `lambda_s` above 0.

    The E-step smooths the last policy's trajectories, and the M-step takes their actions'
    conditionals. That is an MM iteration at `lambda_mm` = λ. `values` are log-likelihoods over λ.
    """
    model, objective = validate_problem(model, problem)
    if np.isfinite(objective.lambda_p).any() or not 0 < objective.get_weights(0)[1] < math.inf:
        raise ValueError("EM needs a finite lambda_s above 0, for a likelihood, and no lambda_p")
    objective.require_whole_return("EM")
    return _run_iterations(model, objective, objective.lambda_s, trajectory_risk, rounds, tol)


def _run_iterations(
    model: TabularMDP,
    objective: Objective,
    lambda_mm: np.ndarray,
    evaluate_policy: Callable[..., Solution],
    rounds: int | None,
    tol: float,
) -> Trace:
    stages, inner_tol = build_stages(model, objective), min(tol / 10, 1e-8)
    steps = np.broadcast_to(lambda_mm, len(stages)).tolist()
    optimum = solve_stages(model, objective, stages, inner_tol)
    limit = _MAX_ROUNDS if rounds is None else validate_integer("rounds", rounds, low=0)
    policy = np.broadcast_to(build_reference_policy(model, objective), optimum.pair_policy.shape)
    values, gaps = [], []
    while True:
        table = model.scatter_pairs(policy, 0.0)
        last = evaluate_policy(model, table, tol=inner_tol, **objective.keywords())
        values.append(last.v[0].copy() if objective.horizon else last.v)
        gaps.append(float((optimum.v - last.v).max()))
        is_near = gaps[-1] <= max(tol, last.error_bound + optimum.error_bound)
        if len(gaps) > limit or (rounds is None and is_near):
            break
        by_step = zip(stages, policy if objective.horizon else [policy], steps, strict=True)
        surrogates = [_build_surrogate(model, *step) for step in by_step]
        policy = solve_stages(model, objective, surrogates, inner_tol).pair_policy
    if rounds is None and not is_near:
        raise ConvergenceError(
            f"after {limit:,} rounds the policy is still {gaps[-1]:.1e} short of the optimum: "
            "raise lambda_mm (lambda_s for EM) or tol"
        )
    return Trace(np.array(values), np.array(gaps), last)


def _build_surrogate(
    model: TabularMDP, stage: Stage, policy: np.ndarray, lambda_mm: float
) -> Stage:
    if stage.lambda_p == 0 or lambda_mm == 0:
        return replace(stage, lambda_p=0.0)
    weight = 1 / (1 / stage.lambda_p + 1 / lambda_mm)
    kappa = weight / lambda_mm
    log_ratio = np.log(policy.clip(_MIN_PROBABILITY) / stage.prior.clip(_MIN_PROBABILITY))
    log_ratio, prior = (model.scatter_pairs(x, 0.0) for x in (log_ratio, stage.prior))
    # The baseline's missing mass is a cost of its own: dropping it would move the fixed point.
    missing = -kappa * risk(log_ratio, prior, kappa)
    penalty = np.where(missing > 1e-14, missing / weight, 0.0)
    prior = model.gather_pairs(tilt(log_ratio, prior, kappa))
    return replace(stage, lambda_p=weight, prior=prior, penalty=penalty)
