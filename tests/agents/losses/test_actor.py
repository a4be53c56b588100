"""The values of the actor losses. test_gradients.py checks their gradients."""

import math

import numpy as np
import pytest
import torch
from torch import distributions
from torch.testing import assert_close

from klr_rl.agents.losses import actor
from klr_rl.agents.policies.distributions import Gaussian, ReferenceGaussian
from tests.agents.helpers import (
    LOG_STD_RANGE,
    sample_normal,
)


def test_surrogate_gradient_keeps_adam_moments_finite_at_large_ratio():
    gradient = actor.compute_surrogate_gradient(np.float32([500]), np.float32([1]), 1.0)
    assert gradient[0] > 0
    assert np.isfinite((gradient * np.float32(math.exp(18))) ** 2)


def build_gaussian(seed):
    reference = ReferenceGaussian(torch.zeros(2, 6), torch.ones(2, 6))
    return Gaussian(reference, 0.5 * sample_normal(4, 6, seed=seed), LOG_STD_RANGE)


def test_soft_actor_loss_equals_weighted_log_ratio_minus_q():
    policy, z, q = build_gaussian(0), sample_normal(2, 6, seed=1), sample_normal(6, seed=2)
    log_ratio = distributions.Normal(policy.mean, policy.std).log_prob(z)
    log_ratio -= distributions.Normal(0, 1).log_prob(z)
    assert_close(actor.compute_soft_actor_loss(policy, z, q, 0.7), 0.7 * log_ratio.sum(0) - q)


@pytest.mark.parametrize("smoothing_std", [0.0, 0.15])
def test_proximal_loss_equals_kl_of_gaussians(smoothing_std):
    policies = build_gaussian(0), build_gaussian(1)
    normals = (distributions.Normal(x.mean, (x.std**2 + smoothing_std**2) ** 0.5) for x in policies)
    expected = distributions.kl_divergence(*normals).sum(0)
    assert_close(actor.compute_proximal_loss(*policies, smoothing_std), expected)


def test_surrogate_loss_has_mean_of_kl_minus_advantage():
    policy, behavior, advantages = np.array([[0.5, 0.3, 0.2], [0.1, 0.3, 0.6], [1, -2, 3]])
    log_ratio = np.log(policy / behavior)
    expected = 0.7 * (policy @ log_ratio - 1) - policy @ advantages
    assert behavior @ actor.compute_surrogate_loss(log_ratio, advantages, 0.7) == pytest.approx(
        expected
    )
