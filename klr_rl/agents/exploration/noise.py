"""The noise that KLAC adds to its actions while it collects data."""

from dataclasses import dataclass, field

import numpy as np

from klr_rl.agents.config.hyperparameters import KLACHyperparameters


@dataclass
class ExplorationNoise:
    """White noise with a floor, so that the critic keeps seeing a slope. While the values are
    flat, a sum of Ornstein-Uhlenbeck processes (Lillicrap et al., arXiv 1509.02971)."""

    use_correlated_noise: bool = False
    has_value_signal: bool = False
    value_std_ratio: float = 0.0
    last_flat_update: int = 0
    components: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))

    def reset(
        self, rng: np.random.Generator, shape: tuple[int, int], config: KLACHyperparameters
    ) -> None:
        self.components = rng.standard_normal(
            (len(config.noise_time_constants), *shape), np.float32
        )

    def sample(
        self, rng: np.random.Generator, config: KLACHyperparameters
    ) -> tuple[np.ndarray, float]:
        """The next noise, with unit variance, and the least standard deviation to give it."""
        innovation = rng.standard_normal(self.components.shape, np.float32)
        if not self.use_correlated_noise:
            return innovation[0], config.min_exploration_std
        memory = np.exp(-1 / np.array(config.noise_time_constants, np.float32))[:, None, None]
        self.components = memory * self.components + np.sqrt(1 - memory**2) * innovation
        return self.components.sum(axis=0) * len(memory) ** -0.5, 1.0

    def update_phase(self, ratio: float, update_count: int, config: KLACHyperparameters) -> None:
        """`ratio` is the values' standard deviation over the rewards' root mean square."""
        flat, informative, highest = config.value_std_ratios
        self.value_std_ratio += config.monitor_ema_rate * (
            min(ratio, highest) - self.value_std_ratio
        )
        is_late = update_count > config.max_correlated_noise_updates
        self.has_value_signal |= self.value_std_ratio > informative or is_late
        is_flat = max(ratio, self.value_std_ratio) < flat
        if is_flat and not self.has_value_signal:
            self.last_flat_update = update_count + 1
        # One visit to a distant goal spreads the values, but may not teach the route to it.
        end = self.last_flat_update * (1 + config.correlated_noise_extension)
        self.use_correlated_noise = update_count < end and not is_late
