"""`klr tune`: search for settings, and write them as a recipe."""

__lazy_modules__ = [
    "klr_rl.cli.output",
    "klr_rl.experiments.jobs.executors",
    "klr_rl.experiments.jobs.pool",
    "klr_rl.experiments.recipes",
    "klr_rl.experiments.studies.tuning",
    "klr_rl.utils.file_io",
]

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from tyro.conf import Positional

from klr_rl.cli.options import Keywords, StudyOptions, split_values
from klr_rl.cli.output import print_json, print_table, print_to_stderr
from klr_rl.cli.recipe_options import RecipeOptions
from klr_rl.experiments.jobs.executors import open_executor
from klr_rl.experiments.jobs.pool import count_usable_cores
from klr_rl.experiments.recipes import Recipe
from klr_rl.experiments.studies.tuning import Search, Trial, tune_recipe
from klr_rl.utils.file_io import write_atomically

_CONCLUSIONS = {
    "tuned": "The best trial beat the untuned agent on fresh seeds.",
    "untuned": "No trial was confirmed as better on fresh seeds, so the untuned settings are kept.",
}


@dataclass(kw_only=True)
class Args(StudyOptions, RecipeOptions):
    """Search an agent's settings with Optuna, and write a recipe for `klr train`.

    The recipe is the best trial if that beats the untuned agent on fresh seeds.
    Settings that you give stay fixed. For the CVaR and the entropic risk, lambda_s is searched too.
    """

    source: Positional[str]
    """An environment id, module:Id, or a recipe (.toml) to start from."""
    out: Path
    """The recipe to write, as NAME.toml. A stopped search leaves its best trial there."""
    objective: Literal["mean", "cvar", "entropic"] = "mean"
    """What to maximize."""
    trials: int = 20
    """Settings to try. The first trial is the untuned agent."""
    seeds: int = 2
    """Runs for each trial."""
    search: Keywords = field(default_factory=dict)
    """Values to try in place of the default space, such as tau=0.005,0.02 batch_size=64,256."""


def run_command(args: Args) -> None:
    if args.out.suffix.lower() != ".toml":
        raise ValueError(f"--out names a recipe, and must end in .toml: {args.out}")
    if os.path.lexists(args.out):
        raise FileExistsError(f"{args.out} exists already: remove it, or choose another --out")

    written: bytes | None = None

    def write_recipe(recipe: Recipe, comment: str) -> None:
        nonlocal written
        if written is None and not os.path.lexists(args.out):
            args.out.parent.mkdir(parents=True, exist_ok=True)
            args.out.touch(exist_ok=False)  # Only one of two concurrent searches succeeds.
        elif os.path.lexists(args.out) and (
            args.out.is_symlink() or args.out.read_bytes() != written
        ):
            raise FileExistsError(
                f"{args.out} was written by another program during the search, and is unchanged. "
                f"The settings to write were {recipe.settings}"
            )
        written = f"# {comment}\n{recipe.to_toml()}".encode()
        write_atomically(args.out, written)

    def record_trial(trial: Trial, best: Trial) -> None:
        print_to_stderr(_describe_trial(trial, args.objective))
        write_recipe(best.recipe, "The best trial of an unfinished search.")

    recipe, search = args.find_recipe(args.source, args.set), _build_search(args)
    with open_executor(args.workers, args.scheduler) as executor:
        result = tune_recipe(recipe, search, executor, record_trial)
    for trial in result.fresh_trials:
        print_to_stderr(f"On fresh seeds: {_describe_trial(trial, args.objective)}")
    winner = "untuned" if result.recipe == result.trials[0].recipe else "tuned"
    conclusion = _CONCLUSIONS[winner]
    write_recipe(result.recipe, conclusion)
    fresh = {"tuned": result.fresh_trials[0].score, "untuned": result.fresh_trials[-1].score}
    if args.json:
        trials = [
            {"settings": t.recipe.settings, "score": t.score, "error": t.error}
            | {"untrained": t.untrained}
            for t in result.trials
        ]
        about: dict[str, Any] = {"recipe": args.out, "objective": args.objective}
        about |= {"settings": result.recipe.settings, "winner": winner}
        print_json(about | {"fresh_seeds": fresh, "trials": trials})
    else:
        print_table(["Agent", args.objective], fresh.items(), "On seeds that the search never saw")
        print(conclusion)
        print(f"Wrote {args.out}, with {result.recipe.settings or 'the defaults'}")


def _describe_trial(trial: Trial, objective: str) -> str:
    result = f"FAILED: {trial.error}" if trial.error else f"{objective} {trial.score:.5g}"
    note = f" (UNTRAINED: {trial.untrained} runs made no update)" if trial.untrained else ""
    return f"{result} with {trial.recipe.settings or 'the defaults'}{note}"


def _build_search(args: Args) -> Search:
    # Enough trials to fill the workers, but few enough that the search still learns as it goes.
    parallel_trials = -(-(args.workers or count_usable_cores()) // max(args.seeds, 1))
    return Search(
        objective=args.objective,
        tail=args.get_tail(args.lambda_s, args.cvar),
        trials=args.trials,
        seeds=args.seeds,
        episodes=args.episodes,
        batch_size=max(min(parallel_trials, args.trials // 4), 1),
        choices=split_values(args.search),
    )
