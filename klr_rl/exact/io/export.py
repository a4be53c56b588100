"""Solutions and models as plain records, under the user's own labels."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from klr_rl.exact.io.csv_reader import COLUMNS
from klr_rl.exact.mdp.model import TabularMDP
from klr_rl.exact.solvers.solution import Solution
from klr_rl.exact.solvers.tails.solution import STAY, TailSolution


def build_solution_record(solution: Solution) -> dict[str, Any]:
    """The problem and its solution, as arrays whose axes follow `states` and `actions`."""
    model, problem = solution.model, solution.objective.keywords()
    record = {
        "formulation": str(solution.formulation),
        "problem": {name: value for name, value in problem.items() if value is not None},
        "error_bound": solution.error_bound,
        "start_value": solution.start_value,
        "states": list(model.state_labels),
        "actions": list(model.action_labels),
        "v": solution.v,
        "q": solution.q,
        "policy": solution.policy,
    }
    if _has_kl_ball(solution):
        record["transition_weights"] = solution.transition_weights
    return record


def iterate_solution_rows(solution: Solution) -> Iterator[list[Any]]:
    """A header, then a row for each allowed pair, at each step if there is a horizon."""
    model, horizon = solution.model, solution.objective.horizon
    v = solution.v[..., model.pair_states]
    columns = {"v": v, "q": solution.pair_q, "policy": solution.pair_policy}
    if _has_kl_ball(solution):
        columns["transition_weight"] = solution.pair_weights
    yield [*(["step"] if horizon else []), "state", "action", *columns]
    pairs = (divmod(pair, model.n_actions) for pair in model.pairs.tolist())
    labels = [(model.state_labels[s], model.action_labels[a]) for s, a in pairs]
    for step in [(t,) for t in range(horizon)] if horizon else [()]:
        values = [column[step].tolist() for column in columns.values()]
        for pair, *numbers in zip(labels, *values, strict=True):
            yield [*step, *pair, *numbers]


def build_tail_record(solution: TailSolution) -> dict[str, Any]:
    """The problem and its value. The policy is the rows of `iterate_tail_rows`."""
    problem = solution.objective.keywords() | {solution.measure: solution.alpha}
    header, *rows = iterate_tail_rows(solution)
    names = "error_bound", "start_value", "threshold" if solution.measure == "cvar" else "lambda_s"
    return {
        "problem": {name: value for name, value in problem.items() if value is not None},
        **{name: getattr(solution, name) for name in names},
        "policy": [dict(zip(header, row, strict=True)) for row in rows],
    }


def iterate_tail_rows(solution: TailSolution) -> Iterator[list[Any]]:
    """A header, then the action from each step and budget on, for the steps where it changes."""
    model, previous = solution.model, dict[int, Any]()
    yield ["from_step", "state", "from_budget", "action", "stays_forever"]
    for step, (offsets, budgets, actions) in enumerate(solution.rules):
        rows = list(zip(budgets.tolist(), actions.tolist(), strict=True))
        for state, (start, end) in enumerate(pairwise(offsets.tolist())):
            if previous.get(state) != rows[start:end]:
                previous[state] = rows[start:end]
                for budget, action in rows[start:end]:
                    index = solution.stay_actions[state] if action == STAY else action
                    labels = model.state_labels[state], model.action_labels[index]
                    yield [step, labels[0], budget, labels[1], action == STAY]


def iterate_model_rows(model: TabularMDP) -> Iterator[list[Any]]:
    """A header, then a row for each outcome, as `read_csv` reads them."""
    yield list(COLUMNS)
    states, actions = np.divmod(model.pair_of_outcome(), model.n_actions)
    columns = (states, actions, model.next_state, model.probability, model.reward, model.terminated)
    order = np.argsort(model.start[states] == 0, kind="stable")  # The first row is the start.
    for s, a, target, *rest in zip(*(column[order].tolist() for column in columns), strict=True):
        yield [model.state_labels[s], model.action_labels[a], model.state_labels[target], *rest]


def _has_kl_ball(solution: Solution) -> bool:
    return solution.objective.radius is not None and solution.objective.ambiguity in (None, "kl")
