"""`klr record`: write a log of what a policy does."""

__lazy_modules__ = [
    "klr_rl.cli.output",
    "klr_rl.cli.saved_agent",
    "klr_rl.datasets.files",
    "klr_rl.experiments.peers.fixed_policy",
    "klr_rl.experiments.recipes",
    "klr_rl.experiments.recording",
    "klr_rl.utils.file_io",
    "klr_rl.utils.user_code",
]

import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tyro.conf import Positional

from klr_rl.cli.options import EnvOptions, Option, Switch
from klr_rl.cli.output import print_json
from klr_rl.cli.parsing import UsageError
from klr_rl.cli.saved_agent import adapt_recipe, find_run_recipe, load_saved_agent
from klr_rl.datasets.files import check_log_suffix
from klr_rl.experiments.peers.fixed_policy import FixedPeer
from klr_rl.experiments.recipes import Recipe
from klr_rl.experiments.recording import RandomPolicy, record_dataset
from klr_rl.utils.file_io import check_replaceable
from klr_rl.utils.user_code import is_import_name


@dataclass(kw_only=True)
class Args(EnvOptions):
    """Play a policy, and write its transitions as a log that `klr train` learns from."""

    policy: Positional[str]
    """A saved agent, a directory of `klr train`, a fixed policy as module:name, or "random"."""
    env: Positional[Option[str]] = None
    """An environment id, module:Id or a recipe. By default, the recipe saved with the agent."""
    out: Path
    """The log's file: .csv or .parquet."""
    steps: int = 100_000
    """The number of rows."""
    seed: int = 0
    """That of the first episode, and of the policy."""
    deterministic: Switch = False
    """Take the most likely action. A log with no variety shows nothing better to do."""


def run_command(args: Args) -> None:
    check_log_suffix(args.out)
    check_replaceable(args.out)
    with redirect_stdout(sys.stderr):  # An environment may print, and --json must stay readable.
        policy, recipe = _load_policy(args)
        make = partial(recipe.make_env, **args.env_kwargs)
        options: Any = {"seed": args.seed, "deterministic": args.deterministic}
        dataset = record_dataset(policy, make, args.steps, **options)
    dataset.save(args.out)
    episodes, mean = len(dataset.first_rows), float(dataset.episode_returns.mean())
    if args.json:
        print_json({"out": args.out, "steps": len(dataset), "episodes": episodes, "mean": mean})
    else:
        print(f"Wrote {args.out}: {dataset}, with a mean return of {mean:.5g}")


def _load_policy(args: Args) -> tuple[Any, Recipe]:
    source = Path(args.policy)
    is_saved = source.exists() or not (args.policy == "random" or is_import_name(args.policy))
    recipe = Recipe.find(args.env) if args.env else find_run_recipe(source) if is_saved else None
    if recipe is None:
        raise UsageError(f"name the environment to play {args.policy} in")
    if is_saved:
        recipe = adapt_recipe(recipe, source)
        agent = load_saved_agent(source, recipe, recipe.make_env(**args.env_kwargs))
        agent.set_random_seed(args.seed)
        return agent, recipe
    if args.policy == "random":
        return RandomPolicy(recipe.make_env(**args.env_kwargs), args.seed), recipe
    peer = FixedPeer(args.policy, recipe.env, recipe.env_kwargs | args.env_kwargs)
    peer.check_settings()
    return peer.build(seed=args.seed), recipe
