"""Checks of a user's environment, and what it declares of itself."""

__lazy_modules__ = ["klr_rl.exact.mdp.model"]

import warnings
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from klr_rl.agents.data.vector_env import GymnasiumVecEnv
from klr_rl.agents.networks.observations import get_subspaces
from klr_rl.agents.policies.return_budget import MISSING_RETURN_MESSAGE
from klr_rl.datasets.dataset import LogEnv, TransitionDataset
from klr_rl.exact.mdp.model import TabularMDP

_REWARD_NORMALIZERS: Any = (gym.wrappers.NormalizeReward, gym.wrappers.vector.NormalizeReward)


def convert_env(env: Any, verbose: int = 0) -> gym.Env | VecEnv:
    """An id or a `gymnasium.vector` environment as one that Stable-Baselines3 takes."""
    with warnings.catch_warnings():  # SB3 tries a render_mode that the user did not request.
        warnings.filterwarnings("ignore", ".*with render_mode='rgb_array'")
        env = LogEnv(env) if isinstance(env, TransitionDataset) else maybe_make_env(env, verbose)
    if isinstance(env, gym.vector.VectorEnv):
        return GymnasiumVecEnv(env)
    if not isinstance(env, gym.Env | VecEnv):
        raise ValueError(f"env must be an environment, its id or a dataset, not {env!r:.60}")
    return env


def prepare_env(env: gym.Env | VecEnv, horizon: int | None) -> Any:
    """A user's environment, checked. A single one is truncated at the horizon, from outside."""
    get_subspaces(env.observation_space)
    if horizon is None or not isinstance(env, gym.Env):
        return env
    if env.spec and env.spec.max_episode_steps and env.spec.max_episode_steps < horizon:
        raise ValueError(describe_short_time_limit(env.spec.max_episode_steps, horizon))
    return gym.wrappers.TimeLimit(env, horizon)


def check_reward_units(env: VecEnv) -> None:
    with suppress(AttributeError, NotImplementedError):  # A third-party VecEnv may not say.
        if any(any(env.env_is_wrapped(wrapper)) for wrapper in _REWARD_NORMALIZERS):
            raise ValueError(
                "NormalizeReward keeps changing the rewards' units, and with them what the weights "
                "mean: remove it, since the agent scales its own values"
            )


def check_return_wrapper(env: VecEnv) -> None:
    if not has_attribute(env, "episode_return"):
        raise ValueError(MISSING_RETURN_MESSAGE)
    if (wrapper := unwrap_vec_normalize(env)) and wrapper.norm_obs:
        raise ValueError(
            "cvar needs the return in the rewards' units, which VecNormalize changes: set "
            "norm_obs=False, since the agent standardizes its own inputs"
        )


def has_attribute(env: VecEnv, name: str) -> bool:
    with suppress(AttributeError, NotImplementedError):
        return env.has_attr(name)
    return False


def get_allowed_actions(env: VecEnv) -> np.ndarray | None:
    """A tabular environment's (S, A) `allowed_actions`, if it disallows any."""
    if not has_attribute(env, "allowed_actions"):
        return None
    allowed = env.get_attr("allowed_actions", 0)[0]
    if not isinstance(allowed, np.ndarray) or allowed.dtype != bool or allowed.all():
        return None
    # A wrapper may have changed the spaces that the table indexes.
    spaces = tuple(map(gym.spaces.Discrete, allowed.shape))
    return allowed if spaces == (env.observation_space, env.action_space) else None


def has_terminal_state(env: VecEnv) -> bool:
    """Whether a transition table shows that an episode can terminate, or stop being rewarded."""
    with suppress(AttributeError, TypeError, ValueError):  # No table, or one in another form.
        if has_attribute(env, "mdp"):
            mdp = env.get_attr("mdp", 0)[0]
        else:
            mdp = has_attribute(env, "P") and TabularMDP.from_table(env.get_attr("P", 0)[0])
        states = mdp.pair_of_outcome() // mdp.n_actions
        is_active = (mdp.next_state != states) | (mdp.reward != 0)
        return bool(mdp.terminated.any() or np.setdiff1d(states, states[is_active]).size)
    return False


def describe_short_time_limit(limit: int, horizon: int) -> str:
    return (
        f"the environment's time limit of {limit} steps is below horizon={horizon}, so the later "
        "steps could never be learned: raise max_episode_steps"
    )
