"""Checks that an environment's transition table describes its `step`."""

import copy
import math
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from klr_rl.utils.adapters import iterate_wrappers

# These override `step` but pass every transition through. Named, so that SB3 need not be imported.
_TRANSPARENT_WRAPPERS = {
    "gymnasium.wrappers.common.OrderEnforcing",
    "gymnasium.wrappers.common.PassiveEnvChecker",
    "gymnasium.wrappers.common.RecordEpisodeStatistics",
    "gymnasium.wrappers.common.TimeLimit",
    "gymnasium.wrappers.rendering.HumanRendering",
    "gymnasium.wrappers.rendering.RecordVideo",
    "gymnasium.wrappers.rendering.RenderCollection",
    "klr_rl.envs.wrappers.noise.FlagCatastrophe",
    "stable_baselines3.common.monitor.Monitor",
    "gymnasium.core.Wrapper",
}
_PROBE_STEPS = 500
_WORKAROUND = "To solve the table regardless, pass TabularMDP.from_table(env.unwrapped.P)"


def check_env_table(env: Any) -> None:
    """Raise unless `env` has a transition table that its `step` follows."""
    if not isinstance(env, gym.Env):
        raise TypeError(
            f"expected a TabularMDP or one Gymnasium environment, not {type(env).__name__}"
        )
    unwrapped: Any = env.unwrapped
    name = env.spec.id if env.spec else type(unwrapped).__name__
    if not (has_tabular_model(unwrapped) or hasattr(unwrapped, "P")):
        raise ValueError(f"{name} has no transition table (env.unwrapped.P) to solve exactly")
    for reason in _find_table_mismatches(env):
        raise ValueError(f"the table of {name} does not describe it: {reason}. {_WORKAROUND}")


def has_tabular_model(env: gym.Env) -> bool:
    """Whether `env` steps by its `mdp`. Its `P` would have S×A entries, and no labels."""
    return _list_step_owners(env)[0] == "klr_rl.envs.tasks.tabular.TabularEnv"


def _list_step_owners(env: gym.Env) -> list[str]:
    """The classes that define `step`, in method resolution order."""
    return [f"{c.__module__}.{c.__name__}" for c in type(env).__mro__ if "step" in vars(c)]


def list_transforming_wrappers(env: gym.Env) -> list[str]:
    """The names of the wrappers that may change what a step does."""
    owners = ((type(w).__name__, _list_step_owners(w)[0]) for w in iterate_wrappers(env))
    return [name for name, owner in owners if owner not in _TRANSPARENT_WRAPPERS]


def _find_table_mismatches(env: gym.Env) -> Iterator[str]:
    for name in list_transforming_wrappers(env):
        if name != "ObserveReturn":  # It only adds what a policy for CVaR needs.
            yield f"{name} may change its rewards, actions or observations"
    unwrapped = env.unwrapped
    if getattr(unwrapped, "fickle_passenger", False):
        yield "the fickle passenger changes destination outside the table"
    owner, *inherited = _list_step_owners(unwrapped)
    known = ("gymnasium.envs.", "klr_rl.")
    if not owner.startswith(known):
        if any(parent.startswith(known) for parent in inherited):
            yield f"{type(unwrapped).__name__} overrides the step that follows the table"
        yield from _find_unlisted_steps(unwrapped)


def _find_unlisted_steps(unwrapped: Any) -> Iterator[str]:
    """Step a copy of a custom environment. Finds unlisted outcomes, not wrong probabilities."""
    try:
        env_copy = copy.deepcopy(unwrapped, {id(unwrapped.P): unwrapped.P})
    except TypeError:  # It holds a window or a socket, and the original must not be stepped.
        return
    env_copy.render_mode = None
    rng = np.random.default_rng(0)
    state, _ = env_copy.reset(seed=0)
    for _ in range(_PROBE_STEPS):
        try:
            row = unwrapped.P[state]
        except (KeyError, IndexError, TypeError):
            yield f"the observation {state!r} is not one of its states"
            return
        actions = [a for a in (row if isinstance(row, dict) else range(len(row))) if row[a]]
        action = actions[rng.integers(len(actions))]
        target, reward, terminated, truncated, _ = env_copy.step(action)
        if not any(
            p > 0 and (s, end) == (target, terminated) and math.isclose(r, reward, rel_tol=1e-6)
            for p, s, r, end in row[action]
        ):
            yield (
                f"action {action} in state {state} gave state {target}, reward {reward} and "
                f"terminated={terminated}, which the table does not list"
            )
        state = env_copy.reset()[0] if terminated or truncated else target
