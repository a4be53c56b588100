"""Batches of observations, in one form for every space."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from stable_baselines3.common.preprocessing import maybe_transpose

from klr_rl.agents.networks.arrays import to_device
from klr_rl.risk import Array

Observations = dict[str, Array]
"""A batch, one row each. A Dict space gives its own keys, and any other space DEFAULT_KEY."""

DEFAULT_KEY = ""
STEP_KEY = "klr_rl.step"  # With a horizon, the number of decisions already made.
MASK_KEY = "klr_rl.mask"  # With action masks, the legal actions.
MEMORY_KEY = "klr_rl.memory"  # A recurrent policy's.
SEQUENCE_START_KEY = "klr_rl.sequence_start"  # In a recurrent policy's minibatches.
_INTERNAL_KEYS = (STEP_KEY, MASK_KEY, MEMORY_KEY, SEQUENCE_START_KEY)
CATEGORICAL_SPACES = spaces.Discrete | spaces.MultiDiscrete
_SUPPORTED_SPACES = spaces.Box | spaces.MultiBinary | CATEGORICAL_SPACES


def get_subspaces(space: spaces.Space) -> dict[str, Any]:
    """The space of each key of `Observations`."""
    subspaces = dict(space.spaces) if isinstance(space, spaces.Dict) else {DEFAULT_KEY: space}
    for key, subspace in subspaces.items():
        if not isinstance(subspace, _SUPPORTED_SPACES):
            raise ValueError(
                f"{type(subspace).__name__} observations are not supported, only Box, Discrete, "
                f"MultiDiscrete, MultiBinary or a flat Dict of them: {_suggest_wrapper(space, key)}"
            )
    return subspaces


def _suggest_wrapper(space: Any, key: str) -> str:
    items = space.items() if isinstance(space, spaces.Dict) else ()
    supported = [name for name, part in items if isinstance(part, _SUPPORTED_SPACES)]
    with suppress(NotImplementedError):  # A custom space, such as MiniGrid's mission.
        if space.is_np_flattenable:
            return "use gymnasium.wrappers.FlattenObservation(env)"
    if not supported:
        return "convert them with gymnasium.wrappers.TransformObservation"
    return (
        f"to leave out {key!r}, use gymnasium.wrappers.FilterObservation(env, {supported}) and "
        "the 'MultiInputPolicy'"
    )


def count_entries(space: spaces.Space) -> int:
    return sum(math.prod(subspace.shape) for subspace in get_subspaces(space).values())


def is_discrete_space(space: spaces.Space) -> bool:
    return not any(isinstance(subspace, spaces.Box) for subspace in get_subspaces(space).values())


def to_observation_dict(observation: Any) -> Observations:
    is_mapping = not isinstance(observation, np.ndarray) and isinstance(observation, Mapping)
    return dict(observation) if is_mapping else {DEFAULT_KEY: observation}


def from_observation_dict(observations: Observations) -> Any:
    """The batch as the environment would return it."""
    if DEFAULT_KEY in observations:
        return observations[DEFAULT_KEY]
    return {key: value for key, value in observations.items() if key not in _INTERNAL_KEYS}


def stack_samples(space: spaces.Space, samples: Sequence[Any]) -> Any:
    """The space's structure, with a batch at each leaf."""
    batch: Any = create_empty_array(space, len(samples))
    return concatenate(space, samples, batch)


def move_observations(observations: Observations, device: torch.device) -> Observations:
    return {key: to_device(value, device) for key, value in observations.items()}


def select_rows(observations: Observations, rows: Any) -> Observations:
    return {key: value[rows] for key, value in observations.items()}


def validate_observations(observation: Any, subspaces: dict[str, Any]) -> tuple[Observations, bool]:
    """A user's observation or batch as `Observations`, and whether it was a single one."""
    if isinstance(observation, tuple) and isinstance(observation[-1], dict):
        raise ValueError(
            "got reset()'s (observation, info), from mixing Gym API and VecEnv API: pass the "
            "observation alone"
        )
    values, batch, is_single = to_observation_dict(observation), {}, False
    for key, space in subspaces.items():
        if key not in values:
            raise ValueError(f"expected an observation with the keys {list(subspaces)}")
        value = np.asarray(values[key])
        if len(space.shape) == 3:
            value = maybe_transpose(value, space)
        is_single = value.shape == space.shape
        if not is_single and value.shape[1:] != space.shape:
            raise ValueError(
                f"an observation has shape {space.shape}, and a batch one more axis in front: "
                f"got {value.shape}"
            )
        batch[key] = value[None] if is_single else value
        check_values(batch[key], space)
        if isinstance(space, CATEGORICAL_SPACES):  # They index tables.
            batch[key] = batch[key].astype(np.int64, copy=False)
    return batch, is_single


def check_values(batch: np.ndarray, space: Any) -> None:
    if isinstance(space, CATEGORICAL_SPACES):
        offsets = batch - space.start
        sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
        if np.count_nonzero((offsets < 0) | (offsets >= sizes) | (offsets % 1 != 0)):
            raise ValueError(f"an observation lies outside {space}")
    elif batch.dtype.kind == "f" and np.count_nonzero(np.isfinite(batch)) < batch.size:
        raise ValueError("an observation is NaN or infinite")
