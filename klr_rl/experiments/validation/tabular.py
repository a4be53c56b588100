"""Train an agent on a tabular environment, and compare what it learned with the exact solution."""

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from matplotlib.figure import Figure
from stable_baselines3.common.callbacks import BaseCallback

from klr_rl.agents.networks.observations import DEFAULT_KEY, STEP_KEY
from klr_rl.exact import Solution, TabularMDP, UnboundedError, solve
from klr_rl.experiments.recipes import Recipe
from klr_rl.experiments.training.progress import OnProgress, learn_with_logging
from klr_rl.experiments.training.scoring import (
    evaluate_exactly,
    extract_model,
    get_final_problem,
    get_stated_problem,
    query_all_states,
    truncate_absorbing_states,
)

MIN_VISITS = 200  # With fewer, an error reflects sampling noise more than the agent.
MIN_VISITS_FOR_MAX = 2000


@dataclass(frozen=True)
class Validation:
    """Learned against exact. With a horizon, time is the first axis of every array.

    Errors and regrets are fractions of `q_range`. A metric that no pair qualifies for is NaN.
    """

    CHECKED_METRICS: ClassVar = {"mean_error": "Q's mean error", "regret": "the regret"}

    agent: Any
    exact: Solution
    """At the weights that the agent has reached."""
    best: Solution
    achieved: Solution
    """The optimum and the agent's policy, on the problem of `get_final_problem`."""
    q: np.ndarray
    v: np.ndarray
    visits: np.ndarray
    reachable: np.ndarray = field(repr=False)
    """The states in which an episode can be under way."""

    @property
    def pair_mask(self) -> np.ndarray:
        """The pairs that are measured: the allowed actions of the reachable states."""
        return self.reachable[..., None] & self.exact.model.allowed

    @property
    def q_range(self) -> float:
        q = self.exact.q[self.pair_mask]
        return float(np.ptp(q) or np.abs(q).max() or 1.0)

    @property
    def regrets(self) -> np.ndarray:
        """What the policy loses from each state, in reward units."""
        return np.maximum(self.best.v - self.achieved.v, 0.0)

    def compute_metrics(self) -> dict[str, float]:
        exact, learned, visits = (x[self.pair_mask] for x in (self.exact.q, self.q, self.visits))
        q_errors = np.abs(learned - exact) / self.q_range
        v_errors = np.abs(self.v - self.exact.v) / self.q_range
        start_regret = max(self.best.start_value - self.achieved.start_value, 0.0)
        return {
            "mean_error": _reduce_or_nan(np.mean, q_errors[visits >= MIN_VISITS]),
            "max_error": _reduce_or_nan(np.max, q_errors[visits >= MIN_VISITS_FOR_MAX]),
            "v_error": _reduce_or_nan(np.mean, v_errors[self.visits.sum(axis=-1) >= MIN_VISITS]),
            "regret": start_regret / self.q_range,
            "mean_regret": float(self.regrets[self.reachable].mean()) / self.q_range,
            "visited": float((visits > 0).mean()),
            "tried": float((visits >= MIN_VISITS).mean()),
            "q_range": self.q_range,
        }

    def get_arrays(self) -> dict[str, np.ndarray]:
        exact = {"exact_q": self.exact.q, "exact_v": self.exact.v}
        return {"q": self.q, "v": self.v, "tries": self.visits} | exact

    def draw_plot(self) -> Figure:
        figure = Figure(figsize=(10, 4.4), layout="constrained")
        values, errors = figure.subplots(1, 2)
        exact, learned, visits = (x[self.pair_mask] for x in (self.exact.q, self.q, self.visits))
        for mask, color, label in [
            (visits < MIN_VISITS, "#BBBBBB", f"fewer than {MIN_VISITS} visits"),
            (visits >= MIN_VISITS, "#0072B2", f"{MIN_VISITS} visits or more"),
        ]:
            values.scatter(exact[mask], learned[mask], s=14, color=color, label=label)
            error = np.abs(learned - exact)[mask] / self.q_range
            errors.scatter(visits[mask], 100 * error, s=14, color=color)
        values.axline((exact[0], exact[0]), slope=1, color="black", linewidth=0.8, zorder=0)
        values.set(xlabel="Exact Q", ylabel="Learned Q")
        values.legend(frameon=False)
        errors.set(xscale="symlog", xlabel="Visits of the pair", ylabel="Error, % of Q's range")
        errors.set_xlim(left=0.8 * visits.min())
        return figure


class Validator:
    """Checks a recipe and builds its agent. The regret is that of the environment's own start."""

    def __init__(self, recipe: Recipe, exploring_starts: bool = True) -> None:
        self.model = extract_model(partial(recipe.make_env, exploring_starts=False))
        env_kwargs = recipe.env_kwargs | {"exploring_starts": exploring_starts}
        self.recipe = replace(recipe, env_kwargs=env_kwargs)
        self.agent = self.recipe.build()
        # Absorbing states would take most of the steps, and be the only ones that are measured.
        if exploring_starts:
            truncate_absorbing_states(self.agent)
        solve(
            self.model, **get_final_problem(self.agent)
        )  # Rejects a problem that has no solution.

    def run(self, logs: Path | None = None, on_progress: OnProgress | None = None) -> Validation:
        """Train, with TensorBoard's files in `logs`, and compare."""
        agent, model, horizon = self.agent, self.model, self.agent.settings.horizon
        reachable = _find_reachable_states(
            model, extract_model(self.recipe.make_env).start > 0, horizon
        )
        counter = _VisitCounter(np.zeros((horizon or 1, *model.allowed.shape), np.int64))
        callbacks = counter, *self.recipe.create_callbacks()
        learn_with_logging(agent, self.recipe.steps, logs, on_progress, *callbacks)
        final = get_final_problem(agent)
        try:
            achieved = evaluate_exactly(model, agent, final)
        except UnboundedError as error:
            raise UnboundedError(f"the learned policy's regret is infinite: {error}") from None
        return Validation(
            agent=agent,
            exact=solve(model, **get_stated_problem(agent)),
            best=solve(model, **final),
            achieved=achieved,
            q=query_all_states(agent.q_values, agent),
            v=query_all_states(agent.values, agent),
            visits=counter.visits if horizon else counter.visits[0],
            reachable=reachable,
        )


class _VisitCounter(BaseCallback):
    """Counts the visits of each step, state and action."""

    def __init__(self, visits: np.ndarray) -> None:
        super().__init__()
        self.visits = visits

    def _on_step(self) -> bool:
        observations = self.locals["transitions"].observations
        index = observations.get(STEP_KEY, 0), observations[DEFAULT_KEY], self.locals["actions"]
        np.add.at(self.visits, index, 1)
        return True


def _reduce_or_nan(reduce: Any, values: np.ndarray) -> float:
    return float(reduce(values)) if values.size else np.nan


def _find_reachable_states(model: TabularMDP, start: np.ndarray, horizon: int | None) -> np.ndarray:
    sources = model.pair_of_outcome() // model.n_actions

    def find_successors(states: np.ndarray) -> np.ndarray:
        targets = model.next_state[states[sources] & ~model.terminated]
        return np.bincount(targets, minlength=model.n_states) > 0

    if horizon:
        return np.array([start, *(start := find_successors(start) for _ in range(horizon - 1))])
    while ((expanded := start | find_successors(start)) != start).any():
        start = expanded
    return start
