"""What all agents share: construction and the training loop."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Self

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import MaybeCallback
from torch import nn

from klr_rl.agents.algorithms.action_scaling import ActionScaling
from klr_rl.agents.algorithms.sb3_policy import AgentPolicy
from klr_rl.agents.config.registry import AGENTS, get_agent_name
from klr_rl.agents.config.settings import OnPolicySettings
from klr_rl.agents.data.collector import Collector
from klr_rl.agents.data.replay_buffer import Transitions
from klr_rl.agents.data.reward_limit import RewardLimit
from klr_rl.agents.losses.risk_scheduler import RiskWeightScheduler
from klr_rl.agents.networks.arrays import limit_thread_pools, to_device
from klr_rl.agents.networks.network import Network
from klr_rl.agents.networks.observations import Observations
from klr_rl.agents.networks.popart import PopArtNormalizer
from klr_rl.agents.policies.architecture import get_policy_name
from klr_rl.agents.policies.reference_policy import check_baseline_normalization, copy_baseline
from klr_rl.agents.policies.return_budget import ReturnBudget
from klr_rl.agents.policies.temperatures import InverseTemperatures
from klr_rl.utils.validation import validate_integer

_MIN_BLAS_LAYER_FLOATS = 2**15  # From this size, matrix products dominate an update.


class Agent(ActionScaling):
    """`settings` are the fields of the registered settings class."""

    _stores_all_rows = False  # Including those that `collector.is_valid` rules out.

    def __init__(self, policy: Any, env: Any, learning_rate: Any = None, **settings: Any) -> None:
        # `load` leaves these here, so that a subclass need not pass them on.
        policy, spaces, saved = vars(self).pop("_saved_arguments", (policy, None, {}))
        subclass_names = set(vars(self))
        settings_class = AGENTS[get_agent_name(type(self))].settings_class
        stated = settings_class.from_keywords(**{"learning_rate": learning_rate} | settings | saved)
        super().__init__(replace(stated, baseline=copy_baseline(stated.baseline)))
        self.policy_name, self.rng = get_policy_name(policy), np.random.default_rng(stated.seed)
        env = env if spaces else self._vectorize_env(env)
        self.observation_space: gym.Space = spaces[0] if spaces else env.observation_space
        self.action_space: gym.Space = spaces[1] if spaces else env.action_space
        self.value_normalizer, self.temperatures = PopArtNormalizer(), InverseTemperatures()
        self.risk_scheduler, self.networks = RiskWeightScheduler(), nn.ModuleDict()
        self.lifetime_steps = self.mm_iteration_count = 0
        self.reward_limit = RewardLimit()
        self._setup_model()
        self._setup_risk_model()
        self._setup_trackers()
        self._setup_action_search()
        self.online_policy_network = self.networks["critic" if self.policy.q_heads else "actor"]
        self._move_to_device(stated.device)
        if env is not None:
            self.set_env(env)
            check_baseline_normalization(stated.baseline, self.get_vec_normalize_env())
        self._known_weights = self._copy_weights()
        self.builtin_names = {*vars(self).keys() - subclass_names, *vars(stated), "builtin_names"}
        self._guard_assignments()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.policy.agent = self

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = None,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """As in Stable-Baselines3. It logs every `log_interval` episodes, or else 1,000 steps."""
        collector = self._get_collector()
        steps, name = validate_integer("total_timesteps", total_timesteps, 0), type(self).__name__
        final_step = self.lifetime_steps + steps
        callback = self._begin_learning(
            steps, callback, tb_log_name or name, reset_num_timesteps, progress_bar
        )
        # Callbacks read these locals by name.
        total_timesteps, replay_buffer = self.num_timesteps + steps, self.replay_buffer
        rollout_buffer = getattr(self, "rollout_buffer", None)
        try:
            self._begin_collecting(collector, reset_num_timesteps)
            callback.on_training_start(locals(), globals())
            callback.on_rollout_start()
            with self._own_weights(), limit_thread_pools(self._prefers_blas):
                while self.num_timesteps < total_timesteps:
                    self.progress_remaining = 1 - self.lifetime_steps / final_step
                    if not self._collect_step(callback, log_interval):
                        break
        finally:
            self._get_collector().end_collecting()
        self.dump_logs()
        callback.on_training_end()
        self._check_termination()
        self.reward_limit.warn_if_clipping(self.config.reward_clip_factor)
        self.risk_scheduler.warn_if_below_target(self._evaluate_setting("lambda_s"))
        return self

    def diagnostics(self) -> dict[str, float]:
        metrics = self.risk_scheduler.get_diagnostics(self.value_normalizer.std)
        return (metrics | self._get_budget_diagnostics()) | {
            "train/learning_rate": self._get_learning_rate(),
            "train/n_updates": self.update_count,
            "weights/lambda_p": self.temperatures.lambda_p,
            "weights/lambda_mm": self.temperatures.lambda_mm,
            "mm/refreshes": self.mm_iteration_count,
        }

    def _begin_collecting(self, collector: Collector, reset: bool) -> None:
        if collector.begin_collecting(reset, self.rng if self.lifetime_steps else None):
            self._on_env_reset()
            for tracker in self.trackers:
                tracker.reset(self.n_envs)

    def _collect_step(self, callback: BaseCallback, log_interval: int | None) -> bool:
        """Act, store and train. The callback comes last, when stopping or saving is safe."""
        collector, env = self.collector, self.env
        if collector is None or collector.env is not env or collector.is_interrupted:
            self._begin_collecting(collector := self._get_collector(), reset=True)
        self._last_obs = collector.get_observation()
        observations = collector.observations
        for tracker in self.trackers:
            observations = tracker.augment_observations(observations)
        if search := self._get_action_search():
            encoded = samples = search.sample_actions(self.policy.codec, self.rng, self.n_envs)
        else:
            encoded, samples = self._sample_actions(observations)
        actions = clipped_actions = self.policy.codec.decode(encoded)
        transitions, (new_obs, rewards, dones, infos) = collector.step(actions, samples.T)
        transitions = self._track_step(transitions, encoded, collector.is_valid)
        buffer_actions = transitions.actions
        self.lifetime_steps += self.n_envs
        if search:  # Its largest actions would distort every statistic, so nothing learns from it.
            self._update_action_search(search, transitions)
        else:
            self._record_rewards(transitions.rewards, transitions.terminated)
        if self.outcome_table is not None:
            self._record_outcomes(collector.select_valid_rows(transitions))
        if not self._stores_all_rows:
            transitions = collector.select_valid_rows(transitions)
        self._check_termination(transitions)
        is_log_due = self._record_step(dones, infos, log_interval)
        if not search and self._store_transitions(transitions):
            callback.on_rollout_end()
            with self._seed_user_modules():
                self._train()
            self._record_training(self._get_learning_rate())
            callback.on_rollout_start()
        if is_log_due:
            self.dump_logs()
        callback.update_locals(locals())  # Callbacks read these locals by name.
        return callback.on_step()

    @contextmanager
    def _own_weights(self) -> Iterator[None]:
        """Adopt the user's changes so far. Those that follow are the agent's own."""
        known, self._known_weights = self._known_weights, None
        self._adopt_changed_weights(known)
        try:
            yield
        finally:
            self._known_weights = known and self._copy_weights()

    def _seed_user_modules(self) -> Any:
        return self._seed_torch() if self.policy.architecture.has_user_modules else nullcontext()

    @contextmanager
    def _seed_torch(self) -> Iterator[None]:
        """Dropout draws from torch's global generator, which must neither matter nor change."""
        seed, gpus = int(self.rng.integers(2**63)), [self.device] * (self.device.type == "cuda")
        with torch.random.fork_rng(devices=gpus):
            torch.default_generator.manual_seed(seed)
            for gpu in gpus:
                with torch.cuda.device(gpu):
                    torch.cuda.manual_seed(seed)
            yield

    def _record_rewards(self, rewards: np.ndarray, terminated: np.ndarray) -> None:
        if self.reward_limit.update(rewards, terminated):
            first = self.value_normalizer.first_reward or self.reward_limit.largest
            self.value_normalizer.first_reward = min(first, self._get_reward_limit())

    def _get_reward_limit(self) -> float:
        return self.reward_limit.get_limit(self.config.reward_clip_factor)

    def _clip_rewards(self, transitions: Transitions, limit: Any) -> Transitions:
        if isinstance(limit, float) and limit == math.inf:
            return transitions
        return transitions._replace(rewards=transitions.rewards.clip(-limit, limit))

    @property
    def _prefers_blas(self) -> bool:
        float_count = max(self.policy.network.sizes) * self.batch_size
        return float_count >= _MIN_BLAS_LAYER_FLOATS and not self.policy.encoder.is_trainable

    @property
    def _is_waiting_for_reward(self) -> bool:
        return self.config.wait_for_reward and not self.value_normalizer.first_reward

    def _apply_defaults(self, **defaults: Any) -> None:
        """Make `settings`, and the attributes of the same names, show the values in use."""
        self.settings = settings = self.settings.apply_defaults(**defaults)
        self.config = settings.hyperparameters
        vars(self).update(vars(settings) | {"device": self.device})

    def _create_policy(self, q_heads: int = 0, **default_kwargs: Any) -> AgentPolicy:
        self._apply_defaults(policy_kwargs={"net_arch": [64, 64]} | default_kwargs)
        settings = self.settings
        self.policy = self.networks["policy"] = AgentPolicy(
            self.policy_name,
            self.observation_space,
            self.action_space,
            settings.policy_kwargs,
            settings.get_hyperparameters(),
            settings.horizon,
            settings.baseline,
            settings.baseline_spread,
            q_heads,
            seed=int(self.rng.integers(2**63)),
        )
        self.policy.agent, self.policy.is_on_policy = self, isinstance(settings, OnPolicySettings)
        if self.policy.memory_size and not self.policy.is_on_policy:
            raise ValueError(
                f"only KLPO takes {self.policy_name!r}: for KLQ or KLAC, wrap the environment in "
                "klr_rl.envs.ObserveHistory"
            )
        if settings.cvar is not None:
            self.policy.budget = ReturnBudget(self.observation_space, settings.cvar, settings.gamma)
        return self.policy

    def _update_observation_moments(self, observations: Observations) -> None:
        """Update the features' moments, without changing what the EMA networks return."""
        if self.config.normalize_observations:
            factor, shift = self.policy.encoder.update_moments(observations)
            # A change past max_input_rescale is a feature's first estimate, so it is skipped.
            if self.update_count and np.abs(np.log(factor)).max() < self.config.max_input_rescale:
                for network in self.networks.modules():
                    if isinstance(network, Network) and network.is_ema:
                        network.rescale_input_layer(factor, shift)

    def _set_temperatures(self, stated: dict[str, Any], **automatic: float) -> None:
        """Take the `automatic` weights where the `stated` ones are None."""
        for name, value in automatic.items():
            setattr(self.temperatures, name, value if stated[name] is None else stated[name])

    def _prepare_transitions(self, transitions: Transitions) -> Transitions:
        """Stored transitions on the device, as the policy would observe them now."""
        normalize = self._get_collector().normalization.normalize
        transitions = self._clip_rewards(transitions, self._get_reward_limit())
        return transitions._replace(
            observations=normalize(transitions.observations),
            next_observations=normalize(transitions.next_observations),
        ).map(lambda array: to_device(array, self.device))

    @abstractmethod
    def _sample_actions(self, observations: Observations) -> tuple[np.ndarray, np.ndarray]:
        """The encoded actions to take, and what to store for them."""

    @abstractmethod
    def _store_transitions(self, transitions: Transitions) -> bool:
        """Store one step of the environments, and return whether training is due."""

    @abstractmethod
    def _train(self) -> None:
        """Call `train` for the updates that are due."""

    def _on_env_reset(self) -> None:
        """Called after the environments were reset, perhaps mid-episode."""
