"""The effective risk weight, and the critic's gradient at that weight.

An exponential loss reads the critic's own error as risk. So the weight is capped by the difference
between two estimates of Q, and reaches the requested one as they come to agree. Exponents λδ are
clipped at `max_exponent`. At the solution E[exp(λδ)] = 1, so an outcome of probability p has
λδ ≤ log(1/p). That is below the log of the transition count, which is therefore `max_exponent`.
In a table the pair's own count is a tighter bound, which keeps a rare pair's gradient small.
"""

import math
import warnings
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from klr_rl.agents.config.hyperparameters import Hyperparameters
from klr_rl.agents.losses.critic import CriticLoss
from klr_rl.agents.networks.arrays import compute_mean_product, compute_rms, get_namespace, to_numpy
from klr_rl.agents.networks.scalars import (
    copysign,
    is_nonzero,
    maximum,
    minimum,
    update_ema,
)
from klr_rl.risk import Array

MAX_WEIGHT = 1e6  # For normalized values. Past this, float32 cannot tell outcomes apart.


class RiskHints(NamedTuple):
    """For each sample, what keeps the critic's error from being read as risk."""

    other_q: Array = None  # A second estimate of Q, normalized.
    weight_factors: Array = None  # Of the risk weight: about 0 where the outcome is certain.
    log_counts: Array = None  # Of its pair's transitions.

    def select_rows(self, rows: slice) -> "RiskHints":
        return RiskHints._make(None if x is None else x[rows] for x in self)


@dataclass
class RiskWeightScheduler:
    """Its weights are in 1/reward. Arrays hold normalized values, which `std` converts."""

    target_lambda_s: float = 0.0
    scheduled_magnitude: float = 0.0
    max_exponent: float = 4.0
    model_fraction: float = 0.0  # β, the model's fraction of the pivot.
    model_disagreement: float = 0.0  # The mean square of the model's Q less the critic's.
    noise_fraction: float = 1.0  # What the model cannot predict of a transition, from 0 to 1.

    def __post_init__(self) -> None:
        self.last_batch: tuple[Array, Array] | None = None  # Its TD errors and weights.

    @property
    def effective_lambda_s(self) -> float:
        magnitude = minimum(self.scheduled_magnitude, abs(self.target_lambda_s))
        return copysign(magnitude, self.target_lambda_s)

    def cap_weight(self, lambda_s: float) -> float:
        """`lambda_s`, or the effective weight if updates have begun and it is smaller."""
        is_capped = 0 < self.scheduled_magnitude < abs(lambda_s)
        return math.copysign(self.scheduled_magnitude, lambda_s) if is_capped else lambda_s

    def compute_critic_gradient(
        self,
        loss: CriticLoss,
        outputs: Array,
        targets: Array,
        hints: RiskHints,
        std: float,
        config: Hyperparameters,
    ) -> Array:
        """The gradient of `loss` at the effective weight, which this call updates.

        The loss reads an error in Q as risk. So given a second estimate Q', it is evaluated
        at the pivot c = Q + β·(Q' − Q), and Q regresses on c − (the gradient there). That
        target's mean is the risk of y, with a bias that is quadratic in the error of c.
        """
        if not is_nonzero(self.target_lambda_s):
            self.last_batch = targets - outputs[:, :1], 0.0
            return loss.compute_gradient(outputs, targets, 0.0, self.max_exponent)
        magnitude = minimum(abs(self.target_lambda_s), MAX_WEIGHT / std)
        if is_nonzero(self.model_disagreement):
            # A model's small residual is more likely its own error than noise.
            low, high = config.error_exponent_range
            exponent = minimum(maximum(self.noise_fraction, low), high)
            magnitude = minimum(magnitude, exponent / self.model_disagreement**0.5)
        self.scheduled_magnitude = maximum(magnitude, 1e-20 / std)
        weight, pivots = self.effective_lambda_s * std, outputs
        max_exponent = self.max_exponent
        if hints.log_counts is not None:
            max_exponent = hints.log_counts.clip(config.exponent_clip, None)
        if hints.weight_factors is not None:
            weight = weight * hints.weight_factors
        if hints.other_q is not None:
            direction = hints.other_q - outputs[:, :1]
            shift = self.model_fraction * direction
            pivots = outputs[:, :1] + shift
            if outputs.shape[1] > 1:
                pivots = get_namespace(outputs).concatenate([pivots, outputs[:, 1:]], 1)
        td_error, tilt = targets - pivots[:, :1], loss.get_tilt_weight(pivots, weight)
        gradient = loss.compute_gradient(pivots, targets, weight, max_exponent)
        self.last_batch = td_error, tilt
        if hints.other_q is not None:
            self._update_model_fraction(gradient[:, :1], direction, std, config)
            gradient[:, :1] -= shift
        return gradient

    def _update_model_fraction(
        self, gradient: Array, direction: Array, std: float, config: Hyperparameters
    ) -> None:
        """A damped Gauss-Newton step on the loss at the pivot."""
        mean_square = compute_mean_product(direction, direction) + 1e-30
        rate = config.model_fraction_rate
        self.model_disagreement = update_ema(self.model_disagreement, mean_square * std**2, rate)
        step = compute_mean_product(gradient, direction) / mean_square
        fraction = self.model_fraction - rate * minimum(maximum(step, -1.0), 1.0)
        self.model_fraction = minimum(maximum(fraction, 0.0), 1.0)

    def get_td_errors(self) -> Array:
        """Of the last minibatch, normalized."""
        assert self.last_batch is not None
        return self.last_batch[0]

    def update_max_exponent(self, sample_count: int, config: Hyperparameters) -> None:
        self.max_exponent = max(math.log(sample_count), config.exponent_clip)

    def get_diagnostics(self, std: float) -> dict[str, float]:
        if self.last_batch is None:
            return {}
        td_error, weight = self.last_batch
        exponent = to_numpy(weight * td_error).astype(float).clip(-50, self.max_exponent)
        mass = np.exp(exponent)
        metrics = {
            "train/critic_loss": (compute_rms(to_numpy(td_error)) * std) ** 2,
            "weights/lambda_s": self.effective_lambda_s,
            "kl/transition": float(np.mean(mass * (exponent - 1) + 1)),
            "risk/effective_sample_size": float(mass.mean() ** 2 / np.mean(mass**2)),
        }
        if math.isinf(self.target_lambda_s):  # A KL ball has a weight for each sample.
            metrics["weights/lambda_s"] = float(np.median(to_numpy(weight))) / std
        elif self.target_lambda_s:
            metrics["risk/weight_fraction"] = self.effective_lambda_s / self.target_lambda_s
        if self.model_disagreement:
            metrics["risk/model_fraction"] = self.model_fraction
        return metrics

    def warn_if_below_target(self, lambda_s: float) -> None:
        if abs(self.effective_lambda_s) < 0.9 * abs(lambda_s):
            warnings.warn(
                f"training ended at an effective risk weight of {self.effective_lambda_s:.3g}, "
                f"short of lambda_s={lambda_s:g}. The critic cannot resolve a larger one yet. That "
                "costs nothing if the dynamics are deterministic; otherwise, train for longer",
                stacklevel=3,
            )
