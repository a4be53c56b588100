"""RL Zoo's tuned settings for the peers, from zoo.toml."""

import tomllib
from importlib.resources import files
from typing import Any

import gymnasium as gym


def find_zoo_settings(algorithm: str, env: gym.Env) -> tuple[dict[str, Any], str]:
    """The Zoo's settings for `env`, in any version, or else SB3's defaults, and their source."""
    table = tomllib.loads(files(__package__).joinpath("zoo.toml").read_text(encoding="utf-8"))
    source = f"RL Zoo {table['version']}"
    entries = {key: entry for entry in table.get(algorithm, ()) for key in entry["ids"]}
    for env_id in _list_env_ids(env):
        for key, entry in entries.items():
            if _strip_version(key) == _strip_version(env_id):
                omitted = f", without {', '.join(entry['omitted'])}" if "omitted" in entry else ""
                return entry["settings"], f"{source}, {key}{omitted}"
    if algorithm not in table:
        return {}, "sb3-contrib defaults"
    return {}, f"SB3 defaults ({source} has no entry)"


def _list_env_ids(env: gym.Env) -> list[str]:
    """Ids that describe `env`, closest first: LunarLander(continuous=True) has its own."""
    env_spec = env.unwrapped.spec
    if env_spec is None:
        return []
    variants = [
        spec
        for spec in gym.registry.values()
        if spec.entry_point == env_spec.entry_point
        and spec.kwargs
        and all(repr(env_spec.kwargs.get(key)) == repr(value) for key, value in spec.kwargs.items())
    ]
    variants.sort(key=lambda spec: -len(spec.kwargs))
    return [spec.id for spec in (*variants, env_spec)]


def _strip_version(env_id: str) -> str:
    return env_id.rpartition("-v")[0] or env_id
