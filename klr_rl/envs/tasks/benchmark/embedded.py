"""Finite models whose states the agent observes as real vectors."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from functools import cache
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

from klr_rl.envs.tasks.benchmark.base import BenchmarkEnv
from klr_rl.envs.tasks.tabular import TabularEnv
from klr_rl.exact import TabularMDP, evaluate, solve

Outcomes = Iterator[tuple[float, int, float]]  # Probability, next state and reward.
ACTION_LEVELS = 101  # A continuous action in [0, 1] is rounded to one of these.


class EmbeddedTableEnv(BenchmarkEnv):
    """Episodes start in `start_state`, and never terminate."""

    state_count: ClassVar[int]
    action_count: ClassVar[int | None]  # None for one continuous action.
    start_state: ClassVar[int] = 0

    def __init__(self) -> None:
        self.model = _build_model(type(self))
        self._table_env = TabularEnv(self.model)
        self.test_observations = np.array([self.embed(s) for s in range(self.state_count)], "f")
        self.start_probabilities = self.model.start
        self.observation_space = gym.spaces.Box(-1, 1, self.test_observations.shape[1:], np.float32)
        count = self.action_count
        self.action_space = gym.spaces.Discrete(count) if count else gym.spaces.Box(0, 1, (1,))

    @classmethod
    def embed(cls, state: int) -> list[float]:
        return [state / cls.state_count]

    @staticmethod
    @abstractmethod
    def iterate_outcomes(state: int, action: Any) -> Outcomes: ...

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        self._table_env.np_random = self.np_random
        return self.test_observations[self._table_env.reset()[0]].copy(), {}

    def step(self, action: Any) -> Any:
        state, *rest = self._table_env.step(self._to_indices(action).item())
        return self.test_observations[state].copy(), *rest

    def compute_optimal_actions(self, gamma: float, lambda_s: float) -> np.ndarray:
        indices = solve(self.model, gamma=gamma, lambda_s=lambda_s).policy.argmax(axis=1)
        return indices if self.action_count else indices[:, None] / (ACTION_LEVELS - 1)

    def evaluate_actions(self, actions: Any, gamma: float, lambda_s: float) -> np.ndarray:
        policy = self._to_indices(actions).ravel()
        return evaluate(self.model, policy, gamma=gamma, lambda_s=lambda_s).v

    def _to_indices(self, actions: Any) -> np.ndarray:
        if self.action_count:
            return np.asarray(actions)
        return np.rint(np.asarray(actions).clip(0, 1) * (ACTION_LEVELS - 1)).astype(int)


@cache
def _build_model(task: type[EmbeddedTableEnv]) -> TabularMDP:
    actions = range(task.action_count) if task.action_count else np.linspace(0, 1, ACTION_LEVELS)
    table = {
        state: {
            index: [(*outcome, False) for outcome in task.iterate_outcomes(state, action)]
            for index, action in enumerate(actions)
        }
        for state in range(task.state_count)
    }
    return TabularMDP.from_table(table, start=np.arange(task.state_count) == task.start_state)


def _iterate_binomial(count: int, p: float) -> Iterator[tuple[int, float]]:
    return ((k, math.comb(count, k) * p**k * (1 - p) ** (count - k)) for k in range(count + 1))


class WearEnv(EmbeddedTableEnv):
    """Run a machine (0) for 1 a step, at a growing chance of a breakdown, or overhaul it (1)."""

    state_count, action_count, gamma, risk_weights = 60, 2, 0.99, (-0.03, 0.03)

    @staticmethod
    def iterate_outcomes(state: int, action: int) -> Outcomes:
        hazard = 0.002 + 0.05 * (state / 60) ** 2
        if action:
            yield 1.0, 0, -12.0
        else:
            yield from (((1 - hazard) / 2, min(state + wear, 59), 1.0) for wear in (1, 2))
            yield hazard, 0, -80.0


class InventoryEnv(EmbeddedTableEnv):
    """Order 4 units for each step of the action. Demand is about 5, with spikes of 14 more."""

    state_count, action_count, gamma, risk_weights = 31, 6, 0.95, (-0.06, 0.3)

    @staticmethod
    def iterate_outcomes(state: int, action: int) -> Outcomes:
        stock = min(state + 4 * action, 30)
        for usual, p in _iterate_binomial(10, 0.5):
            for demand, weight in ((usual, 0.95), (usual + 14, 0.05)):
                left, shortage = max(stock - demand, 0), max(demand - stock, 0)
                yield p * weight, left, -4.0 * action - 0.6 * left - 5.0 * shortage


class QueueEnv(EmbeddedTableEnv):
    """Pay for 0 to 3 servers. Jobs wait at a cost, and a burst that overflows the queue is lost."""

    state_count, action_count, gamma, risk_weights = 15, 4, 0.95, (-0.06, 0.1)

    @staticmethod
    def iterate_outcomes(state: int, action: int) -> Outcomes:
        for served, p in _iterate_binomial(action, 0.8):
            for arrivals, weight in ((0, 0.3), (1, 0.4), (2, 0.27), (8, 0.03)):
                length = max(state - served, 0) + arrivals
                cost = 0.5 * action**2 + 0.05 * state + 8.0 * max(length - 14, 0)
                yield p * weight, min(length, 14), -cost


class ReservoirEnv(EmbeddedTableEnv):
    """Release 2 units for each step of the action. A high level pays more, and a flood spills."""

    state_count, action_count, gamma, risk_weights = 41, 4, 0.95, (-0.08, 0.6)
    start_state = 20

    @staticmethod
    def iterate_outcomes(state: int, action: int) -> Outcomes:
        release = min(2 * action, state)
        for inflow, p in ((1, 0.24), (2, 0.25), (3, 0.25), (4, 0.23), (16, 0.03)):
            level = state - release + inflow
            power = math.sqrt(release) * (1 + state / 15)
            yield p, min(level, 40), power - 5.0 * max(level - 40, 0)


class ThrottleEnv(EmbeddedTableEnv):
    """Drive a loop at a continuous speed. It pays, but on ice it risks a rare and costly crash."""

    state_count, action_count, gamma, risk_weights = 24, None, 0.9, (-0.08, 0.08)

    @classmethod
    def embed(cls, state: int) -> list[float]:
        return [math.cos(math.pi * state / 12), math.sin(math.pi * state / 12)]

    @staticmethod
    def iterate_outcomes(state: int, action: float) -> Outcomes:
        hazard = 0.1 * action**2 * (1 + 0.6 * math.sin(math.pi * state / 6))
        yield hazard, state, -20.0
        yield (1 - hazard) * action, (state + 2) % 24, 1 + 2.5 * action
        yield (1 - hazard) * (1 - action), (state + 1) % 24, 1 + 2.5 * action


class HarvestEnv(EmbeddedTableEnv):
    """Harvest a continuous fraction of a growing stock, at a price whose noise exceeds its mean."""

    state_count, action_count, gamma, risk_weights = 31, None, 0.9, (-0.15, 0.05)
    start_state = 15

    @staticmethod
    def iterate_outcomes(state: int, action: float) -> Outcomes:
        harvest = 0.5 * action * state
        left = state - harvest
        grown = min(left + 0.5 + 0.5 * left * (1 - left / 30), 30.0)
        for successes, p in _iterate_binomial(8, 0.5):
            reward = harvest * (1 + 1.5 * (successes - 4))
            yield p * (1 - grown % 1), math.floor(grown), reward
            yield p * (grown % 1), math.ceil(grown), reward
