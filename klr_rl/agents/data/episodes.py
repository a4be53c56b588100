"""Watches the episodes of environments in this process, so that a run can resume mid-episode.

A vectorized environment resets a finished episode within its `step`. What must be read between the
two (the final observation, its action mask, the generators' states) needs a hook there. So for
the length of one call, it reaches its environments through recorders. No wrapper is ever added.
"""

import copy
import random
import zlib
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import batch_space, iterate
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from klr_rl.agents.data.vector_env import GymnasiumVecEnv
from klr_rl.agents.networks.observations import stack_samples
from klr_rl.utils.adapters import get_elapsed_steps, iterate_wrappers

MAX_REPLAYED_STEPS = 100_000
_GENERATOR_TYPES = (np.random.Generator, np.random.RandomState, random.Random)


class EpisodeRecorder:
    """One environment's open episode: how it was reset, and its actions. It ends at `horizon`."""

    def __init__(self, env: gym.Env, horizon: int | None) -> None:
        self.env, self.horizon, self.layers = env, horizon, [*iterate_wrappers(env), env.unwrapped]
        self.read_final_mask: Callable[[], Any] | None = None
        self.final_mask: np.ndarray | None = None
        self.first_seed: int | None = None
        self.observation = self.seed = None
        self.start_states: list[Any] = []
        self.actions: list[Any] | None = None  # None if the episode cannot be replayed.
        self.step_count, self.is_done = 0, False
        env.unwrapped.np_random  # noqa: B018 (Gymnasium creates it on first use.)
        self._find_generators()

    def reset(self, **keywords: Any) -> Any:
        self.seed, self.step_count = keywords.get("seed"), 0
        self.actions = None if keywords.get("options") else []
        self.start_states, previous = self._get_generator_states(), self._list_generators()
        result = self.env.reset(**keywords)
        self.observation = result[0]
        if self.seed is not None:
            self.first_seed = self.seed
            for index, generator in enumerate(self._list_generators()):
                if generator is not previous[index]:  # The seed determines it.
                    self.start_states[index] = None
            self._find_generators()
        return result

    def step(self, action: Any) -> Any:
        self.step_count += 1
        if self.step_count > MAX_REPLAYED_STEPS:
            self.actions = None
        elif self.actions is not None:
            self.actions.append(action.copy() if isinstance(action, np.ndarray) else action)
        result = (
            self._truncate(action) if self.step_count == self.horizon else self.env.step(action)
        )
        self.observation, reward, terminated, truncated, info = result
        if not (terminated or truncated):
            return result
        if self.read_final_mask and not terminated:
            self.final_mask = np.array(self.read_final_mask())
        # The reset that follows may overwrite these.
        info = {key: x.copy() if isinstance(x, np.ndarray) else x for key, x in info.items()}
        return copy.deepcopy(self.observation), reward, terminated, truncated, info

    def get_state(self) -> tuple[Any, ...] | None:
        if self.actions is None:
            return None
        space, count = self.env.action_space, len(self.actions)
        actions = stack_samples(space, self.actions) if count else np.zeros(0)
        return self.seed, actions, self.first_seed, self.start_states, self._hash_generators()

    def replay(
        self,
        seed: int | None,
        actions: Any,
        first_seed: int | None = None,
        start_states: Any = (),
        checksum: int | None = None,
    ) -> bool:
        """Rebuild an episode from `get_state`. Returns whether no difference was found."""
        if seed is None and first_seed is not None:  # A seed may create generators, or draw a map.
            self.first_seed = first_seed
            (self.env.env if isinstance(self.env, Monitor) else self.env).reset(seed=first_seed)
        self._find_generators()
        if seed is None and len(start_states) != len(self._generator_names):
            return False
        for generator, state in zip(self._list_generators(), start_states, strict=False):
            if state is not None:
                _set_generator_state(generator, state)
        self.reset(**{} if seed is None else {"seed": seed})
        self.is_done = False
        for action in iterate(batch_space(self.env.action_space), actions) if len(actions) else ():
            if self.is_done:
                return False
            self.is_done = any(self.step(action)[2:4])
        return checksum in (None, self._hash_generators())

    def reseed_generators(self, rng: np.random.Generator) -> None:
        for generator in self._list_generators():
            seed = int(rng.integers(2**32))
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(seed).state
            else:
                generator.seed(seed)

    def compute_fingerprint(self) -> Any:
        """Changes when other code steps or resets the environment."""
        counts = [(w.total_steps, len(w.rewards)) for w in self.layers if isinstance(w, Monitor)]
        return counts, get_elapsed_steps(self.env), self._hash_generators()

    def _truncate(self, action: Any) -> Any:
        """Beneath a Monitor, so that it reports the episode."""
        if not isinstance(monitor := self.env, Monitor):
            return _Truncate(monitor).step(action)
        inner, monitor.env = monitor.env, _Truncate(monitor.env)
        try:
            return monitor.step(action)
        finally:
            monitor.env = inner

    def _find_generators(self) -> None:
        self._generator_names = [
            (layer, name)
            for layer in self.layers
            for name, value in sorted(vars(layer).items())
            if type(value) in _GENERATOR_TYPES
        ]

    def _list_generators(self) -> list[Any]:
        return [getattr(layer, name) for layer, name in self._generator_names]

    def _get_generator_states(self) -> list[Any]:
        return [_get_generator_state(generator) for generator in self._list_generators()]

    def _hash_generators(self) -> int:
        return zlib.crc32(repr(self._get_generator_states()).encode())


class _Truncate(gym.Wrapper):
    def step(self, action: Any) -> Any:
        observation, reward, terminated, _, info = self.env.step(action)
        return observation, reward, terminated, True, info


class _Proxy:
    """The recorder's environment, whose `step` and `reset` go through the recorder."""

    def __init__(self, recorder: EpisodeRecorder) -> None:
        vars(self).update(_target=recorder.env, step=recorder.step, reset=recorder.reset)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_target"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._target, name, value)


class OpenEpisodes:
    """A recorder for each environment, or none if they do not run in this process."""

    def __init__(self, env: VecEnv, horizon: int | None) -> None:
        core: Any = env.unwrapped
        self.owner: Any = core.vector_env.unwrapped if isinstance(core, GymnasiumVecEnv) else core
        is_local = isinstance(self.owner, DummyVecEnv | gym.vector.SyncVectorEnv)
        self.envs = list(getattr(self.owner, "envs", ())) if is_local else []
        self.recorders = [EpisodeRecorder(env, horizon) for env in self.envs]
        self._is_plain = type(core) is DummyVecEnv and "step_wait" not in vars(core)
        self._proxies = [_Proxy(recorder) for recorder in self.recorders]

    @property
    def is_current(self) -> bool:
        """False once the user has replaced an environment."""
        return not self.envs or self.owner.envs == self.envs

    def record_call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call the vectorized environment's `step` or `reset`."""
        if not self.envs:
            return function(*arguments)
        envs, self.owner.envs = self.owner.envs, self._proxies
        try:
            return function(*arguments)
        finally:
            self.owner.envs = envs

    def record_step(self, env: VecEnv, actions: Any) -> Any:
        if not self._is_plain:
            return self.record_call(env.step, actions)
        self.owner.step_wait = self._step_environments
        try:
            return env.step(actions)
        finally:
            del self.owner.step_wait

    def _step_environments(self) -> tuple[Any, ...]:
        """What a DummyVecEnv's `step_wait` returns, without its deep copies of the observations,
        which cost more than a small environment's step."""
        core, actions, infos = self.owner, self.owner.actions, []
        rewards, dones = np.empty(len(self.envs), np.float32), np.zeros(len(self.envs), bool)
        for index, recorder in enumerate(self.recorders):
            observation, rewards[index], terminated, truncated, info = recorder.step(actions[index])
            infos.append(info := copy.deepcopy(info) if info else {})
            info["TimeLimit.truncated"] = truncated and not terminated
            if terminated or truncated:
                dones[index], info["terminal_observation"] = True, observation
                observation, core.reset_infos[index] = recorder.reset()
            for key, batch in core.buf_obs.items():
                batch[index] = observation if key is None else observation[key]
        batches = {key: batch.copy() for key, batch in core.buf_obs.items()}
        return batches.get(None, batches), rewards, dones, infos

    def get_state(self) -> list[Any] | None:
        states = [recorder.get_state() for recorder in self.recorders]
        return states if states and None not in states else None


def _get_generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)
