"""Connects an agent to a user's environment, and checks that the two state a solvable problem."""

from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecTransposeImage, unwrap_vec_wrapper

from klr_rl.agents.algorithms.extra_loss import ExtraLoss
from klr_rl.agents.checkpoint import persistence, serialization
from klr_rl.agents.data.collector import Collector
from klr_rl.agents.data.environments import (
    check_return_wrapper,
    check_reward_units,
    convert_env,
    has_terminal_state,
    prepare_env,
)
from klr_rl.agents.data.logs import find_dataset
from klr_rl.agents.data.mask_reader import MaskReader
from klr_rl.agents.data.replay_buffer import Transitions
from klr_rl.agents.networks.observations import DEFAULT_KEY, MASK_KEY, get_subspaces

# A shorter run than this, in steps and in episodes, says nothing about termination.
_MIN_UNTERMINATED_STEPS, _MIN_TRUNCATED_EPISODES = 1000, 10


class EnvConnection(ExtraLoss):
    accepts_logs = False
    collector: Collector | None = None
    # The images that the environment gives channel-last. None if the checkpoint does not say.
    transposed_keys: tuple[str, ...] | None = ()
    unterminated_steps: int | None = 0  # With gamma=1. None once an episode has terminated.

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        # An agent that was loaded with no environment gives its statistics to the first one.
        wrapper = self.get_vec_normalize_env() if self.collector is None else None
        saved = wrapper and serialization.serialize_vec_normalize(wrapper)
        env = self._vectorize_env(persistence.match_normalization(env, saved) if saved else env)
        self.n_envs = env.num_envs
        super().set_env(env, force_reset)
        if saved:
            self.restore_vec_normalize(saved)
        if not force_reset and self.collector and self.collector.env is env:
            return
        self.collector = Collector(
            env, self.settings.horizon, self.config.observation_outlier_factor
        )
        self._connect_masks()
        if self.seed is not None:
            self.collector.seed(self.seed)
        transposer = unwrap_vec_wrapper(env, VecTransposeImage)
        inner = get_subspaces(transposer.venv.observation_space) if transposer else {}
        outer = get_subspaces(transposer.observation_space) if transposer else {}
        self.transposed_keys = tuple(key for key in inner if inner[key].shape != outer[key].shape)

    def _vectorize_env(self, env: Any) -> Any:
        env = prepare_env(convert_env(env, self.verbose), self.settings.horizon)
        env = super()._vectorize_env(env)
        if find_dataset(env) is not None and (self.settings.cvar or not self.accepts_logs):
            raise ValueError(
                "only KLQ and KLAC learn from a log, with lambda_s or radius but no cvar"
            )
        if self.settings.has_fixed_weight:
            check_reward_units(env)
        if self.settings.cvar is not None:
            check_return_wrapper(env)
        return env

    def _get_collector(self) -> Collector:
        """For training."""
        if self.env is None:
            raise ValueError("the agent has no environment: pass one to load or set_env")
        if self.collector is None or self.collector.env is not self.env:  # It was assigned.
            self.set_env(self.env)
        assert self.collector is not None
        if self.policy.masks and not self.collector.masks:
            raise ValueError(
                "the agent was trained with action masks, but this environment has no "
                "action_masks(): add it, or pass use_action_masks=False to load"
            )
        return self.collector

    def _connect_masks(self, saved: dict[str, np.ndarray] | None = None) -> None:
        """Use masks if the environment has them, or if the agent has had them as `saved`."""
        policy, setting = self.policy, self.settings.use_action_masks
        if setting is False or (setting is None and not getattr(policy.codec, "sizes", ())):
            return
        policy.restore_masks(saved)
        if self.collector and (reader := MaskReader(self.collector.env, setting)).has_masks:
            policy.reference.masks = masks = policy.masks or policy.create_masks()
            self.collector.use_masks(masks, reader, needs_final_masks=bool(policy.q_heads))
            if (allowed := reader.allowed_actions) is not None and reader.follows_table:
                states, self._has_mask_table = np.arange(len(allowed)), True
                masks.record(states, masks.validate(allowed, len(allowed), is_final=True))
                if self.settings.baseline is not None:
                    self.action_probabilities(states)  # Rejects one that no legal action follows.
        if policy.masks:
            self.replay_buffer.add_mask_arrays(policy.masks.size)

    def _record_masks(self, transitions: Transitions) -> None:
        """Of transitions that another agent may have collected."""
        if (masks := self.policy.masks) and masks.status.size:
            current, following = transitions.observations, transitions.next_observations
            masks.record(current[DEFAULT_KEY], current[MASK_KEY])
            is_live = ~transitions.terminated
            masks.record(following[DEFAULT_KEY][is_live], following[MASK_KEY][is_live])

    def _check_termination(self, transitions: Transitions | None = None) -> None:
        """At gamma=1 values are unbounded unless episodes terminate: a time limit bootstraps.

        Without a table only experience can tell, so this raises after `max_unterminated_steps`, or
        when `learn` ends, which a call with no `transitions` marks.
        """
        if self.gamma < 1 or self.settings.horizon or self.unterminated_steps is None:
            return
        steps, limit = self.unterminated_steps, self.config.max_unterminated_steps
        if transitions is not None:
            has_end = transitions.terminated.any() or (
                not steps and has_terminal_state(self._get_collector().env)
            )
            self.unterminated_steps = None if has_end else steps + self.n_envs
            is_due = not has_end and steps >= limit
        else:
            is_long = (
                steps >= _MIN_UNTERMINATED_STEPS or self.episode_count >= _MIN_TRUNCATED_EPISODES
            )
            is_due = is_long and limit < np.inf
        if is_due:
            raise ValueError(
                f"gamma=1 with no horizon, and no episode has terminated in {steps:,} steps. A "
                "time limit only truncates, so the values would grow without bound: set horizon to "
                "the episodes' length, or gamma below 1. If termination is only rare, set "
                "hyperparameters={'max_unterminated_steps': math.inf}"
            )
