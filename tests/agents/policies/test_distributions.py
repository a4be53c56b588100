"""Policies relative to a reference policy."""

import numpy as np
from torch import distributions
from torch.testing import assert_close

from klr_rl.agents.policies.distributions import Gaussian, ReferenceGaussian
from tests.agents.helpers import (
    LOG_STD_RANGE,
    sample_normal,
)


def test_gaussian_log_ratio_to_uniform_equals_squashed_density():
    policy, z = (
        Gaussian(ReferenceGaussian(), 0.5 * sample_normal(4, 6), LOG_STD_RANGE),
        sample_normal(2, 6, seed=1),
    )
    base = distributions.Normal(policy.mean, policy.std)
    squashed = distributions.TransformedDistribution(base, distributions.TanhTransform())
    assert_close(
        policy.compute_log_ratio(z),
        (squashed.log_prob(z.tanh()) - np.log(0.5)).sum(0),
        atol=1e-4,
        rtol=0,
    )
