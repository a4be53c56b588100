"""Expand a study into runs: one for each environment, agent and seed."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium as gym
import numpy as np

from klr_rl.agents.config.hyperparameters import PolicyHyperparameters
from klr_rl.agents.config.registry import AGENTS, get_default_agent
from klr_rl.agents.config.settings import RISK_SETTINGS
from klr_rl.envs.factory import LOG_ENV_ID, flatten_mapping, make_env
from klr_rl.experiments.peers.fixed_policy import FixedPeer
from klr_rl.experiments.peers.peer import (
    PEERS,
    Peer,
    find_incompatibility,
    format_algorithm,
    is_peer_name,
)
from klr_rl.experiments.plan.runs import Condition, Run, SweepCondition, Training
from klr_rl.experiments.plan.study import (
    DEFAULT_STEPS,
    MAX_RUNS,
    RECIPE_KEYS,
    AgentEntry,
    EnvEntry,
    Study,
)
from klr_rl.experiments.recipes import Recipe, get_setting_names
from klr_rl.experiments.storage.fingerprints import (
    hash_agent_code,
    hash_env,
    hash_file,
    hash_modules,
)
from klr_rl.utils.adapters import get_time_limit
from klr_rl.utils.user_code import is_import_name
from klr_rl.utils.validation import check_keys, validate_integer

_AGENT_NAMES = {name.lower(): name for name in AGENTS}  # Studies ignore case.


@dataclass
class Plan:
    runs: list[Run] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


def build_plan(study: Study, only: Sequence[str] = ()) -> Plan:
    """The study's runs. `only` keeps those of the named algorithms."""
    only = _validate_names(only, (*_AGENT_NAMES, *PEERS), "agent")
    plan = Plan()
    for entry in study.envs:
        _add_runs(plan, study, entry, only)
    if not plan.runs:
        raise ValueError(" ".join(["There is nothing to run.", *plan.notices]))
    for name, count in Counter(run.name for run in plan.runs).items():
        if count > 1:
            raise ValueError(f"two runs are called {name}: give each entry a name of its own")
    return plan


def expand_sweep(sweep: dict[str, Any], fixed: dict[str, Any]) -> list[dict[str, Any]]:
    """One change at a time, on top of `fixed`. The swept keyword comes first in each."""
    points = [{key: value} for key, values in flatten_mapping(sweep) for value in values]
    return [point | dict(flatten_mapping(fixed)) | point for point in points]


def check_settings(recipe: Recipe, label: str) -> None:
    """Reject an invalid setting now, and not as a failed run an hour into the study."""
    # A table may be a schedule, which only building the agent turns into a setting.
    settings = {k: v for k, v in recipe.settings.items() if not isinstance(v, dict)}
    try:
        settings |= recipe.import_settings()
        recipe.create_callbacks()
        AGENTS[str(recipe.agent)].settings_class.from_keywords(**settings)
    except ValueError as error:
        raise ValueError(f"{label}: {error}") from None


def _normalize_name(name: str) -> str:
    return name if is_import_name(name) else name.lower()


def _validate_names(names: Iterable[str], valid: Sequence[str], kind: str) -> list[str]:
    """The distinct `names`, each of which is in `valid` or is a fixed policy's `module:name`."""
    names = list(dict.fromkeys(map(_normalize_name, names)))
    check_keys((name for name in names if not is_import_name(name)), valid, kind)
    return names


def _add_runs(plan: Plan, study: Study, entry: EnvEntry, only: Sequence[str]) -> None:
    if entry.env == LOG_ENV_ID:
        raise ValueError("a study tests its agents in an environment, so it cannot take a log")
    conditions = tuple(_iterate_conditions(study, entry))
    budget = entry if entry.steps or entry.seconds else study
    steps = budget.steps or (None if budget.seconds else DEFAULT_STEPS)
    schedule = (steps, budget.seconds, study.clock, study.curve_points, study.curve_episodes)
    with make_env(entry.env, **entry.env_kwargs) as env:
        env_hash, peer_kwargs = hash_env(env, entry.env), _get_peer_env_kwargs(study, entry, env)
        agents = list(_select_agents(study, entry, env, only, plan.notices))
    for algorithm, agent in agents:
        if len(plan.runs) + math.prod(map(len, agent.grid.values())) * study.seeds > MAX_RUNS:
            raise ValueError(f"the study has more than the limit of {MAX_RUNS:,} runs")
        for name, settings in _expand_grid(algorithm, agent):
            learner: Recipe | Peer
            if is_import_name(algorithm):
                learner = FixedPeer(algorithm, entry.env, peer_kwargs, settings)
                learner.check_settings()
            elif algorithm in PEERS:
                learner = Peer.from_zoo(algorithm, entry.env, peer_kwargs, **settings)
                learner = learner.fitted_to(steps) if steps else learner
            else:
                learner = _build_recipe(_AGENT_NAMES[algorithm], entry, settings)
                check_settings(learner, f"{name} on {entry.label}")
            code = env_hash + hash_agent_code(is_peer_name(algorithm), is_timed=not steps)
            code += hash_modules([algorithm, settings, entry.env_kwargs.get("wrappers")])
            if isinstance(baseline := settings.get("baseline"), str) and not is_import_name(
                baseline
            ):
                code += hash_file(baseline)
            for seed in range(study.first_seed, study.first_seed + study.seeds):
                training = Training(learner, seed, *schedule, code)
                plan.runs.append(Run(entry.label, name, training, conditions))


def _iterate_conditions(study: Study, entry: EnvEntry) -> Iterator[Condition]:
    yield Condition(study.test_episodes, study.max_steps)
    for change in expand_sweep(entry.sweep, entry.sweep_kwargs):
        with make_env(entry.env, **entry.env_kwargs | change) as env:  # Rejects a misspelt keyword.
            code = hash_env(env, entry.env)
        yield SweepCondition(study.test_episodes, study.max_steps, change, code)


def _get_peer_env_kwargs(study: Study, entry: EnvEntry, env: gym.Env) -> dict[str, Any]:
    """Our agents' horizon becomes the peers' time limit, so that returns are comparable."""
    limit = get_time_limit(env) or math.inf
    lengths = {
        min(limit, math.inf if horizon is None else validate_integer("horizon", horizon))
        for agent in (*study.agents, *entry.agents)
        if not agent.is_peer
        for horizon in agent.grid.get("horizon", [agent.settings.get("horizon")])
    }
    length = min(lengths, default=limit)
    if length == limit:
        return entry.env_kwargs
    is_limit_swept = "max_episode_steps" in entry.sweep | entry.sweep_kwargs
    if (len(lengths) > 1 or is_limit_swept) and (study.max_steps or math.inf) > length:
        raise ValueError(
            f"test episodes on {entry.label} would differ in length between agents: "
            f"give them all one horizon, or set max_steps to {length} or less"
        )
    return entry.env_kwargs | {"max_episode_steps": length}


def _select_agents(
    study: Study, entry: EnvEntry, env: gym.Env, only: Sequence[str], notices: list[str]
) -> Iterator[tuple[str, AgentEntry]]:
    """The requested agents that can run. Each of the others adds to `notices`."""
    agents = _list_agents(study, entry, env, only)
    unlisted = [(algorithm, None) for algorithm in only if algorithm not in dict(agents)]
    for algorithm, agent in [*unlisted, *(pair for pair in agents if not only or pair[0] in only)]:
        reason = _find_obstacle(algorithm, agent, env)
        if agent and not reason:
            yield algorithm, agent
        else:
            notices.append(f"{format_algorithm(algorithm)} is left out of {entry.label}: {reason}.")


def _list_agents(
    study: Study, entry: EnvEntry, env: gym.Env, only: Sequence[str]
) -> list[tuple[str, AgentEntry]]:
    """Ours first, then the peers. "auto" is the default, and any of ours that `only` adds."""
    entries = [*study.agents, *entry.agents]
    entries += [AgentEntry()] if all(agent.is_peer for agent in entries) else []
    listed = _validate_names((a.agent for a in entries), ("auto", *_AGENT_NAMES, *PEERS), "agent")
    actions, default = env.action_space, get_default_agent(env.action_space).lower()
    if not only and isinstance(actions, gym.spaces.MultiDiscrete | gym.spaces.MultiBinary):
        only = [name.lower() for name in AGENTS if isinstance(actions, AGENTS[name].action_spaces)]
    extras = [name for name in _AGENT_NAMES if name in only and name not in (default, *listed)]
    agents, has_memory = [], any("Lstm" in str(a.settings.get("policy")) for a in entries)
    for agent in entries:
        is_auto = agent.agent.lower() == "auto"
        default = get_default_agent(actions, agent.settings.get("policy")).lower()
        agents.append((default if is_auto else _normalize_name(agent.agent), agent))
        for name in extras if is_auto else ():
            label = agent.name and f"{agent.name} {name.upper()}"
            agents.append((name, replace(agent, name=label)))
    defaults = [name for name in PEERS if has_memory or name != "recurrentppo"]
    suitable = [name for name in defaults if not find_incompatibility(name, env)] or defaults
    against = _validate_names(suitable if study.against is None else study.against, PEERS, "peer")
    agents += [(name, AgentEntry()) for name in against if name not in listed]
    return sorted(agents, key=lambda pair: is_peer_name(pair[0]))


def _find_obstacle(algorithm: str, agent: AgentEntry | None, env: gym.Env) -> str | None:
    """Why `algorithm` cannot run with the entry `agent`, or None if it can."""
    if is_peer_name(algorithm):
        if reason := find_incompatibility(algorithm, env):
            return reason
    elif not isinstance(env.action_space, AGENTS[_AGENT_NAMES[algorithm]].action_spaces):
        return f"it cannot handle {type(env.action_space).__name__} actions"
    elif algorithm == "klq" and (reason := _find_joint_limit(agent, env.action_space)):
        return reason
    if agent is None:
        return "it is not among the study's agents"
    default = get_default_agent(env.action_space, agent.settings.get("policy")).lower()
    if is_peer_name(algorithm) or algorithm in (agent.agent.lower(), default):
        return None
    # An "auto" entry may have settings that only the default agent accepts.
    accepted = {*get_setting_names(_AGENT_NAMES[algorithm]), *RECIPE_KEYS}
    unknown = [key for key in agent.settings | agent.grid if key not in accepted]
    return f"it has no setting {unknown[0]}" if unknown else None


def _find_joint_limit(agent: AgentEntry | None, space: Any) -> str | None:
    overrides = agent.settings.get("hyperparameters", {}) if agent else {}
    limit = overrides.get("max_joint_actions", PolicyHyperparameters().max_joint_actions)
    sizes = np.ravel(getattr(space, "nvec", np.full(space.shape, 2))).tolist()
    is_large = len(sizes) > 1 and math.prod(sizes) > limit
    return f"it cannot handle more than {limit:,} combinations of actions" if is_large else None


def _expand_grid(algorithm: str, agent: AgentEntry) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each combination's label and settings."""
    for values in itertools.product(*agent.grid.values()):
        point = dict(zip(agent.grid, values, strict=True))
        weights = {k: agent.settings[k] for k in RISK_SETTINGS if k in agent.settings}
        labeled = point if agent.name else weights | point
        parts = [f"{k}={v:g}" if isinstance(v, float) else f"{k}={v}" for k, v in labeled.items()]
        yield " ".join([agent.name or format_algorithm(algorithm), *parts]), agent.settings | point


def _build_recipe(agent: str, entry: EnvEntry, settings: dict[str, Any]) -> Recipe:
    keywords = {key: settings[key] for key in RECIPE_KEYS if key in settings}
    keywords["settings"] = {key: value for key, value in settings.items() if key not in keywords}
    return Recipe(env=entry.env, env_kwargs=entry.env_kwargs, agent=agent, **keywords)
