"""A user's own policy as a peer, which a study tests but does not train."""

__lazy_modules__ = ["stable_baselines3.common.utils"]

import copy
import inspect
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.utils import set_random_seed

from klr_rl.experiments.peers.peer import Peer
from klr_rl.utils.user_code import import_object, select_keywords

_SHARED_TYPES = (gym.Env, gym.Space, np.random.Generator, np.random.RandomState, random.Random)


@dataclass(frozen=True)
class FixedPeer(Peer):
    """`algorithm` is `module:name`, and `settings` are keywords of that function or class."""

    source: str = "a fixed policy, which is not trained"

    def check_settings(self) -> None:
        target = import_object(self.algorithm)
        try:
            if callable(target) and (inspect.isclass(target) or not hasattr(target, "predict")):
                inspect.signature(target).bind_partial(**self.settings)
            elif self.settings or not hasattr(target, "predict"):
                raise TypeError("it must be a function or a class, or have predict and no settings")
        except TypeError as error:
            raise ValueError(f"the fixed policy {self.algorithm}: {error}") from None

    def build(self, algorithm_class: type | None = None, **settings: Any) -> Any:
        """An object with SB3's `predict`. `env` and `seed` go to the code if it names them."""
        policy, env, seed = import_object(self.algorithm), self.make_env(), settings["seed"]
        set_random_seed(seed)
        env.action_space.seed(seed)
        keywords = self.settings
        if inspect.isclass(policy):
            policy, keywords = policy(**select_keywords(policy, env=env, seed=seed) | keywords), {}
        if hasattr(policy, "predict"):
            return policy
        return FunctionPolicy(policy, select_keywords(policy, env=env) | keywords, env)


class FunctionPolicy:
    """`predict` for a callable that maps one observation to one action."""

    def __init__(self, function: Callable[..., Any], keywords: dict[str, Any], env: gym.Env):
        self.function, self.keywords = function, keywords
        self.observation_space = gym.vector.utils.batch_space(env.observation_space)
        self.takes_masks = bool(select_keywords(function, action_masks=None))

    def predict(
        self,
        observation: Any,
        state: Any,
        episode_start: Any,
        deterministic: bool,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        """`state` holds a copy of the callable for each episode, since episodes interleave."""
        state = [
            self._copy_function() if is_start else state[index]
            for index, is_start in enumerate(episode_start)
        ]
        has_masks, actions = self.takes_masks and action_masks is not None, []
        for index, row in enumerate(gym.vector.utils.iterate(self.observation_space, observation)):
            masks = {"action_masks": action_masks[index]} if has_masks else {}
            actions.append(state[index](row, **masks))
        return actions, state

    def _copy_function(self) -> Callable[..., Any]:
        """A copied generator would repeat its draws in every episode."""
        attributes = getattr(self.function, "__dict__", {}).values()
        shared = {id(value): value for value in attributes if isinstance(value, _SHARED_TYPES)}
        return partial(copy.deepcopy(self.function, shared), **self.keywords)
