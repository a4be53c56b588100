"""The reachable beliefs as a finite model, which the tabular solver bounds for any weights."""

import math
import time
from typing import Any

import numpy as np

from klr_rl.exact.mdp.model import TabularMDP
from klr_rl.exact.mdp.pomdp import TabularPOMDP
from klr_rl.exact.operators.stage import build_stages
from klr_rl.exact.solvers.solution import Solution
from klr_rl.exact.solvers.stages import solve_stages
from klr_rl.objective import Objective

_MIN_MASS = 1e-150  # A belief with less on a possible state stays a leaf, so that none underflows.
_MAX_ENTRIES = 20_000_000  # Of the beliefs, and of the outcomes at all steps.


def compute_belief_key(belief: np.ndarray) -> bytes:
    """Equal up to rounding. That is relative, since a risk weight magnifies small masses."""
    return ((belief.view(np.int64) + (1 << 9)) >> 10).tobytes()


class BeliefGraph:
    """Grows breadth first. A leaf gets the lowest reward forever, or else the highest."""

    def __init__(self, model: TabularPOMDP, objective: Objective) -> None:
        self.model, self.objective = model, objective
        self.beliefs, self.depths = [model.start], [0]
        self.nodes = {compute_belief_key(model.start): 0}
        self.outcomes: list[tuple[Any, ...]] = []  # Arrays of pairs, nodes, masses and rewards.
        self.leaves: list[int] = []
        self.visited_count = self.outcome_count = 0
        self.lower: Solution | None = None

    @property
    def is_complete(self) -> bool:
        return self.visited_count == len(self.beliefs)

    @property
    def is_full(self) -> bool:
        entries = len(self.beliefs) * self.model.n_states
        return max(entries, self.outcome_count * (self.objective.horizon or 1)) > _MAX_ENTRIES

    def expand_nodes(self, count: int, deadline: float) -> None:
        """Up to `count` more, but at least one."""
        model, horizon = self.model, self.objective.horizon or math.inf
        for _ in range(count):
            node, self.visited_count = self.visited_count, self.visited_count + 1
            belief = self.beliefs[node]
            if self.depths[node] >= horizon or belief[belief > 0].min() < _MIN_MASS:
                self.leaves.append(node)
            else:
                signals, probabilities, beliefs = model.list_successors(belief)
                actions, _, rewards = model.signals[signals].T
                targets = [self._find_node(x, self.depths[node] + 1) for x in beliefs]
                pairs = node * model.n_actions + actions.astype(int)
                self.outcomes.append((pairs, targets, probabilities, rewards))
                self.outcome_count += len(pairs)
            if self.is_complete or self.is_full or time.monotonic() > deadline:
                return

    def compute_bounds(self, tol: float) -> tuple[float, float]:
        """Of the optimal value at the start."""
        rewards = self.model.reward
        self.lower, upper = (self._solve_model(x, tol) for x in (rewards.min(), rewards.max()))
        return (
            self.lower.start_value - self.lower.error_bound,
            upper.start_value + upper.error_bound,
        )

    def compute_q(self, belief: np.ndarray, step: int) -> np.ndarray:
        """The lower bounds. At a belief outside the graph, every action has the same."""
        assert self.lower is not None
        q = self.lower.q[step] if self.objective.horizon else self.lower.q
        node = self.nodes.get(compute_belief_key(belief))
        if node is None:  # Rounding differs from path to path.
            is_close = np.isclose(self.beliefs, belief, rtol=1e-9, atol=0).all(axis=1)
            node = int(is_close.argmax()) if is_close.any() else -1
        return q[min(node, len(q) - 1)]

    def _find_node(self, belief: np.ndarray, depth: int) -> int:
        node = self.nodes.setdefault(compute_belief_key(belief), len(self.beliefs))
        if node == len(self.beliefs):
            self.beliefs.append(belief)
            self.depths.append(depth)
        return node

    def _solve_model(self, leaf_reward: float, tol: float) -> Solution:
        """The last state stands for every node that was not visited."""
        size, last = self.model.n_actions, self.visited_count
        leaves = np.repeat([*self.leaves, last], size)
        pairs = leaves * size + np.arange(len(leaves)) % size
        loops = pairs, leaves, np.ones(len(leaves)), np.full(len(leaves), leaf_reward)
        pairs, targets, probabilities, rewards = map(
            np.concatenate, zip(*self.outcomes, loops, strict=True)
        )
        mdp = TabularMDP.from_outcomes(
            pairs,
            n_states=last + 1,
            n_actions=size,
            next_state=targets.clip(max=last),
            probability=probabilities,
            reward=rewards,
            terminated=np.zeros(len(pairs), bool),
        )
        objective = self.objective
        return solve_stages(mdp, objective, build_stages(mdp, objective), tol, must_meet_tol=False)
