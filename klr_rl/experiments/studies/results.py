"""Turn a study's stored runs into tables. Every output shows these same numbers."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any, get_args

import numpy as np

from klr_rl.envs.factory import make_env
from klr_rl.exact.mdp.model import TabularMDP
from klr_rl.exact.solvers.tails.frontier import compute_frontier
from klr_rl.experiments.evaluation import DEFAULT_MAX_STEPS, Episodes
from klr_rl.experiments.jobs.job import WEIGHTS
from klr_rl.experiments.metrics import Metric, Tail
from klr_rl.experiments.peers.peer import BUDGET_SLACK, Peer, format_algorithm
from klr_rl.experiments.plan.expansion import Plan
from klr_rl.experiments.plan.runs import Run
from klr_rl.experiments.plan.study import Study
from klr_rl.experiments.recipes import Recipe
from klr_rl.experiments.studies import statistics as stats
from klr_rl.experiments.studies.store import Store
from klr_rl.utils.adapters import get_time_limit

Row = dict[str, Any]
Cell = dict[str, stats.Scores]  # One agent's scores on one environment, by metric.
_QUANTILES = np.unique(np.r_[np.geomspace(0.001, 0.1, 41), np.linspace(0.1, 1, 46)].round(5))
_COMPARED_METRICS = ("mean", "cvar")


@dataclass
class Results:
    """Tables are lists of rows. `x_low` and `x_high` bound the 95% interval of `x`, or are NaN.

    Of the `runs` behind a row, `failed` have a substituted score and `untrained` made no update.
    """

    study: dict[str, Any]
    notices: list[str]
    summary: list[Row] = field(default_factory=list)
    aggregate: list[Row] = field(default_factory=list)
    improvement: list[Row] = field(default_factory=list)
    robustness: list[Row] = field(default_factory=list)
    curves: list[Row] = field(default_factory=list)
    distributions: list[Row] = field(default_factory=list)
    frontier: list[Row] = field(default_factory=list)
    runs: list[Row] = field(default_factory=list)
    agents: list[Row] = field(default_factory=list)
    machines: list[Row] = field(default_factory=list)

    @property
    def envs(self) -> list[str]:
        return list(dict.fromkeys(row["env"] for row in self.summary))

    def get_tables(self) -> dict[str, list[Row]]:
        return {name: rows for name, rows in vars(self).items() if name not in ("study", "notices")}


def group_by(items: list[Any], key: Callable[[Any], Any]) -> dict[Any, list[Any]]:
    """Items by key, in the order of first appearance."""
    groups: dict[Any, list[Any]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def collect_results(study: Study, plan: Plan, store: Store, errors: dict[str, str]) -> Results:
    results = Results(asdict(study) | {"episodes": study.test_episodes}, list(plan.notices))
    cells: dict[str, dict[str, Cell]] = {}
    for env, runs in group_by(plan.runs, lambda run: run.env).items():
        agents = group_by(runs, lambda run: run.agent)
        records = {a: [store.read_record(run) or {} for run in agents[a]] for a in agents}
        for index, condition in enumerate(runs[0].conditions):
            tests = {a: [store.read_episodes(run, condition) for run in agents[a]] for a in agents}
            scored = _score_runs(tests, study.tail)
            cells.setdefault(env, scored)
            for agent, cell in scored.items():
                row = {"env": env, "agent": agent, "runs": len(tests[agent])}
                row["failed"] = tests[agent].count(None)
                row["untrained"] = sum(record.get("updates") == 0 for record in records[agent])
                row |= _estimate_columns(cell, condition.episodes)
                row |= _qualify_scores(row, [row])
                for parameter, value in list(condition.changes.items())[:1]:
                    results.robustness.append({"parameter": parameter, "value": value} | row)
                if index == 0:
                    _add_agent(results, row, agents[agent], tests[agent], store, study, errors)
        results.frontier += [{"env": env} | point for point in _solve_frontier(study, runs)]
    peers = {row["agent"] for row in results.agents if row["peer"]}
    results.aggregate = list(_aggregate_envs(cells))
    results.improvement = list(_compare_with_peers(cells, peers))
    for row in results.aggregate + results.improvement:
        names = {row["agent"], row.get("against")}
        envs = [env for env in cells if names - {None} <= cells[env].keys()]
        envs = [row["env"]] if row.get("env") in envs else envs
        inputs = [r for r in results.summary if r["env"] in envs and r["agent"] in names]
        row |= _qualify_scores(row, inputs)
    if study.test_episodes * study.alpha < 1:
        results.notices.append(
            f"episodes={study.test_episodes} is too few for alpha={study.alpha:g}: "
            "the CVaR shown is each run's worst return."
        )
    return results


def _solve_frontier(study: Study, runs: list[Run]) -> list[Row]:
    """Of the test episodes, if the environment has a table that is small enough."""
    learner = runs[0].training.learner
    horizon = learner.settings.get("horizon") if isinstance(learner, Recipe) else None
    with make_env(learner.env, **learner.env_kwargs) as env:
        try:
            model = TabularMDP.from_env(env)
        except ValueError:
            return []
        limits = [x for x in (study.max_steps, horizon, get_time_limit(env)) if x]
    points = compute_frontier(model, int(min(limits, default=DEFAULT_MAX_STEPS)), study.alpha)
    return [{"cvar": tail, "mean": mean} for tail, mean in points]


def _qualify_scores(row: Row, inputs: list[Row]) -> Row:
    """The run counts behind `row`. Its interval needs two finished runs in each of `inputs`."""
    counts = {key: sum(item[key] for item in inputs) for key in ("runs", "failed", "untrained")}
    has_interval = all(item["runs"] - item["failed"] > 1 for item in inputs)
    bounds = [key for key in row if key.endswith(("_low", "_high")) and not has_interval]
    return counts | dict.fromkeys(bounds, math.nan)


def _score_runs(tests: dict[str, list[Episodes | None]], tail: Tail) -> dict[str, Cell]:
    """A failed run scores as the worst run on this environment, so failing never pays.

    An agent with no finished run has no score.
    """
    cells: dict[str, Cell] = {agent: {} for agent in tests}
    metrics: dict[str, Any] = {m: partial(tail.compute_metric, m) for m in get_args(Metric)}
    for name, metric in (metrics | {"catastrophes": stats.compute_mean}).items():
        column = "catastrophes" if name == "catastrophes" else "returns"
        scores: dict[str, list[Any]] = {
            agent: [e and stats.bootstrap_episodes(getattr(e, column), metric) for e in runs]
            for agent, runs in tests.items()
        }
        observed = [score for runs in scores.values() for score in runs if score is not None]
        select_worst = np.max if name == "catastrophes" else np.min
        for agent, runs in scores.items():
            has_score = any(score is not None for score in runs)
            worst = (
                select_worst(observed, axis=0)
                if has_score
                else np.full(1 + stats.REPLICATES, np.nan)
            )
            cells[agent][name] = np.column_stack([worst if s is None else s for s in runs])
    return cells


def _to_columns(name: str, interval: stats.Interval) -> Row:
    return dict(zip((name, f"{name}_low", f"{name}_high"), interval, strict=True))


def _estimate_columns(cell: Cell, episode_count: int) -> Row:
    row: Row = {}
    for name, scores in cell.items():
        # The IQM would trim away the one seed that crashes.
        statistic = stats.compute_mean if name == "catastrophes" else stats.compute_iqm
        row |= _to_columns(name, stats.estimate_interval([scores], statistic))
    # The bootstrap of a rate of 0 or 1 has no width, so use the exact binomial bound.
    bound = ((1 - stats.CONFIDENCE) / 2) ** (1 / episode_count)
    edges = {0: {"catastrophes_high": 1 - bound}, 1: {"catastrophes_low": bound}}
    row |= edges.get(row["catastrophes"], {})
    return row


def _add_agent(
    results: Results,
    row: Row,
    runs: list[Run],
    tests: list[Episodes | None],
    store: Store,
    study: Study,
    errors: dict[str, str],
) -> None:
    """Everything about one agent on one environment, as trained."""
    names = {"env": row["env"], "agent": row["agent"]}
    records = [store.read_record(run) for run in runs]
    for run, record, episodes in zip(runs, records, tests, strict=True):
        last = record["curve"][-1] if record and record["curve"] else {}
        results.runs.append(
            names
            | {"seed": run.training.seed, "steps": last.get("steps")}
            | {"seconds": last.get(study.clock), "error": errors.get(run.key)}
            | {"updates": record.get("updates") if record else None}
            | {name: (record or {}).get(name) for name in WEIGHTS}
            | (study.tail.summarise(episodes) if episodes else {})
            | {"folder": store.get_run_directory(run).relative_to(store.directory).as_posix()}
        )
        if record and record["machine"] not in results.machines:
            results.machines.append(record["machine"])
    rows = results.runs[-len(runs) :]
    keys = "std", "steps", "seconds", *WEIGHTS
    extras = {key: _reduce_column(rows, key, np.mean) for key in keys}
    results.summary.append(row | extras | {"worst": _reduce_column(rows, "worst", np.min)})
    results.agents.append(names | _describe_agent(runs[0]))
    finished = [record for record in records if record]
    results.curves += [names | point for point in _average_curves(finished, study.clock)]
    if returns := [episodes.returns for episodes in tests if episodes]:
        pooled = np.concatenate(returns)
        fractions = _QUANTILES[len(pooled) * _QUANTILES >= 1]  # Smaller ones were not observed.
        levels = np.quantile(pooled, fractions, method="inverted_cdf")
        points = zip(fractions.tolist(), levels.tolist(), strict=True)
        results.distributions += [names | {"share": q, "return": x} for q, x in points]
    counts = Counter(_iterate_notices(runs[0], rows, finished))
    label = f"{row['agent']} on {row['env']}"
    results.notices += [f"{label}, {n} of {len(runs)} runs: {text}" for text, n in counts.items()]


def _reduce_column(rows: list[Row], key: str, reduce: Callable[[list[float]], Any]) -> float:
    values = [row[key] for row in rows if row.get(key) is not None]
    return float(reduce(values)) if values else math.nan


def _describe_agent(run: Run) -> Row:
    learner = run.training.learner
    if isinstance(learner, Peer):
        row = {
            "algorithm": format_algorithm(learner.algorithm),
            "peer": True,
            "source": learner.source,
        }
    else:
        changed = f"; changed: {', '.join(learner.settings)}" if learner.settings else ""
        row = {"algorithm": learner.agent, "peer": False, "source": f"klr-rl defaults{changed}"}
    return row | {"settings": learner.settings}


def _iterate_notices(run: Run, rows: list[Row], records: list[dict[str, Any]]) -> Iterator[str]:
    budget = run.training.steps or math.inf
    for row in rows:
        if row["error"]:
            has_score = any("mean" in other for other in rows)
            effect = "scored as the worst run on this environment" if has_score else "has no score"
            yield f"failed, and {effect}. {row['error']}"
        if (row["steps"] or 0) > BUDGET_SLACK * budget:
            yield f"took {row['steps']:,} steps for a budget of {budget:,}, to finish a rollout."
        if row.get("capped"):
            yield "some test episodes were cut off by the cap on their length."
    for record in records:
        yield from record["warnings"]


def _average_curves(records: list[dict[str, Any]], clock: str) -> Iterator[Row]:
    for points in zip(*(record["curve"] for record in records), strict=True):
        means = stats.repeat_scores(np.array([point["mean"] for point in points]))
        position = {"steps": _reduce_column(list(points), "steps", np.mean)}
        position["seconds"] = _reduce_column(list(points), clock, np.mean)
        yield position | _to_columns("mean", stats.estimate_interval([means]))


def _aggregate_envs(cells: dict[str, dict[str, Cell]]) -> Iterator[Row]:
    """Over all environments, with each one's runs scaled from 0, the worst, to 1, the best."""
    agents = [a for a in next(iter(cells.values())) if all(a in env for env in cells.values())]
    for agent in agents if len(cells) > 1 else ():
        row = {"agent": agent, "envs": len(cells)}
        for name in _COMPARED_METRICS:
            strata = [_normalize_scores(env, agent, name) for env in cells.values()]
            row |= _to_columns(name, stats.estimate_interval(strata))
        yield row


def _normalize_scores(env: dict[str, Cell], agent: str, name: str) -> stats.Scores:
    """Each replicate has its own ends, so noise that all agents share cancels out."""
    pooled = np.hstack([cell[name] for cell in env.values()])
    worst = np.fmin.reduce(pooled, axis=1, keepdims=True)  # Ignores agents with no score.
    span = np.fmax.reduce(pooled, axis=1, keepdims=True) - worst
    return (env[agent][name] - worst) / np.where(span > 0, span, 1.0)


def _compare_with_peers(cells: dict[str, dict[str, Cell]], peers: set[str]) -> Iterator[Row]:
    """Each of ours against each peer: on each environment, then on all that they share."""
    agents = dict.fromkeys(agent for env in cells.values() for agent in env)
    for agent, peer in itertools.product(agents, agents):
        shared = [name for name, env in cells.items() if agent in env and peer in env]
        if agent in peers or peer not in peers:
            continue
        for scope in [[name] for name in shared] + [shared] * (len(shared) > 1):
            row = {"env": scope[0] if len(scope) == 1 else "(all)", "agent": agent, "against": peer}
            for name in _COMPARED_METRICS:
                pairs = [(cells[env][agent][name], cells[env][peer][name]) for env in scope]
                probability = stats.estimate_improvement(pairs)
                if probability.low == probability.high:  # Few runs cannot establish it exactly.
                    probability = stats.Interval(probability.value, math.nan, math.nan)
                row |= _to_columns(name, probability)
            yield row
