"""The targets that critics regress on. Batches are the last axis."""

import math

import numpy as np

from klr_rl.agents.networks.arrays import compute_log_sum_exp, get_namespace, to_float32
from klr_rl.agents.networks.scalars import is_nonzero, minimum
from klr_rl.risk import Array, risk

MAX_INVERSE_TEMPERATURE = 1e9  # Stands for infinity in a product with normalized values.
_MAX_LOG_RATIO = 30.0  # Keeps exp finite in float32.


def compute_td_target(rewards: Array, terminated: Array, next_values: Array, gamma: float) -> Array:
    """y = r + γ·(1 − terminated)·V(s'). A time-out does not terminate (arXiv 1712.00378)."""
    return rewards + gamma * to_float32(~terminated) * next_values


def compute_soft_value(
    q: Array, log_reference: Array, log_previous_ratio: Array, coefficient: float, weight: float
) -> tuple[Array, Array]:
    """V = risk(Q + coefficient·log(π_k/ρ); ρ, weight), and log(π/ρ) of the policy that attains it.

    This solves one MM iteration (Bhole et al., Unifying Entropy Regularization, §6). Without the
    proximal term it is soft Q-learning's value (Haarnoja et al., arXiv 1702.08165).

    Args:
        q: (A, n).
        log_reference: log ρ, (A, n).
        log_previous_ratio: log(π_k/ρ) up to a constant, (A, n).
        coefficient: 1/lambda_mm.
        weight: 1/(1/lambda_p + 1/lambda_mm).
    """
    xp = get_namespace(q)
    reference = xp.exp(log_reference)
    if is_nonzero(coefficient):
        log_ratio = log_previous_ratio.clip(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
        q = q + (log_ratio - xp.log((reference * xp.exp(log_ratio)).sum(axis=0))) * coefficient
    if xp is not np and isinstance(weight, float):  # `risk` would copy it from the host.
        weight = q.new_full((), weight)
    values = risk(q.T, reference.T, weight)
    log_ratio = minimum(weight, MAX_INVERSE_TEMPERATURE) * (q - values)
    return values, log_ratio.clip(-math.inf, _MAX_LOG_RATIO)


def compute_policy_log_ratio(
    q: Array, log_reference: Array, log_previous_ratio: Array, coefficient: float, weight: float
) -> Array:
    """The log(π/ρ) of `compute_soft_value`. Without V it needs only a log-softmax."""
    if is_nonzero(coefficient):
        q = q + log_previous_ratio.clip(-_MAX_LOG_RATIO, _MAX_LOG_RATIO) * coefficient
    scores = minimum(weight, MAX_INVERSE_TEMPERATURE) * q
    return (scores - compute_log_sum_exp(log_reference + scores)).clip(-math.inf, _MAX_LOG_RATIO)


def compute_double_q_value(
    values: Array, other_values: Array, other_policy: Array, q_difference: Array
) -> Array:
    """min(V, V' + E_π'[Q − Q']). A maximum over one network's errors inflates V, so a second
    network selects the policy π' (van Hasselt et al., arXiv 1509.06461).

    Args:
        values: V, from the target network's Q.
        other_values: V', from the second network's Q'.
        other_policy: π', which attains V', (A, n).
        q_difference: Q − Q', (A, n).
    """
    difference = (other_policy * q_difference).sum(axis=0)
    return get_namespace(values).minimum(values, other_values + difference)


def compute_action_gaps(q: Array, is_allowed: Array) -> Array:
    """The best Q less the second best, (n,). It is 0 where all allowed actions are equal."""
    xp = get_namespace(q)
    best = xp.amax(xp.where(is_allowed, q, -math.inf), axis=0)
    second = xp.amax(xp.where(is_allowed & (q < best), q, -math.inf), axis=0)
    return best - xp.where(second > -math.inf, second, best)


def compute_pessimistic_value(q: Array, pessimism: float) -> Array:
    """From the mean of two critics' `q` (2, n) at `pessimism` 0, to their minimum at 1, which is
    clipped double Q-learning (Fujimoto et al., arXiv 1802.09477)."""
    return 0.5 * (q[0] + q[1] - pessimism * abs(q[0] - q[1]))


def compute_sampled_soft_value(q: Array, log_ratio: Array, coefficient: float) -> Array:
    """V = E_π[Q − coefficient·log(π/ρ)] from samples (k, n), as in SAC (arXiv 1801.01290)."""
    return (q - coefficient * log_ratio).mean(axis=0)


def compute_gae(residuals: np.ndarray, decays: np.ndarray) -> np.ndarray:
    """A_t = residual_t + decay_t·A_{t+1} along the first axis, in log2(T) vector steps: generalized
    advantage estimation (Schulman et al., arXiv 1506.02438), with a decay for each step."""
    sums, decays, stride = residuals.copy(), decays.copy(), 1
    while stride < len(sums):
        sums[:-stride] += decays[:-stride] * sums[stride:]
        decays[:-stride] *= decays[stride:]
        stride *= 2
    return sums


def compute_immediate_fraction(td_errors: np.ndarray, reward_changes: np.ndarray) -> float:
    """About 1 if each step's TD error is that step's own reward, so that the later steps of a
    trace add only noise. It is near 0 for smooth rewards, and for sparse ones."""
    (td_variance, covariance), (_, variance) = np.cov(td_errors, reward_changes, ddof=0)
    # Independent rewards explain half of the variance of their differences.
    explained = min(2 * covariance**2 / (td_variance * variance + 1e-300), 1.0)
    return float(explained * (reward_changes != 0).mean())
