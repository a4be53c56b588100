"""Spaces, settings and normalization statistics as plain data, and back.

A class is stored by name only if it is in the fixed table below, so a file can never choose what is
imported or called.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import gymnasium as gym
import msgspec
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import torch_layers
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, LinearSchedule
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize

from klr_rl.agents.config.schedules import AssignedSchedule, SampledSchedule

_ACTIVATIONS = "CELU ELU GELU Identity LeakyReLU Mish ReLU ReLU6 SELU SiLU Sigmoid Softplus Tanh"
_OPTIMIZERS = "Adam AdamW NAdam RAdam RMSprop SGD"
_EXTRACTORS = "CombinedExtractor FlattenExtractor NatureCNN"
CLASSES: dict[str, type] = {
    name: getattr(module, name)
    for module, names in [
        (torch.nn, _ACTIVATIONS),
        (torch.optim, _OPTIMIZERS),
        (torch_layers, _EXTRACTORS),
    ]
    for name in names.split()
}
_SCHEDULES: dict[str, type] = {
    "ConstantSchedule": ConstantSchedule,
    "LinearSchedule": LinearSchedule,
    "SampledSchedule": SampledSchedule,
}
_OBSERVATION_OPTIONS = ("norm_obs", "norm_obs_keys", "clip_obs", "epsilon")
_REWARD_OPTIONS = ("norm_reward", "clip_reward", "gamma", "training")


class NotSerializableError(TypeError):
    """A value is code, such as a user's function or class. The message is its name."""


def serialize_space(space: gym.Space) -> dict[str, Any]:
    match space:
        case spaces.Box():
            return {"Box": [space.low, space.high]}
        case spaces.Discrete():
            return {"Discrete": [int(space.n), int(space.start), str(space.dtype)]}
        case spaces.MultiDiscrete():
            return {"MultiDiscrete": [space.nvec, space.start]}
        case spaces.MultiBinary():
            return {"MultiBinary": space.n}
        case spaces.Dict():
            return {"Dict": [[key, serialize_space(part)] for key, part in space.items()]}
        case spaces.Tuple():
            return {"Tuple": list(map(serialize_space, space))}
    raise ValueError(f"cannot save the space {space}")


def deserialize_space(data: dict[str, Any]) -> gym.Space:
    match data:
        case {"Box": [low, high]}:
            return spaces.Box(low, high, dtype=low.dtype)
        case {"Discrete": [n, start, dtype]}:
            return spaces.Discrete(n, start=start, dtype=dtype)
        case {"MultiDiscrete": [nvec, start]}:
            return spaces.MultiDiscrete(nvec, dtype=nvec.dtype, start=start)
        case {"MultiBinary": n}:
            return spaces.MultiBinary(n)
        case {"Dict": parts}:
            return spaces.Dict([(key, deserialize_space(part)) for key, part in parts])
        case {"Tuple": parts}:
            return spaces.Tuple(map(deserialize_space, parts))
    raise ValueError("unknown kind of space")


def serialize_setting(value: Any) -> Any:
    """A tree for the archive, or a NotSerializableError."""
    if value is None or isinstance(value, int | float | str | np.ndarray | np.number | np.bool_):
        return value
    if type(value) is torch.Tensor:
        return value
    if isinstance(value, os.PathLike | torch.device):
        return str(value)
    if isinstance(value, msgspec.Struct):
        return serialize_setting(msgspec.to_builtins(value))
    if isinstance(value, list | tuple):
        items = [serialize_setting(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, Mapping):
        return {"table": {key: serialize_setting(item) for key, item in value.items()}}
    if value in CLASSES.values():
        return {"class": value.__name__}
    return _serialize_schedule(value)


def _serialize_schedule(value: Any) -> Any:
    kind = type(value)
    if kind is FloatSchedule:
        return serialize_setting(value.value_schedule)
    if kind is AssignedSchedule:
        with suppress(NotSerializableError):
            return serialize_setting(value.function)
        return serialize_setting(value.sample_values())
    if kind in _SCHEDULES.values():
        return {"schedule": kind.__name__, "arguments": dict(vars(value))}
    if (kind.__module__, kind.__name__) == ("rl_zoo3.utils", "SimpleLinearSchedule"):
        return serialize_setting(LinearSchedule(value.initial_value, 0.0, 1.0))
    raise NotSerializableError(getattr(value, "__qualname__", kind.__qualname__))


def deserialize_setting(data: Any) -> Any:
    match data:
        case list() | tuple():
            return type(data)(map(deserialize_setting, data))
        case {"table": table}:
            return {key: deserialize_setting(item) for key, item in table.items()}
        case {"class": name}:
            return CLASSES[name]
        case {"schedule": name, "arguments": arguments}:
            return _SCHEDULES[name](**arguments)
    return data


def serialize_vec_normalize(wrapper: VecNormalize) -> dict[str, Any]:
    options = {name: getattr(wrapper, name) for name in _OBSERVATION_OPTIONS + _REWARD_OPTIONS}
    moments = {key: dict(vars(running)) for key, running in _get_running_moments(wrapper).items()}
    return {"options": options, "moments": moments, "returns": wrapper.returns}


def create_vec_normalize(data: dict[str, Any], env: VecEnv) -> VecNormalize:
    """`env` under a VecNormalize with the saved options. `restore_vec_normalize` fills it in."""
    return VecNormalize(env, **data["options"])


def restore_vec_normalize(data: dict[str, Any], wrapper: VecNormalize) -> None:
    """Restore the statistics, and the scaling of observations that the networks rely on."""
    if wrapper.norm_obs != data["options"]["norm_obs"]:
        raise ValueError(f"the agent was trained with norm_obs={data['options']['norm_obs']}")
    for name in _OBSERVATION_OPTIONS:
        setattr(wrapper, name, data["options"][name])
    for key, running in _get_running_moments(wrapper).items():
        for name in vars(running):
            setattr(running, name, data["moments"][key][name])
    if wrapper.returns.shape == data["returns"].shape:
        wrapper.returns = data["returns"]


def create_placeholder_env(observation_space: gym.Space, action_space: gym.Space) -> VecEnv:
    """Spaces and nothing else: a VecNormalize needs something to wrap, even to only normalize."""
    env: gym.Env = gym.Env()
    env.observation_space, env.action_space = observation_space, action_space
    return DummyVecEnv([lambda: env])


def _get_running_moments(wrapper: VecNormalize) -> dict[str, RunningMeanStd]:
    observed = wrapper.obs_rms if wrapper.norm_obs else {}
    parts = observed if isinstance(observed, dict) else {"": observed}
    return {"return": wrapper.ret_rms} | {f"obs/{key}": part for key, part in parts.items()}
