"""Heuristic search value iteration (Smith and Simmons, arXiv 1207.4166), with both weights."""

import time
from typing import NamedTuple

import numpy as np

from klr_rl.exact.mdp.pomdp import TabularPOMDP
from klr_rl.exact.operators.stage import build_stages
from klr_rl.exact.solvers.beliefs.value_bounds import LowerBound, RiskScale, UpperBound
from klr_rl.exact.solvers.stages import solve_stages
from klr_rl.objective import Objective
from klr_rl.risk import risk, tilt

_TRIAL_GAP_FRACTION = 0.5  # A trial aims to narrow the gap at the start to this fraction.


class Successors(NamedTuple):
    """A row for each possible signal."""

    signals: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    probabilities: np.ndarray
    beliefs: np.ndarray


def create_risk_scale(model: TabularPOMDP, objective: Objective) -> RiskScale | None:
    """None for a problem that the search cannot take."""
    if objective.radius is not None or np.ndim(objective.lambda_s) or np.ndim(objective.lambda_p):
        return None
    gamma, horizon = objective.gamma, objective.horizon
    steps = (gamma ** np.arange(horizon)).sum() if horizon else 1 / (1 - gamma)
    rewards = np.append(model.reward, 0.0)
    scale = RiskScale(objective.lambda_s, steps * rewards.min(), steps * rewards.max())
    return scale if scale.is_representable else None


class HeuristicSearch:
    """With a horizon each step has its own bounds, and the last are 0."""

    def __init__(
        self, model: TabularPOMDP, objective: Objective, baseline: np.ndarray, scale: RiskScale
    ) -> None:
        self.model, self.objective, self.baseline, self.scale = model, objective, baseline, scale
        self.gamma, self.horizon = objective.gamma, objective.horizon
        self.is_convex = scale.weight <= 0 or (
            self.gamma == 1 and objective.lambda_p >= scale.weight
        )
        self.pairs = model.action * model.n_states + model.state
        self.lower = [LowerBound(scale, x) for x in self._compute_lowest_values()]
        self.upper = [UpperBound(scale, x) for x in self._solve_observed()]

    def compute_bounds(self) -> tuple[float, float]:
        """At the start. Without convexity the upper one only guides the search."""
        start = self.model.start[None]
        return self.lower[0].compute_values(start)[0][0], self.upper[0].compute_values(start)[0]

    def compute_q(self, belief: np.ndarray, step: int) -> np.ndarray:
        """The lower bounds, by looking one step ahead."""
        successors = self._list_successors(belief)
        values = self.lower[self._get_layer(step + 1)].compute_values(successors.beliefs)[0]
        return self._back_up(successors, values)

    def run_trial(self, deadline: float) -> None:
        """Follow the gap from the start, and then update the bounds on the way back."""
        path: list[tuple[np.ndarray, Successors]] = []
        belief: np.ndarray | None = self.model.start
        allowed = _TRIAL_GAP_FRACTION * np.diff(self.compute_bounds())[0]
        while belief is not None and time.monotonic() < deadline:
            path.append((belief, successors := self._list_successors(belief)))
            allowed /= max(self.gamma, 1e-300)
            belief = self._select_successor(successors, len(path), max(allowed, 0.0))
        for step in reversed(range(len(path))):
            if time.monotonic() < deadline:
                self._update_bounds(*path[step], step)

    def _get_layer(self, step: int) -> int:
        return step if self.horizon else 0

    def _list_successors(self, belief: np.ndarray) -> Successors:
        signals, probabilities, beliefs = self.model.list_successors(belief)
        actions, _, rewards = self.model.signals[signals].T
        return Successors(signals, actions.astype(int), rewards, probabilities, beliefs)

    def _back_up(self, successors: Successors, values: np.ndarray) -> np.ndarray:
        """Q, from V at the successors."""
        utilities = self.scale.to_utilities(successors.rewards + self.gamma * values)
        sums = np.bincount(successors.actions, successors.probabilities * utilities)
        return self.scale.to_values(sums)

    def _select_successor(
        self, successors: Successors, step: int, allowed: float
    ) -> np.ndarray | None:
        """The one that adds most to the optimistic policy's gap, if any exceeds `allowed`."""
        layer, weight = self._get_layer(step), self.scale.weight
        upper = self.upper[layer].compute_values(successors.beliefs)
        lower = self.lower[layer].compute_values(successors.beliefs)[0]
        policy = tilt(self._back_up(successors, upper), self.baseline, self.objective.lambda_p)
        utilities = self.scale.to_utilities(
            successors.rewards + self.gamma * np.array([upper, lower])
        )
        mass = successors.probabilities * (
            abs(weight * utilities[1]) if not self.scale.is_small else 1
        )
        mass /= np.bincount(successors.actions, mass)[successors.actions]
        excess = policy[successors.actions] * mass * (upper - lower - allowed)
        return successors.beliefs[excess.argmax()] if excess.max() > 0 else None

    @np.errstate(over="ignore", invalid="ignore")  # A tangent that overflows is not added.
    def _update_bounds(self, belief: np.ndarray, successors: Successors, step: int) -> None:
        layer, following, lambda_p = (
            self._get_layer(step),
            self._get_layer(step + 1),
            self.objective.lambda_p,
        )
        q = self._back_up(successors, self.upper[following].compute_values(successors.beliefs))
        value = risk(q, self.baseline, lambda_p)
        if value < self.upper[layer].compute_values(belief[None])[0]:
            self.upper[layer].add_point(belief, value)
        vector = self._compute_tangent(belief, successors, self.lower[following])
        value = self.scale.to_values(belief @ self.scale.to_utilities(vector))
        if value > self.lower[layer].compute_values(belief[None])[0][0]:
            self.lower[layer].add_vector(vector)

    def _compute_tangent(
        self, belief: np.ndarray, successors: Successors, bound: LowerBound
    ) -> np.ndarray:
        """A vector α with risk(α; b) ≤ V(b) everywhere, from a backup at `belief`."""
        model, scale, gamma, weight = self.model, self.scale, self.gamma, self.scale.weight
        values, best = bound.compute_values(successors.beliefs)
        vectors = scale.to_values(bound.utilities[best])
        discounted = gamma * vectors
        if weight < 0 and 0 < gamma < 1:  # The tangent of u^γ.
            terms = np.broadcast_arrays(0.0, vectors - values[:, None])
            discounted = gamma * values[:, None] + risk(
                np.stack(terms, -1), [1 - gamma, gamma], weight
            )
        # A signal that cannot follow this belief may take any of the vectors.
        rows = np.zeros(len(model.signals), int)
        rows[successors.signals] = np.arange(len(best))
        targets = model.reward + discounted[rows[model.signal], model.next_state]
        sums = np.bincount(self.pairs, model.probability * scale.to_utilities(targets))
        by_action = scale.to_values(sums).reshape(model.n_actions, model.n_states)
        q = scale.to_values(sums.reshape(by_action.shape) @ belief)
        if self.objective.lambda_p == np.inf:
            return by_action[np.where(self.baseline > 0, q, -np.inf).argmax()]
        policy, value = (f(q, self.baseline, self.objective.lambda_p) for f in (tilt, risk))
        return value + risk(by_action.T - q, policy, weight if self.is_convex else 0.0)

    def _compute_lowest_values(self) -> list[np.ndarray]:
        """For each step, a vector of the lowest reward's sum."""
        lowest, steps = self.model.reward.min(), np.arange(self.horizon or 0)
        totals = (
            np.append((self.gamma**steps).cumsum()[::-1], 0)
            if self.horizon
            else [1 / (1 - self.gamma)]
        )
        return [np.full((1, self.model.n_states), lowest * total) for total in totals]

    def _solve_observed(self) -> np.ndarray:
        """For each step, V with the state observed."""
        mdp, objective = self.model.mdp, self.objective
        solution = solve_stages(mdp, objective, build_stages(mdp, objective), 1e-9, False)
        values = solution.v + solution.error_bound
        return np.vstack([values, np.zeros(mdp.n_states)]) if self.horizon else values[None]
