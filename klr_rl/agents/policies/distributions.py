"""Policies relative to a reference ρ, so that a network output of zero is ρ itself.

Discrete:    π ∝ ρ·exp(output)
Continuous:  action = squash(ρ's mean + ρ's scale·z),  z ~ N(mean, std²),  output = (mean, log std)

The squash is tanh or a clip to [−1, 1], whichever ρ uses. Every KL is taken over z.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from klr_rl.agents.networks.arrays import (
    compute_log_softmax,
    convert_like,
    encode_one_hot,
    get_indices,
    get_namespace,
    to_float32,
)
from klr_rl.risk import Array

LOG_ZERO = -1e30  # Where two policies give an action no mass, their logarithms must cancel.


@dataclass
class ReferenceGaussian:
    """A continuous reference policy at a batch of states. Without a mean it is uniform."""

    mean: Array = None  # (d, n)
    scale: Array = None  # (d, n), or (d, d, n) with correlations
    uses_tanh: bool = True

    def __getitem__(self, index: tuple[slice, Array]) -> "ReferenceGaussian":
        if self.mean is None:
            return self
        return ReferenceGaussian(self.mean[index], self.scale[..., index[1]], self.uses_tanh)

    def to_unsquashed_action(self, z: Array) -> Array:
        if self.mean is None:
            return z
        if self.scale.ndim == 2:
            return self.mean + self.scale * z
        return self.mean + (self.scale * z[..., None, :, :]).sum(axis=-2)

    def to_action(self, z: Array) -> Array:
        u = self.to_unsquashed_action(z)
        return get_namespace(u).tanh(u) if self.uses_tanh else u.clip(-1.0, 1.0)

    def backpropagate(self, grad_action: Array, action: Array) -> Array:
        """The gradient with respect to z, from that with respect to `to_action(z)`."""
        grad = grad_action * (1 - action * action if self.uses_tanh else abs(action) < 1)
        if self.mean is None:
            return grad
        if self.scale.ndim == 2:
            return self.scale * grad
        return (self.scale * grad[:, None]).sum(axis=0)

    def compute_negative_log_prob(self, z: Array) -> Array:
        """−log ρ(z) of each component, less the Gaussian constant ½·log 2π."""
        if self.mean is not None:
            return 0.5 * z * z
        xp, twice = get_namespace(z), 2 * abs(z)
        return twice + 2 * xp.log1p(xp.exp(-twice)) - 0.5 * math.log(8 * math.pi)

    def compute_negative_log_prob_gradient(self, z: Array) -> Array:
        return z if self.mean is not None else 2 * get_namespace(z).tanh(z)


class Gaussian:
    """A continuous policy at a batch of states. Its samples are values of z."""

    def __init__(
        self, reference: ReferenceGaussian, output: Array, log_std_range: tuple[float, float]
    ) -> None:
        size = output.shape[0] // 2
        self.reference, self.mean, self._raw_log_std = reference, output[:size], output[size:]
        self.log_std = self._raw_log_std.clip(*log_std_range)
        self.std = get_namespace(output).exp(self.log_std)
        self.to_action = reference.to_action

    def sample_noise(self, rng: np.random.Generator) -> Array:
        return convert_like(rng.standard_normal(tuple(self.std.shape), np.float32), self.std)

    def sample(self, rng: np.random.Generator) -> Array:
        return self.mean + self.std * self.sample_noise(rng)

    def get_mode(self) -> Array:
        return self.mean

    def to_reference(self) -> ReferenceGaussian:
        """This policy, as the reference of another."""
        reference = self.reference
        scale = self.std if reference.mean is None else reference.scale * self.std
        mean = reference.to_unsquashed_action(self.mean)
        return ReferenceGaussian(mean, scale, reference.uses_tanh)

    def compute_log_prob(self, z: Array) -> Array:
        """Of z, before the squash."""
        noise = (z - self.mean) / self.std
        return -(self.log_std + 0.5 * noise * noise + 0.5 * math.log(2 * math.pi)).sum(axis=-2)

    def compute_log_ratio(self, z: Array) -> Array:
        """log π(z)/ρ(z)."""
        noise = (z - self.mean) / self.std
        surprisal = self.reference.compute_negative_log_prob(z)
        return (surprisal - self.log_std - 0.5 * noise * noise).sum(axis=-2)

    def compute_log_prob_gradient(self, z: Array, weight: Array) -> Array:
        """The gradient of weight·log π(z) with respect to the network's output."""
        noise = (z - self.mean) / self.std
        return self.join_gradients(weight * noise / self.std, weight * (noise * noise - 1))

    def join_gradients(self, grad_mean: Array, grad_log_std: Array) -> Array:
        """A loss's gradient with respect to the output. A clipped log std may only move back."""
        is_free = (self._raw_log_std - self.log_std) * grad_log_std >= 0
        return get_namespace(grad_mean).concatenate([grad_mean, grad_log_std * is_free])


class Categorical:
    """A discrete policy at a batch of states. Its samples are indices."""

    def __init__(self, log_reference: Array, output: Array) -> None:
        self.log_reference, self.logits = log_reference, log_reference + output

    @cached_property
    def log_probabilities(self) -> Array:
        return compute_log_softmax(self.logits)

    @property
    def probabilities(self) -> Array:
        return get_namespace(self.logits).exp(self.log_probabilities)

    def sample(self, rng: np.random.Generator) -> Array:
        noise = convert_like(rng.gumbel(size=self.logits.shape), self.logits)
        return (self.logits + noise).argmax(axis=0)

    def get_mode(self) -> Array:
        return self.logits.argmax(axis=0)

    def to_action(self, indices: Array) -> Array:
        return indices

    def compute_log_prob(self, indices: Array) -> Array:
        return self.log_probabilities[indices, get_indices(len(indices), indices)]

    def compute_log_ratio(self, indices: Array) -> Array:
        """log π(a)/ρ(a)."""
        entries = indices, get_indices(len(indices), indices)
        return self.log_probabilities[entries] - self.log_reference[entries]

    def compute_log_prob_gradient(self, indices: Array, weight: Array) -> Array:
        """The gradient of weight·log π(a) with respect to the network's output."""
        return weight * (encode_one_hot(indices, self.logits.shape[0]) - self.probabilities)

    def compute_kl(self, log_other: Array) -> Array:
        """KL(π‖other) at each state."""
        log_ratio = self.log_probabilities.clip(LOG_ZERO, 0.0) - log_other.clip(LOG_ZERO, 0.0)
        return to_float32(self.probabilities * log_ratio).sum(axis=0)
