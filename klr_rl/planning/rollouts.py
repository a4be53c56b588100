"""Episodes under the reference policy: vectorized for a model, sequential for an environment."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from klr_rl.exact.errors import ConvergenceError
from klr_rl.exact.mdp.model import TabularMDP
from klr_rl.exact.operators.stage import build_stages
from klr_rl.objective import Objective
from klr_rl.utils.validation import validate_distribution, validate_integer

_MAX_EPISODE_STEPS = 100_000

Actor = Callable[[Any, int], Any]  # (observation, step) -> action


def sample_model_rollouts(
    model: TabularMDP, objective: Objective, state: int | None, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The returns and first actions of `count` episodes from `state`, or from the only start."""
    stages, edges = build_stages(model, objective), np.append(0, model.probability.cumsum())
    states, running = np.full(count, _validate_start_state(model, state)), np.arange(count)
    returns, first_actions = np.zeros(count), np.zeros(count, dtype=int)
    for t in range(objective.horizon or _MAX_EPISODE_STEPS):
        stage = stages[t if objective.horizon else 0]
        if t == 0 or stage.prior is not stages[0].prior:
            pair_edges = np.append(0, stage.prior.cumsum())
        pairs = _sample_rows(pair_edges, model.state_offsets, states, rng)
        indices = _sample_rows(edges, model.pair_offsets, pairs, rng)
        extra = 0.0 if stage.step_reward is None else stage.step_reward[pairs]
        returns[running] += objective.gamma**t * (model.reward[indices] + extra)
        first_actions = first_actions if t else model.pairs[pairs] % model.n_actions
        continues = ~model.terminated[indices]
        states, running = model.next_state[indices[continues]].astype(np.int64), running[continues]
        if not running.size:
            return returns, first_actions
    if not objective.horizon:
        raise ConvergenceError(f"episodes last over {_MAX_EPISODE_STEPS:,} steps: set a horizon")
    if objective.terminal_reward is not None:
        returns[running] += objective.gamma**objective.horizon * objective.terminal_reward[states]
    return returns, first_actions


def _sample_rows(
    edges: np.ndarray, offsets: np.ndarray, rows: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """One index from each of `rows`, given the cumulative probabilities `edges` of all rows."""
    first, end = offsets[rows], offsets[rows + 1]
    indices = edges.searchsorted(edges[first] + rng.random(len(rows)), side="right") - 1
    return indices.clip(first, end - 1)


def _validate_start_state(model: TabularMDP, state: int | None) -> int:
    if state is None and np.count_nonzero(model.start) > 1:
        raise ValueError(
            "the model has several start states, and a value belongs to one: set state"
        )
    state = int(model.start.argmax()) if state is None else validate_integer("state", state, low=0)
    if state >= model.n_states:
        raise ValueError(f"state must be below {model.n_states}, not {state}")
    return state


def sample_env_rollouts(
    env: gym.Env, objective: Objective, count: int, seed: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The returns and first actions, one-hot if Discrete, of episodes from `reset(seed=seed)`."""
    act, space = _make_actor(env, objective, rng), env.action_space
    returns, actions, first = np.empty(count), [], None
    for i in range(count):
        observation, _ = env.reset(seed=seed)
        flat = np.array(gym.spaces.flatten(env.observation_space, observation))
        first = flat if first is None else first
        if not np.array_equal(flat, first):
            raise ValueError("reset(seed) gives different starts, but a value belongs to one state")
        _replace_generators(env, rng)
        returns[i], action = _run_episode(env, observation, act, objective)
        actions.append(
            gym.spaces.flatten(space, action) if isinstance(space, gym.spaces.Discrete) else action
        )
    return returns, np.array(actions, dtype=float)


def _replace_generators(env: gym.Env, rng: np.random.Generator) -> None:
    """A seeded reset also fixes all later noise, in the environment and in its wrappers."""
    for name, value in list(vars(env).items()):
        if isinstance(value, np.random.Generator):
            setattr(env, name, rng)
    if isinstance(env, gym.Wrapper):
        _replace_generators(env.env, rng)


def _run_episode(
    env: gym.Env, observation: Any, act: Actor, objective: Objective
) -> tuple[float, Any]:
    total = 0.0
    for t in range(objective.horizon or _MAX_EPISODE_STEPS):
        action = act(observation, t)
        if t == 0:
            first_action = action
        observation, reward, terminated, truncated, _ = env.step(action)
        total += objective.gamma**t * float(reward)
        if terminated or t + 1 == objective.horizon:
            return total, first_action
        if truncated:
            break
    raise ValueError(f"an episode was truncated after {t + 1} steps: set horizon to at most that")


def _make_actor(env: gym.Env, objective: Objective, rng: np.random.Generator) -> Actor:
    baseline, actions, states = objective.baseline, env.action_space, env.observation_space
    if callable(baseline):
        return lambda observation, t: baseline(observation, rng)
    if baseline is None:
        if isinstance(actions, gym.spaces.Box) and not actions.is_bounded():
            raise ValueError("unbounded actions have no uniform baseline: pass a baseline function")
        actions.seed(int(rng.integers(2**32)))
        return lambda observation, t: actions.sample()
    if not isinstance(actions, gym.spaces.Discrete):
        raise ValueError("a baseline table needs Discrete actions: pass a baseline function")
    shapes: list[tuple[int, ...]] = [(int(actions.n),)]
    if isinstance(states, gym.spaces.Discrete):
        shapes += [(int(states.n), *shapes[0]), (objective.horizon or 1, int(states.n), *shapes[0])]
    table = validate_distribution("baseline", baseline, shapes)

    def sample_action(observation: Any, t: int) -> int:
        row = table[t if objective.horizon else 0] if table.ndim == 3 else table
        row = row[observation - getattr(states, "start", 0)] if row.ndim == 2 else row
        return int(actions.start + rng.choice(len(row), p=row))

    return sample_action
