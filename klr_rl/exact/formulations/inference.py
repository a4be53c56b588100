"""Control as inference: the target p* ∝ p_baseline·exp(λ·return), and policies that match it.

See Levine (arXiv 1805.00909), and Bhole et al., Unifying Entropy Regularization in Optimal Control.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from klr_rl.exact.formulations.linear_mdp import solve_synchronized
from klr_rl.exact.solvers.solution import Solution
from klr_rl.exact.solvers.solve import solve, validate_problem
from klr_rl.risk import risk, tilt
from klr_rl.utils.validation import validate_integer, validate_numbers


@dataclass(frozen=True, eq=False)
class Posterior:
    """The marginals of p*. An episode that has ended is in none, so they may sum to less than 1.

    Attributes:
        log_evidence: log E[exp(λ·return)] under the baseline.
        states: (T + 1, S), for the state at each step.
        pairs: (T, S, A), for the state and action.
        solution: The conditionals. p* is the Markov chain that starts from `states[0]` and follows
            `solution.policy` in `solution.tilted_model()`.
    """

    log_evidence: float
    states: np.ndarray
    pairs: np.ndarray
    solution: Solution


def smooth(model: Any, *, steps: int | None = None, tol: float = 1e-8, **problem: Any) -> Posterior:
    """The posterior over trajectories, at `lambda_p` = `lambda_s` = λ, for the first `steps` steps.

    The backward messages are the desirabilities. The model's start distribution is tilted too.
    """
    solution = solve_synchronized(model, problem, "the posterior", tol)
    model, horizon = solution.model, solution.objective.horizon
    steps = horizon if steps is None else validate_integer("steps", steps)
    if steps is None or steps > (horizon or math.inf):
        raise ValueError("steps must be at most horizon, and is required without a horizon")
    weight, v = solution.objective.get_weights(0)[0], solution.v[0] if horizon else solution.v
    states, pairs, pair = [tilt(v, model.start, weight)], [], model.pair_of_outcome()
    for t in range(steps):
        pairs.append(states[t][:, None] * (solution.policy[t] if horizon else solution.policy))
        mass = pairs[t].ravel()[pair] * solution.tilted_probabilities(t)
        states.append(np.bincount(model.successor, mass, model.n_states + 1)[:-1])
    evidence = weight * float(risk(v, model.start, weight))
    return Posterior(evidence, np.array(states), np.array(pairs), solution)


def m_projection(model: Any, weight: Any, *, tol: float = 1e-8, **problem: Any) -> Solution:
    """The policy that minimizes KL(p*‖p_π), at λ = `weight`. This is SRS-SP-RSOC."""
    return solve_synchronized(model, _add_weights(weight, problem), "the M-projection", tol)


def i_projection(model: Any, weight: Any, *, tol: float = 1e-8, **problem: Any) -> Solution:
    """The policy that minimizes KL(p_π‖p*), at λ = `weight`. This is SP-SOC."""
    model, objective = validate_problem(model, _add_weights(weight, problem))
    objective.get_synchronized_weight("the I-projection")
    return solve(model, tol=tol, **objective.keywords() | {"lambda_s": 0.0})


def active_inference(
    model: Any, preferences: ArrayLike, *, lambda_p: float = 1.0, **problem: Any
) -> Solution:
    """Solve the SP-SOC problem whose rewards are log(preferences)/lambda_p, not the model's own.

    `preferences` are probabilities (S,) of the state reached, or (S, A) of the state and action.
    The result's `model` holds the new rewards. Its policy does not depend on `lambda_p`.
    """
    model, objective = validate_problem(model, {"lambda_p": lambda_p, **problem})
    if np.ndim(lambda_p) or not 0 < lambda_p < math.inf or objective.formulation() != "SP-SOC":
        raise ValueError("active inference is SP-SOC: one finite lambda_p above 0, and no risk")
    p = validate_numbers("preferences", preferences)
    if p.shape not in ((model.n_states,), (model.n_states, model.n_actions)):
        raise ValueError(f"preferences must have shape (S,) or (S, A), not {p.shape}")
    if not 0 < p.min() <= p.max() < math.inf:
        raise ValueError("preferences must be finite and above 0, since their log is the reward")
    index = model.next_state if p.ndim == 1 else model.pair_of_outcome()
    log_p = np.log(p / p.sum()).ravel()[index]
    return solve(model.replace(reward=log_p / lambda_p), **objective.keywords())


def _add_weights(weight: Any, problem: dict[str, Any]) -> dict[str, Any]:
    if problem.keys() & {"lambda_p", "lambda_s", "radius"}:
        raise ValueError("a projection takes one weight, in place of lambda_p, lambda_s and radius")
    return problem | {"lambda_p": weight, "lambda_s": weight}
