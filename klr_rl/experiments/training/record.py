"""Record the problem that a run trains on, and report what has changed since."""

import json
import os
import tomllib
import warnings
from pathlib import Path
from typing import Any

from klr_rl.envs.factory import flatten_mapping
from klr_rl.experiments.recipes import Recipe
from klr_rl.experiments.storage.directories import RECIPE, RECORD
from klr_rl.experiments.storage.fingerprints import (
    compute_digest,
    hash_env_code,
    hash_file,
    hash_modules,
)
from klr_rl.utils.adapters import get_time_limit
from klr_rl.utils.file_io import write_atomically
from klr_rl.utils.user_code import is_import_name, list_import_names, list_strings

_EDITABLE_KEYS = {"steps", "eval_every", "eval_episodes", "callbacks", "settings.device"}
_TABLE = "the transition table"


def write_record(directory: Path, recipe: Recipe, shared_logs: Path | None) -> None:
    record = {
        "recipe": recipe.to_toml(),
        "working_directory": str(Path.cwd()),
        "inputs": _fingerprint_inputs(recipe),
        "shared_logs": shared_logs and str(shared_logs.resolve()),
    }
    write_atomically(directory / RECORD, json.dumps(record, indent=1).encode())


def read_record(directory: Path) -> dict[str, Any]:
    """Empty for a run of release 0.1.0, which wrote no record."""
    path = directory / RECORD
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None


def check_problem(directory: Path, recipe: Recipe, remedy: str | None) -> None:
    """Warn of each change since the run started.

    Given a `remedy` to suggest, raise ValueError for an edited recipe or table. Changed code only
    warns, so that a run can resume after a bug fix or an upgrade.
    """
    if not (record := read_record(directory)):
        return
    # Parsed again, so that a key which a later release adds has its default on both sides.
    old, new = map(_flatten_recipe, (Recipe.from_mapping(tomllib.loads(record["recipe"])), recipe))
    changes = [
        f"{key} in {RECIPE} (from {old.get(key)!r} to {new.get(key)!r})"
        for key in sorted((old.keys() | new.keys()) - _EDITABLE_KEYS)
        if compute_digest(old.get(key)) != compute_digest(new.get(key))
    ]
    is_edited = bool(changes)
    if not is_edited:
        inputs = _fingerprint_inputs(recipe)
        changes = [name for name, value in record["inputs"].items() if inputs.get(name) != value]
        is_edited = _TABLE in changes and any(name.startswith("the file ") for name in changes)
        if changes and record["working_directory"] != str(Path.cwd()):
            changes.append(f"the working directory (from {record['working_directory']})")
    message = f"changed since the run in {directory} started: {', '.join(changes)}"
    if is_edited and remedy:
        raise ValueError(f"{message}. Revert the change, or {remedy}")
    if changes:
        warnings.warn(message, stacklevel=2)


def _flatten_recipe(recipe: Recipe) -> dict[str, Any]:
    return dict(flatten_mapping(tomllib.loads(recipe.to_toml())))


def _fingerprint_inputs(recipe: Recipe) -> dict[str, Any]:
    """A digest of each input that the recipe only refers to, under its name in messages."""
    with recipe.make_env() as env:
        core: Any = env.unwrapped
        table = getattr(core, "fingerprint", None) or getattr(core, "P", None)
        inputs = {
            _TABLE: compute_digest(str(table)) if isinstance(table, str | dict) else None,
            "the time limit": get_time_limit(env),
        }
        if module := recipe.env.rpartition(":")[0]:
            inputs[f"the module {module} or its imports"] = hash_env_code(env, recipe.env)
        for path in list_strings(core.spec.kwargs):
            if file_hash := _hash_if_file(path):
                inputs[f"the file {path}"] = file_hash
    for name in list_import_names([recipe.env_kwargs.get("wrappers"), recipe.get_code_settings()]):
        inputs[f"the module of {name} or its imports"] = hash_modules(name, with_libraries=False)
    if isinstance(baseline := recipe.settings.get("baseline"), str) and not is_import_name(
        baseline
    ):
        name = f"the baseline {baseline} (a saved agent keeps its own copy)"
        inputs[name] = _hash_if_file(baseline)
    return inputs


def _hash_if_file(path: str) -> str | None:
    # Before Python 3.14, Path.is_file raises for a long string, such as an inline map.
    return hash_file(path) if os.path.isfile(path) else None  # noqa: PTH113
