"""Actor losses for each state, each with its closed-form gradient, which training uses.

A Gaussian's gradients are pairs, with respect to its mean and its log standard deviation.
"""

import math
from typing import Any

from klr_rl.agents.networks.arrays import get_namespace
from klr_rl.agents.policies.distributions import Gaussian
from klr_rl.risk import Array

MAX_LOG_RATIO = 10.0  # Keeps the gradient's square finite in float32.


def compute_soft_actor_loss(policy: Gaussian, z: Array, q: Array, coefficient: float) -> Array:
    """coefficient·log(π(z)/ρ(z)) − Q(z): SAC's loss (Haarnoja et al., arXiv 1801.01290), with a
    KL to the reference ρ in place of the entropy.

    Args:
        policy: π.
        z: A reparameterized sample of π, (d, n).
        q: Q at that sample's action, (n,).
        coefficient: 1/lambda_p.
    """
    return coefficient * policy.compute_log_ratio(z) - q


def compute_soft_actor_gradient(
    policy: Gaussian, z: Array, grad_q: Array, coefficient: float
) -> tuple[Array, Array]:
    """Of `compute_soft_actor_loss`, where `grad_q` is dQ/dz."""
    grad_z = coefficient * policy.reference.compute_negative_log_prob_gradient(z) - grad_q
    return grad_z, grad_z * (z - policy.mean) - coefficient


def compute_proximal_loss(policy: Gaussian, previous: Gaussian, smoothing_std: float) -> Array:
    """KL(π‖π_k), the term that MM adds (Bhole et al., Unifying Entropy Regularization, §6).

    Args:
        policy: π.
        previous: π_k, the policy at the last refresh.
        smoothing_std: Of noise added to both. Without it a nearly deterministic π could not move.
    """
    variance, previous_variance = (x.std**2 + smoothing_std**2 for x in (policy, previous))
    ratio, squares = variance / previous_variance, (policy.mean - previous.mean) ** 2
    terms = squares / previous_variance + ratio - 1 - get_namespace(ratio).log(ratio)
    return 0.5 * terms.sum(axis=0)


def compute_proximal_gradient(
    policy: Gaussian, previous: Gaussian, smoothing_std: float
) -> tuple[Array, Array]:
    """Of `compute_proximal_loss`."""
    precision, previous_precision = (1 / (x.std**2 + smoothing_std**2) for x in (policy, previous))
    grad_mean = (policy.mean - previous.mean) * previous_precision
    return grad_mean, policy.std**2 * (previous_precision - precision)


def compute_surrogate_loss(log_ratio: Array, advantages: Array, coefficient: float) -> Array:
    """(π/π_b)·(coefficient·(log(π/π_b) − 1) − A), whose mean is coefficient·KL(π‖π_b) − E_π[A]
    plus a constant: PPO's KL-penalized surrogate (Schulman et al., arXiv 1707.06347), with the KL
    reversed as in mirror descent (Tomar et al., arXiv 2005.09814).

    Args:
        log_ratio: log(π/π_b) at actions drawn from the behavior policy π_b.
        advantages: A, of those actions.
        coefficient: 1/lambda_p + 1/lambda_mm.
    """
    clipped = log_ratio.clip(-math.inf, MAX_LOG_RATIO)
    excess = (log_ratio - clipped) * (coefficient * (log_ratio + clipped) / 2 - advantages)
    return get_namespace(clipped).exp(clipped) * (coefficient * (clipped - 1) - advantages + excess)


def compute_surrogate_gradient(log_ratio: Array, advantages: Array, coefficient: float) -> Any:
    """Of `compute_surrogate_loss`, with respect to `log_ratio`."""
    ratio = get_namespace(log_ratio).exp(log_ratio.clip(-math.inf, MAX_LOG_RATIO))
    return ratio * (coefficient * log_ratio - advantages)
