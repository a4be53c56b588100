"""Reads the legal actions from an environment, in sb3-contrib's layout."""

# `read_env_mask` also serves policies that need no torch.
__lazy_modules__ = [
    "klr_rl.agents.data.environments",
    "klr_rl.agents.policies.action_masks",
    "stable_baselines3.common.vec_env",
]

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from stable_baselines3.common.vec_env import VecEnv

from klr_rl.agents.data.environments import get_allowed_actions, has_attribute
from klr_rl.agents.policies.action_masks import ActionMasks

METHOD = "action_masks"


class MaskReader:
    """From the environments' method, or else from `info`, or else from a table's array."""

    def __init__(self, env: VecEnv, setting: bool | str | None) -> None:
        self.env, self.setting, self.allowed_actions = env, setting, get_allowed_actions(env)
        self.is_batched = callable(getattr(env, METHOD, None))
        has_method = self.is_batched or has_attribute(env, METHOD)
        if envs := getattr(env.unwrapped, "envs", None):
            has_method = self.is_batched or (has_method and bool(find_mask_method(envs[0])))
        self.uses_info = isinstance(setting, str) or (setting is True and not has_method)
        self.uses_method = has_method and not self.uses_info

    @property
    def has_masks(self) -> bool:
        return self.uses_info or self.uses_method or self.allowed_actions is not None

    @property
    def follows_table(self) -> bool:
        """Whether `allowed_actions` is the source, directly or through the table's own method."""
        envs = getattr(self.env.unwrapped, "envs", ())
        owners = [getattr(find_mask_method(env), "__self__", None) for env in envs[:1]]
        return not self.uses_info and not any(isinstance(owner, gym.Wrapper) for owner in owners)

    def read_masks(
        self, masks: ActionMasks, states: Any, infos: Sequence[Any], is_final: np.ndarray
    ) -> np.ndarray:
        """Of each environment's present state. A state that `is_final` need have none."""
        if self.uses_info:
            rows = zip(infos, is_final, strict=True)
            values: Any = [self.get_info_mask(masks, info, is_last) for info, is_last in rows]
        elif self.uses_method:
            values = getattr(self.env, METHOD)() if self.is_batched else self.env.env_method(METHOD)
        else:
            values = self.allowed_actions[states]  # type: ignore[index]
        return masks.validate(values, len(is_final), is_final)

    def get_info_mask(self, masks: ActionMasks, info: dict[str, Any], is_final: bool) -> Any:
        return get_info_mask(info, self.setting, np.ones(masks.size) if is_final else None)


def select_present_infos(core: Any, infos: Any, dones: np.ndarray) -> Sequence[Any]:
    """Those of the states that the last step has led to, where a reset has its own."""
    if infos is not None and getattr(core, "mode", None) is AutoresetMode.NEXT_STEP:
        return infos
    return [core.reset_infos[i] if is_done else infos[i] for i, is_done in enumerate(dones)]


def read_env_mask(env: gym.Env, info: dict[str, Any], setting: bool | str | None) -> Any:
    """What `use_action_masks=setting` reads from one environment, or None if it has no masks."""
    if setting is False:
        return None
    method = None if isinstance(setting, str) else find_mask_method(env)
    return (
        np.array(method() if method else get_info_mask(info, setting))
        if method or setting
        else None
    )


def find_mask_method(env: gym.Env) -> Callable[[], Any] | None:
    method = env.get_wrapper_attr(METHOD) if env.has_wrapper_attr(METHOD) else None
    return method if callable(method) else None


def get_info_mask(info: Mapping[str, Any], setting: bool | str | None, default: Any = None) -> Any:
    """The entry that `use_action_masks=setting` selects. Without a `default` it is required."""
    keys: Any = ("action_mask", "action_masks") if setting in (True, "info") else (setting,)
    mask = next((info[key] for key in keys if key in info), default)
    if mask is None:
        raise ValueError(
            f"use_action_masks={setting!r} needs info[{keys[0]!r}] from reset and from step, but "
            f"an info has only the keys {list(info)}"
        )
    return mask
