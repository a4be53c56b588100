"""A `gymnasium.vector.VectorEnv` behind Stable-Baselines3's (SB3) `VecEnv` interface."""

import copy
import time
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from klr_rl.agents.networks.observations import stack_samples
from klr_rl.utils.adapters import iterate_wrappers, take_pending_reset_arguments


class BatchedInfos(Sequence):
    """SB3's list of infos. Each is built on first use, since few are ever read."""

    def __init__(self, batch: Mapping[str, Any], count: int) -> None:
        self.batch, self.env_count = batch, count
        self.final_entries: dict[int, dict[str, Any]] = {}  # Of the episodes that ended.
        self._infos: dict[int, dict[str, Any]] = {}

    @property
    def has_success_flags(self) -> bool:
        return "is_success" in self.batch or "is_success" in self.batch.get("final_info", ())

    def __len__(self) -> int:
        return self.env_count

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[row] for row in range(self.env_count)[index]]
        if (index := range(self.env_count)[index]) not in self._infos:
            info = _select_row(self.batch, index)
            if "final_obs" in info:  # The other entries belong to the next episode.
                info = info.get("final_info", {}) | {"terminal_observation": info["final_obs"]}
            self._infos[index] = info | self.final_entries.get(index, {})
        return self._infos[index]


class GymnasiumVecEnv(VecEnv):
    """Also reports each episode's return, as a Monitor does.

    With next-step autoreset, a step that ends an episode returns its final observation. The step
    after it only resets that environment, which `is_reset_step` shows.
    """

    def __init__(self, vector_env: VectorEnv) -> None:
        self.vector_env = env = vector_env
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)
        self.mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self.is_reset_step = self.terminated = self.pending_resets = np.zeros(env.num_envs, bool)
        self.returns, self.lengths = np.zeros(env.num_envs), np.zeros(env.num_envs, np.int64)
        self.call_count, self._start_time = 0, time.time()

    def reset(self) -> Any:
        observations, info = self.vector_env.reset(**take_pending_reset_arguments(self))
        self.reset_infos: Any = BatchedInfos(info, self.num_envs)
        self.pending_resets = np.zeros(self.num_envs, bool)
        self.returns[:], self.lengths[:], self.call_count = 0, 0, self.call_count + 1
        return observations

    def step_async(self, actions: Any) -> None:
        if isinstance(space := self.action_space, gym.spaces.Dict | gym.spaces.Tuple):
            actions = stack_samples(space, actions)
        self.actions = actions

    def step_wait(self) -> Any:
        observations, rewards, terminated, truncated, info = self.vector_env.step(self.actions)
        self.terminated, self.call_count = np.array(terminated, bool), self.call_count + 1
        dones, infos = self.terminated | truncated, BatchedInfos(info, self.num_envs)
        self.returns += rewards
        self.lengths += 1
        if self.mode is AutoresetMode.NEXT_STEP:
            self.is_reset_step, self.pending_resets = self.pending_resets, dones.copy()
            self.returns[self.is_reset_step] = self.lengths[self.is_reset_step] = 0
        elif self.mode is AutoresetMode.SAME_STEP:
            starts = {key: value for key, value in info.items() if "final_" not in key}
            self.reset_infos = BatchedInfos(starts, self.num_envs)
        if len(indices := dones.nonzero()[0]):
            self._finish_episodes(indices, infos)
            if self.mode is AutoresetMode.DISABLED:
                rewards, observations = np.array(rewards), self._reset(observations, dones, infos)
        return observations, rewards, dones, infos

    def close(self) -> None:
        self.vector_env.close()

    def get_images(self) -> Any:
        return self.vector_env.render()

    def has_attr(self, attr_name: str) -> bool:
        # A missing attribute would end the workers of an AsyncVectorEnv.
        call = getattr(self.vector_env.unwrapped, "call", None)
        if call and not self._find_owner(attr_name):
            return all(call("has_wrapper_attr", attr_name))
        return self._find_owner(attr_name) is not None

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        if owner := self._find_owner(attr_name):
            return self._select([getattr(owner, attr_name)] * self.num_envs, indices)
        if not self.has_attr(attr_name):
            raise AttributeError(f"the environments have no attribute {attr_name!r}")
        return self.env_method("get_wrapper_attr", attr_name, indices=indices)

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        self._require_all(indices)
        if owner := self._find_owner(attr_name):
            setattr(owner, attr_name, value)
        else:
            self.env_method("set_wrapper_attr", attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: Any = None, **kwargs: Any) -> Any:
        """A method of the vector environment itself is called once, and gives its own result."""
        if method_name != "get_wrapper_attr":
            self._require_all(indices)
            if owner := self._find_owner(method_name):
                return getattr(owner, method_name)(*args, **kwargs)
        core: Any = self.vector_env.unwrapped
        return self._select(core.call(method_name, *args, **kwargs), indices)

    def env_is_wrapped(self, wrapper_class: Any, indices: Any = None) -> list[bool]:
        envs = getattr(self.vector_env.unwrapped, "envs", ())
        layers = [*self.list_layers(), *(w for env in envs[:1] for w in iterate_wrappers(env))]
        is_wrapped = wrapper_class is Monitor or any(isinstance(w, wrapper_class) for w in layers)
        return self._select([is_wrapped] * self.num_envs, indices)

    def list_layers(self) -> list[VectorEnv]:
        """The vector wrappers, outermost first, and then the vector environment."""
        layers = [self.vector_env]
        while isinstance(layers[-1], VectorWrapper):
            layers.append(layers[-1].env)
        return layers

    def _finish_episodes(self, indices: np.ndarray, infos: BatchedInfos) -> None:
        seconds = time.time() - self._start_time
        columns = indices, self.returns[indices], self.lengths[indices], self.terminated[indices]
        infos.final_entries = {
            index: {
                "episode": {"r": total, "l": length, "t": seconds},
                "TimeLimit.truncated": not is_terminated,
            }
            for index, total, length, is_terminated in zip(
                *(column.tolist() for column in columns), strict=True
            )
        }
        self.returns[indices] = self.lengths[indices] = 0

    def _reset(self, observations: Any, dones: np.ndarray, infos: BatchedInfos) -> Any:
        """Reset the environments that are `done`, which nothing else does in this mode."""
        for index in dones.nonzero()[0]:
            final = _select_row({"terminal_observation": observations}, index)
            infos[index].update(copy.deepcopy(final))
        observations, info = self.vector_env.reset(options={"reset_mask": dones.copy()})
        self.reset_infos = BatchedInfos(info, self.num_envs)
        return observations

    def _find_owner(self, name: str) -> Any:
        return next((layer for layer in self.list_layers() if hasattr(layer, name)), None)

    def _select(self, values: Sequence[Any], indices: Any) -> list[Any]:
        return [values[index] for index in self._get_indices(indices)]

    def _require_all(self, indices: Any) -> None:
        if len(self._select(range(self.num_envs), indices)) != self.num_envs:
            raise ValueError("a gymnasium.vector environment takes no indices: it acts on all")


def _select_row(batch: Mapping[str, Any], index: int) -> dict[str, Any]:
    """Gymnasium marks the rows that have `key` in `_key`."""
    row = {}
    for key, value in batch.items():
        is_marker = str(key).startswith("_") and key[1:] in batch
        if not is_marker and (f"_{key}" not in batch or batch[f"_{key}"][index]):
            is_mapping = isinstance(value, Mapping)
            row[key] = _select_row(value, index) if is_mapping else _get_item(value, index)
    return row


def _get_item(value: Any, index: int) -> Any:
    """A value that is no batch belongs to every environment."""
    return value[index] if np.ndim(value) and index < len(value) else value
