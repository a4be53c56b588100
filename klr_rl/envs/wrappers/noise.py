"""Wrappers that add action noise and rare shocks to any environment, or flag catastrophes."""

import copy
import zlib
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium.utils import RecordConstructorArgs

Step = tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]


class RandomWrapper(gym.Wrapper, RecordConstructorArgs):
    """Has its own generator, seeded by `reset`, so that the environment's is unaffected."""

    def __init__(self, env: gym.Env, **arguments: Any) -> None:
        RecordConstructorArgs.__init__(self, **arguments)
        gym.Wrapper.__init__(self, env)
        self.rng = np.random.default_rng()
        # Stacked wrappers get the same seed, and must not draw the same numbers.
        # Renaming a wrapper or an environment class therefore changes seeded results.
        self._stream = zlib.crc32(str(self).encode())
        self._actions = copy.deepcopy(env.action_space)
        self._actions_seeded = False

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        if seed is not None:
            self.rng = np.random.default_rng([seed, self._stream])
        self._actions_seeded = False  # So that an episode depends on `rng` alone.
        return self.env.reset(seed=seed, options=options)

    def sample_action(self) -> Any:
        if not self._actions_seeded:  # Seeding is slow, and many episodes never need it.
            self._actions.seed(int(self.rng.integers(2**31)))
            self._actions_seeded = True
        return self._actions.sample()


def _validate_probability(value: float) -> float:
    if not 0 <= value <= 1:
        raise ValueError(f"probability must be between 0 and 1, not {value}")
    return value


class ActionNoise(RandomWrapper):
    """Add Gaussian noise to Box actions, then clip. `std` is relative to half the action range."""

    def __init__(self, env: gym.Env, std: float = 0.1) -> None:
        super().__init__(env, std=std)
        space = env.action_space
        if not (isinstance(space, gym.spaces.Box) and space.is_bounded()):
            raise ValueError(f"ActionNoise needs bounded Box actions; use ActionSlip for {space}")
        if not 0 <= std < np.inf:
            raise ValueError(f"std must be finite and at least 0, not {std}")
        self._box, self._scale = space, std * (space.high / 2 - space.low / 2)

    def step(self, action: Any) -> Step:
        box = self._box
        noisy = action + self._scale * self.rng.standard_normal(box.shape)
        return self.env.step(np.minimum(np.maximum(noisy, box.low), box.high).astype(box.dtype))


class ActionSlip(RandomWrapper):
    """With the given probability, replace the action by a uniformly random one."""

    def __init__(self, env: gym.Env, probability: float = 0.1) -> None:
        super().__init__(env, probability=probability)
        self.probability = _validate_probability(probability)

    def step(self, action: Any) -> Step:
        slipped = self.rng.random() < self.probability
        return self.env.step(self.sample_action() if slipped else action)


class RareShock(RandomWrapper):
    """With the given probability a step, a shock, flagged as `info["shock"]`.

    A shock costs `penalty`, jams the controls on one random action for `jam` steps, and adds
    N(0, push²) to the physical state: `state` in classic control, the velocities in MuJoCo.
    """

    def __init__(
        self,
        env: gym.Env,
        probability: float = 0.01,
        penalty: float = 0.0,
        jam: int = 0,
        push: float = 0.0,
    ) -> None:
        super().__init__(env, probability=probability, penalty=penalty, jam=jam, push=push)
        if not (penalty or jam or push):
            raise ValueError("RareShock needs at least one of penalty, jam and push")
        self.probability = _validate_probability(probability)
        self.penalty, self.jam, self.push = penalty, jam, push
        self._jammed_steps, self._jammed_action = 0, None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        self._jammed_steps = 0
        return super().reset(seed=seed, options=options)

    def step(self, action: Any) -> Step:
        shock = self.rng.random() < self.probability
        if shock and self.push:
            self._push_state()
        if shock and self.jam:
            self._jammed_steps, self._jammed_action = self.jam, self.sample_action()
        if self._jammed_steps > 0:
            self._jammed_steps -= 1
            action = self._jammed_action
        observation, reward, terminated, truncated, info = self.env.step(action)
        reward = float(reward) - self.penalty * shock
        return observation, reward, terminated, truncated, {**info, "shock": shock}

    def _push_state(self) -> None:
        unwrapped: Any = self.unwrapped
        if hasattr(unwrapped, "set_state"):
            unwrapped.set_state(unwrapped.data.qpos, self._add_noise(unwrapped.data.qvel))
        elif np.ndim(getattr(unwrapped, "state", 0)) == 1:
            unwrapped.state = self._add_noise(unwrapped.state)
        else:
            raise ValueError(f"{unwrapped} has no physical state to push; use jam or penalty")

    def _add_noise(self, values: np.ndarray) -> np.ndarray:
        return values + self.push * self.rng.standard_normal(len(values))


class FlagCatastrophe(gym.Wrapper, RecordConstructorArgs):
    """Set `info["catastrophe"]` on steps with a reward of at most `reward`. Nothing else changes.

    With `terminal`, only a step that also ends the episode counts.
    """

    def __init__(self, env: gym.Env, reward: float = np.inf, terminal: bool = False) -> None:
        RecordConstructorArgs.__init__(self, reward=reward, terminal=terminal)
        gym.Wrapper.__init__(self, env)
        if reward == np.inf and not terminal:
            raise ValueError("FlagCatastrophe needs reward, terminal or both")
        self.threshold, self.terminal = reward, terminal

    def step(self, action: Any) -> Step:
        observation, reward, terminated, truncated, info = self.env.step(action)
        flag = float(reward) <= self.threshold and bool(terminated or not self.terminal)
        return observation, reward, terminated, truncated, {**info, "catastrophe": flag}
