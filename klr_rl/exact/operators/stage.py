"""An objective bound to a model: the arrays that one Bellman backup needs."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from klr_rl.exact.errors import UnboundedError
from klr_rl.exact.mdp.model import TabularMDP
from klr_rl.objective import Objective
from klr_rl.utils.validation import SUM_TOLERANCE, validate_distribution, validate_numbers


@dataclass(frozen=True, eq=False)
class Stage:
    """One step of a problem: V = risk(Q + step_reward; prior, lambda_p) − penalty.

    A given policy is evaluated as the prior at `lambda_p=0`, with its KL cost as the penalty.
    """

    gamma: float
    lambda_p: float
    lambda_s: float
    prior: np.ndarray  # (P,), over the model's allowed pairs.
    radius: np.ndarray | None = None  # (P,)
    ambiguity: str = "kl"
    step_reward: np.ndarray | None = None  # (P,)
    penalty: np.ndarray | None = None  # (S,)
    is_statewise: bool = False  # Whether each state converges to its own rounding error.

    @property
    def is_game(self) -> bool:
        """Whether the policy maximizes as the dynamics minimize: T is not convex, nor concave."""
        return self.lambda_p > 0 and (self.lambda_s < 0 or self.radius is not None)

    def is_centered(self, model: TabularMDP) -> bool:
        """Whether Newton's method finds V up to a constant, which is added last."""
        return not (model.terminates or self.is_statewise)

    def with_fixed_policy(self, model: TabularMDP, policy: np.ndarray) -> "Stage":
        """The stage that evaluates `policy` under this one's objective."""
        if self.lambda_p == math.inf:
            return replace(self, lambda_p=0.0, prior=policy)
        divergence = model.reduce_by_state(_compute_kl_terms(policy, self.prior))
        divergence[divergence < 1e-30] = 0.0  # The rounding of a policy that is the baseline.
        is_infinite = divergence > 1e-14 if self.lambda_p == 0 else np.isinf(divergence)
        if is_infinite.any():
            raise UnboundedError(
                f"the value is unbounded: in state {is_infinite.argmax()} the policy leaves the "
                f"baseline, and its KL penalty is infinite at lambda_p={self.lambda_p:g}",
                int(is_infinite.argmax()),
            )
        penalty = divergence / self.lambda_p if self.lambda_p else None
        return replace(self, lambda_p=0.0, prior=policy, penalty=penalty)


class Backup(NamedTuple):
    """The result of one Bellman backup."""

    v: np.ndarray  # (S,)
    q: np.ndarray  # (P,)
    policy: np.ndarray  # (P,)
    weights: np.ndarray | float  # The weight that tilts each pair's outcomes.
    next_values: np.ndarray  # (S + 1,): γ·V(s'). Index S is termination.


def _compute_kl_terms(p: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Terms that sum to KL(p‖reference), and are each at least 0.

    Close distributions then lose no digits, which matters once a small weight divides the result.
    """
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        difference = p - reference
        is_close = np.abs(difference) < reference / 2
        log_ratio = np.where(
            is_close, np.log1p(difference / reference), np.log(p) - np.log(reference)
        )
        return np.where(p > 0, p * log_ratio, 0.0) - difference


def build_stages(model: TabularMDP, objective: Objective) -> list[Stage]:
    """The stage of each step, or the only stage if there is no horizon."""
    shape, steps = (model.n_states, model.n_actions), objective.horizon or 1
    priors = build_reference_policy(model, objective)
    radius = objective.radius
    if np.ndim(radius) == 1:
        radius = radius[:, None]
    elif np.ndim(radius) > 1:
        _check_shape("radius", radius, (*radius.shape[:-2], *shape))
        radius = model.gather_pairs(radius)
    radii = None if radius is None else np.broadcast_to(radius, (steps, len(model.pairs)))
    step_reward = objective.step_reward
    _check_shape("step_reward", step_reward, (steps, *shape))
    _check_shape("terminal_reward", objective.terminal_reward, shape[:1])
    return [
        Stage(
            objective.gamma,
            *objective.get_weights(t),
            prior=priors[t] if priors.ndim == 2 else priors,
            radius=None if radii is None else radii[t],
            ambiguity=objective.ambiguity or "kl",
            step_reward=None if step_reward is None else model.gather_pairs(step_reward[t]),
        )
        for t in range(steps)
    ]


def build_reference_policy(model: TabularMDP, objective: Objective) -> np.ndarray:
    """The baseline as (P,) or (T, P), renormalized over the actions that each state allows."""
    if objective.baseline is None:
        return model.uniform_pair_policy
    shapes = [(model.n_actions,), *_policy_shapes(model, objective)]
    table = validate_distribution("baseline", objective.baseline, shapes)
    prior = table[model.pairs % model.n_actions] if table.ndim == 1 else model.gather_pairs(table)
    prior = _fill_final_states(model, prior)
    mass = model.reduce_by_state(prior)
    if not mass.all():
        state = model.state_labels[np.argwhere(mass == 0)[0, -1]]
        raise ValueError(f"baseline gives no probability to any action that state {state!r} allows")
    return np.ascontiguousarray(prior / mass[..., model.pair_states])


def validate_policy(model: TabularMDP, objective: Objective, policy: np.ndarray) -> np.ndarray:
    """A user's policy as one (P,) row for each stage. An (S,) integer array holds actions."""
    policy, shapes = np.asarray(policy), _policy_shapes(model, objective)
    shape = (objective.horizon or 1, len(model.pairs))
    if policy.shape == (model.n_states,) and policy.dtype.kind in "iu":
        if not 0 <= policy.min() <= policy.max() < model.n_actions:
            raise ValueError(f"policy must hold actions from 0 to {model.n_actions - 1}")
        used = np.arange(model.n_states) * model.n_actions + policy.astype(np.int64)
        rows = (model.pairs == used[model.pair_states]).astype(float)
    elif policy.shape in (shape, shape[1:]) and policy.shape not in shapes:
        rows, used = validate_numbers("policy", policy), model.pairs
        if not (rows.min() >= 0 and np.abs(model.reduce_by_state(rows) - 1).max() <= SUM_TOLERANCE):
            raise ValueError("policy must hold probabilities that sum to 1 in each state")
    else:
        table = validate_distribution("policy", policy, shapes)
        rows, used = model.gather_pairs(table), np.flatnonzero(table) % math.prod(shapes[0])
    forbidden = used[~np.isin(used, model.pairs)]
    for pair in forbidden[~_find_padded_states(model)[forbidden // model.n_actions]]:
        raise ValueError(f"policy uses {model.format_pair(pair)}, which is not allowed")
    rows = _fill_final_states(model, rows)
    return np.broadcast_to(rows / model.reduce_by_state(rows)[..., model.pair_states], shape)


def _find_padded_states(model: TabularMDP) -> np.ndarray:
    """(S,): final states whose single pair represents every action, as in `convert_rows`."""
    is_single = np.diff(model.state_offsets) == 1
    return is_single & model.is_final if is_single.any() else is_single


def _fill_final_states(model: TabularMDP, probabilities: np.ndarray) -> np.ndarray:
    return np.where(_find_padded_states(model)[model.pair_states], 1.0, probabilities)


def _policy_shapes(model: TabularMDP, objective: Objective) -> list[tuple[int, ...]]:
    shape = model.n_states, model.n_actions
    return [shape, (objective.horizon, *shape)] if objective.horizon else [shape]


def _check_shape(name: str, array: np.ndarray | None, shape: tuple[int, ...]) -> None:
    if array is not None and array.shape != shape:
        raise ValueError(f"{name} must have shape {shape} for this model, not {array.shape}")
