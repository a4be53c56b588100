"""What KLQ and KLAC share: replay, and the schedule of updates.

Updates run in blocks. The target networks do not change within a block, so all of its targets come
from one large forward pass.
"""

import math
from abc import abstractmethod
from typing import Any

import numpy as np

from klr_rl.agents.algorithms.base import Agent
from klr_rl.agents.data.budget_tracker import relabel_budgets
from klr_rl.agents.data.replay_buffer import Transitions
from klr_rl.agents.data.sb3_replay_buffer import SB3ReplayBuffer
from klr_rl.agents.losses.critic import CriticLoss, KLBallLoss, LinexLoss
from klr_rl.agents.losses.risk_scheduler import RiskHints
from klr_rl.agents.losses.targets import compute_td_target
from klr_rl.agents.networks.network import Network
from klr_rl.agents.networks.scalars import is_nonzero
from klr_rl.risk import Array

BlockInputs = dict[str, Any]
"""What the host supplies to a block: noise, and the schedules' values, or None for "auto"."""

_RESUME_ATTRIBUTES = ("pending_update_count", "steps_since_moment_update", "excluded_fraction")


class OffPolicyAgent(Agent):
    """`online_critic` learns, `target_critic` gives targets, and `ema_critic` answers queries."""

    online_critic: Network
    target_critic: Network
    ema_critic: Network
    learning_starts: int

    def create_critic_loss(self) -> CriticLoss:
        """A subclass may return another. The critics get its `head_count` outputs."""
        if radius := self.settings.radius:
            return KLBallLoss(radius)
        return LinexLoss()

    def _setup_replay(self) -> None:
        self.replay_buffer = SB3ReplayBuffer(self.policy, self.settings.buffer_size)
        self._apply_defaults(buffer_size=self.replay_buffer.buffer_size)
        self.pending_update_count = self.excluded_fraction = 0.0
        self.steps_since_moment_update = 0
        self.skipped_update_count, self.logged_update_count = 0.0, 0
        self._last_block: dict[str, Any] = {}

    @property
    def _is_warming_critic(self) -> bool:
        config = self.config
        count = config.log_critic_warmup if self.logged_update_count else config.critic_warmup
        return self.settings.baseline is not None and self.update_count < count

    @property
    def _update_fraction(self) -> float:
        """Of `updates_per_step`. Replaying noise often would overfit it."""
        # What the model can predict is the critic's error, and that needs more updates.
        unpredictable = max(self.risk_scheduler.noise_fraction - self.config.noise_threshold, 0.0)
        noise = min(self.value_normalizer.get_noise(self.config), unpredictable)
        noise *= self.lifetime_steps
        return max(1 / (1 + noise / self.config.noise_period), self.config.min_update_fraction)

    @property
    def _schedule_count(self) -> float:
        """Where the schedules stand. Updates that were skipped for noise count too."""
        return self.update_count + self.skipped_update_count

    @property
    def _online_count(self) -> float:
        """The same without the updates on a log, whose support does not grow with them."""
        return max(self._schedule_count - self.logged_update_count, 0)

    def _store_transitions(self, transitions: Transitions) -> bool:
        buffer, frequency = self.replay_buffer, self.settings.train_freq
        buffer.append(transitions)
        if buffer.external_count:
            self._absorb_external_transitions()
        self.steps_since_moment_update += self.n_envs
        if (
            buffer.size() < min(self.learning_starts, buffer.buffer_size)
            or self._is_waiting_for_reward
        ):
            return False
        if (steps := self.settings.gradient_steps) is None and frequency is None:
            count, fraction = self.config.updates_per_step * self.n_envs, self._update_fraction
            self.pending_update_count += count * fraction
            self.skipped_update_count += count * (1 - fraction)
        elif self.lifetime_steps // self.n_envs % (frequency := frequency or 1) == 0:
            self.pending_update_count += {-1: frequency * self.n_envs, None: 1}.get(steps, steps)
        return self.pending_update_count >= self._get_block_size()

    def _get_block_size(self, later_count: int = 0) -> int:
        """Of the block that starts `later_count` updates from now."""
        interval = self.settings.refresh_interval
        return min(self.config.block_size, interval - (self.update_count + later_count) % interval)

    def train(self, gradient_steps: int, batch_size: int | None = None) -> None:
        """As in Stable-Baselines3: make this many updates from the replay buffer."""
        self._absorb_external_transitions()
        if not self.replay_buffer.size():
            raise ValueError("the replay buffer is empty")
        stated_size, self.batch_size = self.batch_size, batch_size or self.batch_size
        try:
            with self._own_weights():
                self._run_blocks(gradient_steps)
        finally:
            self.batch_size = stated_size

    def _train(self) -> None:
        count = 0
        while self.pending_update_count >= count + (size := self._get_block_size(count)):
            count += size
        self.pending_update_count -= count
        self.train(gradient_steps=count, batch_size=self.batch_size)

    def _absorb_external_transitions(self) -> None:
        """Take the statistics of those that the user has added or loaded."""
        buffer = self.replay_buffer
        if count := min(buffer.external_count, buffer.size()):
            self._record_outcomes()
            stored = buffer.storage
            for row in abs(stored.rewards[: buffer.size()]).argsort()[-2:, None]:
                self._record_rewards(stored.rewards[row], stored.terminated[row])
            self.steps_since_moment_update += count
            buffer.external_count = 0

    def _run_blocks(self, update_count: int) -> None:
        buffer, config = self.replay_buffer, self.config
        window = min(buffer.size(), config.observation_update_window)
        if self.steps_since_moment_update * config.observation_update_divisor >= window:
            newest = buffer.get_by_age(
                np.arange(min(self.steps_since_moment_update, buffer.size()))
            )
            self._update_observation_moments(
                self._get_collector().normalization.normalize(newest.observations)
            )
            self.steps_since_moment_update = 0
            if not self.logged_update_count:  # A log's oldest rows are as valid as its newest.
                self.excluded_fraction = buffer.compute_excluded_fraction(config)
        # The ball sets its own weight, so the scheduler only caps it.
        lambda_s = -math.inf if self.settings.radius else self._evaluate_setting("lambda_s")
        self.risk_scheduler.target_lambda_s = lambda_s
        # Noise needs all of the data, and a log has no order.
        bias = (
            1.0 if self.logged_update_count else config.recency_bias_exponent**self._update_fraction
        )
        while (count := min(self._get_block_size(), update_count)) > 0:
            ages = buffer.sample_ages(
                count * self.batch_size, self.rng, bias, self.excluded_fraction
            )
            self._last_block = self._replay_block(ages, self._prepare_block_inputs(count))
            self._monitor_block(count)
            update_count -= count
            self.update_count += count
            if self.update_count % self.settings.refresh_interval == 0:
                self._refresh_policy()
                self.mm_iteration_count += math.isfinite(self.temperatures.lambda_mm)

    def _prepare_block_inputs(self, count: int) -> BlockInputs:
        config, learning_rate = self.config, self._get_learning_rate()
        span = min(self.update_count * config.ema_fraction, config.max_ema_span)
        decay = config.weight_decay.get_value(self._schedule_count)
        decay += config.noise_weight_decay * self.value_normalizer.get_noise(config)
        inputs = {name: self._evaluate_setting(name) for name in ("lambda_p", "lambda_mm")}
        if tracker := self.budget_tracker:
            noise = self.rng.standard_normal(count * self.batch_size, np.float32)
            inputs["budgets"] = config.relabel_std * tracker.spread * noise, tracker.budget.limit
        return inputs | {
            "learning_rate": learning_rate,
            "extractor_learning_rate": config.extractor_learning_rate_scale * learning_rate,
            "weight_decay": decay * learning_rate * count,
            # Trainable features move on, and would leave an average behind.
            "ema_rate": 1.0 if self.policy.encoder.is_trainable else count / (count + span),
        }

    def _replay_block(self, ages: np.ndarray, inputs: BlockInputs) -> dict[str, Any]:
        buffer = self.replay_buffer
        if self.runner is None:
            return self._run_block(self._prepare_transitions(buffer.get_by_age(ages)), inputs)
        buffer.update_device_storage(self.device)
        statistics = self._get_collector().normalization.get_statistics()
        arguments = buffer.get_rows(ages), statistics, self._get_reward_limit(), inputs
        variant = self._is_warming_critic, self._get_update_phase()
        result = self._run_on_device(self._gather_and_run_block, *arguments, variant=variant)
        self.risk_scheduler.last_batch = result["last_batch"]
        return result

    def _gather_and_run_block(
        self, rows: Array, normalization: dict[str, Any], reward_limit: Any, inputs: BlockInputs
    ) -> dict[str, Any]:
        assert self.replay_buffer.device_storage is not None
        batch = self.replay_buffer.device_storage.map(lambda tensor: tensor[rows])
        batch = self._clip_rewards(batch, reward_limit)
        for key, (mean, std, clip) in normalization.items():
            for x in (batch.observations, batch.next_observations):
                x[key] = ((x[key] - mean) / std).clip(-clip, clip).float()
        return self._run_block(batch, inputs) | {"last_batch": self.risk_scheduler.last_batch}

    def _run_block(self, batch: Transitions, inputs: BlockInputs) -> dict[str, Any]:
        if "budgets" in inputs:
            batch = relabel_budgets(self.policy.budget, batch, *inputs["budgets"])
        if is_nonzero(inputs["weight_decay"]):
            for network in self._get_online_networks():
                network.apply_weight_decay(inputs["weight_decay"])
        result = self._run_updates(batch, inputs)
        self.ema_critic.polyak_update(self.online_critic, inputs["ema_rate"])
        self.value_normalizer.update_td_variance(self.risk_scheduler.get_td_errors(), self.config)
        if result["estimate"] is not None:
            targets = self.value_normalizer.denormalize(result["targets"])
            self._fit_pivot_model(
                result["estimate"],
                result["next_features"],
                batch,
                targets,
                inputs["learning_rate"],
            )
        return result | {"batch": batch}

    def _compute_targets(self, batch: Transitions, next_values: Array, q_outputs: int) -> Array:
        """The TD targets, normalized once PopArt has rescaled the critics' first `q_outputs`."""
        targets = compute_td_target(batch.rewards, batch.terminated, next_values, self.gamma)
        critics = self.online_critic, self.target_critic, self.ema_critic
        self.value_normalizer.update(targets, batch.rewards, self.config, critics, slice(q_outputs))
        return self.value_normalizer.normalize(targets)

    def _compute_critic_gradient(self, outputs: Array, targets: Array, hints: RiskHints) -> Array:
        """Of the critic loss's mean over a minibatch, at the effective risk weight."""
        return (1 / self.batch_size) * self.risk_scheduler.compute_critic_gradient(
            self.critic_loss, outputs, targets, hints, self.value_normalizer.std, self.config
        )

    def _monitor_block(self, count: int) -> None:
        """Adapt the slow statistics to the block that has just run."""
        self.risk_scheduler.update_max_exponent(self.replay_buffer.size(), self.config)

    def _get_update_phase(self) -> int:
        """Whatever a block's sequence of operations takes from `update_count`."""
        return 0

    def _get_online_networks(self) -> list[Network]:
        return [self.online_critic]

    def _get_learning_rate(self) -> float:
        return self._evaluate_setting("learning_rate", self._schedule_count)

    def _get_target_rate(self, count: int) -> float:
        """The one Polyak rate that equals `count` updates at `tau`."""
        return 1 - (1 - self._evaluate_setting("tau", self._schedule_count)) ** count

    def get_state(self, random_state: bool = False) -> dict[str, Any]:
        return super().get_state(random_state) | {
            "skipped_update_count": self.skipped_update_count,
            "logged_update_count": self.logged_update_count,
        }

    def set_state(self, state: dict[str, Any], transitions: dict[str, Any] | None = None) -> None:
        self.skipped_update_count = float(state["skipped_update_count"])
        self.logged_update_count = int(state["logged_update_count"])
        super().set_state(state, transitions)

    def _get_resume_state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _RESUME_ATTRIBUTES}

    def _set_resume_state(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name] for name in _RESUME_ATTRIBUTES})

    @abstractmethod
    def _compute_q(self, features: Array, actions: Array, critic: Network | None = None) -> Array:
        """(n,), normalized, from `critic` or else from `ema_critic`."""

    @abstractmethod
    def _run_updates(self, batch: Transitions, inputs: BlockInputs) -> dict[str, Any]:
        """One update for each minibatch of `batch`. The result has the normalized "targets", the
        "next_features" and the model's "estimate"."""

    @abstractmethod
    def _refresh_policy(self) -> None:
        """End the MM iteration: π_k ← π."""
