"""`solve` and `evaluate`."""

__lazy_modules__ = [
    "klr_rl.exact.solvers.beliefs.solver",
    "klr_rl.exact.solvers.tails.cvar",
    "klr_rl.exact.solvers.tails.evar",
]

import warnings
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np

from klr_rl.exact.mdp.env_table import list_transforming_wrappers
from klr_rl.exact.mdp.model import MAX_RESULT_SIZE, TabularMDP
from klr_rl.exact.mdp.pomdp import TabularPOMDP
from klr_rl.exact.operators.stage import build_stages, validate_policy
from klr_rl.exact.solvers.beliefs.solver import solve_pomdp
from klr_rl.exact.solvers.solution import Solution
from klr_rl.exact.solvers.stages import check_tol, solve_stages
from klr_rl.exact.solvers.tails.cvar import solve_cvar
from klr_rl.exact.solvers.tails.evar import solve_evar
from klr_rl.exact.solvers.tails.problem import TailProblem
from klr_rl.exact.tolerances import DEFAULT_TOL
from klr_rl.objective import MAX_HORIZON, Objective
from klr_rl.utils.adapters import get_time_limit


def solve(
    model: Any,
    *,
    tol: float | None = None,
    cvar: float | None = None,
    evar: float | None = None,
    time_limit: float | None = None,
    **problem: Any,
) -> Any:
    """The optimal values and policy: a `Solution`, or with `cvar` or `evar` a `TailSolution`.

    Args:
        model: A `TabularMDP`, or a Gymnasium environment that has a transition table.
            A `TabularPOMDP` or a `POMDPEnv` gives a `BeliefSolution`.
        tol: The largest error allowed in `v` and `q`. It is relative to values that are far
            below 1, or too large for float64 to meet it. `error_bound` is always absolute.
            It is 1e-8 by default, but with `cvar` no less than a few seconds' work allows.
        cvar: Maximize the mean of the worst fraction `cvar` of the discounted returns.
        evar: The same with the entropic value-at-risk.
        time_limit: For a POMDP, the seconds after which the bounds are returned: 10 by default.
        **problem: The fields of `Objective`, such as `gamma`, `lambda_p` and `lambda_s`.

    Raises:
        UnboundedError: The value is infinite, which needs `gamma=1` and no horizon.
        ConvergenceError: `tol` cannot be met.
    """
    check_tol(DEFAULT_TOL if tol is None else tol)
    if (pomdp := find_pomdp(model)) is not None:
        if cvar is not None or evar is not None:
            raise ValueError("a POMDP takes lambda_s or radius, but not cvar or evar")
        return solve_pomdp(pomdp, problem, tol or DEFAULT_TOL, time_limit)
    if time_limit is not None:
        raise ValueError("time_limit is for a POMDP: a table is solved to tol")
    model, objective = validate_problem(model, problem)
    if tail := objective.validate_tail(cvar=cvar, evar=evar):
        solve_tail = solve_cvar if tail[0] == "cvar" else solve_evar
        return solve_tail(TailProblem(model, objective, tail[1]), tol)
    return solve_stages(model, objective, build_stages(model, objective), tol or DEFAULT_TOL)


def evaluate(model: Any, policy: Any, *, tol: float = DEFAULT_TOL, **problem: Any) -> Solution:
    """The nested risk of a policy, less its KL penalty: what `solve` maximizes.

    `policy` is (S, A) probabilities, (T, S, A) with a horizon, (S,) integer actions, or one
    probability for each allowed pair, as in `Solution.pair_policy`.
    """
    model, objective = validate_problem(model, problem)
    steps = zip(
        build_stages(model, objective), validate_policy(model, objective, policy), strict=True
    )
    return solve_stages(
        model, objective, [stage.with_fixed_policy(model, pi) for stage, pi in steps], tol
    )


def trajectory_risk(
    model: Any, policy: Any, *, tol: float = DEFAULT_TOL, **problem: Any
) -> Solution:
    """(1/λ) log E[exp(λ·return)] at λ = `lambda_s`, over the policy's own choices too.

    It equals `evaluate` for a deterministic policy. Otherwise action sampling is a risk too.
    """
    model, objective = validate_problem(model, problem)
    if objective.radius is not None or np.isfinite(objective.lambda_p).any():
        raise ValueError("trajectory risk has no KL ball and no policy term: set lambda_s alone")
    objective.require_whole_return("trajectory risk")
    tables = validate_policy(model, objective, policy)
    stages = [
        replace(stage, lambda_p=stage.lambda_s, prior=table)
        for stage, table in zip(build_stages(model, objective), tables, strict=True)
    ]
    solution = solve_stages(model, objective, stages, tol)
    return replace(solution, pair_policy=np.array(tables if objective.horizon else tables[0]))


def find_pomdp(source: Any) -> TabularPOMDP | None:
    """`source` itself, or the model that it runs if it is an environment."""
    model = getattr(source.unwrapped, "model", None) if isinstance(source, gym.Env) else source
    if not isinstance(model, TabularPOMDP):
        return None
    for name in set(list_transforming_wrappers(source)) - {"ObserveHistory"}:
        raise ValueError(f"the POMDP does not describe its wrapper {name}: pass the model itself")
    return model


def validate_problem(model: Any, problem: dict[str, Any]) -> tuple[TabularMDP, Objective]:
    """The model as a `TabularMDP`, and the keywords as an `Objective`."""
    objective = Objective.from_keywords(**problem)
    if not isinstance(model, TabularMDP):
        limit, model = get_time_limit(model), TabularMDP.from_env(model)
        if limit and objective.gamma == 1 and not objective.horizon:
            message = f"this ignores the time limit; horizon={limit} gives the value within it"
            warnings.warn(message, stacklevel=3)
    horizon = objective.horizon or 1
    if horizon > MAX_HORIZON or horizon * len(model.pairs) > MAX_RESULT_SIZE:
        raise ValueError(
            f"horizon={horizon} is too long: the limits are {MAX_HORIZON:,} steps, and "
            f"{MAX_RESULT_SIZE:,} for steps × allowed pairs"
        )
    return model, objective
