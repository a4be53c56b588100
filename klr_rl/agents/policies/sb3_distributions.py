"""A policy's distribution as one of Stable-Baselines3's, over the environment's actions."""

from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import distributions as sb3

from klr_rl.agents.policies.action_codecs import COMPOSITE_SPACES
from klr_rl.agents.policies.distributions import LOG_ZERO, Gaussian

_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(32)
# Validation branches on values, which ONNX cannot express.
_bernoulli = partial(torch.distributions.Bernoulli, validate_args=False)
_categorical = partial(torch.distributions.Categorical, validate_args=False)
_normal = partial(torch.distributions.Normal, validate_args=False)


class ScaledSquashedGaussian(sb3.SquashedDiagGaussianDistribution):
    """middle + half_range·tanh(u), where `distribution` is that of u."""

    def __init__(self, middle: torch.Tensor, half_range: torch.Tensor) -> None:
        super().__init__(len(middle))
        self.middle, self.half_range = middle, half_range

    def log_prob(self, actions: torch.Tensor, gaussian_actions: Any = None) -> torch.Tensor:
        scaled = (actions - self.middle) / self.half_range
        return super().log_prob(scaled, gaussian_actions) - self.half_range.log().sum()

    def entropy(self) -> torch.Tensor:
        """By Gauss-Hermite quadrature of the squash's log derivative."""
        normal = self.distribution
        nodes, weights = (normal.loc.new_tensor(x) for x in (_NODES, _WEIGHTS / _WEIGHTS.sum()))
        u = (normal.loc[..., None] + normal.scale[..., None] * nodes).abs()
        log_slopes = 2 * (np.log(2) - u - torch.log1p(torch.exp(-2 * u))) @ weights
        return (normal.entropy() + log_slopes + self.half_range.log()).sum(dim=1)

    def sample(self) -> torch.Tensor:
        return self.middle + self.half_range * super().sample()

    def mode(self) -> torch.Tensor:
        return self.middle + self.half_range * super().mode()


def convert_distribution(distribution: Any, codec: Any) -> sb3.Distribution:
    """Discrete actions count from 0, and those of a joint space number its combinations."""
    space = codec.space
    if isinstance(space, COMPOSITE_SPACES):
        raise ValueError(f"Stable-Baselines3 has no distribution for {space}: use predict")
    if isinstance(distribution, Gaussian):
        return _convert_gaussian(distribution, codec)
    logits = distribution.logits.clip(min=LOG_ZERO).T
    if not hasattr(codec, "logit_count"):
        return _attach(sb3.CategoricalDistribution(codec.size), _categorical(logits=logits))
    if isinstance(space, spaces.MultiBinary):
        odds = logits[:, 1::2] - logits[:, 0::2]
        return _attach(sb3.BernoulliDistribution(len(codec.sizes)), _bernoulli(logits=odds))
    components = [_categorical(logits=x) for x in logits.split(list(codec.sizes), dim=1)]
    return _attach(sb3.MultiCategoricalDistribution(list(codec.sizes)), components)


def _attach(wrapper: Any, distribution: Any) -> sb3.Distribution:
    wrapper.distribution = distribution
    return wrapper


def _convert_gaussian(distribution: Gaussian, codec: Any) -> sb3.Distribution:
    gaussian = distribution.to_reference()
    if gaussian.scale.ndim > 2:
        raise ValueError("Stable-Baselines3 has no distribution with a baseline's correlations")
    mean, std = gaussian.mean.T, gaussian.scale.T
    middle, half_range = mean.new_tensor(codec.middle), mean.new_tensor(codec.half_range)
    if gaussian.uses_tanh:
        return _attach(ScaledSquashedGaussian(middle, half_range), _normal(mean, std))
    normal = _normal(middle + half_range * mean, half_range * std)
    return _attach(sb3.DiagGaussianDistribution(codec.size), normal)
