"""What an agent undoes of a VecNormalize: its scaling of rewards, and of stored observations."""

from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import (
    VecCheckNan,
    VecEnv,
    VecEnvWrapper,
    VecMonitor,
    VecNormalize,
    VecTransposeImage,
    VecVideoRecorder,
)

from klr_rl.agents.networks.observations import DEFAULT_KEY, Observations, to_observation_dict
from klr_rl.agents.networks.standardizer import get_plausible_spread

# These leave normalized observations as they are. A normalized image is not transposed.
_TRANSPARENT_WRAPPERS = (VecCheckNan, VecMonitor, VecTransposeImage, VecVideoRecorder)


def list_vec_wrappers(env: VecEnv) -> list[VecEnv]:
    """Outermost first."""
    return [env, *list_vec_wrappers(env.venv)] if isinstance(env, VecEnvWrapper) else []


class Normalization:
    """`keys` are the observations that are stored raw, and normalized again when they are used.

    There are none if another wrapper may change the observations after VecNormalize.
    """

    def __init__(self, env: VecEnv) -> None:
        wrappers = list_vec_wrappers(env)
        self.wrappers = [w for w in wrappers if isinstance(w, VecNormalize)]
        outermost = next((w for w in wrappers if type(w) not in _TRANSPARENT_WRAPPERS), None)
        self.wrapper: Any = outermost if isinstance(outermost, VecNormalize) else None
        self._was_undone = False

    @property
    def keys(self) -> list[str]:
        if not (self.wrapper and self.wrapper.norm_obs):
            return []
        return self.wrapper.norm_obs_keys or [DEFAULT_KEY]

    def call_with_raw_rewards(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """So that a wrapper outside VecNormalize also works in the environment's reward units."""
        scaling = [wrapper for wrapper in self.wrappers if wrapper.norm_reward]
        for wrapper in scaling:
            wrapper.norm_reward = False
        try:
            return function(*arguments)
        finally:
            for wrapper in scaling:
                wrapper.norm_reward = True

    def get_moments(self) -> list[tuple[Any, dict[str, Any]]]:
        """The present state of the observations' statistics, for `undo_outlier_update`."""
        if not (self.wrapper and self.wrapper.norm_obs and self.wrapper.training):
            return []
        return [(x, dict(vars(x))) for x in to_observation_dict(self.wrapper.obs_rms).values()]

    def undo_outlier_update(self, moments: list[tuple[Any, dict[str, Any]]], factor: float) -> None:
        """Restore `moments` if one step has multiplied a standard deviation by `factor`, since
        every later observation would be normalized to about 0. A lasting change is kept."""
        was_undone, self._was_undone = self._was_undone, False
        for running, previous in () if was_undone else moments:
            squares = previous["var"] * previous["count"]
            is_outlier = running.var * running.count > factor**2 * squares
            if np.count_nonzero(is_outlier):
                # The statistics start with a small weight on a variance of 1.
                is_settled = previous["count"] > 50 and squares > 1e-3 * (1 + previous["mean"] ** 2)
                plausible = (factor * get_plausible_spread(previous["mean"])) ** 2
                if (is_outlier & (is_settled | (running.var * running.count > plausible))).any():
                    vars(running).update(previous)
                    self._was_undone = True

    def scale_rewards(self, rewards: np.ndarray) -> np.ndarray:
        return self.wrappers[0].normalize_reward(rewards) if self.wrappers else rewards

    def get_raw_observations(self, observations: Observations) -> Observations:
        """Of the latest step or reset."""
        if not (keys := self.keys):
            return observations
        raw = to_observation_dict(self.wrapper.old_obs)
        return observations | {key: raw[key].copy() for key in keys}

    def normalize(self, raw: Observations) -> Observations:
        """Stored observations, as the policy would see them now."""
        return self._convert(raw, "normalize_obs")

    def denormalize(self, observations: Observations) -> Observations:
        return self._convert(observations, "unnormalize_obs")

    def get_statistics(self) -> dict[str, tuple[np.ndarray, np.ndarray, float]]:
        return get_statistics(self.wrapper) if self.wrapper else {}

    def _convert(self, observations: Observations, method: str) -> Observations:
        if not (keys := self.keys):
            return observations
        is_plain = keys == [DEFAULT_KEY]
        selected = observations[DEFAULT_KEY] if is_plain else {k: observations[k] for k in keys}
        return observations | to_observation_dict(getattr(self.wrapper, method)(selected))


def get_statistics(wrapper: Any) -> dict[str, tuple[np.ndarray, np.ndarray, float]]:
    """A VecNormalize's mean, standard deviation and clip for each key that it changes."""
    moments = to_observation_dict(wrapper.obs_rms) if wrapper.norm_obs else {}
    return {
        key: (x.mean, np.sqrt(x.var + wrapper.epsilon), wrapper.clip_obs)
        for key, x in moments.items()
    }
