"""PopArt value normalization (van Hasselt et al., arXiv 1602.07714)."""

from collections.abc import Iterable
from dataclasses import dataclass

from klr_rl.agents.config.hyperparameters import Hyperparameters, OffPolicyHyperparameters
from klr_rl.agents.networks.arrays import compute_rms
from klr_rl.agents.networks.network import Network
from klr_rl.agents.networks.scalars import is_nonzero, maximum, to_scalar
from klr_rl.risk import Array


@dataclass
class PopArtNormalizer:
    """Critics output (value − mean)/std, so that training never depends on the rewards' units."""

    mean: float = 0.0
    std: float = 1.0
    update_count: int = 0
    first_reward: float = 0.0  # The magnitude of the first nonzero reward.
    max_reward: float = 0.0  # At least the 0 that follows termination.
    td_variance: float = 0.0  # Of the normalized TD error.

    def update(
        self,
        targets: Array,
        rewards: Array,
        config: Hyperparameters,
        critics: Iterable[Network] = (),
        outputs: slice = slice(1),
    ) -> None:
        """Track the targets' moments, and rescale the critics' `outputs` to keep their values."""
        is_first, self.update_count = not is_nonzero(self.update_count), self.update_count + 1
        if not config.popart_rate:
            return
        rate = maximum(config.popart_rate, 1 / self.update_count)
        mean = self.mean + rate * (to_scalar(targets.mean()) - self.mean)
        variance = compute_rms(targets - mean) ** 2 + compute_rms(rewards) ** 2
        variance = maximum(
            maximum(variance, (config.min_value_std * self.first_reward) ** 2), 1e-36
        )
        std = ((1 - rate) * self.std**2 + rate * variance) ** 0.5
        mean = 0.0 if is_first else mean  # The critics start at 0, and shifting that is no use.
        factor, shift = self.std / std, (self.mean - mean) / std
        for critic in critics:
            critic.rescale_output_layer(outputs, factor, shift)
        self.mean, self.std = mean, std

    def update_td_variance(self, td_errors: Array, config: OffPolicyHyperparameters) -> None:
        change = compute_rms(td_errors) ** 2 - self.td_variance
        self.td_variance = self.td_variance + config.td_variance_rate * change

    def get_noise(self, config: OffPolicyHyperparameters) -> float:
        """0 if the values are predictable, and up to about 1 if they are all noise."""
        return min(max(self.td_variance - config.noise_threshold, 0.0), 1.0)

    def denormalize(self, outputs: Array) -> Array:
        return outputs * self.std + self.mean

    def normalize(self, values: Array) -> Array:
        return (values - self.mean) / self.std
