"""Bounds on V over all beliefs, for a constant, finite λ = lambda_s.

For λ ≤ 0, (exp(λV) − 1)/λ is convex in the belief b. Its tangent planes are the lower bounds
risk(α; b, λ) (Smallwood and Sondik, 1973, at λ = 0), and interpolation gives upper bounds. For
λ > 0 Jensen's inequality still gives the lower bounds.
"""

import numpy as np

from klr_rl.exact.kernels.sawtooth import compute_sawtooth_gains

_MAX_EXPONENT = 600.0


class RiskScale:
    """Maps values in [low, high] to utilities, whose mean is the utility of their risk."""

    def __init__(self, weight: float, low: float, high: float) -> None:
        self.weight = weight if abs(weight) * (high - low) > 1e-12 else 0.0
        self.center, self.is_small = (low + high) / 2, abs(weight) * (high - low) < 1
        self.is_representable = abs(weight) * (high - low) / 2 < _MAX_EXPONENT

    def to_utilities(self, values: np.ndarray) -> np.ndarray:
        if not self.weight:
            return values
        exponentiate = np.expm1 if self.is_small else np.exp
        return exponentiate(self.weight * (values - self.center)) / self.weight

    def to_values(self, utilities: np.ndarray) -> np.ndarray:
        if not self.weight:
            return utilities
        take_log = np.log1p if self.is_small else np.log
        return take_log(self.weight * utilities) / self.weight + self.center


class LowerBound:
    """The maximum over vectors α, which are stored as utilities."""

    def __init__(self, scale: RiskScale, vectors: np.ndarray) -> None:
        self.scale, self.utilities = scale, scale.to_utilities(vectors)

    def compute_values(self, beliefs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The bounds, and the index of the vector that gives each."""
        products = beliefs @ self.utilities.T
        best = products.argmax(axis=1)
        return self.scale.to_values(products[np.arange(len(best)), best]), best

    def add_vector(self, vector: np.ndarray) -> None:
        """Only a dominated vector is dropped, so that the greedy policy attains the bound."""
        utilities = self.scale.to_utilities(vector)
        self.utilities = np.vstack([self.utilities[(self.utilities > utilities).any(1)], utilities])


class UpperBound:
    """Sawtooth interpolation between the states' own bounds and points (Hauskrecht, 2000)."""

    def __init__(self, scale: RiskScale, state_values: np.ndarray) -> None:
        self.scale, self.corners = scale, scale.to_utilities(state_values)
        self.points, self.utilities = np.zeros((0, len(state_values))), np.zeros(0)

    def compute_values(self, beliefs: np.ndarray) -> np.ndarray:
        gains, linear = np.zeros(len(beliefs)), beliefs @ self.corners
        excess = self.utilities - self.points @ self.corners
        compute_sawtooth_gains(beliefs, self.points, excess, gains)
        # Cancellation could hide the rest of the sum, so the rounding error is added to it.
        rounding = 4 * len(self.corners) * np.finfo(float).eps * (beliefs @ abs(self.corners))
        return self.scale.to_values(np.minimum(linear + gains + rounding, linear))

    def add_point(self, belief: np.ndarray, value: float) -> None:
        utility = self.scale.to_utilities(np.array(value))
        if np.count_nonzero(belief) == 1:
            self.corners = np.where(belief > 0, utility, self.corners)
            return
        gains, excess = np.zeros(len(self.points)), np.array([utility - belief @ self.corners])
        compute_sawtooth_gains(self.points, belief[None], excess, gains)
        is_needed = self.utilities < self.points @ self.corners + gains
        self.points = np.vstack([self.points[is_needed], belief])
        self.utilities = np.append(self.utilities[is_needed], utility)
