"""`solve` for a `TabularPOMDP`: the reachable beliefs if they are few, and else a search."""

import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from klr_rl.exact.mdp.pomdp import MAX_ENTRIES, TabularPOMDP
from klr_rl.exact.solvers.beliefs.belief_graph import BeliefGraph
from klr_rl.exact.solvers.beliefs.heuristic_search import HeuristicSearch, create_risk_scale
from klr_rl.objective import MAX_HORIZON, Objective
from klr_rl.risk import tilt
from klr_rl.utils.validation import Positive, convert_value, validate_distribution

DEFAULT_TIME_LIMIT = 10.0
_FIRST_NODE_COUNT, _GROWTH_FACTOR = 64, 3


@dataclass(frozen=True, eq=False)
class BeliefSolution:
    """The optimal value at the start lies between the bounds, and the policy attains the lower."""

    lower_bound: float
    upper_bound: float
    model: TabularPOMDP
    objective: Objective = field(repr=False)
    _source: BeliefGraph | HeuristicSearch = field(repr=False)

    @property
    def start_value(self) -> float:
        return (self.lower_bound + self.upper_bound) / 2

    @property
    def error_bound(self) -> float:
        """Of `start_value`."""
        return (self.upper_bound - self.lower_bound) / 2

    def q_values(self, belief: Any, step: int = 0) -> np.ndarray:
        """(A,) lower bounds on Q. They are tight at the beliefs that the policy reaches."""
        belief = validate_distribution("belief", belief, [(self.model.n_states,)])
        if not 0 <= step < (self.objective.horizon or np.inf):
            raise ValueError(f"step must be at least 0 and below the horizon, not {step}")
        return self._source.compute_q(belief, step)

    def action_probabilities(self, belief: Any, step: int = 0) -> np.ndarray:
        baseline = _validate_baseline(self.model, self.objective)
        return tilt(self.q_values(belief, step), baseline, self.objective.get_weights(step)[0])

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = True,
        reward: Any = None,
    ) -> tuple[Any, Any]:
        """The likeliest actions in a `POMDPEnv`. `state` has the beliefs, steps and actions."""
        model, observations = self.model, np.ravel(observation)
        beliefs, steps = (
            np.tile(model.start, (len(observations), 1)),
            np.zeros(len(observations), int),
        )
        rewards = np.broadcast_to(reward, len(observations))
        for row in np.flatnonzero(observations != model.n_observations):
            if state is None:
                raise ValueError("the episode is under way: pass the state that predict returned")
            belief, step, action = (x[row] for x in state)
            beliefs[row] = model.update_belief(belief, action, observations[row], rewards[row])
            steps[row] = min(step + 1, (self.objective.horizon or np.inf) - 1)
        actions = np.argmax(list(map(self.action_probabilities, beliefs, steps)), axis=1)
        return actions.reshape(np.shape(observation))[()], (beliefs, steps, actions)


def solve_pomdp(
    model: TabularPOMDP, problem: dict[str, Any], tol: float, time_limit: float | None
) -> BeliefSolution:
    seconds = DEFAULT_TIME_LIMIT if time_limit is None else time_limit
    seconds, started = convert_value("time_limit", seconds, Positive), time.monotonic()
    objective = _validate_problem(model, problem)
    baseline, scale = _validate_baseline(model, objective), create_risk_scale(model, objective)
    # The search is far better on large models, but gives no upper bound for a seeking weight.
    fraction = 1.0 if scale is None else 0.4 if scale.weight > 0 else 0.15
    source: Any = BeliefGraph(model, objective)
    lower, upper = _grow_graph(source, tol, time.monotonic() + fraction * seconds)
    if upper - lower > 2 * tol and scale is not None:
        search = HeuristicSearch(model, objective, baseline, scale)
        deadline = started + 0.97 * seconds
        while time.monotonic() < deadline and np.diff(search.compute_bounds())[0] > tol:
            search.run_trial(deadline)
        low, high = search.compute_bounds()
        rounding = 1e-12 * max(abs(lower), abs(upper))
        lower, source = (low - rounding, search) if low - rounding > lower else (lower, source)
        upper = min(upper, high + rounding) if search.is_convex else upper
    return BeliefSolution(float(lower), float(upper), model, objective, source)


def _grow_graph(graph: BeliefGraph, tol: float, deadline: float) -> tuple[float, float]:
    count = _FIRST_NODE_COUNT
    while True:
        # Solving takes about as long as expanding.
        graph.expand_nodes(count, (time.monotonic() + deadline) / 2)
        lower, upper = graph.compute_bounds(tol / 2)
        is_late = time.monotonic() > deadline or graph.visited_count < count
        if upper - lower <= 2 * tol or graph.is_complete or graph.is_full or is_late:
            return lower, upper
        count = graph.visited_count * _GROWTH_FACTOR


def _validate_problem(model: TabularPOMDP, problem: dict[str, Any]) -> Objective:
    defaults = {} if model.gamma is None else {"gamma": model.gamma}
    objective = Objective.from_keywords(**defaults | problem)
    for name in ("terminal_reward", "step_reward"):
        if getattr(objective, name) is not None:
            raise ValueError(f"{name} is given by state, which a POMDP's policy does not observe")
    if np.ndim(objective.radius):
        raise ValueError("for a POMDP, radius must be one number")
    if objective.gamma == 1 and not objective.horizon:
        raise ValueError("a POMDP never terminates, so gamma=1 needs a horizon")
    if (objective.horizon or 1) > min(MAX_HORIZON, MAX_ENTRIES // len(model.mdp.pairs)):
        raise ValueError(
            f"horizon={objective.horizon} is too long: the limits are {MAX_HORIZON:,} steps, and "
            f"{MAX_ENTRIES:,} for steps × states × actions"
        )
    return objective


def _validate_baseline(model: TabularPOMDP, objective: Objective) -> np.ndarray:
    uniform = np.full(model.n_actions, 1 / model.n_actions)
    baseline = uniform if objective.baseline is None else objective.baseline
    return validate_distribution("baseline", baseline, [uniform.shape])
