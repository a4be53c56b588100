"""KLPO: on-policy majorization-minimization (MM), for discrete and continuous actions.

Each rollout is one iteration: max E_π[A] − KL(π‖ρ)/lambda_p − KL(π‖π_k)/lambda_mm, where π_k
collected it. The penalty replaces PPO's clipping.
"""

import math
import warnings
from typing import Any, NamedTuple

import numpy as np

from klr_rl.agents.algorithms.advantage_estimation import AdvantageEstimation
from klr_rl.agents.algorithms.advantage_network import AdvantageNetwork
from klr_rl.agents.config.presets import get_klpo_defaults
from klr_rl.agents.data.budget_tracker import relabel_budgets
from klr_rl.agents.data.memory_tracker import split_sequences
from klr_rl.agents.data.replay_buffer import Transitions
from klr_rl.agents.data.rollout_buffer import RolloutBuffer
from klr_rl.agents.data.sb3_replay_buffer import SB3ReplayBuffer
from klr_rl.agents.losses.actor import compute_surrogate_gradient
from klr_rl.agents.losses.critic import CriticLoss, LinexLoss
from klr_rl.agents.losses.targets import compute_gae
from klr_rl.agents.networks.adam import Adam
from klr_rl.agents.networks.arrays import (
    convert_like,
    split_batch,
    to_device,
    to_float32,
    to_numpy,
)
from klr_rl.agents.networks.observations import (
    MEMORY_KEY,
    SEQUENCE_START_KEY,
    Observations,
    count_entries,
    is_discrete_space,
    select_rows,
)
from klr_rl.risk import Array


class Rollout(NamedTuple):
    """What the updates need of each transition."""

    observations: Observations
    features: Array
    reference: Any
    samples: Array
    log_ratio: Array  # log(π_b/ρ) of the behavior policy π_b.
    advantages: Array
    value_targets: Array


class KLPO(AdvantageEstimation):
    """On-policy, for any actions. The keywords are the fields of `OnPolicySettings`."""

    n_epochs: int
    _stores_all_rows = True

    def create_critic_loss(self) -> CriticLoss:
        """A subclass may return another, with one head. V takes it at the weight 0."""
        return LinexLoss()

    def _setup_model(self) -> None:
        if self.settings.target_kl is not None and self.settings.baseline is None:
            warnings.warn(
                "target_kl holds the policy near the uniform baseline. Unlike PPO's, it is no "
                "limit on each step: that is lambda_mm",
                stacklevel=3,
            )
        defaults = get_klpo_defaults(
            has_discrete_observations=is_discrete_space(self.observation_space),
            action_space=self.action_space,
            policy_name=self.policy_name,
            observation_size=count_entries(self.observation_space),
        )
        policy_kwargs = defaults.pop("policy_kwargs", {})
        self._apply_defaults(**defaults)
        policy, config = self._create_policy(**policy_kwargs), self.config
        register, activation = self._register_module, config.critic_activation
        self.online_critic = register(
            "critic", policy.create_critic(0, 1, activation, config.use_rms_norm)
        )
        self.ema_critic = register("ema_critic", self.online_critic.make_ema_copy())
        advantage = AdvantageNetwork(policy, activation, config.advantage_batch_size)
        self.advantage, self.critic_loss = (
            register("advantage", advantage),
            self.create_critic_loss(),
        )
        self.critic_optimizer = register(
            "critic_optimizer", Adam(self.online_critic.get_parameters())
        )
        self.online_actor = register("actor", policy.split_online_network())
        self.actor_optimizer = register("actor_optimizer", Adam(self.online_actor.get_parameters()))
        self.replay_buffer = SB3ReplayBuffer(policy, None, config.advantage_buffer_size)
        self.rollout_buffer = RolloutBuffer(self._describe_rollout)
        self._is_valid = np.ones((0, 0), bool)
        self._metrics: dict[str, float] = {}

    def _run_iteration(self, stored: Transitions, batch: Transitions) -> None:
        policy, normalizer, config = self.policy, self.value_normalizer, self.config

        # The behavior policy, the advantages and the value targets.
        features, samples = policy.encoder(batch.observations), batch.action_columns
        reference = policy.reference(batch.observations, features)
        behavior = policy.create_distribution(reference, self.online_actor(features)[0])
        log_ratio, actions = behavior.compute_log_ratio(samples), behavior.to_action(samples)
        values, advantages, returns = self._estimate_advantages(
            stored, batch, features, actions, log_ratio
        )
        std = normalizer.std
        normalizer.update(
            to_numpy(returns),
            to_numpy(batch.rewards),
            config,
            (self.online_critic, self.ema_critic),
        )
        for network in (self.advantage.network, self.advantage.ema_network):
            network.rescale_output_layer(slice(None), std / normalizer.std, 0)
        centered, targets = advantages - advantages.mean(), normalizer.normalize(returns)
        observations, sequences = self._split_sequences(batch.observations, stored.dones)
        rollout = Rollout(observations, features, reference, samples, log_ratio, centered, targets)

        # The epochs. A refresh within them moves π_k away from the behavior policy.
        interval, learning_rate = self.settings.refresh_interval, self._get_learning_rate()
        for _ in range(self.n_epochs):
            order = self.rng.permutation(len(sequences or values))
            order = np.concatenate([sequences[i] for i in order]) if sequences else order
            order = convert_like(order, values)
            for rows in split_batch(len(order), self.batch_size if interval else len(order)):
                self._run_on_device(self._run_updates, rollout, order[rows], learning_rate)
                self.update_count += math.ceil(len(order[rows]) / self.batch_size)
                if interval and self.update_count % interval == 0:
                    bonus = self.temperatures.proximal_coefficient * self._compute_step(rollout)
                    rollout = rollout._replace(advantages=centered + bonus)
                    self.mm_iteration_count += math.isfinite(self.temperatures.lambda_mm)
        self.mm_iteration_count += math.isfinite(self.temperatures.lambda_mm)

        rate = max(
            config.ema_warmup / (config.ema_warmup + normalizer.update_count), config.min_ema_rate
        )
        rate = 1.0 if policy.encoder.is_trainable else rate  # Its features would leave one behind.
        policy.network.polyak_update(self.online_actor, rate)
        self.ema_critic.polyak_update(self.online_critic, rate)
        self.advantage.ema_network.polyak_update(self.advantage.network, rate)
        self._metrics = _compute_metrics(
            *map(to_numpy, (self._compute_step(rollout), values, advantages))
        )

    def _split_sequences(
        self, observations: Observations, dones: np.ndarray
    ) -> tuple[Observations, list[np.ndarray]]:
        """For a recurrent policy, the rows that must stay together, and a mark on each first."""
        if not self.policy.memory_size:
            return observations, []
        sequences = split_sequences(self._is_valid, dones, self.config.max_sequence_length)
        is_first = np.isin(np.arange(len(dones)), [rows[0] for rows in sequences])
        return observations | {SEQUENCE_START_KEY: to_device(is_first, self.device)}, sequences

    def _run_updates(self, rollout: Rollout, order: Array, learning_rate: float) -> None:
        """For each minibatch of the transitions `order`: squared error on V, then the surrogate."""
        critic, actor, config, size = (
            self.online_critic,
            self.online_actor,
            self.config,
            self.batch_size,
        )
        encoder, temperatures = self.policy.encoder, self.temperatures
        shuffled = select_rows(rollout.observations, order), rollout.features[:, order]
        for columns, x in encoder.iterate_minibatches(*shuffled, size):
            rows = order[columns]
            self._add_extra_gradients(rollout.observations, rows)
            output, cache = critic.forward_with_cache(x)
            grad = self.critic_loss.compute_gradient(
                output, rollout.value_targets[rows], 0.0, math.inf
            )
            grad_x = critic.backward(cache, grad / size, to_input=encoder.is_trainable)
            self.critic_optimizer.step(critic.get_gradients(), learning_rate)

            if not temperatures.is_policy_frozen:
                output, cache = actor.forward_with_cache(x)
                policy = self.policy.create_distribution(rollout.reference[:, rows], output[0])
                samples = rollout.samples[..., rows]
                step = policy.compute_log_ratio(samples) - rollout.log_ratio[rows]
                coefficient = temperatures.reference_coefficient + temperatures.proximal_coefficient
                grad = compute_surrogate_gradient(step, rollout.advantages[rows], coefficient)
                grad = policy.compute_log_prob_gradient(
                    samples, grad / (temperatures.advantage_std * size)
                )
                grad = actor.backward(cache, grad[None], to_input=encoder.is_trainable)
                grad_x = grad_x + grad if encoder.is_trainable else None
                self.actor_optimizer.step(actor.get_gradients(), learning_rate)
            encoder.step(grad_x, config.extractor_learning_rate_scale * learning_rate)

    def _compute_step(self, rollout: Rollout) -> Array:
        """log(π/π_b) at the rollout's actions."""
        encoder = self.policy.encoder
        features = encoder(rollout.observations) if encoder.is_trainable else rollout.features
        policy = self.policy.create_distribution(rollout.reference, self.online_actor(features)[0])
        return policy.compute_log_ratio(rollout.samples) - rollout.log_ratio

    @property
    def n_steps(self) -> int:
        """Steps of each environment in this rollout."""
        (low, high), config = self.config.rollout_size_range, self.config
        previous_steps = self.lifetime_steps - self.rollout_buffer.size() * self.n_envs
        size = min(max(previous_steps // config.rollout_divisor // low, 1) * low, high)
        return self.settings.n_steps or max(size // self.n_envs, config.min_rollout_steps)

    def _sample_actions(self, observations: Observations) -> tuple[Array, Array]:
        policy = self._compute_behavior(observations, self.online_actor)
        samples = policy.sample(self.rng)
        self._is_greedy = self._get_greedy_mask()
        if self._is_greedy is not None:
            samples = np.where(self._is_greedy, policy.get_mode(), samples).astype(samples.dtype)
        return policy.to_action(samples), samples

    def _store_transitions(self, transitions: Transitions) -> bool:
        assert self.collector is not None
        is_valid = self.collector.is_valid
        if self._is_greedy is not None:  # Those actions are no samples of the policy.
            is_valid = ~self._is_greedy if is_valid is None else is_valid & ~self._is_greedy
        self.rollout_buffer.append(transitions, is_valid)
        return self.rollout_buffer.size() >= self.n_steps

    def train(self) -> None:
        """As in Stable-Baselines3: learn from `rollout_buffer`, which this empties."""
        stored, self._is_valid = self.rollout_buffer.take_transitions()
        if not len(stored.rewards):
            return
        batch = self._prepare_transitions(stored)
        if budget := self.policy.budget:
            batch = relabel_budgets(budget, batch, 0.0, budget.limit)
        with self._own_weights():
            if not self._is_waiting_for_reward or stored.rewards.any():  # A callback may add some.
                self._run_iteration(stored, batch)
            self._update_observation_moments(
                {k: to_numpy(x) for k, x in batch.observations.items()}
            )

    def _train(self) -> None:
        self.train()

    def _describe_rollout(self, stored: Transitions) -> dict[str, Any]:
        """Stable-Baselines3's arrays. Its advantages are plain GAE, with no risk or KL term."""
        batch, policy = self._prepare_transitions(stored), self.policy
        behavior = policy.compute_distribution(batch.observations, self.online_actor)
        values, td_errors = map(
            to_numpy, self._compute_td_errors(batch, policy.encoder(batch.observations))
        )
        decays = self.gamma * self.settings.gae_lambda * to_float32(~stored.dones)
        advantages = compute_gae(*map(self.rollout_buffer.split_steps, (td_errors, decays))).ravel()
        actions = policy.codec.decode_batch(to_numpy(behavior.to_action(batch.action_columns)))
        return {
            "observations": {key: to_numpy(x) for key, x in batch.observations.items()},
            "actions": actions.reshape(len(values), -1)
            if isinstance(actions, np.ndarray)
            else None,
            "log_probs": to_numpy(behavior.compute_log_prob(batch.action_columns)),
            "values": values,
            "advantages": advantages,
            "returns": values + advantages,
        }

    def _get_learning_rate(self) -> float:
        return self._evaluate_setting("learning_rate", self.lifetime_steps)

    def diagnostics(self) -> dict[str, float]:
        return (
            super().diagnostics() | self._metrics | {"kl/baseline": self.temperatures.reference_kl}
        )

    def _compute_values(self, observations: Observations) -> Array:
        values = self.ema_critic(self.policy.encoder(observations))[0, 0]
        return self.value_normalizer.denormalize(values)

    def _compute_q(self, features: Array, actions: Array) -> Array:
        inputs = self.advantage.join_inputs(features, actions)
        return self.ema_critic(features)[0, 0] + self.advantage(inputs, self.advantage.ema_network)

    def _on_env_reset(self) -> None:
        keys = {*self._get_collector().observations, *[MEMORY_KEY] * bool(self.policy.memory_size)}
        self.rollout_buffer.end_episodes(self.n_envs, keys)

    def _get_resume_state(self) -> dict[str, Any]:
        return self.rollout_buffer.get_state()

    def _set_resume_state(self, state: dict[str, Any]) -> None:
        self.rollout_buffer.set_state(state)


def _compute_metrics(
    step: np.ndarray, values: np.ndarray, advantages: np.ndarray
) -> dict[str, float]:
    """Of one iteration, where `step` is log(π/π_b) at the rollout's actions."""
    ratio, variance = np.exp(step.clip(max=50.0)), float((values + advantages).var())
    kl = float((ratio * (step - 1) + 1).mean())
    value_loss = float(np.square(advantages, dtype=float).mean())
    policy_loss = -float(((ratio - 1) * advantages).mean())
    return {
        "kl/refresh": kl,
        "train/loss": value_loss + policy_loss,
        "train/approx_kl": kl,
        "train/value_loss": value_loss,
        "train/policy_gradient_loss": policy_loss,
        "train/explained_variance": 1 - float(advantages.var()) / variance if variance else 0.0,
    }
