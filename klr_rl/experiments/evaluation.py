"""Play many episodes at once, with one call to `predict` for each batch of steps."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Protocol, Self

import gymnasium as gym
import msgspec
import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array

from klr_rl.agents.data.mask_reader import read_env_mask
from klr_rl.utils.adapters import get_time_limit
from klr_rl.utils.user_code import select_keywords

MAX_EPISODES = 1_000_000
DEFAULT_MAX_STEPS = 1000  # For environments with no time limit of their own.
FIRST_SEED = 10**9  # Far from the small seeds that a study trains with.
SEED_LIMIT = 2**31

EpisodeCount = Annotated[int, msgspec.Meta(ge=1, le=MAX_EPISODES)]


class Predictor(Protocol):
    """Anything with SB3's `predict`: our agents, SB3's, or a planner."""

    def predict(
        self, observation: Any, state: Any, episode_start: Any, deterministic: bool
    ) -> tuple[Any, Any]: ...


@dataclass(frozen=True)
class Episodes:
    """One entry for each episode, in the order of their seeds."""

    returns: np.ndarray
    lengths: np.ndarray
    catastrophes: np.ndarray
    """1 if a step set `info["catastrophe"]`, else 0. All NaN if the environment has no flag."""
    capped: np.ndarray
    """Whether the cap on length, and not the environment, ended the episode."""


class Evaluator:
    """Keeps `batch` copies of an environment, so that evaluating again costs no set-up."""

    def __init__(
        self, make: Callable[[], gym.Env], batch: int = 64, max_steps: int | None = None
    ) -> None:
        if batch < 1 or (max_steps is not None and max_steps < 1):
            raise ValueError("batch and max_steps must be at least 1")
        self._make, self._batch = make, batch
        self._envs = [make()]
        self._max_steps = max_steps

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for env in self._envs:
            env.close()

    def play(
        self, agent: Predictor, episodes: int, seed: int = FIRST_SEED, deterministic: bool = True
    ) -> Episodes:
        """Episode i starts from seed + i, so every agent plays the same episodes.

        Each one is played to its end: stopping at a count would favour the short ones. An agent's
        horizon ends an episode, as in training.
        """
        check_episodes(episodes, seed)
        horizon = get_horizon(agent)
        max_steps = self._max_steps or horizon or get_time_limit(self._envs[0]) or DEFAULT_MAX_STEPS
        batch_size = min(episodes, self._batch)
        self._envs += [self._make() for _ in range(batch_size - len(self._envs))]
        envs = self._envs[:batch_size]
        policy = _BatchedPolicy(agent, envs[0], batch_size, deterministic)
        returns, lengths = [0.0] * episodes, [0] * episodes
        flags, capped = np.full(episodes, np.nan), np.zeros(episodes, bool)
        active = {slot: slot for slot in range(batch_size)}
        pending = iter(range(batch_size, episodes))
        observations = [policy.reset_slot(slot, env, seed + slot) for slot, env in enumerate(envs)]
        while active:
            actions = policy(observations)
            for slot, episode in list(active.items()):
                env = envs[slot]
                observations[slot], reward, terminated, truncated, info = env.step(actions[slot])
                returns[episode] += float(reward)
                policy.rewards[slot] = reward
                lengths[episode] += 1
                if "catastrophe" in info and flags[episode] != 1:
                    flags[episode] = bool(info["catastrophe"])
                is_done = terminated or truncated or lengths[episode] == horizon
                if is_done or lengths[episode] >= max_steps:
                    capped[episode] = not is_done
                    if not math.isfinite(returns[episode]):
                        raise ValueError(f"the return with seed {seed + episode} is NaN or inf")
                    if (next_episode := next(pending, None)) is None:
                        del active[slot]
                    else:
                        active[slot] = next_episode
                        observations[slot] = policy.reset_slot(slot, env, seed + next_episode)
                elif policy.masks:
                    policy.read_mask(slot, env, info)
        flags = flags if np.isnan(flags).all() else np.nan_to_num(flags)
        return Episodes(np.array(returns), np.array(lengths), flags, capped)


class _BatchedPolicy:
    """Maps a list of raw observations to actions, and keeps the agent's recurrent state."""

    def __init__(self, agent: Predictor, env: gym.Env, size: int, deterministic: bool) -> None:
        self._agent, self._deterministic = agent, deterministic
        self._space = env.observation_space
        self._stacked: Any = create_empty_array(self._space, size)
        self._is_discrete = isinstance(env.action_space, gym.spaces.Discrete)
        self._normalizer = getattr(agent, "get_vec_normalize_env", lambda: None)()
        self._state, self._starts = None, np.ones(size, bool)
        self._mask_setting = get_mask_setting(agent, env.action_space)
        self.masks: dict[int, np.ndarray] = {}
        self.rewards: list[Any] = [0.0] * size
        self._takes_rewards = bool(select_keywords(agent.predict, reward=None))

    def reset_slot(self, slot: int, env: gym.Env, seed: int) -> Any:
        """Start an episode, and return its first observation."""
        observation, info = env.reset(seed=seed)
        self._starts[slot] = True
        self.read_mask(slot, env, info)
        return observation

    def read_mask(self, slot: int, env: gym.Env, info: dict[str, Any]) -> None:
        if (
            self._mask_setting is not False
            and (mask := read_env_mask(env, info, self._mask_setting)) is not None
        ):
            self.masks[slot] = mask

    def __call__(self, observations: list[Any]) -> Any:
        if isinstance(self._stacked, np.ndarray):
            batch: Any = np.array(observations, self._stacked.dtype).reshape(self._stacked.shape)
        else:
            batch = concatenate(self._space, observations, self._stacked)
        if self._normalizer is not None:
            batch = self._normalizer.normalize_obs(batch)
        extras = {"action_masks": np.array(list(self.masks.values()))} if self.masks else {}
        extras |= {"reward": np.array(self.rewards)} if self._takes_rewards else {}
        actions, self._state = self._agent.predict(
            batch,
            state=self._state,
            episode_start=self._starts,
            deterministic=self._deterministic,
            **extras,
        )
        self._starts = np.zeros_like(self._starts)
        return np.asarray(actions).tolist() if self._is_discrete else actions


def play(
    agent: Predictor,
    make: Callable[[], gym.Env],
    episodes: int = 1000,
    *,
    seed: int = FIRST_SEED,
    max_steps: int | None = None,
    deterministic: bool = True,
) -> Episodes:
    """Evaluate `agent` once, on environments built by `make`."""
    with Evaluator(make, max_steps=max_steps) as evaluator:
        return evaluator.play(agent, episodes, seed, deterministic)


def get_horizon(agent: Any) -> int | None:
    """The episode length that one of our agents trains for. A planner's look-ahead is not one."""
    return getattr(getattr(agent, "settings", None), "horizon", None)


def get_mask_setting(agent: Any, action_space: gym.Space) -> bool | str | None:
    """`use_action_masks` for any agent: False if its `predict` cannot take masks."""
    if isinstance(action_space, gym.spaces.Box) or not select_keywords(
        agent.predict, action_masks=0
    ):
        return False
    return getattr(getattr(agent, "settings", None), "use_action_masks", None)


def check_episodes(episodes: int, seed: int = FIRST_SEED) -> None:
    if not 1 <= episodes <= MAX_EPISODES:
        raise ValueError(f"episodes must be from 1 to {MAX_EPISODES:,}, not {episodes}")
    if not 0 <= seed <= SEED_LIMIT - episodes:
        raise ValueError("evaluation seeds must be from 0 to 2**31")
