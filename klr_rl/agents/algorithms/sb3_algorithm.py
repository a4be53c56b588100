"""The Stable-Baselines3 (SB3) base class, its logging, and every protected member of it."""

import math
import sys
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import HParam, Logger
from stable_baselines3.common.utils import configure_logger

from klr_rl.agents.algorithms.sb3_policy import AgentPolicy
from klr_rl.agents.checkpoint import serialization
from klr_rl.agents.config.registry import AGENTS
from klr_rl.agents.config.settings import Settings
from klr_rl.agents.data.vector_env import BatchedInfos
from klr_rl.risk import cvar
from klr_rl.utils.validation import validate_integer

LOG_INTERVAL_STEPS = 1000  # Or 32 steps of each environment, if that is more.
DIAGNOSTICS_INTERVAL = 100  # In updates, for the logger's `name_to_value`.
_RESAMPLE_COUNT = 200
_COUNTERS = ("num_timesteps", "_n_updates", "_episode_num")


def draw_resamples(count: int) -> np.ndarray:
    """Rows of bootstrap indices. The seed is fixed, so equal samples give equal results."""
    return np.random.default_rng(0).integers(count, size=(_RESAMPLE_COUNT, count), dtype=np.int32)


def record_with_interval(
    logger: Logger, tag: str, returns: np.ndarray, statistic: Callable[..., np.ndarray]
) -> None:
    """Record a statistic of the last axis, and a 95% interval as `tag`_low and `tag`_high.

    A plain bootstrap misses a tail that was not sampled. So each bound resamples one more return,
    which is as far beyond the sample's extreme as that extreme is beyond the tenth most extreme.
    """
    logger.record(tag, float(statistic(returns)))
    if logger.output_formats and len(returns) > 1:
        indices, ascending = draw_resamples(len(returns) + 1), np.sort(returns)
        for name, ordered, level in (("low", ascending, 0.025), ("high", ascending[::-1], 0.975)):
            replicates = statistic(np.append(ordered, 2 * ordered[0] - ordered[:10][-1])[indices])
            logger.record(f"{tag}_{name}", float(np.quantile(replicates, level)))


class SB3Algorithm(BaseAlgorithm):
    settings: Any
    policy: AgentPolicy  # type: ignore[assignment]

    def __init__(self, settings: Settings) -> None:
        super().__init__(
            AgentPolicy,  # type: ignore[arg-type]
            None,
            settings.learning_rate,  # type: ignore[arg-type]
            stats_window_size=settings.stats_window_size,
            tensorboard_log=settings.tensorboard_log and str(settings.tensorboard_log),
            device="cpu",
            seed=settings.seed,
        )
        self.settings, self.gamma = settings, settings.gamma
        self.verbose, self.n_envs = settings.verbose, 1
        self._next_diagnostics_update = 0

    actor = property(lambda self: self.policy.actor)
    critic = property(lambda self: self.policy.critic)
    critic_target = property(lambda self: self.policy.critic_target)
    q_net = property(lambda self: self.policy.q_net)
    q_net_target = property(lambda self: self.policy.q_net_target)

    @property
    def episode_count(self) -> int:
        return self._episode_num

    @property
    def update_count(self) -> int:
        return self._n_updates

    @update_count.setter
    def update_count(self, value: int) -> None:
        self._n_updates = value

    @property
    def progress_remaining(self) -> float:
        return self._current_progress_remaining

    @progress_remaining.setter
    def progress_remaining(self, value: float) -> None:
        vars(self)["_current_progress_remaining"] = value

    @abstractmethod
    def diagnostics(self) -> dict[str, float]:
        """The training metrics that go to TensorBoard."""

    def predict(  # type: ignore[override]
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
        reward: Any = None,
    ) -> tuple[Any, tuple[np.ndarray, ...] | None]:
        """As in SB3, with sb3-contrib's `action_masks`. A recurrent policy also takes the `reward`
        that came with `observation`."""
        arguments = state, episode_start, deterministic, action_masks, reward
        return self.policy.predict(observation, *arguments)

    def dump_logs(self) -> None:
        seconds = max((time.time_ns() - self.start_time) / 1e9, sys.float_info.epsilon)
        record = self.logger.record
        record("time/fps", int((self.num_timesteps - self._num_timesteps_at_start) / seconds))
        record("time/episodes", self._episode_num, exclude="tensorboard")
        record("time/time_elapsed", int(seconds), exclude="tensorboard")
        record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        if episodes := self.ep_info_buffer:
            returns = np.array([episode["r"] for episode in episodes])
            record("rollout/ep_rew_mean", float(returns.mean()))
            record_with_interval(self.logger, "rollout/ep_rew_cvar", returns, cvar)
            record("rollout/ep_len_mean", float(np.mean([episode["l"] for episode in episodes])))
        if self.ep_success_buffer:
            record("rollout/success_rate", float(np.mean(self.ep_success_buffer)))
        metrics = self._record_diagnostics()
        self.logger.dump(step=self.num_timesteps)
        for name, value in metrics.items() if self.update_count else ():
            record(name, value)  # A dump clears them, and callbacks read the latest.

    def restore_vec_normalize(self, saved: dict[str, Any]) -> None:
        """Take a checkpoint's statistics, even if the agent has no environment."""
        if self._vec_normalize_env is None:
            env = serialization.create_placeholder_env(self.observation_space, self.action_space)
            self._vec_normalize_env = serialization.create_vec_normalize(saved, env)
        serialization.restore_vec_normalize(saved, self._vec_normalize_env)

    def _begin_learning(
        self, steps: int, callback: Any, log_name: str, reset: bool, progress_bar: bool
    ) -> BaseCallback:
        """SB3's `_setup_learn` without its unseeded reset, which would reach VecNormalize."""
        if reset:
            self.num_timesteps = self._episode_num = 0
        if reset or self.ep_info_buffer is None:
            self._reset_episode_buffers([])
        self.start_time, self._num_timesteps_at_start = time.time_ns(), self.num_timesteps
        self._total_timesteps = self.num_timesteps + steps
        if not self._custom_logger:
            self._logger = configure_logger(self.verbose, self.tensorboard_log, log_name, reset)
        self._record_settings()
        return self._init_callback(callback, progress_bar)

    def _record_diagnostics(self) -> dict[str, float]:
        # TensorBoard cannot draw an infinite weight.
        metrics = {
            name: value for name, value in self.diagnostics().items() if math.isfinite(value)
        }
        for name, value in metrics.items():
            self.logger.record(name, value)
        self._next_diagnostics_update = self.update_count + DIAGNOSTICS_INTERVAL
        return metrics

    def _record_training(self, learning_rate: float) -> None:
        """The other metrics cost as much as an update, so they are computed less often."""
        logger, is_on_policy = self.logger, self.policy.is_on_policy
        is_cleared = "train/n_updates" not in logger.name_to_value
        if is_on_policy or is_cleared or self.update_count >= self._next_diagnostics_update:
            self._record_diagnostics()
        logger.record("train/n_updates", self.update_count)
        logger.record("train/learning_rate", learning_rate)

    def _record_step(self, dones: np.ndarray, infos: Any, log_interval: int | None) -> bool:
        """Count one step of every environment, and return whether the logs are due."""
        self.num_timesteps += self.n_envs
        previous = self._episode_num
        if count := len(indices := dones.nonzero()[0]):
            self._episode_num += count
            # Earlier ones would leave the window at once.
            indices = indices[-self._stats_window_size :].tolist()
            if isinstance(infos, BatchedInfos) and not infos.has_success_flags:
                infos = infos.final_entries
            self._update_info_buffer([infos[index] for index in indices], dones[indices].tolist())
        if log_interval is None:
            return self.num_timesteps % max(LOG_INTERVAL_STEPS, 32 * self.n_envs) < self.n_envs
        return log_interval > 0 and previous // log_interval < self._episode_num // log_interval

    def _vectorize_env(self, env: Any) -> Any:
        return self._wrap_env(env, self.verbose)

    def _get_progress_state(self) -> dict[str, Any]:
        return {
            "counters": {name: getattr(self, name) for name in _COUNTERS},
            "progress": self.progress_remaining,
            "episodes": [{k: float(e[k]) for k in "rl"} for e in self.ep_info_buffer or ()],
        }

    def _set_progress_state(self, state: dict[str, Any]) -> None:
        for name in _COUNTERS:
            setattr(self, name, validate_integer(name, state["counters"][name], 0))
        self.progress_remaining = state["progress"]
        self._reset_episode_buffers(state["episodes"])

    def _reset_episode_buffers(self, episodes: list[Any]) -> None:
        self.ep_info_buffer = deque(episodes, maxlen=self._stats_window_size)
        self.ep_success_buffer = deque(maxlen=self._stats_window_size)

    def _record_settings(self) -> None:
        # TensorBoard takes its columns from one run, so every run lists every agent's settings.
        names = {field.name for spec in AGENTS.values() for field in fields(spec.settings_class)}
        values = {name: getattr(self.settings, name, None) for name in sorted(names)}
        values |= {
            "algorithm": type(self).__name__,
            "hyperparameters": self.settings.get_hyperparameters(),
        }
        cells = {
            name: value if isinstance(value, int | float) and abs(value) < np.inf else str(value)
            for name, value in values.items()
        }
        cells["baseline"] = f"{values['baseline']!s:.80}"
        metrics = {"rollout/ep_rew_mean": 0.0, "rollout/ep_rew_cvar": 0.0}
        self.logger.record("hparams", HParam(cells, metrics), ("stdout", "log", "json", "csv"))
