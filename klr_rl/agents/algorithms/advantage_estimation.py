"""KLPO's advantages, and the weights that follow their scale.

The risk is over transitions only, so it needs Q as well as V. With y = r + γ·V(s'), the residual

    Q + c·(exp(λ·(y − Q)) − 1)/λ − log(π/ρ)/lambda_p − V

has mean 0 at the nested value, for any c. Its discounted sum is the advantage. With lambda_s = 0,
c = 1 and no policy term, that is generalized advantage estimation (GAE).

With lambda_p="auto" the policy term is in each step's own advantage only, so V is the plain value.
The policy and V learn from the rollout alone. Under risk, Q also learns from earlier transitions,
since it would otherwise forget the hazards that the policy has learned to avoid.
"""

from typing import Any

import numpy as np

from klr_rl.agents.algorithms.advantage_network import AdvantageNetwork
from klr_rl.agents.algorithms.base import Agent
from klr_rl.agents.config.hyperparameters import KLPOHyperparameters
from klr_rl.agents.data.replay_buffer import Transitions
from klr_rl.agents.losses.critic import compute_linex_residual
from klr_rl.agents.losses.risk_scheduler import RiskHints
from klr_rl.agents.losses.targets import compute_gae, compute_immediate_fraction, compute_td_target
from klr_rl.agents.networks.arrays import (
    compute_rms,
    convert_like,
    to_float32,
    to_numpy,
)
from klr_rl.agents.networks.network import Network
from klr_rl.agents.networks.scalars import update_ema
from klr_rl.risk import Array


class AdvantageEstimation(Agent):
    config: KLPOHyperparameters
    online_critic: Network
    advantage: AdvantageNetwork
    _is_valid: np.ndarray  # Of the rollout in training, by step and environment.

    def _estimate_advantages(
        self,
        stored: Transitions,
        batch: Transitions,
        features: Array,
        actions: Array,
        log_ratio: Array,
    ) -> tuple[Array, Array, Array]:
        """V, GAE over the residuals, and V's targets. It also fits Q, and sets the weights."""
        normalizer, scheduler, config = self.value_normalizer, self.risk_scheduler, self.config
        values, td_errors = self._compute_td_errors(batch, features)
        inputs = self.advantage.join_inputs(features, actions)
        scheduler.target_lambda_s = self._evaluate_setting("lambda_s")
        if not normalizer.update_count:
            normalizer.update(to_numpy(td_errors), to_numpy(batch.rewards), config)
        residuals = td_errors
        decays = self._compute_trace_decay(td_errors, batch.rewards) * to_float32(~stored.dones)
        if scheduler.target_lambda_s:
            self.replay_buffer.append(stored._replace(actions=to_numpy(actions).T))
            self._fit_advantages_to_replay(len(values))
            fitted, weight = self.advantage(inputs) * normalizer.std, scheduler.effective_lambda_s
            if (factors := self._get_risk_hints(batch).weight_factors) is not None:
                weight = weight * factors
            if estimate := self._estimate_model_q(features, actions, self._predict_values):
                fitted = fitted + scheduler.model_fraction * (estimate.q - values - fitted)
            correction = compute_linex_residual(td_errors - fitted, weight, scheduler.max_exponent)
            # c: the heavier the correction's tail, the more the fitted Q is trusted.
            shrinkage = 1 + config.control_variate_shrinkage * compute_rms(weight * correction) ** 2
            residuals = fitted + correction / shrinkage
            if config.use_trace_cutting:  # As in Retrace (Munos et al., arXiv 1606.02647).
                decays *= np.exp(to_numpy(weight * (td_errors - fitted)).clip(max=0.0))
        else:
            self._fit_advantages(
                inputs, td_errors / normalizer.std, RiskHints(), self._get_learning_rate()
            )
        advantages = self._apply_gae(residuals, decays)
        self._update_temperatures(advantages, float(log_ratio.mean()))
        penalties = self.temperatures.reference_coefficient * log_ratio
        if self._is_unregularized:
            return values, advantages - penalties, values + advantages
        advantages = advantages - self._apply_gae(penalties, decays)
        return values, advantages, values + advantages

    def _compute_trace_decay(self, td_errors: Array, rewards: Array) -> float:
        decay = self.gamma * self.settings.gae_lambda
        if not self.config.reward_trace_decay:
            return decay
        by_step = np.zeros(self._is_valid.shape)
        by_step[self._is_valid] = to_numpy(rewards)
        changes = np.diff(by_step, axis=0, prepend=by_step[:1])[self._is_valid]
        fraction = compute_immediate_fraction(to_numpy(td_errors), changes)
        return decay * (1 - self.config.reward_trace_decay * fraction)

    def _compute_td_errors(self, batch: Transitions, features: Array) -> tuple[Array, Array]:
        """V, and each transition's y − V, in reward units."""
        values = self._predict_values(features)
        next_values = self._predict_values(self.policy.encoder(batch.next_observations))
        targets = compute_td_target(batch.rewards, batch.terminated, next_values, self.gamma)
        return values, targets - values

    def _predict_values(self, features: Array) -> Array:
        return self.value_normalizer.denormalize(self.online_critic(features)[0, 0])

    def _apply_gae(self, residuals: Array, decays: np.ndarray) -> Array:
        """A row that is no transition adds nothing, and ends the sum."""
        by_step = np.zeros((2, *self._is_valid.shape), np.float32)
        by_step[:, self._is_valid] = to_numpy(residuals), decays
        return convert_like(compute_gae(*by_step)[self._is_valid], residuals)

    def _fit_advantages(
        self, inputs: Array, targets: Array, hints: RiskHints, learning_rate: float
    ) -> None:
        """`targets` and the hints' Q are normalized, and less V."""
        arguments = inputs, targets, hints, learning_rate
        self.risk_scheduler.last_batch = self._run_on_device(
            self._run_advantage_updates, *arguments
        )

    def _run_advantage_updates(
        self, inputs: Array, targets: Array, hints: RiskHints, learning_rate: float
    ) -> Any:
        scheduler, std = self.risk_scheduler, self.value_normalizer.std

        def compute_gradient(outputs: Array, rows: slice) -> Array:
            return scheduler.compute_critic_gradient(
                self.critic_loss, outputs, targets[rows], hints.select_rows(rows), std, self.config
            )

        self.advantage.fit(inputs, compute_gradient, learning_rate)
        return scheduler.last_batch

    def _fit_advantages_to_replay(self, rollout_size: int) -> None:
        config, std, size = self.config, self.value_normalizer.std, self.replay_buffer.size()
        count = max(config.advantage_sample_count, config.advantage_rollout_multiple * rollout_size)
        ages = self.rng.choice(size, min(size, count), replace=False)
        batch = self._prepare_transitions(self.replay_buffer.get_by_age(ages))
        features, learning_rate = self.policy.encoder(batch.observations), self._get_learning_rate()
        inputs = self.advantage.join_inputs(features, batch.action_columns)
        values, td_errors = self._compute_td_errors(batch, features)
        for _ in range(min(count // len(ages), config.max_advantage_passes)):
            estimate = self._estimate_model_q(features, batch.action_columns, self._predict_values)
            other_q = estimate and (estimate.q - values) / std
            if self.outcome_table is not None and config.use_pivot:
                other_q = self.advantage(inputs)
            hints = self._get_risk_hints(batch, other_q)
            self._fit_advantages(
                inputs,
                td_errors / std,
                hints,
                config.advantage_learning_rate_scale * learning_rate,
            )
            if estimate:
                labels = (
                    self.policy.encoder(batch.next_observations),
                    batch,
                    values + td_errors,
                )
                self._run_on_device(self._fit_pivot_model, estimate, *labels, learning_rate)
        self.risk_scheduler.update_max_exponent(size, config)

    def _update_temperatures(self, advantages: Array, kl: float) -> None:
        temperatures, settings, config = self.temperatures, self.settings, self.config
        std = max(
            float(compute_rms(advantages - advantages.mean())), 1e-6 * self.value_normalizer.std
        )
        std = update_ema(temperatures.advantage_std, std, config.advantage_std_rate)
        temperatures.advantage_std = std
        if settings.baseline is not None and self.lifetime_steps < config.critic_warmup:
            return
        temperatures.update_reference_kl(kl, config)
        lambda_mm = config.lambda_mm_scale / std
        if settings.target_kl:
            initial = config.initial_lambda_p * lambda_mm
            lambda_p = temperatures.update_kl_controller(settings.target_kl, initial, config)
        else:
            lambda_p = config.lambda_p_schedule.get_value(self.lifetime_steps) / std
        stated = {name: self._evaluate_setting(name) for name in ("lambda_p", "lambda_mm")}
        self._set_temperatures(stated, lambda_p=lambda_p, lambda_mm=lambda_mm)
