"""A baseline as plain data for a checkpoint, and back."""

from typing import Any

import numpy as np
import torch
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.utils import ConstantSchedule

from klr_rl.agents.checkpoint.serialization import (
    NotSerializableError,
    deserialize_setting,
    deserialize_space,
    serialize_setting,
    serialize_space,
)
from klr_rl.agents.policies.logging_policy import LOGGED_BASELINE, LoggingPolicy
from klr_rl.agents.policies.policy import Policy
from klr_rl.utils.adapters import get_constructor_arguments

# A file can choose only among these. A2C shares PPO's policies, and DDPG shares TD3's.
_POLICIES: dict[str, Any] = {
    f"{algorithm.__name__}.{name}": policy
    for algorithm in (DQN, PPO, SAC, TD3)
    for name, policy in algorithm.policy_aliases.items()
} | {"klr_rl": Policy}


def serialize_baseline(source: Any) -> dict[str, Any] | None:
    """A tree for the archive, or a NotSerializableError if the baseline is code."""
    if isinstance(source, str | LoggingPolicy):  # Its parameters are among its policy's.
        return {"table": LOGGED_BASELINE}
    policy_class = Policy if isinstance(source, Policy) else type(source)
    kind = next((name for name, policy in _POLICIES.items() if policy_class is policy), None)
    if kind is None and callable(source):
        raise NotSerializableError(getattr(source, "__qualname__", type(source).__qualname__))
    if kind is None:
        return None if source is None else {"table": np.asarray(source, dtype=float)}
    if is_klr_policy := isinstance(source, Policy):
        keywords = {
            key: getattr(source, key) for key in ("name", "policy_kwargs", "horizon", "q_heads")
        }
        keywords |= {"baseline_spread": source.reference.spread, "hyperparameters": source.config}
    else:
        keywords = get_constructor_arguments(source)
        for name in ("observation_space", "action_space", "lr_schedule"):
            del keywords[name]
    return {
        "kind": kind,
        "keywords": serialize_setting(keywords),
        "spaces": [serialize_space(source.observation_space), serialize_space(source.action_space)],
        "baseline": serialize_baseline(source.reference.source) if is_klr_policy else None,
        "allowed_actions": source.masks and source.masks.get_state() if is_klr_policy else None,
        "weights": source.state_dict(),
    }


def deserialize_baseline(data: dict[str, Any] | None) -> Any:
    if data is None or "table" in data:
        return data and data["table"]
    policy_class, keywords = _POLICIES[data["kind"]], deserialize_setting(data["keywords"])
    keywords["observation_space"], keywords["action_space"] = map(deserialize_space, data["spaces"])
    with torch.random.fork_rng(devices=[]):
        if policy_class is Policy:
            policy = Policy(**keywords, baseline=deserialize_baseline(data["baseline"]))
            policy.restore_masks(data["allowed_actions"])
        else:
            policy = policy_class(**keywords, lr_schedule=ConstantSchedule(0.0))
    policy.load_state_dict(data["weights"])
    return policy
