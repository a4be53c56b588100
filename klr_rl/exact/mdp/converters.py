"""Converters from rows, nested tables and arrays to the arguments of `TabularMDP`."""

__lazy_modules__ = ["scipy"]

from collections.abc import Hashable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from scipy import sparse

from klr_rl.exact.errors import InvalidOutcomeError

# (state, action, next_state, probability, reward, terminated)
Row = tuple[Hashable, Hashable, Hashable, float, float, bool]
Table = Mapping[Any, Mapping[Any, Sequence[tuple[float, Any, float, bool]]]]

_MAX_PADDING_ROWS = 10_000


def convert_rows(rows: list[Row], declared_actions: Iterable[Hashable] = ()) -> dict[str, Any]:
    """The arguments of `TabularMDP.from_outcomes` for labeled rows.

    A state without rows of its own is accepted if the episode ends whenever it is reached. It
    allows every action, or only the first if that would add more rows than a large table has.
    With integer actions, each of `declared_actions` has a column even if no row uses it.
    """
    if not rows:
        raise ValueError("the table has no transitions")
    listed = dict.fromkeys(row[0] for row in rows)
    for index, (state, action, target, probability, _, terminated) in enumerate(rows):
        if target not in listed and not terminated and probability != 0:
            raise InvalidOutcomeError(
                f"state {state!r}, action {action!r}: next state {target!r} has no transitions; "
                "add them, or mark this outcome as terminated",
                index,
            )
    final = dict.fromkeys(row[2] for row in rows if row[2] not in listed)
    states, actions = _index_labels([*listed, *final]), _index_labels(row[1] for row in rows)
    is_small = len(final) * len(actions) <= max(len(rows), _MAX_PADDING_ROWS)
    padding = list(actions)[: None if is_small else 1]
    rows = rows + [(state, action, state, 1.0, 0.0, True) for state in final for action in padding]
    if all(isinstance(label, int) and label >= 0 for label in actions):
        actions = _index_labels([*declared_actions, *actions])
    return {
        "pair": [states[row[0]] * len(actions) + actions[row[1]] for row in rows],
        "n_states": len(states),
        "n_actions": len(actions),
        "next_state": [states[row[2]] for row in rows],
        "probability": [row[3] for row in rows],
        "reward": [row[4] for row in rows],
        "terminated": [row[5] for row in rows],
        "state_labels": list(states),
        "action_labels": list(actions),
    }


def convert_table(table: Table) -> dict[str, Any]:
    """The arguments of `TabularMDP.from_outcomes` for a table in Gymnasium's form."""
    rows: list[Row] = []
    for state, actions in _iterate_items(table):
        for action, outcomes in _iterate_items(actions):
            try:
                rows += [
                    (state, action, target, float(p), float(reward), bool(terminated))
                    for p, target, reward, terminated in outcomes
                ]
            except (TypeError, ValueError):
                raise ValueError(
                    f"state {state!r}, action {action!r}: expected a list of "
                    f"(probability, next_state, reward, terminated), not {outcomes!r:.80}"
                ) from None
    declared = (a for _, actions in _iterate_items(table) for a, _ in _iterate_items(actions))
    arguments = convert_rows(rows, declared)
    for state in {state for state, _ in _iterate_items(table)} - set(arguments["state_labels"]):
        raise ValueError(f"state {state!r} allows no action")
    return arguments


def convert_arrays(transitions: Any, rewards: Any, terminated: Any) -> dict[str, Any]:
    """The constructor's arguments for the arrays that `TabularMDP.from_arrays` describes."""
    shape = transitions.shape if sparse.issparse(transitions) else np.shape(transitions)
    is_cube = len(shape) == 3 and shape[0] == shape[2]
    if 0 in shape or not (is_cube or (len(shape) == 2 and shape[0] % shape[1] == 0)):
        raise ValueError(f"transitions must have shape (S, A, S) or (S·A, S), not {shape}")
    n_states = shape[-1]
    n_actions = shape[1] if is_cube else shape[0] // n_states
    if not sparse.issparse(transitions):
        transitions = sparse.csr_array(np.asarray(transitions, dtype=float).reshape(-1, n_states))
    matrix, order = _convert_to_csr(transitions)
    counts = np.diff(matrix.indptr)
    # Only a sparse array with one entry for each outcome can be larger than `counts`.
    rewards, terminated = (
        x.toarray()
        if sparse.issparse(x) and (x.ndim == 1 or x.shape == (n_states, n_actions))
        else x
        for x in (rewards, terminated)
    )

    def expand_to_outcomes(name: str, values: Any, dtype: type) -> np.ndarray:
        values = values if sparse.issparse(values) else np.asarray(values, dtype=dtype)
        if values.ndim == 0:
            return np.full(matrix.nnz, values)
        if values.shape == (n_states, n_actions):
            return np.repeat(values.ravel(), counts)
        if values.shape in (matrix.shape, (n_states, n_actions, n_states)):
            pairs = np.repeat(np.arange(len(counts)), counts)
            values = values.reshape(matrix.shape)
            values = values.tocsr() if sparse.issparse(values) else values
            return np.asarray(values[pairs, matrix.indices], dtype).ravel()
        if values.shape == (matrix.nnz,):
            return values[order].copy()
        raise ValueError(
            f"{name} must have shape {(n_states, n_actions)}, {shape} or ({matrix.nnz},), "
            f"not {values.shape}"
        )

    columns = {
        "next_state": matrix.indices.copy(),
        "probability": matrix.data,
        "reward": expand_to_outcomes("rewards", rewards, float),
        "terminated": expand_to_outcomes("terminated", terminated, bool),
    }
    is_allowed = np.asarray(matrix.sum(axis=1)).ravel() != 0
    if is_allowed.size != np.count_nonzero(is_allowed) and (matrix.data < 0).any():
        is_allowed = counts > 0  # Entries that cancel are reported by the model.
    if np.shape(rewards) == (n_states, n_actions):
        is_allowed &= np.ravel(rewards) != -np.inf
    if counts[~is_allowed].any():
        keep = np.repeat(is_allowed, counts)
        columns = {name: column[keep] for name, column in columns.items()}
    offsets = np.append(0, (counts * is_allowed).cumsum())
    return {"n_states": n_states, "n_actions": n_actions, "offsets": offsets, **columns}


def _convert_to_csr(transitions: Any) -> tuple[Any, Any]:
    """CSR form and the order that gives it. Repeated entries stay separate: rewards may differ."""
    if transitions.format == "csr":
        return transitions, slice(None)
    entries = transitions.tocoo()
    order = np.argsort(entries.row, kind="stable")
    offsets = np.append(0, np.bincount(entries.row, minlength=entries.shape[0]).cumsum())
    matrix = sparse.csr_array((entries.data[order], entries.col[order], offsets), entries.shape)
    return matrix, order


def _index_labels(labels: Iterable[Any]) -> dict[Hashable, int]:
    """Indices for labels: integers in ascending order, and other labels in order of appearance."""
    distinct = list(dict.fromkeys(labels))
    if all(isinstance(label, Integral) for label in distinct):
        distinct = sorted(map(int, distinct))
    return {label: index for index, label in enumerate(distinct)}


def _iterate_items(container: Any) -> Iterable[tuple[Any, Any]]:
    return container.items() if isinstance(container, Mapping) else enumerate(container)
