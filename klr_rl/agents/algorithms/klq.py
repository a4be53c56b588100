"""KLQ: soft Q-learning with majorization-minimization (MM), for discrete actions.

One network has a head for Q and one for h = log(π_k/ρ). With 1/λ = 1/lambda_p + 1/lambda_mm,

    V = risk(Q + h/lambda_mm; ρ, λ),        log(π/ρ) = λ·(Q + h/lambda_mm − V).

With lambda_p="auto" the KL terms only shape π, and the targets take E_π[Q] in place of V.

The h head regresses on that log(π/ρ), so it holds the next iteration's π_k. The target network
gives both the TD targets and π_k, and moves at each refresh.
"""

import copy
import math
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from klr_rl.agents.algorithms.log_learning import LogLearning
from klr_rl.agents.algorithms.off_policy import BlockInputs
from klr_rl.agents.config.hyperparameters import KLQHyperparameters
from klr_rl.agents.config.presets import get_klq_defaults
from klr_rl.agents.data.replay_buffer import Transitions
from klr_rl.agents.exploration.count_based import CountBasedExploration
from klr_rl.agents.losses.targets import (
    MAX_INVERSE_TEMPERATURE,
    compute_action_gaps,
    compute_double_q_value,
    compute_policy_log_ratio,
    compute_soft_value,
)
from klr_rl.agents.networks.adam import Adam
from klr_rl.agents.networks.arrays import (
    encode_one_hot,
    get_indices,
    get_namespace,
    split_batch,
    sum_by_index,
)
from klr_rl.agents.networks.network import Network
from klr_rl.agents.networks.observations import (
    DEFAULT_KEY,
    MASK_KEY,
    STEP_KEY,
    Observations,
    get_subspaces,
    is_discrete_space,
)
from klr_rl.agents.networks.scalars import is_nonzero, maximum, minimum, to_scalar, update_ema
from klr_rl.agents.policies.distributions import Categorical
from klr_rl.risk import Array, risk


class KLQ(LogLearning):
    """Off-policy, for discrete actions. The keywords are the fields of `OffPolicySettings`."""

    config: KLQHyperparameters

    def _setup_model(self) -> None:
        space: Any = self.observation_space
        # Exploration counts the states, whatever their budgets.
        settings, subspaces = self.settings, get_subspaces(space)
        self._state_key = "observation" if settings.cvar and len(subspaces) == 2 else DEFAULT_KEY
        states = subspaces.get(self._state_key)
        defaults = get_klq_defaults(is_discrete_space(space), self.policy_name, space.shape or ())
        batch_size, policy_kwargs = defaults.pop("batch_size"), defaults.pop("policy_kwargs")
        self._apply_defaults(**defaults)
        self.critic_loss, config = self.create_critic_loss(), self.config
        policy = self._create_policy(self.critic_loss.head_count + 1, **policy_kwargs)
        if not policy.is_discrete:
            raise ValueError(f"KLQ needs discrete actions, not {self.action_space}: use KLAC")
        self.online_critic = self._register_module("critic", policy.split_online_network())
        self.target_critic = self._register_module(
            "target_critic", copy.deepcopy(self.online_critic)
        )
        self.ema_critic = policy.network
        self.optimizer = self._register_module(
            "optimizer", Adam(self.online_critic.get_parameters())
        )
        state_count = int(space.n) if isinstance(space, spaces.Discrete) else math.inf
        # One pass over a small table of all states serves a batch of any size.
        is_small = state_count * (settings.horizon or 1) <= config.max_tabular_states
        self._has_few_states = is_small and not policy.encoder.is_trainable
        self._apply_defaults(
            batch_size=config.tabular_batch_size if self._is_tabular else batch_size
        )
        # The default for when masks turn out to rule the table out.
        self._untabulated_batch_size = batch_size if settings.batch_size is None else None
        self._setup_replay()
        self._counts = None
        # A user's baseline determines the exploration itself.
        if (
            settings.baseline is None
            and isinstance(states, spaces.Discrete)
            and int(states.n) * policy.codec.size <= config.max_counted_pairs
        ):
            self._counts = CountBasedExploration(states, policy.codec.size, config)

    def _run_updates(self, batch: Transitions, inputs: BlockInputs) -> dict[str, Any]:
        policy, config, normalizer = self.policy, self.config, self.value_normalizer
        xp, action_count = get_namespace(batch.rewards), policy.codec.size

        # The target network at s and s', and the weights that follow its scale.
        states, current, following = self._index_states(batch)
        features = policy.encoder(states)
        log_reference, outputs = policy.reference(states, features), self.target_critic(features)[0]
        self._update_temperatures(log_reference, outputs, current, inputs)

        # The targets of the Q head and of the h head, and the pivot of the risk loss.
        values, h_targets = self._solve_iteration(log_reference, outputs, inputs)
        next_states = [x[:, following] for x in (features, log_reference, outputs)]
        normalizer.max_reward = maximum(normalizer.max_reward, to_scalar(batch.rewards.max()))
        values = self._compute_next_values(inputs, values[following], *next_states)
        estimate = other_q = None
        if self.pivot_model is not None:
            predict_values = partial(self._predict_next_values, log_reference[:, current], inputs)
            estimate = self._estimate_model_q(features[:, current], batch.actions, predict_values)
            other_q = estimate and estimate.q
        elif self.outcome_table is not None and config.use_pivot:
            other_q = normalizer.denormalize(outputs[batch.actions, current])
        targets = self._compute_targets(batch, values, action_count)
        hints = self._get_risk_hints(
            batch, None if other_q is None else normalizer.normalize(other_q)
        )
        self._set_logit_coefficients()

        # A gradient step for each minibatch: the critic loss on Q, and squared error on h.
        for rows, x, columns, h_target in self._iterate_minibatches(
            states, features, current, h_targets
        ):
            self._add_extra_gradients(batch.observations, rows)
            output, cache = self.online_critic.forward_with_cache(x)
            heads, cells = (
                output.reshape(policy.q_heads, -1),
                batch.actions[rows] * x.shape[1] + columns,
            )
            q = heads[0][cells]
            loss_outputs = (xp.stack([q, *heads[2:, cells]]) if len(heads) > 2 else q[None])[None]
            grad_taken = self._compute_critic_gradient(
                loss_outputs, targets[rows], hints.select_rows(rows)
            )
            grad, size = xp.empty_like(heads), heads.shape[1]
            for head, grad_samples in zip((0, *range(2, len(heads))), grad_taken[0], strict=True):
                grad[head] = sum_by_index(cells, grad_samples, size)
            grad[1] = (heads[1] - h_target.reshape(-1)) * (config.policy_loss_weight / size)
            grad_x = self.online_critic.backward(
                cache, grad.reshape(output.shape), to_input=policy.encoder.is_trainable
            )
            if is_nonzero(gain := inputs["mean_gradient_gain"]):
                self.online_critic.amplify_mean_gradient(slice(action_count), gain)
            self.optimizer.step(self.online_critic.get_gradients(), inputs["learning_rate"])
            policy.encoder.step(grad_x, inputs["extractor_learning_rate"])
        return {
            "targets": targets,
            "next_features": features[:, following],
            "estimate": estimate,
            "target_policy": (log_reference, outputs, current),
        }

    @property
    def _is_tabular(self) -> bool:
        """A table of all states needs each state to have one mask."""
        masks = self.policy.masks
        return self._has_few_states and (masks is None or masks.is_tabular)

    def _get_update_phase(self) -> int:
        return self._is_tabular

    def _index_states(self, batch: Transitions) -> tuple[Observations, Array, Any]:
        """The states to evaluate, and each transition's index among them, for s and for s'."""
        pair, like = (batch.observations, batch.next_observations), batch.rewards
        if not self._is_tabular:
            states = {
                key: get_namespace(like).concatenate([x[key] for x in pair]) for key in pair[0]
            }
            return states, get_indices(len(like), like), slice(len(like), None)
        space: Any = self.observation_space
        count, start = int(space.n), int(space.start)
        index = get_indices(count * (self.settings.horizon or 1), like)
        current, following = (x[DEFAULT_KEY] - start + x.get(STEP_KEY, 0) * count for x in pair)
        return {DEFAULT_KEY: start + index % count, STEP_KEY: index // count}, current, following

    def _iterate_minibatches(
        self, states: Observations, features: Array, current: Array, h_targets: Array
    ) -> Any:
        """Each one's rows of the batch, its features, each row's column there, and h's targets."""
        minibatches = self.policy.encoder.iterate_minibatches(states, features, self.batch_size)
        for rows in split_batch(len(current), self.batch_size):
            if self._is_tabular:
                yield rows, features, current[rows], h_targets
            else:
                yield rows, next(minibatches)[1], current[: self.batch_size], h_targets[:, rows]

    def _solve_iteration(
        self, log_reference: Array, outputs: Array, inputs: BlockInputs
    ) -> tuple[Array, Array]:
        """The normalized V, and the target of the h head, which is scaled to about 1."""
        temperatures, std, floor = (
            self.temperatures,
            self.value_normalizer.std,
            self.config.log_ratio_floor,
        )
        q, h = self._get_head(outputs, 0), self._get_head(outputs, 1) * floor
        coefficient = (
            0.0 if temperatures.is_policy_frozen else temperatures.proximal_coefficient / std
        )
        iteration = q, log_reference, h, coefficient, temperatures.combined * std
        if self._is_unregularized:
            h = compute_policy_log_ratio(*iteration)
            policy = Categorical(log_reference, h * inputs["sharpness"])
            values = (policy.probabilities * q).sum(axis=0)
        else:
            values, h = compute_soft_value(*iteration)
        return values, h.clip(-floor, math.inf) * (log_reference > -math.inf) / floor

    def _compute_next_values(
        self,
        inputs: BlockInputs,
        values: Array,
        features: Array,
        log_reference: Array,
        outputs: Array,
    ) -> Array:
        """V(s') in reward units, from the target network's `values` and `outputs` there."""
        if self.config.use_double_q:
            ema_outputs = self.ema_critic(features)[0]
            ema_values, h = self._solve_iteration(log_reference, ema_outputs, inputs)
            h = h * self.config.log_ratio_floor * inputs["sharpness"]
            ema_policy = Categorical(log_reference, h).probabilities
            difference = self._get_head(outputs - ema_outputs, 0)
            values = compute_double_q_value(values, ema_values, ema_policy, difference)
        values = self.value_normalizer.denormalize(values)
        if self.config.use_value_bound and self.gamma < 1:
            values = values.clip(None, self.value_normalizer.max_reward / (1 - self.gamma))
        return values

    def _predict_next_values(
        self, log_reference: Array, inputs: BlockInputs, features: Array
    ) -> Array:
        """The same at a model's `features`, with ρ at s, since the pivot must not depend on s'."""
        outputs = self.target_critic(features)[0]
        values = self._solve_iteration(log_reference, outputs, inputs)[0]
        return self._compute_next_values(inputs, values, features, log_reference, outputs)

    def _prepare_block_inputs(self, count: int) -> BlockInputs:
        noise = self.value_normalizer.get_noise(self.config)
        scale = self.config.lambda_p_schedule.get_value(self._online_count)
        if self.logged_update_count:
            scale += self.config.log_lambda_p_scale - self.config.lambda_p_schedule.start
        sharpening_periods = self._schedule_count / self.config.sharpening_period
        return super()._prepare_block_inputs(count) | {
            "mean_gradient_gain": self.config.mean_gradient_gain * noise,
            "lambda_p_scale": scale,
            "sharpness": 1 + self._is_sharpening * sharpening_periods**2,
            "lambda_mm_scale": self.config.lambda_mm_schedule.get_value(self._schedule_count),
        }

    @property
    def _is_sharpening(self) -> bool:
        """Whether the targets tend to the value of π's mode, by a growing power of π in E_π[Q].
        π keeps some mass on bad actions, which `predict` with deterministic=True never takes."""
        is_enabled = math.isfinite(self.config.sharpening_period)
        return is_enabled and self._is_unregularized and self.settings.baseline is None

    def _update_temperatures(
        self, log_reference: Array, outputs: Array, visited: Array, inputs: BlockInputs
    ) -> None:
        if not is_nonzero(
            self.value_normalizer.update_count
        ):  # Q is still 0, in units that mean nothing.
            return
        temperatures, config, q = self.temperatures, self.config, self._get_head(outputs, 0)
        reference = get_namespace(q).exp(log_reference)
        variances = (reference * (q - (reference * q).sum(axis=0)) ** 2).sum(axis=0)
        std = maximum(to_scalar((variances**0.5)[visited].mean()), 1e-6) * self.value_normalizer.std
        std = update_ema(temperatures.advantage_std, std, config.advantage_std_rate)
        temperatures.advantage_std = std
        if self._is_warming_critic:
            return
        lambda_p, count = inputs["lambda_p_scale"] / std, len(visited) // self.batch_size
        if target_kl := self.settings.target_kl:
            kl = self._compute_mean_kl(log_reference, log_reference, outputs, visited)
            temperatures.update_reference_kl(kl, config, count)
            initial = config.initial_lambda_p / std
            lambda_p = temperatures.update_kl_controller(target_kl, initial, config, count)
        if config.use_action_gap_unit:  # The square root keeps a few large gaps from dominating.
            roots = compute_action_gaps(q, reference > 0)[visited] ** 0.5
            gap = maximum(to_scalar(roots.mean()) ** 2, 1e-6) * self.value_normalizer.std
            std = std * minimum(gap / std, 1.0) ** 4  # With two actions, a gap is twice the std.
        self._set_temperatures(inputs, lambda_p=lambda_p, lambda_mm=inputs["lambda_mm_scale"] / std)

    def _set_logit_coefficients(self) -> None:
        """Give the policy this iteration's weights, for the network's normalized outputs."""
        combined, coefficient = self.temperatures.combined, self.temperatures.proximal_coefficient
        self.policy.logit_coefficients = (
            minimum(combined * self.value_normalizer.std, MAX_INVERSE_TEMPERATURE),
            combined * coefficient * self.config.log_ratio_floor
            if is_nonzero(coefficient)
            else 0.0,
        )

    def _refresh_policy(self) -> None:
        tau = self._get_target_rate(self.settings.refresh_interval)
        self.target_critic.polyak_update(self.online_critic, tau)

    @property
    def exploration_rate(self) -> float:
        """The probability of an exploratory action. An assigned value replaces the schedule."""
        if self.policy.exploration_rate is not None:
            return self.policy.exploration_rate
        final = self.config.final_exploration_rate
        return final + (1 - final) * math.exp(-self.lifetime_steps / self.config.exploration_period)

    def _sample_actions(self, observations: Observations) -> tuple[Array, Array]:
        policy = self._compute_behavior(observations, self.online_critic)
        is_exploring, mode = self.rng.random(self.n_envs) < self.exploration_rate, policy.get_mode()
        policy.logits = np.where(is_exploring, policy.log_reference, policy.logits)
        actions = policy.sample(self.rng)
        if self._counts is not None:
            is_allowed = self._get_allowed_actions(observations)
            novel = self._counts.select_actions(observations[self._state_key], self.rng, is_allowed)
            actions = np.where(is_exploring, novel, actions)
        if (is_greedy := self._get_greedy_mask()) is not None:
            actions = np.where(is_greedy, mode, actions)
        return actions, actions

    def _store_transitions(self, transitions: Transitions) -> bool:
        if self._untabulated_batch_size and self._has_few_states and not self._is_tabular:
            if self.batch_size == self.config.tabular_batch_size:  # Unless it was assigned since.
                self.batch_size = self._untabulated_batch_size
            self._untabulated_batch_size = None
        if self._counts is not None:
            states, actions, _, next_states, terminated, _ = transitions
            steps = states[self._state_key], actions, next_states[self._state_key], terminated
            self._counts.update(*steps, self._get_allowed_actions(next_states))
        return super()._store_transitions(transitions)

    def _get_allowed_actions(self, observations: Observations) -> Any:
        """(n, A), or True without masks."""
        masks = observations.get(MASK_KEY)
        return masks is None or self.policy.codec.join_masks(masks).T

    def diagnostics(self) -> dict[str, float]:
        metrics = super().diagnostics() | {"rollout/exploration_rate": self.exploration_rate}
        if self._last_block:
            log_reference, outputs, _ = block = self._last_block["target_policy"]
            h = self._get_head(outputs, 1) * self.config.log_ratio_floor
            log_previous = Categorical(log_reference, h).log_probabilities
            metrics["kl/baseline"] = float(self._compute_mean_kl(log_reference, *block))
            metrics["kl/refresh"] = float(self._compute_mean_kl(log_previous, *block))
            metrics["train/loss"] = metrics.get("train/critic_loss", math.nan)
        return metrics

    def _compute_mean_kl(
        self, log_other: Array, log_reference: Array, outputs: Array, visited: Array
    ) -> float:
        policy = self.policy.create_distribution(log_reference, outputs)
        return to_scalar(policy.compute_kl(log_other)[visited].mean())

    def _get_head(self, outputs: Array, index: int) -> Array:
        size = self.policy.codec.size
        return outputs[index * size : (index + 1) * size]

    def _compute_values(self, observations: Observations) -> Array:
        features = self.policy.encoder(observations)
        log_reference = self.policy.reference(observations, features)
        outputs = self.ema_critic(features)[0]
        q = self.value_normalizer.denormalize(self._get_head(outputs, 0))
        if self._is_unregularized:
            policy = self.policy.create_distribution(log_reference, outputs)
            mode = encode_one_hot(policy.get_mode(), len(q))
            return ((mode if self._is_sharpening else policy.probabilities) * q).sum(axis=0)
        return risk(q.T, get_namespace(q).exp(log_reference).T, self.lambda_p)

    def _compute_q_table(self, features: Array, critic: Network | None = None) -> Array:
        return self._get_head((critic or self.ema_critic)(features)[0], 0)

    def _compute_q(self, features: Array, actions: Array, critic: Network | None = None) -> Array:
        mask = encode_one_hot(actions, self.policy.codec.size)
        return (self._compute_q_table(features, critic) * mask).sum(axis=0)

    def get_state(self, random_state: bool = False) -> dict[str, Any]:
        counts = self._counts and self._counts.get_state()
        return super().get_state(random_state) | {"count_exploration": counts}

    def set_state(self, state: dict[str, Any], transitions: dict[str, Any] | None = None) -> None:
        if self._counts and state["count_exploration"]:
            self._counts.set_state(state["count_exploration"])
        super().set_state(state, transitions)

    def _get_resume_state(self) -> dict[str, Any]:
        return super()._get_resume_state() | {"batch_size": self._untabulated_batch_size}

    def _set_resume_state(self, state: dict[str, Any]) -> None:
        super()._set_resume_state(state)
        self._untabulated_batch_size = state.get("batch_size")
