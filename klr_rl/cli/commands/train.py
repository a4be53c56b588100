"""`klr train`: train an agent in a directory from which it can resume."""

__lazy_modules__ = [
    "klr_rl.cli.output",
    "klr_rl.experiments.storage.directories",
    "klr_rl.experiments.training.run",
]

import shlex
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path

from tyro.conf import Positional

from klr_rl.cli.options import Option
from klr_rl.cli.output import format_tensorboard_command, open_progress_bar, print_json
from klr_rl.cli.parsing import UsageError
from klr_rl.cli.recipe_options import TrainingOptions
from klr_rl.experiments.storage.directories import AGENT, BEST, check_directory_unused
from klr_rl.experiments.training.run import TrainingResult, TrainingRun

_RECIPE_KEYS = ("n_envs", "policy", "normalize", "eval_every", "eval_episodes")


@dataclass(kw_only=True)
class Args(TrainingOptions):
    """Train an agent, and write its settings, logs, checkpoint, and its last and best versions.

    Ctrl-C and SIGTERM save a checkpoint first. After any interruption, --resume continues.
    """

    source: Positional[Option[str]] = None
    """An id, module:Id for your own, a recipe (.toml), a grid map, a table, a POMDP or a log."""
    out: Option[Path] = None
    """The run's directory (default: a new one under runs/)."""
    resume: Option[Path] = None
    """Continue the run in this directory. --steps may raise its total."""
    normalize: Option[bool] = None
    """Normalize observations with VecNormalize."""
    eval_every: Option[int] = None
    """Steps between the evaluations that choose the best agent (default: 10000)."""
    eval_episodes: Option[int] = None
    """Episodes in each of them (default: 50, and up to 1000 where episodes are short)."""
    checkpoint_seconds: Option[float] = None
    """Seconds between checkpoints (default: 10, or more if saving takes over 5% of the time)."""


def run_command(args: Args) -> int:
    if not (args.checkpoint_seconds or 0) >= 0:
        raise UsageError(f"--checkpoint-seconds must be at least 0, not {args.checkpoint_seconds}")
    with redirect_stdout(sys.stderr):  # An environment may print, and --json must stay readable.
        training = _resume_run(args, args.resume) if args.resume else _start_run(args)
        label = f"{training.recipe.agent} on {training.recipe.env}"
        with open_progress_bar(label, training.recipe.steps) as on_progress:
            result = training.train(args.checkpoint_seconds, on_progress)
    if args.json:
        about: dict[str, object] = {"env": training.recipe.env, "agent": training.recipe.agent}
        about |= {"steps": result.agent.num_timesteps, "folder": result.directory}
        metrics = {k: getattr(result, k) for k in ("score", "best_score", "mean_return", "seconds")}
        print_json(about | metrics | {"stopped_by": result.stopped_by and result.stopped_by.name})
    else:
        _print_result(label, result)
    return 128 + result.stopped_by if result.stopped_by else 0


def _start_run(args: Args) -> TrainingRun:
    if args.source is None:
        raise UsageError("name an environment or a recipe, or give --resume DIR")
    recipe = args.find_recipe(args.source, args.get_settings(), *_RECIPE_KEYS)
    if args.out:
        check_directory_unused(args.out)
    recipe.make_env().close()  # A wrong id need not wait for torch.
    return TrainingRun.start(recipe, args.out)


def _resume_run(args: Args, directory: Path) -> TrainingRun:
    if replace(args, resume=None, steps=None, json=False, checkpoint_seconds=None) != Args():
        raise UsageError(
            "a resumed run keeps its directory and its settings: --resume takes only --steps, "
            "--checkpoint-seconds and --json"
        )
    return TrainingRun.resume(directory, args.steps)


def _print_result(label: str, result: TrainingResult) -> None:
    steps, directory = result.agent.num_timesteps, result.directory
    if result.stopped_by:
        print(f"Stopped and saved at step {steps:,}.")
        print(f"Continue with: klr train --resume {shlex.quote(str(directory))}")
        return
    print(f"{label}: reached step {steps:,} in {result.seconds:.1f} s.")
    mean = "estimated value" if getattr(result.agent, "dataset", None) else "mean return"
    last = f"objective {result.score:.5g}, {mean} {result.mean_return:.5g}"
    print(f"Last:   {directory / AGENT}  {last}")
    print(f"Best:   {directory / BEST}   objective {result.best_score:.5g}")
    print(f"Curves: {format_tensorboard_command(result.agent.logger.dir)}")
