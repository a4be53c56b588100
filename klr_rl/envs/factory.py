"""Build an environment, and its wrappers, from an id and plain data."""

__lazy_modules__ = ["klr_rl.envs.tasks.tabular", "klr_rl.exact.io.csv_reader"]

import inspect
from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from klr_rl.envs.tasks.tabular import with_exploring_starts
from klr_rl.envs.wrappers.history import ObserveHistory
from klr_rl.envs.wrappers.noise import ActionNoise, ActionSlip, FlagCatastrophe, RareShock
from klr_rl.envs.wrappers.parameters import ResampleParameters, ShiftParameters
from klr_rl.exact.io.csv_reader import has_table_header
from klr_rl.utils.user_code import (
    add_working_directory_to_path,
    import_object,
    is_import_name,
    list_import_names,
    parse_entry,
)
from klr_rl.utils.validation import check_keys, suggest_name

# Innermost first: parameters are resampled around their shifted values.
WRAPPERS: dict[str, Callable[..., gym.Env]] = {
    wrapper.__name__: wrapper
    for wrapper in (
        ShiftParameters,
        ResampleParameters,
        ActionNoise,
        ActionSlip,
        RareShock,
        FlagCatastrophe,
        ObserveHistory,
    )
}
LOG_ENV_ID = "klr_rl/Log-v0"


def make_env(id: str, /, exploring_starts: bool = False, **kwargs: Any) -> gym.Env:
    """`gym.make`, with wrappers as keywords, and one ValueError for any invalid argument.

    `id` may be `module:name`, for an id that the module registers, or its class or function. The
    module may be in the working directory. `wrappers` lists the user's own, innermost first, each
    as `"module:name"` or `{"module:name": keywords}`.
    A built-in wrapper's name takes its arguments, as `ActionNoise={"std": 0.2}` or, dotted, as
    `**{"ActionNoise.std": 0.2}`. `exploring_starts` needs an environment with a table.
    """
    entries = kwargs.pop("wrappers") if list_import_names(kwargs.get("wrappers")) else []
    user_wrappers = list(
        map(parse_entry, entries if isinstance(entries, list | tuple) else [entries])
    )
    kwargs, wrappers = _split_off_wrappers(kwargs)
    if ":" in id:
        add_working_directory_to_path()
    try:
        env = gym.make(_find_spec(id), **kwargs)
        _check_numeric_arguments(env, kwargs)
        if exploring_starts:
            env = with_exploring_starts(env)
        for name, wrapper in WRAPPERS.items():
            if name in wrappers:
                env = wrapper(env, **wrappers[name])
        for name, arguments in user_wrappers:
            env = import_object(name)(env, **arguments)
            if not isinstance(env, gym.Env):
                raise TypeError(f"the wrapper {name} returned {env!r:.60}")
    except (gym.error.Error, ImportError, TypeError, KeyError, AssertionError) as error:
        reason = _describe_error(id, error)
        raise ValueError(f"cannot make the environment {id!r}: {reason}") from error
    return env


def resolve_source(source: str | Path) -> tuple[str, dict[str, Any]]:
    """The id and keywords of `make_env` for a command's argument: an id or a model's file."""
    path, suffix = Path(source), Path(source).suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods"):
        raise ValueError(f"{path}: save the sheet as CSV first")
    if suffix == ".pomdp":
        return "klr_rl/POMDP-v0", {"model": str(path.resolve())}
    if not path.is_file() and suffix not in (".csv", ".tsv", ".txt"):
        return str(source), {}
    if suffix in (".csv", ".tsv") or has_table_header(path):  # Excel also saves tables as .txt.
        return "klr_rl/Tabular-v0", {"mdp": str(path.resolve())}
    return "klr_rl/HazardGrid-v0", {"map": str(path.resolve())}


def flatten_mapping(mapping: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of nested mappings, under keys such as "ActionNoise.std"."""
    for key, value in mapping.items():
        if isinstance(value, Mapping) and value:
            yield from flatten_mapping(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _find_spec(id: str) -> Any:
    """For `module:name`, the module's class or function, unless the user has registered `name`."""
    if not is_import_name(id):
        return id
    module, _, name = id.partition(":")
    target = getattr(import_module(module), name, None)
    entry_points = [str(spec.entry_point) for spec in gym.registry.values() if spec.name == name]
    is_registered = any(not x.startswith(("gymnasium.", "klr_rl.")) for x in entry_points)
    return EnvSpec(name, entry_point=id) if callable(target) and not is_registered else id


def _split_off_wrappers(kwargs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, dict]]:
    env_kwargs: dict[str, Any] = {}
    wrappers: dict[str, dict] = {}
    for key, value in kwargs.items():
        name, _, argument = key.partition(".")
        if name in WRAPPERS or argument:
            check_keys([name], WRAPPERS, "wrapper")
            arguments = {argument: value} if argument else value
            if not isinstance(arguments, Mapping):
                raise ValueError(f"{name} takes named arguments, such as {name}.NAME={value}")
            wrappers.setdefault(name, {}).update(flatten_mapping(arguments))
        else:
            env_kwargs[key] = value
    return env_kwargs, wrappers


def _check_numeric_arguments(env: gym.Env, kwargs: dict[str, Any]) -> None:
    """A mistyped number arrives as text, and would fail only in the middle of a step."""
    for name, parameter in inspect.signature(type(env.unwrapped).__init__).parameters.items():
        if parameter.annotation in (int, float) and isinstance(kwargs.get(name), str):
            raise ValueError(f"{name} must be a number, not {kwargs[name]!r}")


def _describe_error(id: str, error: Exception) -> str:
    if isinstance(error, gym.error.UnregisteredEnv):
        hint = suggest_name(id.rpartition(":")[2], gym.registry)
        if "did you mean" not in hint:
            hint = "; for your own, write module:Id or module:Class"
        return f"no such id{hint}"
    # Gymnasium appends every keyword's value, which can run to pages.
    return str(error).partition(" was raised from the environment creator")[0]
