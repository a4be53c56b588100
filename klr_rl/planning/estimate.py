"""The path integral: value and policy from rollouts of the baseline, with no backups.

V(s) = (1/λ) log E[exp(λ·return)]        π*(a|s) ∝ E[exp(λ·return)·1(first action = a)]

See Kappen (2005), Path Integrals and Symmetry Breaking for Optimal Control Theory.
"""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from klr_rl.exact import TabularMDP
from klr_rl.objective import Objective
from klr_rl.planning.rollouts import sample_env_rollouts, sample_model_rollouts
from klr_rl.risk import risk, tilt
from klr_rl.utils.validation import validate_integer

_MIN_SAMPLE_SIZE = 10  # Below this effective size, the standard errors are themselves unreliable.
_RELATIVE_ROUNDING = 1e-14  # Returns this close differ only in the order of summation.


@dataclass(frozen=True, eq=False)
class Estimate:
    """A Monte Carlo estimate for one state.

    Attributes:
        value: The soft value. It is biased low when `effective_sample_size` is small.
        standard_error: Of `value`, by the delta method; inf if every rollout had the same return.
        policy: The first action's probabilities (A,), or its mean if actions are not Discrete.
        policy_standard_error: Of each entry of `policy`.
        effective_sample_size: 1/Σw² for the normalized weights w ∝ exp(λ·return).
    """

    value: float
    standard_error: float
    policy: np.ndarray
    policy_standard_error: np.ndarray
    effective_sample_size: float


def path_integral(
    source: Any,
    *,
    state: int | None = None,
    n_rollouts: int = 10_000,
    seed: int = 0,
    **problem: Any,
) -> Estimate:
    """Estimate the value and policy of a problem with `lambda_p` = `lambda_s` above 0.

    Args:
        source: A `TabularMDP`, or any Gymnasium environment. Each rollout of an environment starts
            from `reset(seed=seed)`, and its NumPy generators are then replaced to vary the noise.
        state: Where a model's rollouts start, if not in its start state.
        n_rollouts: The number of episodes.
        seed: The seed of all sampling.
        **problem: As for `solve`. With an environment, `baseline` may also be a function
            `(observation, rng) -> action`.
    """
    objective = Objective.from_keywords(**problem)
    weight = objective.get_synchronized_weight("the path integral")
    count, rng = validate_integer("n_rollouts", n_rollouts, low=2), np.random.default_rng([seed, 1])
    if isinstance(source, gym.Env):
        if not (state is objective.terminal_reward is objective.step_reward is None):
            raise ValueError("state, terminal_reward and step_reward need a TabularMDP")
        returns, actions = sample_env_rollouts(source, objective, count, seed, rng)
    elif isinstance(source, TabularMDP):
        returns, first_actions = sample_model_rollouts(source, objective, state, count, rng)
        actions = first_actions[:, None] == np.arange(source.n_actions)
    else:
        raise TypeError(f"expected a TabularMDP or an environment, not {type(source).__name__}")
    return _compute_estimate(returns, actions, weight)


def _compute_estimate(returns: np.ndarray, actions: np.ndarray, weight: float) -> Estimate:
    if not np.isfinite(returns).all():
        raise ValueError("a rollout's reward was NaN or infinite")
    n = len(returns)
    uniform = np.full(n, 1 / n)
    weights = tilt(returns, uniform, weight)
    policy = np.tensordot(weights, actions, axes=1)
    effective = float(1 / np.square(weights).sum())
    # Equal returns cannot tell a constant return from a reward that no rollout reached.
    has_variance = np.ptp(returns) > _RELATIVE_ROUNDING * np.abs(returns).max()
    if not has_variance:
        message = f"all {n} rollouts returned {returns[0]:g}, so the standard errors are unknown"
        warnings.warn(f"{message}: raise n_rollouts, or change baseline", stacklevel=3)
    elif effective < min(_MIN_SAMPLE_SIZE, n / 2):
        message = f"effective sample size {effective:.1f}: raise n_rollouts, or lower lambda_s"
        warnings.warn(message, stacklevel=3)
    # The weights minus 1: `weights` rounds to a constant where weight·return is tiny.
    excess = np.expm1(weight * (returns - returns.max()))
    error = excess.std(ddof=1) / (1 + excess.mean()) / math.sqrt(n) / weight
    policy_error = np.sqrt(np.tensordot(weights**2, (actions - policy) ** 2, axes=1))
    return Estimate(
        value=float(risk(returns, uniform, weight)),
        standard_error=float(error) if has_variance else math.inf,
        policy=policy,
        policy_standard_error=np.where(has_variance, policy_error, np.inf),
        effective_sample_size=effective,
    )
