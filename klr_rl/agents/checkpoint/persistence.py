"""What an agent's file holds, and how an agent is rebuilt from it."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import fields, replace
from itertools import pairwise
from typing import Any

import torch
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.utils import get_system_info
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, unwrap_vec_normalize

from klr_rl.agents.checkpoint import serialization
from klr_rl.agents.checkpoint.archive import (
    DESERIALIZATION_ERRORS,
    CheckpointError,
    File,
    check_storable,
    read_archive,
    write_archive,
)
from klr_rl.agents.checkpoint.baselines import deserialize_baseline, serialize_baseline
from klr_rl.agents.config.registry import AGENTS, get_agent_class, get_agent_name
from klr_rl.agents.data.environments import convert_env
from klr_rl.utils.user_code import select_keywords
from klr_rl.utils.validation import check_keys
from klr_rl.version import __version__

OPTIONAL_PARTS = ("replay_buffer", "random_state")
SCALAR_STATES = ("value_normalizer", "temperatures", "risk_scheduler")
_AVERAGED_NETWORKS = ("policy", "ema_critic")
# RL Zoo and SB3's own examples pass these to every algorithm. They have no counterpart here.
_IGNORED_CUSTOM_OBJECTS: tuple[str, ...] = (
    "lr_schedule",
    "clip_range",
    "clip_range_vf",
    "exploration_schedule",
)
_IGNORED_CUSTOM_OBJECTS += ("n_envs", "_last_obs", "_last_episode_starts", "_last_original_obs")


def save_agent(
    agent: Any, path: File, exclude: Iterable[str] | None, include: Iterable[str] | None
) -> None:
    """`include` takes "replay_buffer" and "random_state". `exclude` takes settings to leave out."""
    names = [field.name for field in fields(agent.settings)]
    attributes = _serialize_attributes(agent)
    include = _validate_names("include", include, (*names, *attributes, *OPTIONAL_PARTS))
    valid_names = (
        *names,
        *OPTIONAL_PARTS,
        "env",
        *attributes,
        *vars(agent).keys() - agent.builtin_names,
    )
    exclude = _validate_names("exclude", exclude, valid_names) - include | {"device"}
    settings, code = {}, {}  # For a setting that is code, the file has only the code's name.
    for name in (name for name in names if name not in exclude):
        serialize = serialize_baseline if name == "baseline" else serialization.serialize_setting
        try:
            settings[name] = serialize(getattr(agent.settings, name))
        except serialization.NotSerializableError as error:
            code[name] = str(error)
    wrapper, spaces = agent.get_vec_normalize_env(), (agent.observation_space, agent.action_space)
    tree = {
        "agent": get_agent_name(type(agent)),
        "release": __version__,
        "policy": agent.policy_name,
        "spaces": [serialization.serialize_space(space) for space in spaces],
        "settings": settings,
        "code": code,
        "attributes": {name: value for name, value in attributes.items() if name not in exclude},
        "vec_normalize": wrapper and serialization.serialize_vec_normalize(wrapper),
        "state": agent.get_state(random_state="random_state" in include),
        "replay_buffer": agent.replay_buffer.get_state() if "replay_buffer" in include else None,
    }
    write_archive(path, "agent", tree)


def load_agent(
    cls: type | None,
    path: File,
    env: Any = None,
    device: Any = "auto",
    custom_objects: Mapping[str, Any] | None = None,
    print_system_info: bool = False,
    force_reset: bool = True,
    **settings: Any,
) -> Any:
    """The saved agent, of whatever class if `cls` is None. `settings` replace the saved ones.

    `force_reset` has no effect: episodes are replayed if the file has them, and else reset.
    """
    if print_system_info:
        get_system_info()
    tree = read_archive(path, "agent")
    custom = {k: v for k, v in (custom_objects or {}).items() if k not in _IGNORED_CUSTOM_OBJECTS}
    if custom.get("learning_rate") == 0:  # RL Zoo's placeholder for a rate that it will not use.
        custom["learning_rate"] = None
    overrides = custom | settings | {"device": device}
    with translate_errors(path):
        cls, policy = _select_class(cls, tree["agent"]), tree["policy"]
        saved_spaces = map(serialization.deserialize_space, tree["spaces"])
        spaces = tuple(map(overrides.pop, ("observation_space", "action_space"), saved_spaces))
        settings = _merge_settings(tree, overrides)
        attributes = serialization.deserialize_setting({"table": tree.get("attributes", {})})
    if env is not None:
        env = match_normalization(env, tree["vec_normalize"])
    agent = _construct_agent(cls, policy, env, spaces, settings, attributes)
    with translate_errors(path):
        if tree["vec_normalize"]:
            agent.restore_vec_normalize(tree["vec_normalize"])
        agent.set_state(tree["state"], tree["replay_buffer"])
    return agent


def load(path: File, env: Any = None, **keywords: Any) -> Any:
    """A saved KLQ, KLAC or KLPO, whichever the file holds. Keywords are those of `KLQ.load`."""
    return load_agent(None, path, env, **keywords)


def match_normalization(env: Any, saved: dict[str, Any] | None) -> Any:
    """`env`, under VecNormalize if the agent was trained under one with the `saved` options."""
    env = convert_env(env)
    if isinstance(env, VecEnv) and (wrapper := unwrap_vec_normalize(env)):
        if wrapper.norm_obs and not saved:
            raise ValueError("the agent was trained on raw observations: set norm_obs=False")
    elif saved:
        vec_env = env if isinstance(env, VecEnv) else DummyVecEnv([lambda: Monitor(env)])
        return serialization.create_vec_normalize(saved, vec_env)
    return env


def extract_parameters(state: dict[str, Any]) -> dict[str, dict]:
    """From an agent's state to SB3's form, a mapping for each network."""
    parameters = {name: convert_to_tensors(state[name]) for name in SCALAR_STATES}
    for key, tensor in state["networks"].items():
        network, _, name = key.partition(".")
        parameters.setdefault(network, {})[name] = tensor
    return parameters


def convert_to_tensors(scalars: Mapping[str, float]) -> dict[str, torch.Tensor]:
    """SB3's users expect every parameter to be one."""
    return {key: torch.tensor(value, dtype=torch.float64) for key, value in scalars.items()}


def set_scalars(agent: Any, name: str, values: Mapping[str, Any]) -> None:
    """Change some fields of one of `SCALAR_STATES`, to numbers or 0-d tensors."""
    holder = getattr(agent, name)
    types: dict[str, Any] = {field.name: field.type for field in fields(holder)}
    check_keys(values, types, f"key of {name}")
    setattr(agent, name, replace(holder, **{key: types[key](x) for key, x in values.items()}))


def set_parameters(agent: Any, source: File | dict[str, dict], exact_match: bool) -> None:
    """Take the parameters of a file, or those that `get_parameters` returned."""
    if not isinstance(source, dict):
        source = extract_parameters(read_archive(source, "agent")["state"])
    # Only agents with risk have a risk model, and parameters may move between the two kinds.
    if "risk_model" not in agent.networks:
        source = {name: x for name, x in source.items() if name != "risk_model"}
    expected = [name for name in agent.get_parameters() if name != "risk_model" or name in source]
    if _validate_names("set_parameters", source, expected) != set(expected) and exact_match:
        raise ValueError(f"set_parameters needs all of {', '.join(expected)}, or exact_match=False")
    # Given last, the networks that learn keep their own parameters, and not their averages'.
    for name, values in sorted(source.items(), key=lambda item: item[0] not in _AVERAGED_NETWORKS):
        if name in SCALAR_STATES:
            set_scalars(agent, name, values)
        else:
            with agent.adopt_changes():
                agent.networks[name].load_state_dict(values, strict=exact_match)


@contextmanager
def translate_errors(path: File) -> Iterator[None]:
    """Report whatever a malformed tree raises as a CheckpointError."""
    try:
        yield
    except DESERIALIZATION_ERRORS as error:
        reason = " ".join(str(error).split())[:400]
        if not isinstance(error, ValueError):
            reason = f"it is corrupt, or does not fit these settings ({reason})"
        raise CheckpointError(f"cannot load {path}: {reason}") from error


def _is_user_attribute(agent: Any, name: str) -> bool:
    """A file can set no private attribute, and replace no method or part of the agent."""
    member = getattr(type(agent), name, None)
    is_agent_member = any(
        name in vars(x) for x in type(agent).__mro__ if x.__module__.startswith("klr_rl.")
    )
    is_reserved = name in agent.builtin_names or name.startswith("_") or is_agent_member
    return not (is_reserved or callable(member) or hasattr(member, "__get__"))


def _serialize_attributes(agent: Any) -> dict[str, Any]:
    """The plain data that a user or a subclass has added to the agent."""
    attributes = {}
    for name, value in vars(agent).items():
        if _is_user_attribute(agent, name):
            with suppress(TypeError, ValueError):  # It is an object, which `__init__` rebuilds.
                check_storable(serialized := serialization.serialize_setting(value))
                attributes[name] = serialized
    return attributes


def _construct_agent(
    cls: Any,
    policy: str,
    env: Any,
    spaces: Any,
    settings: dict[str, Any],
    attributes: dict[str, Any],
) -> Any:
    """Through the class's own `__init__`, whatever its signature.

    That gets the keywords that are no settings, and the saved attributes that it names.
    """
    names = {field.name for field in fields(AGENTS[get_agent_name(cls)].settings_class)}
    keywords = {name: settings.pop(name) for name in settings.keys() - names}
    agent = cls.__new__(cls)
    agent._saved_arguments = policy, spaces, settings
    common = {"policy": policy, "env": env}
    saved = select_keywords(cls.__init__, **attributes | settings)
    agent.__init__(**saved | (select_keywords(cls.__init__, **common) or common) | keywords)
    for name in attributes.keys() - keywords.keys():
        if _is_user_attribute(agent, name):
            setattr(agent, name, attributes[name])
    return agent


def _validate_names(keyword: str, names: Iterable[str] | None, valid: Iterable[str]) -> set[str]:
    selected = {names} if isinstance(names, str) else set(names or ())
    check_keys(selected, valid, f"name in {keyword}")
    return selected


def _select_class(requested: type | None, name: str) -> type:
    if name not in AGENTS:
        raise ValueError(f"it holds an unknown agent, {name!r:.40}")
    saved = get_agent_class(name)
    if requested is not None and not issubclass(requested, saved):
        raise ValueError(f"it holds a {name}, not a {requested.__name__}: use {name}.load")
    return requested or saved


def _merge_settings(tree: Any, overrides: dict[str, Any]) -> dict[str, Any]:
    if missing := [f"{k}= (it was {v})" for k, v in tree["code"].items() if k not in overrides]:
        raise ValueError(f"a file holds no code, so pass these to load again: {', '.join(missing)}")
    saved = {
        name: (deserialize_baseline if name == "baseline" else serialization.deserialize_setting)(x)
        for name, x in tree["settings"].items()
        if name not in overrides or name == "hyperparameters"
    }
    # A few bytes of JSON must not request networks larger than the parameters in the file.
    layers = (saved.get("policy_kwargs") or {}).get("net_arch") or []
    for widths in layers.values() if isinstance(layers, dict) else [layers]:
        requested = sum(math.prod(pair) for pair in pairwise([1, *widths]))
        if requested > max(sum(x.numel() for x in tree["state"]["networks"].values()), 10**7):
            raise ValueError("its net_arch is larger than the weights that it holds")
    if isinstance(changes := overrides.get("hyperparameters"), Mapping):
        overrides = overrides | {"hyperparameters": {**saved.get("hyperparameters", {}), **changes}}
    return saved | overrides
