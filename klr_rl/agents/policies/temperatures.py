"""The policy weights in use, and the controller that sets lambda_p for a target KL."""

import math
from dataclasses import dataclass

from klr_rl.agents.config.hyperparameters import Hyperparameters
from klr_rl.agents.networks.scalars import exp, invert_nonzero, is_nonzero, maximum, minimum


@dataclass
class InverseTemperatures:
    """lambda_p and lambda_mm, in 1/reward. Both are 0 while the policy is frozen."""

    lambda_p: float = 0.0
    lambda_mm: float = 0.0
    advantage_std: float = 0.0  # Its inverse is the unit of the automatic weights.
    reference_kl: float = 0.0  # A running mean of KL(π‖ρ).
    kl_error: float = 1.0  # The fraction of the target KL that was last unused.

    @property
    def is_policy_frozen(self) -> bool:
        return not (is_nonzero(self.lambda_p) and is_nonzero(self.lambda_mm))

    @property
    def reference_coefficient(self) -> float:
        """Of KL(π‖ρ). A frozen policy pays nothing."""
        return invert_nonzero(self.lambda_p, 0.0)

    @property
    def proximal_coefficient(self) -> float:
        """Of KL(π‖π_k)."""
        return invert_nonzero(self.lambda_mm, 0.0)

    @property
    def combined(self) -> float:
        """The weight λ of one MM iteration: 1/λ = 1/lambda_p + 1/lambda_mm."""
        coefficient = self.reference_coefficient + self.proximal_coefficient
        return 0.0 if self.is_policy_frozen else invert_nonzero(coefficient, math.inf)

    def update_reference_kl(self, kl: float, config: Hyperparameters, count: int = 1) -> None:
        self.reference_kl += min(config.kl_ema_rate * count, 1.0) * (kl - self.reference_kl)

    def update_kl_controller(
        self, target_kl: float, initial: float, config: Hyperparameters, count: int = 1
    ) -> float:
        """The next lambda_p after `count` updates, from a PI controller of log lambda_p.

        The policy lags its weight, so the integral term alone would overshoot.
        """
        error = minimum(maximum(1 - self.reference_kl / target_kl, -1.0), 1.0)
        change, self.kl_error = error - self.kl_error, error
        step = config.kl_integral_gain * count * error + config.kl_proportional_gain * change
        # Where the target cannot bind, lambda_p must not wind up.
        highest = config.max_lambda_p / self.advantage_std
        return minimum(
            (self.lambda_p if is_nonzero(self.lambda_p) else initial) * exp(step), highest
        )
