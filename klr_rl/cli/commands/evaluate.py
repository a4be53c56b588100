"""`klr evaluate`: measure a saved agent's returns and their tail."""

__lazy_modules__ = [
    "klr_rl.agents.config.schedules",
    "klr_rl.cli.output",
    "klr_rl.cli.saved_agent",
    "klr_rl.envs.factory",
    "klr_rl.experiments.evaluation",
    "klr_rl.experiments.metrics",
    "klr_rl.experiments.plan.expansion",
    "klr_rl.experiments.recipes",
    "klr_rl.experiments.reporting.animation",
    "klr_rl.experiments.storage.directories",
    "klr_rl.experiments.training.record",
]

import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from tyro.conf import Positional

from klr_rl.agents.config.schedules import evaluate_setting
from klr_rl.cli.options import Keywords, Option, ScoringOptions, Switch, split_values
from klr_rl.cli.output import print_json, print_table
from klr_rl.cli.parsing import UsageError
from klr_rl.cli.saved_agent import adapt_recipe, find_agent_file, find_run_recipe, load_saved_agent
from klr_rl.envs.factory import LOG_ENV_ID
from klr_rl.experiments.evaluation import play
from klr_rl.experiments.metrics import Tail
from klr_rl.experiments.plan.expansion import expand_sweep
from klr_rl.experiments.recipes import Recipe
from klr_rl.experiments.reporting.animation import save_gif
from klr_rl.experiments.storage.directories import RECIPE
from klr_rl.experiments.training.record import check_problem

_MIN_TAIL_EPISODES = 10


@dataclass(kw_only=True)
class Args(ScoringOptions):
    """Measure a saved agent: mean, standard deviation, CVaR, entropic risk and worst case."""

    agent: Positional[Path]
    """A saved agent, or the directory that `klr train` wrote."""
    env: Positional[Option[str]] = None
    """An environment id, module:Id, a recipe or a log. By default, the agent's own recipe."""
    entropic_weight: Option[float] = None
    """The weight of the entropic risk of returns (default: the agent's lambda_s, or else -0.1)."""
    max_steps: Option[int] = None
    """Cap on an episode's length (default: the horizon, the time limit, or else 1000)."""
    seed: int = 10**9
    """The first episode's seed. The default is `klr compare`'s, which training never sees."""
    stochastic: Switch = False
    """Sample the policy's actions, and do not take the most likely one."""
    sweep: Keywords = field(default_factory=dict)
    """Also test on changed dynamics, such as ShiftParameters.l=1,1.25,1.5."""
    gif: Option[Path] = None
    """Record the first episode into this file."""


def run_command(args: Args) -> None:
    recipe = adapt_recipe(_find_recipe(args), args.agent)
    make = partial(recipe.make_env, **args.env_kwargs)
    if recipe.env == LOG_ENV_ID:
        _evaluate_log(args, recipe, make().unwrapped)
        return
    changes = [{}, *expand_sweep(split_values(args.sweep), {})]
    for change in changes:
        make(**change).close()
    agent = load_saved_agent(args.agent, recipe, make())
    agent.set_random_seed(args.seed)
    tail = args.get_tail(evaluate_setting(agent.settings, "lambda_s", 0.0), agent.settings.cvar)
    episodes = tail.get_episode_count(args.episodes)
    options: dict[str, Any] = {"seed": args.seed, "deterministic": not args.stochastic}
    if args.gif:
        save_gif(agent, make, args.gif, **options)
    options["max_steps"] = args.max_steps
    rows = [tail.summarise(play(agent, partial(make, **c), episodes, **options)) for c in changes]
    _warn_of_bias(rows, episodes * tail.alpha)
    if args.json:
        sweep = [{"change": c} | row for c, row in zip(changes[1:], rows[1:], strict=True)]
        about = {"env": recipe.env, "episodes": episodes, "alpha": tail.alpha}
        print_json(about | {"entropic_weight": tail.weight} | rows[0] | {"sweep": sweep})
    else:
        _print_rows(f"{recipe.env}, {episodes:,} episodes", changes, rows, tail)


def _evaluate_log(args: Args, recipe: Recipe, env: Any) -> None:
    """An agent's own log has episodes that training left out."""
    if args.sweep or args.gif or args.stochastic or args.episodes:
        raise UsageError("--sweep, --gif, --stochastic and --episodes need an environment")
    agent = load_saved_agent(args.agent, recipe, None if args.env else env)
    if not hasattr(agent, "evaluate_log"):
        raise ValueError("only KLQ and KLAC can be evaluated on a log")
    metrics = agent.evaluate_log(env.dataset)
    if args.json:
        print_json({"env": recipe.env, "steps": len(env.dataset)} | metrics)
        return
    labels = {"value": "Mean discounted return", "risk": "Its nested risk, at lambda_s"}
    rows = [
        [label, *(metrics[key + x] for x in ("", "_low", "_high"))] for key, label in labels.items()
    ]
    print_table(
        ["From the episodes' starts", "Estimate", "95% from", "to"], rows, repr(env.dataset)
    )
    print(f"\nHeld-out loss: {metrics['held_out_loss']:.5g}")
    print(f"KL from the baseline: {metrics['kl']:.3g}")


def _find_recipe(args: Args) -> Recipe:
    """That of the environment to test on."""
    path = find_agent_file(args.agent)
    recipe = Recipe.find(args.env) if args.env else find_run_recipe(args.agent)
    if recipe is None:
        raise UsageError(f"name the environment: no {RECIPE} lies beside {path}")
    if args.env is None and not args.env_kwargs:
        check_problem(path.parent, recipe, "name the environment to evaluate on")
    else:
        with suppress(OSError, ValueError):  # An override needs no valid stored problem.
            stored = Recipe.find(path.parent / RECIPE)
            is_trusted = args.agent.is_dir() or stored == recipe or not stored.imports_code
            if is_trusted and (stored.env, stored.env_kwargs) == (recipe.env, recipe.env_kwargs):
                check_problem(path.parent, stored, remedy=None)
    return recipe


def _warn_of_bias(rows: list[dict[str, float]], tail_count: float) -> None:
    if tail_count < _MIN_TAIL_EPISODES:
        warnings.warn(f"the tail has only {tail_count:g} episodes: raise --episodes", stacklevel=1)
    if capped := max(row["capped"] for row in rows):
        warnings.warn(f"--max-steps cut off up to {capped:.1%} of the episodes", stacklevel=1)


def _print_rows(title: str, changes: list[dict], rows: list[dict[str, float]], tail: Tail) -> None:
    columns = {"Mean": "mean", "Std": "std", f"{100 * tail.alpha:g}% CVaR": "cvar"}
    columns |= {f"Entropic at {tail.weight:g}": "entropic", "Worst": "worst", "Length": "length"}
    if rows[0]["catastrophes"] >= 0:  # NaN if the environment flags none.
        columns["Catastrophe rate"] = "catastrophes"
    labels = [" ".join(f"{k}={v}" for k, v in c.items()) or "unchanged" for c in changes]
    cells = [[name, *map(r.get, columns.values())] for name, r in zip(labels, rows, strict=True)]
    print_table(["Dynamics", *columns], cells, title)
