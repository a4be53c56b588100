"""KLAC: a soft actor-critic with majorization-minimization (MM), for continuous actions.

    critics:  Q → risk(r + γ·V(s'); lambda_s),      V = E_π[Q − log(π/ρ)/lambda_p]
    actor:    max E_π[Q] − KL(π‖ρ)/lambda_p − KL(π‖π_k)/lambda_mm

π_k is a copy of the actor from the last refresh. The target averages the two critics, since their
minimum would add a pessimism to the one that was requested. With lambda_p="auto" the KL term only
shapes the actor: the critics learn the unregularized value of its mean action, less a pessimism
that vanishes as they come to agree.
"""

import copy
import math
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from klr_rl.agents.algorithms.log_learning import LogLearning
from klr_rl.agents.algorithms.off_policy import BlockInputs
from klr_rl.agents.config.hyperparameters import KLACHyperparameters
from klr_rl.agents.config.presets import get_klac_defaults, get_klac_widths
from klr_rl.agents.data.replay_buffer import Transitions
from klr_rl.agents.exploration.noise import ExplorationNoise
from klr_rl.agents.losses import actor as actor_losses
from klr_rl.agents.losses.risk_scheduler import RiskHints
from klr_rl.agents.losses.targets import compute_pessimistic_value, compute_sampled_soft_value
from klr_rl.agents.losses.variance_weighting import apply_variance_weights
from klr_rl.agents.networks.arrays import (
    compute_rms,
    get_namespace,
    to_float32,
    to_numpy,
)
from klr_rl.agents.networks.network import Network
from klr_rl.agents.networks.observations import (
    Observations,
    count_entries,
    is_discrete_space,
    select_rows,
)
from klr_rl.agents.networks.scalars import is_nonzero, to_scalar, update_ema
from klr_rl.agents.networks.soap import Soap, create_optimizer
from klr_rl.agents.policies.distributions import Gaussian
from klr_rl.risk import Array


class KLAC(LogLearning):
    """Off-policy, for continuous actions. The keywords are the fields of `OffPolicySettings`."""

    config: KLACHyperparameters

    def _setup_model(self) -> None:
        input_count = count_entries(self.observation_space) + math.prod(
            self.action_space.shape or ()
        )
        widths = get_klac_widths(input_count, self.settings.get_hyperparameters())
        policy, register = self._create_policy(net_arch=widths), self._register_module
        if policy.is_discrete:
            raise ValueError(f"KLAC needs Box actions, not {self.action_space}: use KLQ")
        size, is_discrete = policy.codec.size, is_discrete_space(self.observation_space)
        self._apply_defaults(**get_klac_defaults(is_discrete, policy.encoder.size, size))
        self.critic_loss, activation = self.create_critic_loss(), self.config.critic_activation
        head_count = self.critic_loss.head_count + (self.config.variance_exponent > 0)
        critic = policy.create_critic(size, head_count, activation, self.config.use_rms_norm, 2)
        self.online_critic = register("critic", critic)
        self.target_critic = register("target_critic", copy.deepcopy(critic))
        self.ema_critic = register("ema_critic", critic.make_ema_copy())
        self.online_actor = register("actor", policy.split_online_network())
        self.previous_actor = register("previous_actor", copy.deepcopy(self.online_actor))
        create = partial(create_optimizer, max_soap_width=self.config.max_soap_width)
        self.critic_optimizer = register("critic_optimizer", create(critic))
        self.actor_optimizer = register("actor_optimizer", create(self.online_actor))
        self._setup_replay()
        self.exploration_noise = ExplorationNoise()
        self.relative_critic_difference = 0.0  # Relative to the TD error.
        self._last_actor_step: tuple[Gaussian, Gaussian, Array] | None = None

    def _run_updates(self, batch: Transitions, inputs: BlockInputs) -> dict[str, Any]:
        encoder, critic = self.policy.encoder, self.online_critic

        # The targets, from the online actor and the target critics at s'.
        next_features, next_policy = self._evaluate_actor(
            batch.next_observations, self.online_actor
        )
        values = self._sample_values(
            next_features, next_policy, self.target_critic, inputs["target_noise"], inputs
        )
        features, actions = encoder(batch.observations), batch.action_columns
        predict_values = partial(self._predict_next_values, batch.observations, inputs)
        estimate = self._estimate_model_q(features, actions, predict_values)
        targets = self._compute_targets(batch, values, 1)
        hints = self._get_risk_hints(
            batch, estimate and self.value_normalizer.normalize(estimate.q)
        )
        self._update_temperatures(next_policy, inputs)

        # A critic step for each minibatch, and a delayed actor step.
        actor_noise, actor_step = iter(inputs["actor_noise"]), None
        minibatches = encoder.iterate_minibatches(batch.observations, features, self.batch_size)
        for update, (rows, x) in enumerate(minibatches, self.update_count + 1):
            self._add_extra_gradients(batch.observations, rows)
            outputs, cache = critic.forward_with_cache(self._join_inputs(x, actions[:, rows]))
            grad = self._compute_critic_gradient(outputs, targets[rows], hints.select_rows(rows))
            grad_x = critic.backward(cache, grad, to_input=encoder.is_trainable)
            self.critic_optimizer.step(critic.get_gradients(), inputs["learning_rate"])
            encoder.step(grad_x, inputs["extractor_learning_rate"])
            if update % self.config.policy_delay == 0 and not self.temperatures.is_policy_frozen:
                observations = select_rows(batch.observations, rows)
                actor_step = self._update_actor(observations, x, next(actor_noise), inputs)

        self.target_critic.polyak_update(critic, inputs["tau"])
        self.policy.network.polyak_update(self.online_actor, inputs["ema_rate"])
        return {
            "targets": targets,
            "td_error": targets[rows] - outputs[:, 0],
            "critic_difference": outputs[0, 0] - outputs[1, 0],
            "next_features": next_features,
            "estimate": estimate,
            "next_values": values,
            "actor_step": actor_step,
        }

    def _compute_critic_gradient(self, outputs: Array, targets: Array, hints: RiskHints) -> Array:
        if not (exponent := self.config.variance_exponent):
            return super()._compute_critic_gradient(outputs, targets, hints)
        gradient = super()._compute_critic_gradient(outputs[:, :-1], targets, hints)
        td_errors, variance = targets - outputs[:, :1], self.value_normalizer.td_variance
        return apply_variance_weights(gradient, td_errors, outputs[:, -1:], variance, exponent)

    def _update_actor(
        self, observations: Observations, features: Array, noise: Array, inputs: BlockInputs
    ) -> tuple[Gaussian, Gaussian, Array]:
        """One step on the soft actor loss and the proximal loss."""
        actor, temperatures, config = self.online_actor, self.temperatures, self.config
        xp, std = get_namespace(features), self.value_normalizer.std
        reference = self.policy.reference(observations, features)
        output, cache = actor.forward_with_cache(features)
        policy = previous = self.policy.create_distribution(reference, output[0])
        z = policy.mean + policy.std * noise
        actions = reference.to_action(z)

        # dQ/dz of `compute_pessimistic_value`, in reward units.
        q, critic_cache = self.online_critic.forward_with_cache(
            self._join_inputs(features, actions), False
        )
        grad_q, shift = xp.zeros_like(q), inputs["pessimism"] * xp.sign(q[0, 0] - q[1, 0])
        grad_q[0, 0], grad_q[1, 0] = 1 - shift, 1 + shift
        grad_q *= 0.5 * std
        grad_input = self.online_critic.backward(
            critic_cache, grad_q, to_parameters=False, to_input=True
        )
        grad_actions = self.policy.codec.backpropagate(grad_input[len(features) :])
        slope = reference.backpropagate(grad_actions, actions)
        scale = compute_rms(slope) * len(z) ** 0.5
        scale = update_ema(temperatures.advantage_std, scale, config.advantage_std_rate)
        temperatures.advantage_std, coefficient = scale, temperatures.reference_coefficient

        grad_mean, grad_log_std = actor_losses.compute_soft_actor_gradient(
            policy, z, slope, coefficient
        )
        if is_nonzero(coefficient := temperatures.proximal_coefficient):
            previous = self.policy.create_distribution(reference, self.previous_actor(features)[0])
            grads = actor_losses.compute_proximal_gradient(policy, previous, config.proximal_std)
            grad_mean += coefficient * grads[0]
            grad_log_std += coefficient * grads[1]
        actor.backward(
            cache, (policy.join_gradients(grad_mean, grad_log_std) / (std * self.batch_size))[None]
        )
        self.actor_optimizer.step(actor.get_gradients(), inputs["learning_rate"])
        return policy, previous, q[:, 0]

    def _evaluate_actor(self, observations: Observations, actor: Network) -> tuple[Array, Gaussian]:
        """The features, and the policy there."""
        features = self.policy.encoder(observations)
        reference = self.policy.reference(observations, features)
        return features, self.policy.create_distribution(reference, actor(features)[0])

    def _predict_next_values(
        self, observations: Observations, inputs: BlockInputs, features: Array
    ) -> Array:
        """V at a model's `features`, with ρ at s, since the pivot must not depend on s'."""
        reference = self.policy.reference(observations, features)
        policy = self.policy.create_distribution(reference, self.online_actor(features)[0])
        return self._sample_values(
            features, policy, self.target_critic, inputs["target_noise"], inputs
        )

    def _sample_values(
        self,
        features: Array,
        policy: Gaussian,
        critic: Network,
        noise: Array,
        inputs: BlockInputs,
    ) -> Array:
        """V in reward units. `noise` is shared, has a first axis for the two critics, or is empty
        for the mean action."""
        z = policy.mean + policy.std * noise if noise.shape[-1] else policy.mean
        q = critic(self._join_inputs(features, policy.to_action(z)))[:, 0]
        q = self.value_normalizer.denormalize(q)
        if self._is_unregularized:
            return compute_pessimistic_value(q, inputs["pessimism"])
        coefficient = self.temperatures.reference_coefficient
        return compute_sampled_soft_value(q, policy.compute_log_ratio(z), coefficient)

    def _prepare_block_inputs(self, count: int) -> BlockInputs:
        values, config, size = (
            super()._prepare_block_inputs(count),
            self.config,
            self.policy.codec.size,
        )
        # An actor exploits its critics' errors, and more so the more components it selects.
        excess = max(self.relative_critic_difference - config.pessimism_threshold, 0.0)
        pessimism = min(config.pessimism_slope * excess, 1.0) ** 2 * (1 - size**-2)
        pessimism = max(pessimism, config.log_pessimism) if self.logged_update_count else pessimism
        has_baseline = self.settings.baseline is not None
        target_kl = config.fine_tuning_target_kl if has_baseline else config.initial_target_kl
        if self.logged_update_count:
            target_kl = max(config.log_target_kl, config.min_log_kl / size)
        target_kl += math.log1p(self._online_count / config.target_kl_period)
        return (
            values
            | self._sample_block_noise(count, values["lambda_p"])
            | {
                "tau": self._get_target_rate(count),
                # A stated lambda_p states the whole objective.
                "pessimism": pessimism if self.settings.lambda_p == "auto" else 0.0,
                "target_kl": self.settings.target_kl or size * target_kl,
            }
        )

    def _sample_block_noise(self, count: int, lambda_p: float | None) -> dict[str, Any]:
        """Drawn on the host, so that every device follows the same random stream."""
        size, is_warming = self.policy.codec.size, self._is_warming_critic
        is_frozen = self.temperatures.is_policy_frozen if is_warming else lambda_p == 0
        step_count = (
            0 if is_frozen else (self._get_update_phase() + count) // self.config.policy_delay
        )
        # Target policy smoothing (Fujimoto et al., arXiv 1802.09477) narrows the targets' samples.
        smoothing = self.config.target_smoothing.get_value(self._schedule_count)
        scale = smoothing if self._is_unregularized else 1.0
        shapes = {
            "target_noise": (size, count * self.batch_size if scale else 0),
            "kl_noise": (size, 0 if is_warming else count * self.batch_size),
            "actor_noise": (step_count, size, self.batch_size),
        }
        noise = {key: self.rng.standard_normal(shape, np.float32) for key, shape in shapes.items()}
        noise["target_noise"] *= scale
        return noise

    def _get_update_phase(self) -> int:
        return self.update_count % self.config.policy_delay

    def _update_temperatures(self, policy: Gaussian, inputs: BlockInputs) -> None:
        if self._is_warming_critic:
            return
        temperatures, config = self.temperatures, self.config
        std = temperatures.advantage_std
        std = std if is_nonzero(std) else config.initial_advantage_std * self.value_normalizer.std
        temperatures.advantage_std, count = std, policy.std.shape[1] // self.batch_size
        kl = to_scalar(
            policy.compute_log_ratio(policy.mean + policy.std * inputs["kl_noise"]).mean()
        )
        temperatures.update_reference_kl(kl, config, count)
        lambda_p = temperatures.lambda_p
        if self.settings.lambda_p == "auto":
            initial = config.initial_lambda_p / std
            lambda_p = temperatures.update_kl_controller(
                inputs["target_kl"], initial, config, count
            )
        self._set_temperatures(inputs, lambda_p=lambda_p, lambda_mm=config.lambda_mm_scale / std)

    def _refresh_policy(self) -> None:
        self.previous_actor.polyak_update(self.online_actor, 1.0)

    def _monitor_block(self, count: int) -> None:
        super()._monitor_block(count)
        block, config = self._last_block, self.config
        self._last_actor_step = block["actor_step"] or self._last_actor_step
        pairs = [(self.critic_optimizer, self.online_critic)]
        pairs += [(self.actor_optimizer, self.online_actor)] if block["actor_step"] else []
        is_noisy = self.value_normalizer.get_noise(config) > 0
        for optimizer, network in pairs:
            if isinstance(optimizer, Soap):
                optimizer.update_bases(network.get_gradients(), self.update_count, count, is_noisy)
        if (self.update_count + count) % config.monitor_interval >= count:
            return
        td_error, difference = to_numpy(block["td_error"]), to_numpy(block["critic_difference"])
        ratio = compute_rms(difference) / (compute_rms(td_error) + 1e-30)
        ratio = update_ema(self.relative_critic_difference, ratio, config.monitor_ema_rate)
        self.relative_critic_difference = ratio
        if self.settings.baseline is None:
            self._update_exploration_phase(block["batch"], block["next_values"])

    def _update_exploration_phase(self, batch: Transitions, values: Array) -> None:
        ratio = float(compute_rms(values - values.mean()) / (compute_rms(batch.rewards) + 1e-30))
        if to_float32(batch.terminated).mean() > self.config.max_terminated_fraction:
            ratio = math.inf
        self.exploration_noise.update_phase(ratio, self.update_count, self.config)

    def _sample_actions(self, observations: Observations) -> tuple[Array, Array]:
        policy = self._compute_behavior(observations, self.online_actor)
        if self.settings.baseline is None:
            noise, min_std = self.exploration_noise.sample(self.rng, self.config)
        else:  # A user's baseline gets no noise beyond the policy's own.
            noise, min_std = policy.sample_noise(self.rng), self.config.min_exploration_std
        if (is_greedy := self._get_greedy_mask()) is not None:
            noise = noise * ~is_greedy
        z = policy.mean + policy.std.clip(min_std, math.inf) * noise
        actions = policy.to_action(z)
        return actions, actions

    def diagnostics(self) -> dict[str, float]:
        metrics = super().diagnostics()
        if self._last_actor_step is not None:
            policy, previous, q = self._last_actor_step
            proximal = actor_losses.compute_proximal_loss(
                policy, previous, self.config.proximal_std
            )
            metrics["kl/baseline"] = kl = self.temperatures.reference_kl
            metrics["kl/refresh"] = float(proximal.mean())
            metrics["train/ent_coef"] = coefficient = self.temperatures.reference_coefficient
            mean_q = self.value_normalizer.denormalize(float(q.mean()))
            metrics["train/actor_loss"] = coefficient * kl - mean_q
        return metrics

    def _compute_values(self, observations: Observations) -> Array:
        features, policy = self._evaluate_actor(observations, self.policy.network)
        if self._is_unregularized:
            q = self._compute_q(features, policy.to_action(policy.get_mode()))
            return self.value_normalizer.denormalize(q)
        # A fixed seed makes the same query return the same result.
        rng, count = np.random.default_rng(0), self.config.value_sample_count
        stack = get_namespace(features).stack
        samples = (
            self._sample_values(stack([features] * 2), policy, self.ema_critic, stack([x, -x]), {})
            for x in (policy.sample_noise(rng) for _ in range(count))
        )
        return sum(samples) / count

    def _compute_q(self, features: Array, actions: Array, critic: Network | None = None) -> Array:
        return (critic or self.ema_critic)(self._join_inputs(features, actions))[:, 0].mean(axis=0)

    def _join_inputs(self, features: Array, actions: Array) -> Array:
        parts = features, self.policy.codec.to_features(actions)
        return get_namespace(features).concatenate(parts, axis=-2)

    def _get_online_networks(self) -> list[Network]:
        return [self.online_critic, self.online_actor]

    def get_state(self, random_state: bool = False) -> dict[str, Any]:
        return super().get_state(random_state) | {
            "exploration_noise": asdict(self.exploration_noise),
            "relative_critic_difference": self.relative_critic_difference,
        }

    def set_state(self, state: dict[str, Any], transitions: dict[str, Any] | None = None) -> None:
        self.exploration_noise = ExplorationNoise(**state["exploration_noise"])
        self.relative_critic_difference = float(state["relative_critic_difference"])
        super().set_state(state, transitions)

    def _on_env_reset(self) -> None:
        self.exploration_noise.reset(self.rng, (self.policy.codec.size, self.n_envs), self.config)
