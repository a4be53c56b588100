"""`klr compare`: run a study, print its summary and write its report."""

__lazy_modules__ = [
    "klr_rl.cli.output",
    "klr_rl.experiments.jobs.executors",
    "klr_rl.experiments.plan.study",
    "klr_rl.experiments.recipes",
    "klr_rl.experiments.reporting.comparison",
    "klr_rl.experiments.reporting.tables",
    "klr_rl.experiments.studies.results",
]

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from tyro.conf import Positional

from klr_rl.agents.config.settings import RISK_SETTINGS
from klr_rl.cli.options import (
    Floats,
    Integers,
    Keywords,
    Names,
    Option,
    StudyOptions,
    Weights,
    split_values,
)
from klr_rl.cli.output import format_tensorboard_command, print_json, print_table, print_to_stderr
from klr_rl.cli.parsing import UsageError
from klr_rl.experiments.jobs.executors import open_executor
from klr_rl.experiments.plan.study import AgentEntry, Study
from klr_rl.experiments.recipes import adapt_settings
from klr_rl.experiments.reporting.comparison import run_comparison
from klr_rl.experiments.reporting.tables import build_robustness_tables, build_summary_table
from klr_rl.experiments.studies.results import Results

_GRID_KEYS = ("gamma", "horizon", "lambda_p", "lambda_s", "radius", "cvar", "lambda_mm")
_STUDY_KEYS = ("against", "seeds", "first_seed", "clock", "episodes", "max_steps", "alpha")


@dataclass(kw_only=True)
class Args(StudyOptions):
    """Compare our agents with Stable-Baselines3's SAC, PPO and DQN, and write a report.

    Run it again with the same --out to resume: only what is missing is run.
    Several values for a weight make one agent each.
    """

    source: Positional[str]
    """An environment id, module:Id, a recipe or a study (.toml). Flags replace a file's values."""
    out: Path
    """The directory for the report, the logs and the trained agents."""
    against: Option[Names] = None
    """Peers: sac, ppo, dqn, recurrentppo, or a policy as module:name. Default: SB3's that suit."""
    agent: Names = ()
    """Our agents, such as KLQ. By default, what suits the actions."""
    lambda_s: Floats = ()
    """Transition weights: below 0 averse, above 0 seeking. Add 0 to see what caution costs."""
    radius: Floats = ()
    """Radii of the KL ball, in place of --lambda-s."""
    cvar: Floats = ()
    """Fractions of worst returns whose mean to maximize, in place of --lambda-s."""
    lambda_p: Weights = ()
    """Policy weights."""
    lambda_mm: Weights = ()
    """MM steps; inf turns refreshing off."""
    gamma: Floats = ()
    """Discounts for our agents."""
    horizon: Integers = ()
    """The number of decisions for our agents, which also becomes the peers' time limit."""
    seeds: Option[int] = None
    """Training runs for each agent (default: 5)."""
    first_seed: Option[int] = None
    """The first of those seeds (default: 100)."""
    steps: Option[int] = None
    """Each run's budget in steps (default: 50000)."""
    seconds: Option[float] = None
    """Each run's budget in seconds, in place of --steps."""
    clock: Option[Literal["wall", "cpu"]] = None
    """What seconds measure (default: wall). On a busy machine, choose cpu."""
    max_steps: Option[int] = None
    """Cap on a test episode's length (default: the environment's limit, or else 1000)."""
    sweep: Keywords = field(default_factory=dict)
    """Also test on changed dynamics, such as ShiftParameters.l=1,1.25,1.5."""
    only: Names = ()
    """Run and report these algorithms only, such as: sac ppo."""


def run_command(args: Args) -> int:
    """Exits with 1 if any run failed. The report is written all the same."""
    study = _build_study(args)
    with open_executor(args.workers, args.scheduler) as executor:
        results = run_comparison(study, args.out, executor, args.only, print_to_stderr)
    if args.json:
        print_json(vars(results))
    else:
        _print_summary(results, args.out)
    return int(any(row["error"] for row in results.runs))


def _build_study(args: Args) -> Study:
    study = Study.find(args.source)
    changes = args.get_given(*_STUDY_KEYS, "entropic_weight")
    if len(args.cvar) == 1:
        changes.setdefault("alpha", args.cvar[0])
    has_budget = args.steps is not None or args.seconds is not None
    budget: dict[str, Any] = {"steps": args.steps, "seconds": args.seconds} if has_budget else {}

    def add_default_agent(agents: tuple[AgentEntry, ...]) -> tuple[AgentEntry, ...]:
        """An explicit entry for the default agent, so that the flags apply to it."""
        return (*agents, AgentEntry()) if all(a.is_peer for a in study.agents + agents) else agents

    envs = tuple(
        replace(
            entry,
            env_kwargs=entry.env_kwargs | args.env_kwargs,
            sweep=entry.sweep | split_values(args.sweep),
            agents=_apply_options(add_default_agent(entry.agents), args),
            steps=None if has_budget else entry.steps,
            seconds=None if has_budget else entry.seconds,
        )
        for entry in study.envs
    )
    return replace(study, envs=envs, agents=_apply_options(study.agents, args), **changes, **budget)


def _apply_options(agents: tuple[AgentEntry, ...], args: Args) -> tuple[AgentEntry, ...]:
    """The flags apply to our agents, and leave the peers alone."""
    grid = {key: list(getattr(args, key)) for key in _GRID_KEYS if getattr(args, key)}
    if grid.keys() & args.set.keys():
        raise UsageError("give each setting once: by its own flag, or in --set")
    # These exclude each other, so each makes agents of its own.
    risks = [key for key in RISK_SETTINGS if key in grid]
    grids = [{k: v for k, v in grid.items() if k == key or k not in risks} for key in risks] or [
        grid
    ]
    changed = [
        replace(
            agent,
            agent=name,
            settings=adapt_settings(agent.settings, agent.agent.upper(), name.upper()) | args.set,
            grid={k: v for k, v in agent.grid.items() if k not in args.set} | flags,
        )
        for agent in agents
        if not agent.is_peer
        for name in args.agent or (agent.agent,)
        for flags in grids
    ]
    return (*changed, *(agent for agent in agents if agent.is_peer))


def _print_summary(results: Results, out: Path) -> None:
    for env in results.envs:
        print_table(*build_summary_table(results, env, is_brief=True), title=f"\n{env}")
        for parameter, table in build_robustness_tables(results, env).items():
            print_table(*table, title=f"\n{env}, tested with {parameter} changed")
        for row in results.agents:
            if row["env"] == env and row["peer"]:
                print(f"{row['agent']}: {row['source']}")
    print("\nInterquartile means over seeds. Brackets are 95% bootstrap intervals.")
    for notice in results.notices:
        print(f"Note: {notice}")
    print(f"Report: {out / 'report.html'}")
    print(f"Curves: {format_tensorboard_command(out / 'tensorboard')}")
