"""Steps a vectorized environment and returns true transitions, in its own reward units."""

import warnings
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode
from stable_baselines3.common.vec_env import VecEnv

from klr_rl.agents.data.environments import describe_short_time_limit
from klr_rl.agents.data.episodes import OpenEpisodes
from klr_rl.agents.data.mask_reader import MaskReader, find_mask_method, select_present_infos
from klr_rl.agents.data.normalization import Normalization
from klr_rl.agents.data.replay_buffer import Transitions
from klr_rl.agents.data.vector_env import GymnasiumVecEnv
from klr_rl.agents.networks.observations import (
    DEFAULT_KEY,
    MASK_KEY,
    STEP_KEY,
    Observations,
    check_values,
    from_observation_dict,
    get_subspaces,
    to_observation_dict,
)
from klr_rl.agents.policies.action_masks import ActionMasks


class Collector:
    """The policy acts on `observations`. Transitions hold them as before VecNormalize.

    After a step, `is_valid` marks the rows that are true transitions, or is None if all are.
    """

    def __init__(self, env: VecEnv, horizon: int | None, outlier_factor: float) -> None:
        self.outlier_factor = outlier_factor
        self.env, self.horizon, self.core = env, horizon, env.unwrapped
        self.subspaces = get_subspaces(env.observation_space)
        self.normalization, self.episodes = Normalization(env), OpenEpisodes(env, horizon)
        self.adapter = self.core if isinstance(self.core, GymnasiumVecEnv) else None
        self.has_reset_steps = bool(self.adapter and self.adapter.mode is AutoresetMode.NEXT_STEP)
        self.observations: Observations = {}
        self.raw_observations: Observations = {}
        self.is_valid: np.ndarray | None = None
        self.masks: ActionMasks | None = None
        self.is_seed_pending = self.needs_final_masks = False
        # In another process, a reset may overwrite the final observation before it is sent.
        self._trusts_final_observations = bool(self.episodes.envs)
        self._fingerprint = self._last_actions = None

    def use_masks(self, masks: ActionMasks, reader: MaskReader, needs_final_masks: bool) -> None:
        self.masks, self.mask_reader, self.needs_final_masks = masks, reader, needs_final_masks
        if needs_final_masks and reader.uses_method and not reader.is_batched:
            for recorder in self.episodes.recorders:
                recorder.read_final_mask = find_mask_method(recorder.env)

    def get_observation(self) -> Any:
        """The present batch, as the environment returned it."""
        return from_observation_dict(self.observations)

    def seed(self, seed: int) -> None:
        """As in Stable-Baselines3, the next reset of environment i gets seed + i."""
        self.env.seed(seed)
        self.is_seed_pending = True

    @property
    def is_interrupted(self) -> bool:
        """Whether a callback has stepped the environments, or replaced one."""
        actions = getattr(self.core, "actions", None)
        return actions is not self._last_actions or not self.episodes.is_current

    def begin_collecting(self, reset: bool, rng: np.random.Generator | None = None) -> bool:
        """Prepare to step. Returns whether new episodes had to start.

        `rng` makes a seeded environment draw other episodes than it did when the run began.
        """
        is_unchanged = self._fingerprint == self._compute_fingerprint()
        if not reset and self.observations and is_unchanged and not self.is_interrupted:
            return False
        if not self.episodes.is_current:
            self.episodes = OpenEpisodes(self.env, self.horizon)
            if self.masks:
                self.use_masks(self.masks, self.mask_reader, self.needs_final_masks)
        observation = self.episodes.record_call(self.env.reset)
        if self.is_seed_pending and rng and self.episodes.envs:
            for recorder in self.episodes.recorders:
                recorder.reseed_generators(rng)
            observation = self.episodes.record_call(self.env.reset)
        count, self.is_seed_pending = self.env.num_envs, False
        self._set_observations(observation, np.zeros(count, np.int64))
        if self.masks:
            self._set_masks(self.core.reset_infos, *np.zeros((2, count), bool))
        self._last_actions = getattr(self.core, "actions", None)
        return True

    def end_collecting(self) -> None:
        self._fingerprint = self._compute_fingerprint()
        self._last_actions = getattr(self.core, "actions", None)

    def step(self, actions: Any, stored_actions: np.ndarray) -> tuple[Transitions, Any]:
        """A row for each environment, and what the environment's own `step` would return."""
        # If the step fails, the next `begin_collecting` resets.
        observations, self.observations = self.raw_observations, {}
        moments = self.normalization.get_moments()
        arguments = self.episodes.record_step, self.env, actions
        observation, rewards, dones, infos = self.normalization.call_with_raw_rewards(*arguments)
        self._last_actions = getattr(self.core, "actions", None)
        rewards, dones = np.array(rewards, np.float32), np.array(dones, bool)
        if np.count_nonzero(np.isfinite(rewards)) < len(rewards):
            raise ValueError("the environment returned a reward that is NaN or infinite")
        self.is_valid, starts, done_indices = None, dones, dones.nonzero()[0]
        if self.adapter:
            terminated = self.adapter.terminated
            if np.count_nonzero(is_reset_step := self.adapter.is_reset_step):
                self.is_valid, starts = ~is_reset_step, dones | is_reset_step
        else:
            terminated = dones.copy()
            for index in done_indices:
                terminated[index] = not infos[index].get("TimeLimit.truncated", False)
        steps = None
        if self.horizon:
            steps = observations[STEP_KEY] + 1
            terminated = terminated | self._check_horizon(steps, dones, terminated)
        self._set_observations(observation, None if steps is None else np.where(starts, 0, steps))
        if self.masks:
            self._set_masks(infos, dones, terminated)
        following = self.raw_observations
        if len(done_indices) and not self.has_reset_steps:
            following = self._insert_final_states(observations, done_indices, terminated, infos)
        if moments:
            self.normalization.undo_outlier_update(moments, self.outlier_factor)
        if steps is not None:  # The last step leads nowhere.
            following = following | {STEP_KEY: steps % self.horizon}
        scaled = np.array(self.normalization.scale_rewards(rewards))
        scaled.flags.writeable = False  # A callback's change would come too late to count.
        transitions = Transitions(
            observations, stored_actions, rewards, following, terminated, dones
        )
        return transitions, (observation, scaled, dones.copy(), infos)

    def select_valid_rows(self, transitions: Transitions) -> Transitions:
        if self.is_valid is None:
            return transitions
        rows = self.is_valid.nonzero()[0]
        return transitions.map(lambda array: array.take(rows, axis=0))

    def _check_horizon(self, steps: np.ndarray, dones: np.ndarray, terminated: np.ndarray) -> Any:
        """Returns which environments have reached the horizon."""
        assert self.horizon is not None
        at_horizon = (steps == self.horizon) & (True if self.is_valid is None else self.is_valid)
        if (truncated := dones & ~terminated & ~at_horizon).any():
            raise ValueError(describe_short_time_limit(steps[truncated][0], self.horizon))
        if (at_horizon & ~dones).any():
            raise ValueError(
                "environments in other processes must end their episodes at the horizon: "
                f"make them with max_episode_steps={self.horizon}"
            )
        return at_horizon

    def _set_observations(self, observation: Any, steps: Any) -> None:
        values = to_observation_dict(observation)
        observations = {key: np.array(values[key]) for key in self.subspaces}
        for key, space in self.subspaces.items():
            if observations[key].dtype.kind == "f":
                check_values(observations[key], space)
        if self.horizon:
            observations[STEP_KEY] = steps
        self.observations = observations
        self.raw_observations = self.normalization.get_raw_observations(observations)

    def _set_masks(self, infos: Any, dones: np.ndarray, terminated: np.ndarray) -> None:
        assert self.masks is not None
        observations, self.observations = self.observations, {}
        states: Any = observations.get(DEFAULT_KEY)
        is_final = dones & self.has_reset_steps
        if self.mask_reader.uses_info:
            infos = select_present_infos(self.core, infos, dones)
        masks = self.mask_reader.read_masks(self.masks, states, infos, is_final)
        if self.masks.status.size:
            rows = ~(is_final & terminated)
            self.masks.record(states[rows], masks[rows])
        observations[MASK_KEY] = self.raw_observations[MASK_KEY] = masks
        self.observations = observations

    def _insert_final_states(
        self, previous: Observations, done_indices: np.ndarray, terminated: np.ndarray, infos: Any
    ) -> Observations:
        """The next observations, with the ended episodes' last states in place of the new ones."""
        following = {key: value.copy() for key, value in self.raw_observations.items()}
        for index in done_indices:
            if (final := infos[index].get("terminal_observation")) is not None:
                final = self.normalization.denormalize(to_observation_dict(final))
                for key in self.subspaces:
                    following[key][index] = final[key]
            is_known = final is not None and self._is_final_intact(previous, index, infos)
            if terminated[index]:  # Its value is 0, whatever the state.
                if self.masks:
                    following[MASK_KEY][index] = True
                continue
            if is_known and self.needs_final_masks:
                is_known = self._insert_final_mask(following, index, infos[index])
            if not is_known:
                self._drop_transition(index)
        for key, space in self.subspaces.items():
            check_values(following[key][done_indices], space)
        return following

    def _is_final_intact(self, previous: Observations, index: int, infos: Any) -> bool:
        """A final array that a reset has overwritten equals the next episode's first, always."""
        if not self._trusts_final_observations:
            final, keys = to_observation_dict(infos[index]["terminal_observation"]), self.subspaces
            self._trusts_final_observations = not all(
                np.ndim(final[k]) and np.array_equal(final[k], self.observations[k][index])
                for k in keys
            )
            first = self.raw_observations
            is_constant = all(np.array_equal(previous[k][index], first[k][index]) for k in keys)
            return self._trusts_final_observations or is_constant
        return True

    def _insert_final_mask(self, following: Observations, index: int, info: Any) -> bool:
        """Returns whether the mask of a truncated episode's last state could be read."""
        assert self.masks is not None
        recorders, state = self.episodes.recorders, following.get(DEFAULT_KEY, ())[index:][:1]
        if self.mask_reader.uses_info:
            mask = self.mask_reader.get_info_mask(self.masks, info, is_final=True)
        elif recorders and recorders[index].read_final_mask:
            mask = recorders[index].final_mask
        elif self.masks.are_known(state).any():
            mask = self.masks.get_masks({DEFAULT_KEY: state})
        else:
            return False
        following[MASK_KEY][index] = mask = self.masks.validate(mask, 1, is_final=True)
        self.masks.record(state, mask)
        return True

    def _drop_transition(self, index: int) -> None:
        warnings.warn(
            "the vectorized environment does not give the last observation or action mask of a "
            "truncated episode, so the step that reaches the time limit is left out of training",
            stacklevel=1,
        )
        self.is_valid = np.ones(self.env.num_envs, bool) if self.is_valid is None else self.is_valid
        self.is_valid[index] = False

    def _compute_fingerprint(self) -> Any:
        """Changes when other code steps or resets the environments."""
        rows = [recorder.compute_fingerprint() for recorder in self.episodes.recorders]
        latest = [array.tobytes() for array in getattr(self.core, "buf_obs", {}).values()]
        return rows, latest, self.adapter and self.adapter.call_count
