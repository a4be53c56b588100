"""The replay buffer with Stable-Baselines3's (SB3) methods and attributes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples

from klr_rl.agents.data.replay_buffer import ReplayBuffer, Transitions
from klr_rl.agents.networks.observations import (
    MASK_KEY,
    Observations,
    check_values,
    from_observation_dict,
    to_observation_dict,
)
from klr_rl.agents.policies.policy import Policy


class SB3ReplayBuffer(ReplayBuffer):
    """Its arrays have the shape (buffer_size, 1, ...), as SB3's do with one environment.

    As in SB3, continuous actions are scaled to [−1, 1].
    """

    n_envs = 1

    def __init__(self, policy: Policy, capacity: int | None, default: int = 1_000_000) -> None:
        super().__init__(policy, capacity, default)
        self.policy = policy
        self.external_count = 0  # The newest transitions, if the agent did not collect them.

    observations = property(lambda self: _add_env_axis(self.storage.observations))
    next_observations = property(lambda self: _add_env_axis(self.storage.next_observations))
    rewards = property(lambda self: self.storage.rewards[:, None])
    dones = property(lambda self: self.storage.dones[:, None])
    timeouts = property(lambda self: self.dones & ~self.storage.terminated[:, None])
    actions = property(lambda self: self._decode_actions(self.storage.actions)[:, None])
    pos = property(lambda self: self.added_count % self.buffer_size)
    full = property(lambda self: self.added_count >= self.buffer_size)
    observation_space = property(lambda self: self.policy.observation_space)
    action_space = property(lambda self: self.policy.action_space)
    action_masks = property(lambda self: _get_masks(self.storage.observations))
    next_action_masks = property(lambda self: _get_masks(self.storage.next_observations))
    device = property(lambda self: self.policy.device)

    def add(
        self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Sequence[Any]
    ) -> None:
        """Any number of transitions, with raw observations."""
        policy, rewards = self.policy, np.ravel(reward).astype(np.float32)
        if policy.horizon or policy.masks or policy.budget:
            raise ValueError("add has no argument for a horizon's step, action masks or a budget")
        dones, count = np.ravel(done).astype(bool), len(rewards)
        timeouts = np.array([info.get("TimeLimit.truncated", False) for info in infos], bool)
        actions = (
            policy.codec.encode(action) if policy.is_discrete else np.reshape(action, (count, -1))
        )
        if not (np.isfinite(rewards).all() and (policy.is_discrete or (abs(actions) <= 1).all())):
            raise ValueError("add needs finite rewards, and actions scaled by policy.scale_action")
        current, following = (self._reshape_observations(x, count) for x in (obs, next_obs))
        terminated = dones & ~timeouts.reshape(count)
        self.append(Transitions(current, actions, rewards, following, terminated, dones))
        self.external_count += count

    def extend(self, *sequences: Any) -> None:
        for arguments in zip(*sequences, strict=True):
            self.add(*arguments)

    def reset(self) -> None:
        self.added_count = self._uploaded_count = self.external_count = 0

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """Uniformly, as tensors. `env` is a VecNormalize to apply."""
        if not self.size():
            raise ValueError("the replay buffer is empty")
        batch = self.get_by_age(self.policy.rng.integers(self.size(), size=batch_size))
        current, following = (
            env.normalize_obs(x) if env else x
            for x in map(from_observation_dict, (batch.observations, batch.next_observations))
        )
        rewards = env.normalize_reward(batch.rewards) if env else batch.rewards
        actions, dones = self._decode_actions(batch.actions), batch.terminated.astype(np.float32)
        samples = DictReplayBufferSamples if isinstance(current, dict) else ReplayBufferSamples
        return samples(*map(self._to_tensors, (current, actions, following, dones, rewards)))

    def add_mask_arrays(self, size: int) -> None:
        """Earlier transitions allow every action."""
        for observations in (self.storage.observations, self.storage.next_observations):
            if MASK_KEY not in observations:
                observations[MASK_KEY] = np.zeros((self.buffer_size, size), bool)
                observations[MASK_KEY][: self.size()] = True
                self.device_storage, self._uploaded_count = None, 0
        self._arrays = list(self.storage.iterate_arrays())

    def set_state(self, state: dict[str, Any]) -> None:
        """The saved transitions may have been collected with masks or without."""
        saved, masks = dict(state["transitions"]), self.storage.observations.get(MASK_KEY)
        for name in ("observations", "next_observations"):
            saved[name] = observations = dict(saved[name])
            if masks is None:
                observations.pop(MASK_KEY, None)
            else:
                observations.setdefault(
                    MASK_KEY, np.ones((len(saved["rewards"]), masks.shape[1]), bool)
                )
        super().set_state(state | {"transitions": saved})

    def _decode_actions(self, stored: np.ndarray) -> np.ndarray:
        actions = self.policy.codec.decode(stored) if self.policy.is_discrete else stored
        return actions.reshape(len(stored), -1)

    def _reshape_observations(self, observation: Any, count: int) -> Observations:
        values, batch = to_observation_dict(observation), {}
        for key, space in self.policy.subspaces.items():
            batch[key] = np.reshape(values[key], (count, *space.shape))
            check_values(batch[key], space)
        return batch

    def _to_tensors(self, x: Any) -> Any:
        if isinstance(x, dict):
            return {key: self._to_tensors(value) for key, value in x.items()}
        return torch.as_tensor(x if x.ndim > 1 else x[:, None], device=self.device)


def _get_masks(observations: Observations) -> np.ndarray | None:
    return observations[MASK_KEY][:, None] if MASK_KEY in observations else None


def _add_env_axis(observations: Observations) -> Any:
    rows = {key: (x if x.ndim > 1 else x[:, None])[:, None] for key, x in observations.items()}
    return from_observation_dict(rows)
