"""Critic losses, in the TD error δ = y − Q.

The risk of one sample is the sample, so the transition risk has to be in the critic's loss.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch

from klr_rl.agents.networks.arrays import convert_like, get_namespace
from klr_rl.agents.networks.scalars import log
from klr_rl.risk import Array


class CriticLoss(ABC):
    """A subclass defines `compute_loss`. Overriding `compute_gradient` only makes it faster.

    Every method takes:
        outputs: (ensemble, head_count, n), normalized. The first head is Q.
        targets: (n,), normalized.
        weight: The effective risk weight for normalized values.
        max_exponent: Where exp(weight·δ) is clipped. Like `weight`, a float or of shape (n,).
    """

    head_count = 1

    def __init_subclass__(cls) -> None:
        # An inherited closed form would be the gradient of the base class's loss.
        if "compute_loss" in vars(cls) and "compute_gradient" not in vars(cls):
            cls.compute_gradient = CriticLoss.compute_gradient  # type: ignore[method-assign]

    @abstractmethod
    def compute_loss(
        self, outputs: torch.Tensor, targets: torch.Tensor, weight: Any, max_exponent: Any
    ) -> torch.Tensor:
        """The sum over the ensemble and the samples."""

    @torch.enable_grad()
    def compute_gradient(
        self, outputs: Array, targets: Array, weight: Any, max_exponent: Any
    ) -> Array:
        """Of `compute_loss` with respect to `outputs`."""
        leaf = torch.as_tensor(outputs).detach().requires_grad_()
        weight, max_exponent = (
            x if isinstance(x, float) else torch.as_tensor(x) for x in (weight, max_exponent)
        )
        loss = self.compute_loss(leaf, torch.as_tensor(targets), weight, max_exponent)
        return convert_like(torch.autograd.grad(loss, leaf)[0], outputs)

    def get_tilt_weight(self, outputs: Array, weight: Any) -> Any:
        """The λ for which this loss gives each sample the mass exp(λδ)."""
        return weight


class LinexLoss(CriticLoss):
    """(exp(λδ) − λδ − 1)/λ², whose minimizer is Q = risk(y; λ). At λ = 0 it is δ²/2.

    Past `max_exponent` it continues linearly. See Udovichenko et al., arXiv 2505.16925.
    """

    def compute_loss(self, outputs: Array, targets: Array, weight: Any, max_exponent: Any) -> Any:
        if isinstance(weight, float) and not weight:
            return (targets - outputs).square().sum() / 2
        exponent = weight * (targets - outputs)
        clipped = exponent.clip(max=max_exponent)
        return ((clipped.expm1() * (1 + exponent - clipped) - clipped) / weight**2).sum()

    def compute_gradient(
        self, outputs: Array, targets: Array, weight: Any, max_exponent: Any
    ) -> Array:
        return -compute_linex_residual(targets - outputs, weight, max_exponent)


@dataclass
class KLBallLoss(CriticLoss):
    """The worst mean of y within KL `radius` of the dynamics (Iyengar, Robust Dynamic Programming).

    The worst case is q ∝ p·w with w = exp(−bδ), and the second head is log b, capped at |weight|.
    Q minimizes ∫ w·δ dδ, so that E[wδ] = 0. Then E[w] = exp(−KL(q‖p)), and log b moves until
    E[w·(1 + bδ)] = exp(−radius). The term bδ cancels the first-order effect of an error in Q.
    """

    radius: float
    head_count = 2

    def compute_loss(self, outputs: Array, targets: Array, weight: Any, max_exponent: Any) -> Any:
        log_b, capped = outputs[:, 1:], self._cap_log_multiplier(outputs, weight).detach()
        exponent = -capped.exp() * (targets - outputs[:, :1])
        clipped = exponent.clip(max=max_exponent)
        integral = 1 - clipped.exp() * (1 - clipped - (exponent**2 - clipped**2) / 2)
        slack = self._compute_slack(clipped.exp(), clipped).detach()
        multiplier_loss = (log_b - capped) ** 2 / 2 - slack * log_b
        return (integral / (2 * capped).exp() + self._multiplier_scale * multiplier_loss).sum()

    def compute_gradient(
        self, outputs: Array, targets: Array, weight: Any, max_exponent: Any
    ) -> Array:
        xp, capped = get_namespace(outputs), self._cap_log_multiplier(outputs, weight)
        td_error = targets - outputs[:, :1]
        exponent = (-xp.exp(capped) * td_error).clip(None, max_exponent)
        mass = xp.exp(exponent)
        slack = self._compute_slack(mass, exponent) + (capped - outputs[:, 1:])
        return -xp.concatenate([mass * td_error, slack * self._multiplier_scale], axis=1)

    def get_tilt_weight(self, outputs: Array, weight: Any) -> Any:
        return -get_namespace(outputs).exp(self._cap_log_multiplier(outputs, weight))

    @property
    def _multiplier_scale(self) -> float:
        return math.sqrt(min(self.radius, 1.0))

    def _cap_log_multiplier(self, outputs: Array, weight: Array) -> Array:
        return outputs[:, 1:].clip(-20.0, 20.0).clip(None, log(abs(weight)))

    def _compute_slack(self, mass: Array, exponent: Array) -> Array:
        """Its mean is positive while the tilted dynamics lie inside the ball."""
        return 1 - (1 - mass * (1 - exponent)) / -math.expm1(-self.radius)


def compute_linex_residual(td_error: Array, weight: Any, max_exponent: Any) -> Array:
    """(exp(λδ) − 1)/λ, whose mean is 0 where Q = risk(y; λ). At λ = 0 it is δ."""
    if isinstance(weight, float) and abs(weight) < 1e-20:
        return td_error
    return get_namespace(td_error).expm1((weight * td_error).clip(None, max_exponent)) / weight
