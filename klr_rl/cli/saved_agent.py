"""Find and load the saved agent that a command names."""

__lazy_modules__ = [
    "klr_rl.agents.checkpoint.archive",
    "klr_rl.agents.checkpoint.persistence",
    "klr_rl.experiments.recipes",
    "klr_rl.experiments.storage.directories",
]

from pathlib import Path
from typing import Any

from klr_rl.agents.checkpoint.archive import read_archive
from klr_rl.agents.checkpoint.persistence import load, translate_errors
from klr_rl.cli.parsing import UsageError
from klr_rl.experiments.recipes import Recipe
from klr_rl.experiments.storage.directories import AGENT, RECIPE


def find_agent_file(source: Path) -> Path:
    path = source / AGENT if source.is_dir() else source
    if not (path.exists() or Path(f"{path}.zip").exists()):
        raise FileNotFoundError(f"there is no saved agent at {path}")
    return path


def find_run_recipe(source: Path) -> Recipe | None:
    """The recipe of a run's directory, or the one beside an agent's file if it imports no code."""
    path = find_agent_file(source).parent / RECIPE
    if not path.exists():
        return None
    recipe = Recipe.find(path)
    if recipe.imports_code and not source.is_dir():
        raise UsageError(
            f"{path} names code to import, and was not passed: if you trust it, add it to the "
            "command after the agent's file"
        )
    return recipe


def adapt_recipe(recipe: Recipe, source: Path) -> Recipe:
    """With the saved agent's `cvar`, so that its environments observe the return if they must."""
    tree = read_archive(path := find_agent_file(source), "agent")
    with translate_errors(path):
        return recipe.with_settings(cvar=tree["settings"].get("cvar"))


def load_saved_agent(source: Path, recipe: Recipe | None, env: Any = None) -> Any:
    """With the code that `recipe` names, or else that which the recipe of a directory names."""
    settings = recipe.import_settings() if recipe else {}
    if source.is_dir() and not settings and (source / RECIPE).exists():
        try:
            stored = Recipe.find(source / RECIPE)
        except ValueError:  # An environment that is named needs no valid stored recipe.
            stored = None
        settings = stored.import_settings() if stored else {}
    return load(find_agent_file(source), env, **settings)
