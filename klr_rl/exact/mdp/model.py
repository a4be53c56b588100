"""A finite decision process, stored as one flat list of outcomes."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from klr_rl.exact.errors import InvalidOutcomeError
from klr_rl.exact.mdp.converters import Table, convert_arrays, convert_table
from klr_rl.exact.mdp.env_table import check_env_table, has_tabular_model
from klr_rl.utils.validation import SUM_TOLERANCE, validate_distribution

MAX_PAIRS = 200_000_000  # Entries of an (S, A) array.
MAX_RESULT_SIZE = 500_000_000  # Entries of an array over steps and pairs: 4 GB.
_COLUMNS = ("next_state", "probability", "reward", "terminated")


@dataclass(frozen=True, init=False, eq=False, repr=False)
class TabularMDP:
    """States 0..S−1 and actions 0..A−1, with a reward and a termination flag for each outcome.

    The outcomes of pair (s, a) are the entries `offsets[s·A + a] : offsets[s·A + a + 1]` of
    `next_state`, `probability`, `reward` and `terminated`. A pair with no outcomes is an action
    that its state does not allow. Outcomes of probability 0 are dropped. `start` is the
    distribution of the first state: state 0 unless given. Build one with a `from_` method.

    Only the P allowed pairs are stored: `offsets`, `allowed` and `uniform_policy` are built on
    first access. If the constructor is given `pairs`, its `offsets` cover those pairs only.
    """

    n_states: int
    n_actions: int
    pairs: np.ndarray  # (P,): the index s·A + a of each allowed pair, ascending.
    pair_offsets: np.ndarray  # (P + 1,): the first outcome of each allowed pair.
    state_offsets: np.ndarray  # (S + 1,): each state's first index in `pairs`.
    next_state: np.ndarray
    probability: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    start: Any
    state_labels: Any
    action_labels: Any
    successor: np.ndarray  # `next_state`, but S where the episode ends.
    max_actions: int  # Of any one state.
    max_outcomes: int  # Of any one pair.
    max_reward: float  # In absolute value.
    terminates: bool

    def __init__(
        self,
        *,
        n_states: int,
        n_actions: int,
        offsets: ArrayLike,
        next_state: ArrayLike,
        probability: ArrayLike,
        reward: ArrayLike,
        terminated: ArrayLike,
        pairs: np.ndarray | None = None,
        start: Any = None,
        state_labels: Any = None,
        action_labels: Any = None,
    ) -> None:
        self._set_fields(
            n_states=n_states,
            n_actions=n_actions,
            start=start,
            state_labels=_validate_labels("state_labels", state_labels, n_states),
            action_labels=_validate_labels("action_labels", action_labels, n_actions),
            pairs=np.arange(n_states * n_actions) if pairs is None else pairs,
            pair_offsets=np.asarray(offsets, dtype=np.int64),
            next_state=np.asarray(next_state),
            probability=np.array(probability, dtype=float),
            reward=np.ascontiguousarray(reward, dtype=float),
            terminated=np.ascontiguousarray(terminated, dtype=bool),
        )
        self._check_outcomes()
        self._normalize_probabilities()
        self._drop_impossible_outcomes()
        self._derive_fields()

    @classmethod
    def from_outcomes(cls, pair: ArrayLike, **arguments: Any) -> "TabularMDP":
        """From outcomes in any order: `pair` holds s·A + a for each, and replaces `offsets`."""
        pair = np.asarray(pair, dtype=np.int64)
        order = np.argsort(pair, kind="stable")
        pairs, counts = np.unique(pair, return_counts=True)
        arguments |= {name: np.asarray(arguments[name])[order] for name in _COLUMNS}
        try:
            return cls(pairs=pairs, offsets=np.append(0, counts.cumsum()), **arguments)
        except InvalidOutcomeError as error:
            raise InvalidOutcomeError(str(error), int(order[error.outcome])) from None

    @classmethod
    def from_table(cls, table: Table, start: ArrayLike | None = None) -> "TabularMDP":
        """From Gymnasium's `{s: {a: [(probability, next_state, reward, terminated)]}}`."""
        return cls.from_outcomes(**convert_table(table), start=start)

    @classmethod
    def from_arrays(
        cls, transitions: Any, rewards: Any, terminated: Any = False, start: ArrayLike | None = None
    ) -> "TabularMDP":
        """From dense (S, A, S) or SciPy sparse (S·A, S) probabilities.

        `rewards` and `terminated` are (S, A), or have one entry for each outcome: shaped like
        `transitions`, or flat in the order of its stored entries. A row of zeros, or an (S, A)
        reward of −inf, marks an action that is not allowed.
        """
        return cls(**convert_arrays(transitions, rewards, terminated), start=start)

    @classmethod
    def from_env(cls, env: Any) -> "TabularMDP":
        """From an environment's table, which is checked against its `step`."""
        check_env_table(env)
        core = env.unwrapped
        start: Any = getattr(core, "initial_state_distrib", None)
        if not has_tabular_model(core):
            return cls.from_table(core.P, start)
        is_same_start = np.allclose(start, core.mdp.start, atol=0)
        return core.mdp if is_same_start else core.mdp.replace(start=start)

    def replace(self, **changes: Any) -> "TabularMDP":
        """A copy with other rewards, probabilities, start or labels."""
        names = ("n_states", "n_actions", "start", "state_labels", "action_labels", *_COLUMNS)
        fields = {name: getattr(self, name) for name in names}
        if "offsets" not in changes:
            fields |= {"pairs": self.pairs, "offsets": self.pair_offsets}
        return TabularMDP(**fields | changes)

    @cached_property
    def allowed(self) -> np.ndarray:
        """(S, A) booleans."""
        return self.scatter_pairs(np.ones(len(self.pairs), bool), False)

    @cached_property
    def offsets(self) -> np.ndarray:
        """(S·A + 1,): the first outcome of every pair, allowed or not."""
        return np.append(0, self.scatter_pairs(np.diff(self.pair_offsets), 0).cumsum())

    @cached_property
    def uniform_policy(self) -> np.ndarray:
        """(S, A), over the allowed actions."""
        return self.scatter_pairs(self.uniform_pair_policy, 0.0)

    @cached_property
    def pair_states(self) -> np.ndarray:
        """(P,): the state of each allowed pair."""
        return self.pairs // self.n_actions

    @cached_property
    def uniform_pair_policy(self) -> np.ndarray:
        """(P,): `uniform_policy` at the allowed pairs."""
        counts = np.diff(self.state_offsets)
        return np.repeat(1 / counts, counts)

    def gather_pairs(self, table: np.ndarray) -> np.ndarray:
        """The allowed pairs' entries: (..., S, A) -> (..., P)."""
        return table[..., self.pair_states, self.pairs % self.n_actions]

    def scatter_pairs(self, values: np.ndarray, fill: float) -> np.ndarray:
        """(..., P) -> (..., S, A), with `fill` where an action is not allowed."""
        steps, size = values.shape[:-1], self.n_states * self.n_actions
        shape = (*steps, self.n_states, self.n_actions)
        if size == len(self.pairs):
            return values.reshape(shape)
        if size > MAX_PAIRS or size * np.prod(steps) > MAX_RESULT_SIZE:
            raise ValueError(f"an array of shape {shape} is too large: use the per-pair arrays")
        table = np.full((*steps, size), fill, values.dtype)
        table[..., self.pairs] = values
        return table.reshape(shape)

    def reduce_by_state(self, values: np.ndarray, operation: np.ufunc = np.add) -> np.ndarray:
        """Reduce over each state's allowed pairs: (..., P) -> (..., S)."""
        return operation.reduceat(values, self.state_offsets[:-1], axis=-1)

    def repeat_by_outcome(self, values: np.ndarray) -> np.ndarray:
        """Each allowed pair's entry, once for each of its outcomes."""
        return np.repeat(values, np.diff(self.pair_offsets), axis=-1)

    def to_table(self) -> dict[int, dict[int, list[tuple[float, int, float, bool]]]]:
        """Gymnasium's form. An action that is not allowed has an empty list."""
        columns = (self.probability, self.next_state, self.reward, self.terminated)
        rows = list(zip(*(column.tolist() for column in columns), strict=True))
        return {
            s: {a: rows[self.get_outcome_slice(s, a)] for a in range(self.n_actions)}
            for s in range(self.n_states)
        }

    def get_outcome_slice(self, state: int, action: int) -> slice:
        """The slice of one pair's outcomes in the flat arrays."""
        pair = state * self.n_actions + action
        return slice(*self.pair_offsets[self.pairs.searchsorted([pair, pair + 1])].tolist())

    def pair_of_outcome(self) -> np.ndarray:
        """The index s·A + a of each outcome."""
        return self.repeat_by_outcome(self.pairs)

    def group_pairs_by_size(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Batches of indices (n,) into `pairs` with k outcomes each, and of the outcomes (n, k)."""
        counts = np.diff(self.pair_offsets)
        for count in np.unique(counts):
            pairs = np.flatnonzero(counts == count)
            for batch in np.array_split(pairs, 1 + len(pairs) * count // 1_000_000):
                yield batch, self.pair_offsets[batch, None] + np.arange(count)

    @property
    def is_deterministic(self) -> bool:
        """Whether each pair has one distinct outcome."""
        first = self.repeat_by_outcome(self.pair_offsets[:-1])
        return all(np.array_equal(x, x[first]) for x in (self.successor, self.reward))

    @property
    def is_final(self) -> np.ndarray:
        """(S,): states, such as holes and goals, where every action terminates with reward 0."""
        state = self.pair_of_outcome() // self.n_actions
        is_absorbing = self.terminated & (self.reward == 0) & (self.next_state == state)
        return np.bincount(state[~is_absorbing], minlength=self.n_states) == 0

    def format_pair(self, pair: int) -> str:
        """Pair s·A + a, by its state and action labels."""
        state, action = divmod(int(pair), self.n_actions)
        return f"state {self.state_labels[state]!r}, action {self.action_labels[action]!r}"

    def __repr__(self) -> str:
        sizes = f"{self.n_states} states, {self.n_actions} actions, {len(self.reward)} outcomes"
        return f"TabularMDP({sizes})"

    def _set_fields(self, **values: Any) -> None:
        for name, value in values.items():
            object.__setattr__(self, name, value)

    def _reject_any(self, is_invalid: np.ndarray, describe: Callable[[int], str]) -> None:
        if is_invalid.any():
            outcome = int(is_invalid.argmax())
            pair = self.pairs[np.searchsorted(self.pair_offsets, outcome, side="right") - 1]
            raise InvalidOutcomeError(f"{self.format_pair(pair)}: {describe(outcome)}", outcome)

    def _check_outcomes(self) -> None:
        p, reward, target = self.probability, self.reward, self.next_state
        offsets = self.pair_offsets
        if len(offsets) != len(self.pairs) + 1 or not p.size:
            raise ValueError("a model needs at least one outcome, and S·A + 1 offsets")
        if {x.shape for x in (p, reward, target, self.terminated)} != {(offsets[-1],)}:
            raise ValueError(f"each outcome array must have shape ({offsets[-1]},)")
        if offsets[0] != 0 or (np.diff(offsets) < 0).any():
            raise ValueError("offsets must start at 0 and be nondecreasing")
        self._reject_any(~(p >= 0), lambda i: f"probability {p[i]:g} is not between 0 and 1")
        is_nonfinite = ~np.isfinite(reward) & (p > 0)
        self._reject_any(is_nonfinite, lambda i: f"reward {reward[i]} is not finite")
        is_state = (target >= 0) & (target < self.n_states)
        self._reject_any(~is_state, lambda i: f"next state {target[i]} is not a state of the model")

    def _normalize_probabilities(self) -> None:
        counts = np.diff(self.pair_offsets)
        firsts, pairs, counts = (
            x[counts > 0] for x in (self.pair_offsets[:-1], self.pairs, counts)
        )
        self._set_fields(pairs=pairs, pair_offsets=np.append(firsts, len(self.probability)))
        sums = np.repeat(np.add.reduceat(self.probability, firsts), counts)
        is_invalid = (sums < 1 - SUM_TOLERANCE) | (sums > 1 + SUM_TOLERANCE)
        self._reject_any(is_invalid, lambda i: f"the probabilities sum to {sums[i]:.8g}, not 1")
        np.divide(self.probability, sums, out=self.probability)

    def _drop_impossible_outcomes(self) -> None:
        keep = self.probability > 0
        if not keep.all():
            self._set_fields(**{name: getattr(self, name)[keep] for name in _COLUMNS})
            dropped = np.searchsorted(np.flatnonzero(~keep), self.pair_offsets)
            self._set_fields(pair_offsets=self.pair_offsets - dropped)

    def _derive_fields(self) -> None:
        state_offsets = self.pairs.searchsorted(np.arange(self.n_states + 1) * self.n_actions)
        n_allowed = np.diff(state_offsets)
        if not n_allowed.all():
            raise ValueError(f"state {self.state_labels[n_allowed.argmin()]!r} allows no action")
        target = np.ascontiguousarray(self.next_state, dtype=np.int32)
        terminates = bool(self.terminated.any())
        start = np.eye(1, self.n_states)[0] if self.start is None else self.start
        self._set_fields(
            next_state=target,
            start=validate_distribution("start", start, [(self.n_states,)]),
            state_offsets=state_offsets,
            max_actions=int(n_allowed.max()),
            successor=np.where(self.terminated, self.n_states, target) if terminates else target,
            max_outcomes=int(np.diff(self.pair_offsets).max()),
            max_reward=float(max(self.reward.max(), -self.reward.min())),
            terminates=terminates,
        )


def _validate_labels(
    name: str, labels: Sequence[Hashable] | None, count: int
) -> Sequence[Hashable]:
    if labels is not None and len(labels) != count:
        raise ValueError(f"{name} must have {count} entries, not {len(labels)}")
    return range(count) if labels is None else labels
