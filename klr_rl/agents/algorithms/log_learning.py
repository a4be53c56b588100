"""Learning from a `TransitionDataset`, whose logging policy is then the baseline ρ."""

__lazy_modules__ = ["klr_rl.agents.algorithms.log_evaluation"]

from dataclasses import replace
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import unwrap_vec_normalize

from klr_rl.agents.algorithms.log_evaluation import LogEvaluator
from klr_rl.agents.algorithms.off_policy import OffPolicyAgent
from klr_rl.agents.data.collector import Collector
from klr_rl.agents.data.logs import (
    convert_dataset,
    find_dataset,
    match_logged_spaces,
    select_held_out_rows,
)
from klr_rl.agents.data.replay_buffer import Transitions
from klr_rl.agents.networks.observations import select_rows
from klr_rl.agents.policies.logging_policy import LOGGED_BASELINE
from klr_rl.datasets.dataset import TransitionDataset

_LOG_INTERVAL, _EVALUATION_INTERVAL = 1000, 10_000  # In updates.


class LogLearning(OffPolicyAgent):
    """With a dataset in place of an environment, each step of `learn` is one update."""

    accepts_logs = True
    dataset: TransitionDataset | None = None

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        super().set_env(env, force_reset)
        self.dataset = dataset = find_dataset(self.env)  # type: ignore[arg-type]
        if dataset is not None:
            self.replay_buffer.reset()
            self._append_dataset(dataset, ~select_held_out_rows(dataset))

    def load_replay_buffer(self, path: Any, truncate_last_traj: bool = True) -> None:
        """`path` may also be a `TransitionDataset`."""
        if not isinstance(path, TransitionDataset):
            super().load_replay_buffer(path, truncate_last_traj)
        elif self.policy.budget:
            raise ValueError(
                "with cvar, the replay buffer holds budgets, which a log does not have"
            )
        else:
            self._append_dataset(path, np.ones(len(path), bool), replaces=True)

    def evaluate_log(self, dataset: TransitionDataset | None = None) -> dict[str, float]:
        """Judge the deterministic policy by a log, by default the one that it learns from.

        "value" is the mean discounted return from the episodes' starts, and "risk" the same at
        `lambda_s`. Both have 95% intervals under "_low" and "_high". "held_out_loss" and "kl" are
        over the episodes that training leaves out, or over all of another log.
        """
        if (log := self.dataset if dataset is None else dataset) is None:
            raise ValueError("the agent has no log: pass a TransitionDataset")
        if self.policy.budget or self.get_vec_normalize_env():
            raise ValueError("evaluate_log takes no agent with cvar or VecNormalize")
        batch, is_valid = convert_dataset(log, self.policy, self.transposed_keys or ())
        is_held_out = select_held_out_rows(log) & is_valid & (log is self.dataset)
        held_out = _select_transitions(batch, is_held_out if is_held_out.any() else is_valid)
        evaluator, starts = LogEvaluator(self), select_rows(batch.observations, log.first_rows)
        weight = float(np.clip(self._evaluate_setting("lambda_s"), -1e6, 1e6))
        values = evaluator.estimate_values(_select_transitions(batch, is_valid), starts, weight)
        return values | evaluator.compute_held_out_metrics(held_out)

    def set_state(self, state: dict[str, Any], transitions: dict[str, Any] | None = None) -> None:
        super().set_state(state, transitions)
        if self.dataset is not None and self.logged_update_count:
            self.replay_buffer.external_count = 0  # The saved statistics have them.

    def _vectorize_env(self, env: Any) -> Any:
        env, is_new = super()._vectorize_env(env), "policy" not in vars(self)
        if (dataset := find_dataset(env)) is not None:
            self._check_log_settings(dataset, env)
            if self.settings.baseline is None and not is_new:
                raise ValueError(
                    "an agent with a uniform baseline would overrate the actions that a log lacks: "
                    "build a new one on the log, or add it with load_replay_buffer(dataset)"
                )
            if is_new:
                baseline, size = self.settings.baseline, self.settings.buffer_size
                self.settings = replace(
                    self.settings,
                    baseline=LOGGED_BASELINE if baseline is None else baseline,
                    buffer_size=size or (len(dataset) + len(dataset) // 4 + 100_000),
                )
        if not is_new and self.policy.logging_policy:
            return match_logged_spaces(env, self.observation_space, self.action_space)
        return env

    def _check_log_settings(self, dataset: TransitionDataset, env: Any) -> None:
        if env.num_envs > 1 or unwrap_vec_normalize(env):
            raise ValueError("a log takes neither n_envs nor VecNormalize")
        if self.gamma == 1 and not (self.settings.horizon or dataset.terminated.any()):
            raise ValueError("gamma=1 needs a horizon, or a log in which episodes terminate")

    def _append_dataset(
        self, dataset: TransitionDataset, is_used: np.ndarray, replaces: bool = False
    ) -> None:
        batch, is_valid = convert_dataset(dataset, self.policy, self.transposed_keys or ())
        batch, buffer = _select_transitions(batch, is_used & is_valid), self.replay_buffer
        if (count := len(batch.rewards)) > buffer.buffer_size:
            raise ValueError(
                f"buffer_size {buffer.buffer_size:,} cannot hold {count:,} transitions"
            )
        if replaces:
            buffer.reset()
        buffer.append(batch)
        buffer.external_count = count
        self._record_masks(batch)

    def _begin_collecting(self, collector: Collector, reset: bool) -> None:
        logging_policy, buffer = self.policy.logging_policy, self.replay_buffer
        if logging_policy and not logging_policy.is_fitted:
            if not buffer.size():
                raise ValueError(f"baseline={LOGGED_BASELINE!r} needs a TransitionDataset")
            stored = buffer.storage.map(lambda array: array[: buffer.size()])
            with self._seed_torch():
                logging_policy.fit(stored.observations, stored.actions, self.config, self.rng)
        if self.dataset is None:
            super()._begin_collecting(collector, reset)

    def _collect_step(self, callback: BaseCallback, log_interval: int | None) -> bool:
        if self.dataset is None:
            return super()._collect_step(callback, log_interval)
        self.num_timesteps += 1
        self.lifetime_steps += 1
        self.pending_update_count += 1
        is_last, count = self.num_timesteps >= self._total_timesteps, int(self.pending_update_count)
        if is_last or count >= self._get_block_size():
            callback.on_rollout_end()
            self.pending_update_count -= count
            self.logged_update_count += count
            with self._seed_user_modules():
                self.train(count)
            self._record_training(self._get_learning_rate())
            callback.on_rollout_start()
        if self.logger.output_formats and (
            is_last or not self.num_timesteps % _EVALUATION_INTERVAL
        ):
            for name, value in self.evaluate_log().items():
                self.logger.record(f"log/{name}", value)
        if not (is_last or self.num_timesteps % _LOG_INTERVAL):
            self.dump_logs()
        return callback.on_step()


def _select_transitions(batch: Transitions, is_selected: np.ndarray) -> Transitions:
    return batch if is_selected.all() else batch.map(lambda array: array[is_selected])
