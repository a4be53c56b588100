"""A log of transitions, from which KLQ and KLAC learn with no environment."""

__lazy_modules__ = ["klr_rl.datasets.files"]

from collections.abc import Callable, Mapping
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, Self

import gymnasium as gym
import numpy as np

from klr_rl.datasets.files import LogFile, write_log
from klr_rl.datasets.validation import (
    FLAG_SPACE,
    REWARD_SPACE,
    InvalidCellError,
    check_actions_allowed,
    validate_masks,
    validate_rows,
)


class TransitionDataset:
    """A row for each step, in the environment's units. Arrays may be shared, and not copied.

    Args:
        terminated: Whether nothing follows the step. A time limit is no termination.
        truncated: Whether the log cuts the episode there. That is inferred wherever the next row
            does not start from `next_observations`, so the rows may come in any order.
        action_masks: The legal actions at `observations`, in sb3-contrib's layout.
        next_action_masks: The same at `next_observations`. By default, those of the next row.
    """

    def __init__(
        self,
        *,
        observation_space: gym.Space,
        action_space: gym.Space,
        observations: Any,
        actions: Any,
        rewards: Any,
        next_observations: Any,
        terminated: Any,
        truncated: Any = None,
        action_masks: Any = None,
        next_action_masks: Any = None,
    ) -> None:
        if not np.ndim(rewards) or not (count := len(rewards)):
            raise ValueError("a dataset needs an array of rewards, with at least one row")
        self.observation_space, self.action_space = observation_space, action_space
        self.rewards = validate_rows("rewards", rewards, REWARD_SPACE, count)
        self.observations = validate_rows("observations", observations, observation_space, count)
        self.next_observations = validate_rows(
            "next_observations", next_observations, observation_space, count
        )
        self.actions = validate_rows("actions", actions, action_space, count, has_bounds=True)
        self.terminated = validate_rows("terminated", terminated, FLAG_SPACE, count)
        is_cut = np.append(_find_jumps(self.observations, self.next_observations), True)
        if truncated is not None:
            is_cut |= validate_rows("truncated", truncated, FLAG_SPACE, count)
        self.truncated = is_cut & ~self.terminated
        self.action_masks = self.next_action_masks = None
        if action_masks is not None:
            self.action_masks = validate_masks("action_masks", action_masks, action_space, count)
            check_actions_allowed(self.actions, self.action_masks, action_space)
        if next_action_masks is not None:
            if action_masks is None:
                raise ValueError("next_action_masks needs action_masks too")
            self.next_action_masks = validate_masks(
                "next_action_masks", next_action_masks, action_space, count
            )
            for row in np.flatnonzero(~self.next_action_masks.any(axis=1) & ~self.terminated)[:1]:
                raise InvalidCellError(int(row), "next_action_masks", 0, "it allows no action")

    def __len__(self) -> int:
        return len(self.rewards)

    def __repr__(self) -> str:
        return f"TransitionDataset({len(self):,} steps, {len(self.first_rows):,} episodes)"

    @cached_property
    def first_rows(self) -> np.ndarray:
        """Of each episode."""
        return np.flatnonzero(np.roll(self.terminated | self.truncated, 1))

    @property
    def steps(self) -> np.ndarray:
        """For each row, the steps before it in its episode."""
        lengths = np.diff(self.first_rows, append=len(self))
        return np.arange(len(self)) - self.first_rows.repeat(lengths)

    @property
    def episode_returns(self) -> np.ndarray:
        return np.add.reduceat(self.rewards, self.first_rows, dtype=float)

    @classmethod
    def from_file(cls, path: str | Path, **columns: Any) -> Self:
        """From a CSV or Parquet file. `LogFile` in `klr_rl.datasets.files` has the keywords."""
        return LogFile.from_keywords(path, **columns).read_dataset(cls)

    @classmethod
    def from_minari(cls, dataset: Any) -> Self:
        """From a `minari.MinariDataset`, or the id of one that is stored locally."""
        if isinstance(dataset, str):
            dataset = import_module("minari").load_dataset(dataset)
        if not (episodes := [episode for episode in dataset.iterate_episodes() if len(episode)]):
            raise ValueError("the Minari dataset has no steps")

        def join(name: str, rows: slice = slice(None)) -> Any:
            parts = (getattr(episode, name) for episode in episodes)
            return map_arrays(lambda *arrays: np.concatenate([x[rows] for x in arrays]), *parts)

        lengths = np.array(list(map(len, episodes)))
        return cls(
            observation_space=dataset.observation_space,
            action_space=dataset.action_space,
            observations=join("observations", slice(-1)),
            next_observations=join("observations", slice(1, None)),
            actions=join("actions"),
            rewards=join("rewards"),
            terminated=join("terminations"),
            truncated=np.isin(np.arange(lengths.sum()), lengths.cumsum() - 1),
        )

    @classmethod
    def from_replay_buffer(cls, buffer: Any) -> Self:
        """From that of KLQ, KLAC, or Stable-Baselines3's DQN, SAC or TD3."""
        if getattr(buffer, "optimize_memory_usage", False):
            raise ValueError("with optimize_memory_usage, the buffer has lost final observations")
        if getattr(getattr(buffer, "policy", None), "budget", None):
            raise ValueError("with cvar, the buffer holds budgets in place of the returns")
        order = np.roll(np.arange(buffer.size()), -buffer.pos if buffer.full else 0)

        def flatten(array: np.ndarray) -> np.ndarray:
            """Oldest first, and one environment after the other."""
            return array[order].swapaxes(0, 1).reshape(-1, *array.shape[2:])

        names = "observations", "next_observations", "actions", "rewards"
        arrays = {name: map_arrays(flatten, getattr(buffer, name)) for name in names}
        space, timeouts = buffer.action_space, flatten(buffer.timeouts) > 0
        if isinstance(space, gym.spaces.Box):  # A buffer scales them to [−1, 1].
            fractions = (arrays["actions"].reshape(-1, *space.shape) + 1) / 2
            arrays["actions"] = space.low + fractions * (space.high - space.low)
        for name in ("action_masks", "next_action_masks"):
            if (masks := getattr(buffer, name, None)) is not None:
                arrays[name] = flatten(masks)
        return cls(
            observation_space=buffer.observation_space,
            action_space=space,
            terminated=(flatten(buffer.dones) > 0) & ~timeouts,
            truncated=timeouts,
            **arrays,
        )

    def save(self, path: str | Path) -> None:
        """Write a .csv or .parquet file that `from_file` reads with no keywords."""
        write_log(self, Path(path))


class LogEnv(gym.Env):
    """Stands for a log where an environment is expected. It has spaces, but no dynamics."""

    def __init__(self, path: str | Path | TransitionDataset, **columns: Any) -> None:
        self.dataset = path if isinstance(path, TransitionDataset) else _read_cached(path, columns)
        self.observation_space = self.dataset.observation_space
        self.action_space = self.dataset.action_space
        if self.dataset.action_masks is not None:
            self.action_masks = self.reset  # Agents only look for it.

    def reset(self, **_: Any) -> Any:  # type: ignore[override]
        raise ValueError("a log cannot be played: name an environment, or use evaluate_log")


def map_arrays(function: Callable[..., Any], *batches: Any) -> Any:
    """Apply `function` to the arrays, or for Dict observations to those under each key."""
    if isinstance(batches[0], Mapping):
        return {key: function(*(batch[key] for batch in batches)) for key in batches[0]}
    return function(*batches)


_last_file: dict[str, TransitionDataset] = {}  # A command makes its environment several times.


def _read_cached(path: str | Path, columns: dict[str, Any]) -> TransitionDataset:
    status = Path(path).stat()
    key = repr((Path(path).resolve(), status.st_mtime_ns, status.st_size, columns))
    if key not in _last_file:
        _last_file.clear()
        _last_file[key] = TransitionDataset.from_file(path, **columns)
    return _last_file[key]


def _find_jumps(observations: Any, next_observations: Any) -> np.ndarray:
    def compare(current: np.ndarray, following: np.ndarray) -> np.ndarray:
        return (current[1:] != following[:-1]).any(axis=tuple(range(1, current.ndim)))

    jumps = map_arrays(compare, observations, next_observations)
    return np.any(list(jumps.values()), axis=0) if isinstance(jumps, dict) else jumps
