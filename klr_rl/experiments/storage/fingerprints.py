"""Digests that tell whether a stored run's inputs and code are unchanged."""

import ast
import dataclasses
import hashlib
import json
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.machinery import all_suffixes
from importlib.metadata import distribution, packages_distributions, version
from importlib.util import find_spec, resolve_name
from inspect import ismodule
from pathlib import Path
from typing import Any

import gymnasium as gym

from klr_rl.utils.adapters import iterate_wrappers
from klr_rl.utils.user_code import add_working_directory_to_path, list_import_names

_PACKAGE = Path(__file__).parents[2]
# The sources in klr_rl that can change a stored result.
_SHARED_SOURCES = ("risk.py", "objective.py", "utils/adapters.py")
_AGENT_SOURCES = (*_SHARED_SOURCES, "agents/**/*.py", "experiments/recipes.py")
_ENV_SOURCES = (*_SHARED_SOURCES, "datasets/*.py", "envs/**/*.py", "exact/**/*.py")
_BUDGET_SOURCES = ("experiments/jobs/budget.py",)
_STDLIB = Path(ast.__file__).parent
_get_distributions = cache(packages_distributions)


def compute_digest(value: Any) -> str:
    """A short name for plain data. The order of keys does not matter, and 1 equals 1.0."""
    text = json.dumps(value, default=_to_json_data)
    canonical = json.dumps(json.loads(text, parse_int=float), sort_keys=True)
    return hashlib.sha256(canonical.encode()).hexdigest()[:16]


def hash_env_code(env: gym.Env, env_id: str = "") -> str:
    """Changes with the user's modules behind `env` and with its table, but not with klr_rl.

    An `env_id` of the form `module:Id` adds the module that registers the environment.
    """
    sources, _ = _trace_imports(env, env_id)
    return compute_digest([sorted(sources), getattr(env.unwrapped, "fingerprint", None)])


def hash_env(env: gym.Env, env_id: str = "") -> str:
    """`hash_env_code`, and the libraries that `env` imports, klr_rl included."""
    libraries = _trace_imports(env, env_id)[1] - {"gymnasium"}  # `hash_agent_code` has its version.
    return hash_env_code(env, env_id) + "".join(map(_hash_library, sorted(libraries)))


@cache
def hash_agent_code(is_peer: bool, is_timed: bool = False) -> str:
    """Changes with the libraries and, for our agents only, with their source."""
    libraries = [version(name) for name in ("gymnasium", "stable-baselines3", "torch")]
    patterns = _BUDGET_SOURCES if is_timed or not is_peer else ()
    return compute_digest([libraries, _read_sources(*patterns, *() if is_peer else _AGENT_SOURCES)])


def hash_file(path: str) -> str:
    with Path(path).open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def hash_modules(value: Any, with_libraries: bool = True) -> str:
    """Changes with the code behind each `module:name` in `value`. Empty if there is none."""
    if not (names := [name.partition(":")[0] for name in list_import_names(value)]):
        return ""
    add_working_directory_to_path()
    sources, libraries = _trace_modules(names, {name.partition(".")[0] for name in names})
    versions = list(map(_hash_library, sorted(libraries))) if with_libraries else []
    return compute_digest([sorted(sources), versions])


def _trace_imports(env: gym.Env, env_id: str) -> tuple[list[str], set[str]]:
    """`_trace_modules` of the modules that `env` depends on."""
    layers = [*iterate_wrappers(env), env.unwrapped]
    pending = [cls.__module__ for layer in layers for cls in type(layer).__mro__]
    entry_point = getattr(env.unwrapped.spec, "entry_point", None) or ""
    pending += [getattr(entry_point, "__module__", None) or str(entry_point).partition(":")[0]]
    pending += [env_id.rpartition(":")[0]]
    env_packages = {name.partition(".")[0] for name in pending}
    # Attributes reveal a wrapper's callback, and a module that was imported by a computed name.
    for value in (value for layer in layers for value in vars(layer).values()):
        name = value.__name__ if ismodule(value) else getattr(value, "__module__", None)
        if isinstance(name, str) and not any(map(_is_installed, _find_files(name))):
            pending.append(name)
    return _trace_modules(pending, env_packages)


def _trace_modules(pending: list[str], user_packages: set[str]) -> tuple[list[str], set[str]]:
    """The sources of the user's modules that `pending` import, and the libraries they import."""
    sources: dict[Path, str] = {}
    libraries, visited = set(), {""}
    while pending:
        if (name := pending.pop()) in visited:
            continue
        visited.add(name)
        package = name.partition(".")[0]
        pending.append(name.rpartition(".")[0])  # An import also executes the parent packages.
        for path in _find_files(name):
            is_library = _is_installed(path) and package not in user_packages
            if is_library or package in ("klr_rl", "gymnasium", "stable_baselines3"):
                libraries.add(package)
            elif not path.is_relative_to(_STDLIB) or _is_installed(path):
                sources[path] = _normalize_source(path)
                pending += _list_imports(name, path)
    return list(sources.values()), libraries


def _is_installed(path: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def _find_files(name: str) -> list[Path]:
    """The file of module `name`, if any. Unlike `find_spec(name)`, this imports no parent."""
    package, *parts = name.split(".")
    candidates = [Path(getattr(sys.modules.get(name), "__file__", None) or "")]
    with suppress(ImportError, ValueError):  # `__main__` may have no spec.
        if spec := find_spec(package):
            stems = [Path(root, *parts) for root in spec.submodule_search_locations or ()]
            endings = ["/__init__.py", *all_suffixes()]
            candidates += [] if parts else [Path(spec.origin or "")]
            candidates += [Path(f"{stem}{ending}") for stem in stems for ending in endings]
    return [path for path in candidates if path.is_file()][:1]


def _list_imports(name: str, path: Path) -> Iterator[str]:
    """Every module that the file may import, inside functions too."""
    package = name if path.stem == "__init__" else name.rpartition(".")[0]
    if name != package:  # A package's attributes depend on what else the process has imported.
        values = getattr(sys.modules.get(name), "__dict__", {}).values()
        yield from (value.__name__ for value in values if ismodule(value))
    for node in ast.walk(_parse_source(path) or ast.Pass()):
        with suppress(ImportError):  # A relative import outside a package.
            match node:
                case ast.Import(names=aliases):
                    yield from (alias.name for alias in aliases)
                case ast.ImportFrom(module=module, names=aliases, level=level):
                    parent = resolve_name("." * level + (module or ""), package)
                    yield from (f"{parent}.{alias.name}" for alias in aliases)
                case ast.Call(func=function, args=[ast.Constant(value=str(target)), *_]):
                    if ast.unparse(function).endswith(("import_module", "__import__")):
                        yield resolve_name(target, package)


@cache
def _hash_library(package: str) -> str:
    if package == "klr_rl":
        return compute_digest(_read_sources(*_ENV_SOURCES))
    installed = map(distribution, sorted(_get_distributions().get(package, ())))
    # RECORD has each file's hash, which detects a reinstallation under the same version.
    records = [(item.version, item.read_text("RECORD") or "") for item in installed]
    return compute_digest(
        [(number, sorted(re.findall(r"\.py,(\S+)", text))) for number, text in records]
    )


def _read_sources(*patterns: str) -> list[str]:
    return [
        _normalize_source(path) for pattern in patterns for path in sorted(_PACKAGE.glob(pattern))
    ]


def _parse_source(path: Path) -> ast.Module | None:
    """None for an extension module, or for invalid source."""
    with suppress(SyntaxError, ValueError):
        return ast.parse(path.read_bytes())
    return None


def _normalize_source(path: Path) -> str:
    """The code without its layout, comments and docstrings, which cannot change a result."""
    if (tree := _parse_source(path)) is None:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = ""
    return ast.unparse(tree)


def _to_json_data(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value.tolist() if hasattr(value, "tolist") else str(value)
