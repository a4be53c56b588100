"""Stable-Baselines3's own SAC, PPO, DQN and RecurrentPPO, set up as RL Zoo would set them up."""

__lazy_modules__ = [
    "safetensors.torch",
    "stable_baselines3.common.utils",
    "stable_baselines3.common.vec_env",
    "torch",
]

import inspect
import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import gymnasium as gym
import numpy as np
import torch
from safetensors.torch import load_file, save_file
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

from klr_rl.envs.factory import make_env
from klr_rl.experiments.peers.zoo import find_zoo_settings
from klr_rl.experiments.recipes import get_default_policy, vectorize_env
from klr_rl.utils.user_code import is_import_name
from klr_rl.utils.validation import check_keys

ACTION_SPACES: dict[str, tuple[type, ...]] = {
    "sac": (gym.spaces.Box,),
    "dqn": (gym.spaces.Discrete,),
    "ppo": (gym.spaces.Box, gym.spaces.Discrete, gym.spaces.MultiDiscrete, gym.spaces.MultiBinary),
}
ACTION_SPACES["recurrentppo"] = ACTION_SPACES["ppo"]
PEERS = tuple(ACTION_SPACES)
BUDGET_SLACK = 1.01  # A run may take this multiple of its steps, to finish a rollout.
_ROLLOUT_STEPS, _LEARNING_STARTS = {"ppo": 2048, "recurrentppo": 128}, 100  # Their defaults.


@dataclass(frozen=True)
class Peer:
    """A peer as plain data. Like a Recipe, it imports no torch until `build`."""

    algorithm: str
    env: str
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    """In the Zoo's notation: with `n_envs`, `normalize` and rates such as "lin_3e-4"."""
    source: str = "SB3 defaults"

    @classmethod
    def from_zoo(
        cls, algorithm: str, env: str, env_kwargs: Mapping[str, Any] | None = None, **changes: Any
    ) -> Self:
        """The Zoo's settings for this environment, if it has any, with `changes` on top."""
        algorithm, env_kwargs = algorithm.lower(), dict(env_kwargs or {})
        check_keys([algorithm], PEERS, "peer")
        if changes:
            keywords = inspect.signature(_import_algorithm(algorithm)).parameters
            check_keys(
                changes,
                (*keywords, "n_envs", "normalize"),
                f"{format_algorithm(algorithm)} setting",
            )
        with make_env(env, **env_kwargs) as instance:
            settings, source = find_zoo_settings(algorithm, instance)
        source += f"; changed: {', '.join(changes)}" if changes else ""
        return cls(algorithm, env, env_kwargs, settings | changes, source)

    def fitted_to(self, steps: int) -> Self:
        """Shorten PPO's rollouts if the last would overrun `steps`, or a warm-up that fills it."""
        if self.algorithm not in _ROLLOUT_STEPS:
            if (starts := self.settings.get("learning_starts", _LEARNING_STARTS)) < steps:
                return self
            return self._reduce_setting("learning_starts", starts, steps // 10)
        n_envs = self.settings.get("n_envs", 1)
        n_steps = self.settings.get("n_steps", _ROLLOUT_STEPS[self.algorithm])
        rollouts = math.ceil(steps / (n_envs * n_steps))
        if rollouts * n_envs * n_steps <= BUDGET_SLACK * steps:
            return self
        fitted = max(math.ceil(steps / (n_envs * rollouts)), 2)
        return self._reduce_setting("n_steps", n_steps, fitted)

    def _reduce_setting(self, key: str, original: int, fitted: int) -> Self:
        source = f"{self.source}; {key} cut from {original} to {fitted} to fit the budget"
        return replace(self, settings=self.settings | {key: fitted}, source=source)

    def make_env(self, **env_kwargs: Any) -> gym.Env:
        return make_env(self.env, **self.env_kwargs | env_kwargs)

    def build(self, algorithm_class: type | None = None, **settings: Any) -> Any:
        """The untrained model. `algorithm_class` may be another like SB3's, such as SBX's."""
        model_class = algorithm_class or _import_algorithm(self.algorithm)
        settings = self.settings | settings
        env = vectorize_env(self.make_env, settings.pop("n_envs", 1))
        if normalize := settings.pop("normalize", False):
            options = normalize if isinstance(normalize, dict) else {}
            env = VecNormalize(env, gamma=settings.get("gamma", 0.99), **options)
        keywords = {key: _instantiate_setting(key, value) for key, value in settings.items()}
        suffix = "LstmPolicy" if self.algorithm == "recurrentppo" else "Policy"
        policy = get_default_policy(env.observation_space).replace("Policy", suffix)
        policy = keywords.pop("policy", None) or policy
        with warnings.catch_warnings():  # A fitted rollout seldom divides into whole batches.
            warnings.filterwarnings("ignore", "You have specified a mini-batch size")
            return model_class(policy, env, **{"device": "cpu"} | keywords)

    def save_policy(self, model: Any, path: Path) -> None:
        """Save what prediction needs, as plain tensors: SB3's own files are pickles."""
        tensors = {name: value.cpu().clone() for name, value in model.policy.state_dict().items()}
        for name, statistics in _get_observation_statistics(model).items():
            tensors[name] = torch.tensor(np.stack([statistics.mean, statistics.var]))
        save_file(tensors, path)

    def load_policy(self, path: Path) -> Any:
        """A model that acts as the one given to `save_policy` did."""
        model, tensors = self.build(), load_file(path)
        for name, statistics in _get_observation_statistics(model).items():
            statistics.mean, statistics.var = tensors.pop(name).numpy()
        model.policy.load_state_dict(tensors)
        return model


def build_peer(
    algorithm: str, env: str, env_kwargs: Mapping[str, Any] | None = None, **settings: Any
) -> Any:
    """SB3's "sac", "ppo" or "dqn" with the Zoo's settings, environments and normalization."""
    return Peer.from_zoo(algorithm, env, env_kwargs).build(**settings)


def is_peer_name(name: str) -> bool:
    return name.lower() in PEERS or is_import_name(name)


def format_algorithm(name: str) -> str:
    return name if is_import_name(name) else name.upper().replace("RECURRENT", "Recurrent")


def find_incompatibility(algorithm: str, env: gym.Env) -> str | None:
    """Why this peer cannot train on `env`, or None if it can."""
    if is_import_name(algorithm):
        return None
    if algorithm == "recurrentppo" and not find_spec("sb3_contrib"):
        return "it needs sb3-contrib: pip install 'klr-rl[contrib]'"
    actions = env.action_space
    if not isinstance(actions, ACTION_SPACES[algorithm]):
        return f"it cannot handle {type(actions).__name__} actions"
    if isinstance(actions, gym.spaces.Box) and not actions.is_bounded():
        return "it cannot handle unbounded actions"
    # SB3 accepts these, then crashes or sends invalid actions.
    if any(_has_nonzero_start(space) for space in (actions, env.observation_space)):
        return "it cannot handle discrete spaces that do not start at 0"
    return None


def _import_algorithm(name: str) -> Any:
    library = import_module("sb3_contrib" if name == "recurrentppo" else "stable_baselines3")
    return getattr(library, format_algorithm(name))


def _get_observation_statistics(model: Any) -> dict[str, Any]:
    statistics = getattr(model.get_vec_normalize_env(), "obs_rms", {})
    by_key = statistics if isinstance(statistics, dict) else {"": statistics}
    return {f"normalize.{key}": value for key, value in by_key.items()}


def _has_nonzero_start(space: gym.Space) -> bool:
    discrete = gym.spaces.Discrete | gym.spaces.MultiDiscrete
    return isinstance(space, discrete) and bool(space.start.any())


def _instantiate_setting(key: str, value: Any) -> Any:
    """A setting as SB3 takes it."""
    if isinstance(value, str) and value.startswith("lin_"):
        return LinearSchedule(float(value.removeprefix("lin_")), 0.0, 1.0)
    if isinstance(value, dict):
        return {name: _instantiate_setting(name, item) for name, item in value.items()}
    if key == "activation_fn" and isinstance(value, str):
        return getattr(torch.nn, value)
    return tuple(value) if key == "train_freq" and isinstance(value, list) else value
