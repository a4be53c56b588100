"""A dataset as an agent's transitions, and an environment for an agent that learned from one."""

from collections.abc import Collection
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from klr_rl.agents.data.replay_buffer import Transitions
from klr_rl.agents.networks.observations import MASK_KEY, STEP_KEY, to_observation_dict
from klr_rl.agents.policies.policy import Policy
from klr_rl.datasets.dataset import LogEnv, TransitionDataset

_HELD_OUT_FRACTION, _MAX_HELD_OUT_ROWS, _MIN_SPLIT_ROWS = 0.05, 20_000, 2000


def find_dataset(env: VecEnv) -> TransitionDataset | None:
    cores = [part.unwrapped for part in getattr(env.unwrapped, "envs", ())[:1]]
    return cores[0].dataset if cores and isinstance(cores[0], LogEnv) else None


def convert_dataset(
    dataset: TransitionDataset, policy: Policy, transposed_keys: Collection[str]
) -> tuple[Transitions, np.ndarray]:
    """The transitions, and which of them have every field that a target needs."""
    current, following = (
        {
            key: np.moveaxis(rows, -1, 1) if key in transposed_keys else rows
            for key, rows in to_observation_dict(batch).items()
        }
        for batch in (dataset.observations, dataset.next_observations)
    )
    shapes = {key: rows.shape[1:] for key, rows in current.items()}
    if shapes != {key: space.shape for key, space in policy.subspaces.items()}:
        raise ValueError(f"the log's observations are not in {policy.observation_space}")
    if policy.is_discrete == isinstance(dataset.action_space, spaces.Box):
        raise ValueError(f"the log's actions are not in {policy.action_space}")
    terminated, is_valid = dataset.terminated, np.ones(len(dataset), bool)
    if horizon := policy.horizon:
        steps = dataset.steps
        current[STEP_KEY], following[STEP_KEY] = steps % horizon, (steps + 1) % horizon
        terminated, is_valid = terminated | (steps == horizon - 1), steps < horizon
    if policy.masks:
        if dataset.action_masks is None:
            raise ValueError("the agent uses action masks, but the log has none")
        current[MASK_KEY], masks = dataset.action_masks, dataset.next_action_masks
        if masks is None:
            masks = np.roll(dataset.action_masks, -1, axis=0)
            is_valid &= terminated | ~dataset.truncated
        following[MASK_KEY] = masks | (terminated | ~is_valid)[:, None]
    actions, dones = policy.codec.encode(dataset.actions).T, terminated | dataset.truncated
    return Transitions(current, actions, dataset.rewards, following, terminated, dones), is_valid


def select_held_out_rows(dataset: TransitionDataset) -> np.ndarray:
    """Whole episodes, or parts of very long ones. They depend on the log alone, not on a seed."""
    count = len(dataset)
    if count < _MIN_SPLIT_ROWS:
        return np.zeros(count, bool)
    groups = (dataset.steps % min(count // 40, 1000) == 0).cumsum() - 1
    ranks = np.random.default_rng(0).permutation(groups[-1] + 1)
    return ranks[groups] < len(ranks) * min(_HELD_OUT_FRACTION, _MAX_HELD_OUT_ROWS / count)


class LoggedSpaces(VecEnvWrapper):
    """Declares the spaces that were inferred from a file, which lie within the environment's."""

    def reset(self) -> Any:
        return self.venv.reset()

    def step_wait(self) -> Any:
        return self.venv.step_wait()


def match_logged_spaces(env: VecEnv, observations: Any, actions: Any) -> VecEnv:
    """`env` with these spaces, if it only has other bounds."""
    if (observations, actions) == (env.observation_space, env.action_space):
        return env
    if isinstance(actions, spaces.Box):
        extremes: list[Any] = [actions.low, actions.high]
    else:
        first = getattr(actions, "start", 0)
        extremes = [first, first + getattr(actions, "nvec", getattr(actions, "n", 1)) - 1]
    is_equal_kind = type(observations) is type(env.observation_space)
    is_equal_kind &= observations.shape == env.observation_space.shape is not None
    is_contained = type(actions) is type(env.action_space) and all(
        env.action_space.contains(np.asarray(x, env.action_space.dtype)) for x in extremes
    )
    return LoggedSpaces(env, observations, actions) if is_equal_kind and is_contained else env
