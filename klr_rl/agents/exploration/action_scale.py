"""A search for the size of useful actions, where the bounds may be far wider."""

import math
from dataclasses import dataclass, field

import numpy as np

from klr_rl.agents.policies.action_codecs import BoxActionCodec

_SMALLEST_STD, _SCALE_RATIO = 0.03, 3.0  # The first is in the environment's units.
_STEPS_PER_SCALE, _MIN_STEPS_PER_ENV = 32, 8
_HARM_FACTOR = 10.0  # Of the rewards' size, over that with almost no action.
_SATURATED_FRACTION = 0.7  # Of the effect that the largest actions have.


@dataclass
class ActionScaleSearch:
    """Random actions grow until they dominate the rewards, or reach the bounds. If their effect
    on the observations stopped growing long before, the environment may clip them there. A limit
    on a rate looks the same, so sustained actions of the two sizes then tell those apart."""

    # For each scale so far: the rewards' mean and standard deviation, then each feature's effect.
    summaries: list[np.ndarray] = field(default_factory=list)
    # The scales for sustained actions, and each feature's range under each of those so far.
    candidates: list[int] = field(default_factory=list)
    ranges: list[np.ndarray] = field(default_factory=list)
    # For each step at the present scale, and each environment: the reward, then each change.
    steps: list[np.ndarray] = field(default_factory=list)

    def sample_actions(
        self, codec: BoxActionCodec, rng: np.random.Generator, env_count: int
    ) -> np.ndarray:
        """Their sign alternates, so their effect stands out from the state's own drift."""
        index, half_period = len(self.summaries), 1
        if self.candidates:
            index, half_period = self.candidates[len(self.ranges)], _STEPS_PER_SCALE // 2
        center, scale = codec.get_region(_get_std(index))
        sign = (-1) ** (len(self.steps) // half_period)
        noise = sign * rng.uniform(0.5, 1.5, (codec.size, env_count))
        return (center + scale * noise).clip(-1.0, 1.0).astype(np.float32)

    def update(self, step: np.ndarray, max_std: float, lambda_s: float) -> float | None:
        """Once the search ends, the actions' standard deviation, or inf to use the bounds."""
        if self.steps and len(self.steps[0]) != len(step):  # The environments were replaced.
            self.steps = []
        self.steps.append(step)
        step_count = _STEPS_PER_SCALE / (1 if self.candidates else len(step))
        if len(self.steps) < max(step_count, _MIN_STEPS_PER_ENV):
            return None
        steps, self.steps = np.array(self.steps), []
        if self.candidates:
            index = self._compare_ranges(steps[..., 1:])
        else:
            index = self._summarize_scale(steps, max_std, lambda_s)
        if index is None:
            return None
        return _get_std(index) if _get_std(index + 1) < max_std else math.inf

    def _summarize_scale(self, steps: np.ndarray, max_std: float, lambda_s: float) -> int | None:
        effects = np.median(abs(np.diff(steps[..., 1:], axis=0)), axis=(0, 1))
        self.summaries.append(np.array([steps[..., 0].mean(), steps[..., 0].std(), *effects]))
        summaries, index = np.array(self.summaries), len(self.summaries) - 1
        is_harmful = _is_harmful(summaries[:, 0], summaries[:, 1], lambda_s)
        if not is_harmful and _get_std(index) < max_std:
            return None
        saturated_index = _find_saturation(summaries[:, 2:])
        if saturated_index >= index - 1:
            return index - is_harmful
        self.candidates = [saturated_index, index - is_harmful]
        return None

    def _compare_ranges(self, changes: np.ndarray) -> int | None:
        self.ranges.append(np.ptp(changes.cumsum(axis=0), axis=0).mean(axis=0))
        if len(self.ranges) < len(self.candidates):
            return None
        small, large = self.ranges
        is_clipped = np.count_nonzero(large > _SCALE_RATIO * small) <= np.count_nonzero(large) / 3
        return self.candidates[0 if is_clipped else 1]


def _get_std(index: int) -> float:
    return _SMALLEST_STD * _SCALE_RATIO**index


def _is_harmful(means: np.ndarray, stds: np.ndarray, lambda_s: float) -> bool:
    """Whether the last scale's cost, or its risk to an averse agent, dwarfs the first scale's."""
    if len(means) < 3:
        return False
    sizes = np.hypot(means, stds)
    # Where rewards are only the cost of acting, they show nothing about the useful size.
    has_state_rewards = sizes[1] < 2 * _SCALE_RATIO * sizes[0]
    is_costly = means[0] - means[-1] > max(_HARM_FACTOR * sizes[:2].max(), stds[-1])
    is_risky = -lambda_s * stds[-1] > 2 and stds[-1] > _HARM_FACTOR * stds[0]
    return bool((has_state_rewards and is_costly) or is_risky)


def _find_saturation(effects: np.ndarray) -> int:
    """The first scale at which most features that respond to actions respond fully."""
    full_effects = effects[-2:].min(axis=0)  # The lesser of two, since each is noisy.
    growth = full_effects / (effects[0] + 1e-3 * full_effects + 1e-30)
    # The features that actions drive directly grow the most.
    is_responsive = growth > max(_SCALE_RATIO, growth.max() / 2)
    if not is_responsive.any():
        return len(effects) - 1
    fractions = np.median(effects[:, is_responsive] / full_effects[is_responsive], axis=1)
    return int((fractions > _SATURATED_FRACTION).argmax())
