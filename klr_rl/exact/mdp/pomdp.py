"""A finite partially observable model, and Bayes' rule for it.

The history includes the rewards, so a signal is a pair of an observation and a reward. The ordinary
belief is then a sufficient state for all weights.
"""

__lazy_modules__ = ["scipy"]

from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from klr_rl.exact.mdp.model import TabularMDP
from klr_rl.utils.validation import validate_distribution, validate_numbers

MAX_ENTRIES = 50_000_000  # Of `transitions`, of `emissions`, and of the possible outcomes.


class TabularPOMDP:
    """The probabilities are `transitions[a, s, s']` and `emissions[a, s', o]`.

    `rewards` broadcasts to (A, S, S, O), or is a function of the arrays a, s, s' and o. `gamma` is
    the discount that `solve` takes by default. `start` is uniform unless given.

    `action`, `state`, `next_state`, `observation`, `probability` and `reward` list the possible
    outcomes, by action and state. `signal` is each one's row of action, observation and reward
    in `signals`.
    """

    def __init__(
        self,
        transitions: ArrayLike,
        emissions: ArrayLike,
        rewards: Any,
        start: ArrayLike | None = None,
        gamma: float | None = None,
        state_labels: Sequence[Hashable] | None = None,
        action_labels: Sequence[Hashable] | None = None,
        observation_labels: Sequence[Hashable] | None = None,
    ) -> None:
        if np.ndim(emissions) != 3:
            raise ValueError("emissions must have the shape (actions, states, observations)")
        shape = self.n_actions, self.n_states, self.n_observations = np.shape(emissions)
        self.emissions = validate_distribution("emissions", emissions, [shape])
        self.transitions = validate_distribution(
            "transitions", transitions, [(*shape[:2], shape[1])]
        )
        start = np.full(self.n_states, 1 / self.n_states) if start is None else start
        self.start, self.gamma = validate_distribution("start", start, [(self.n_states,)]), gamma
        self.state_labels = state_labels or range(self.n_states)
        self.action_labels = action_labels or range(self.n_actions)
        self.observation_labels = observation_labels or range(self.n_observations)
        self._list_outcomes(rewards)

    def __repr__(self) -> str:
        sizes = f"{self.n_states} states, {self.n_actions} actions"
        return f"TabularPOMDP({sizes}, {self.n_observations} observations)"

    @cached_property
    def mdp(self) -> TabularMDP:
        """The same model with its state observed."""
        return TabularMDP.from_outcomes(
            self.state * self.n_actions + self.action,
            n_states=self.n_states,
            n_actions=self.n_actions,
            next_state=self.next_state,
            probability=self.probability,
            reward=self.reward,
            terminated=np.zeros(len(self.reward), bool),
            start=self.start,
        )

    def list_successors(self, belief: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The possible signals, their probabilities given their actions, and the next beliefs."""
        joint = self._successor_matrix @ belief
        cells = np.flatnonzero(joint)
        signals, rows = np.unique(self._cell_signals[cells], return_inverse=True)
        beliefs = np.zeros((len(signals), self.n_states))
        beliefs[rows, self._cell_states[cells]] = joint[cells]
        probabilities = beliefs.sum(axis=1)
        return signals, probabilities, beliefs / probabilities[:, None]

    def update_belief(
        self, belief: ArrayLike, action: int, observation: int, reward: float | None = None
    ) -> np.ndarray:
        """The belief after one step. Without a `reward`, only the observation counts."""
        belief = validate_distribution("belief", belief, [(self.n_states,)])
        signals, probabilities, beliefs = self.list_successors(belief)
        actions, observations, rewards = self.signals[signals].T
        is_match = (actions == action) & (observations == observation)
        if reward is not None:
            is_equal = is_match & (rewards == reward)  # Else it was rounded, as to float32.
            is_match = (
                is_equal if is_equal.any() else is_match & np.isclose(rewards, reward, 1e-6, 0)
            )
        if not is_match.any():
            raise ValueError(
                f"observation {observation} and reward {reward} cannot follow action {action} at "
                "this belief"
            )
        return probabilities[is_match] / probabilities[is_match].sum() @ beliefs[is_match]

    def _list_outcomes(self, rewards: Any) -> None:
        size, (action, state, target) = self.n_states, self.transitions.nonzero()
        rows = action * size + target
        if (count := np.count_nonzero(self.emissions, axis=2).ravel()[rows].sum()) > MAX_ENTRIES:
            raise ValueError(f"the model has {count:,} outcomes; the limit is {MAX_ENTRIES:,}")
        emitted = sparse.csr_array(self.emissions.reshape(-1, self.n_observations))[rows].tocoo()
        indices = *(x[emitted.row] for x in (action, state, target)), emitted.col
        self.action, self.state, self.next_state, self.observation = indices
        self.probability = self.transitions[indices[:3]] * emitted.data
        if not callable(rewards):
            shape = self.n_actions, size, size, self.n_observations
            if np.ndim(rewards) not in (0, 4):
                raise ValueError(f"rewards must have 4 axes, which broadcast to {shape}")
            table = np.broadcast_to(validate_numbers("rewards", rewards), shape)
        self.reward = rewards(*indices) if callable(rewards) else table[indices]
        if not np.isfinite(self.reward).all():
            raise ValueError("rewards must be finite")
        levels, codes = np.unique(self.reward, return_inverse=True)
        keys = (self.action * self.n_observations + self.observation) * len(levels) + codes
        _, firsts, self.signal = np.unique(keys, return_index=True, return_inverse=True)
        self.signals = np.column_stack([x[firsts] for x in (self.action, emitted.col, self.reward)])
        cells, rows = np.unique(self.signal * size + self.next_state, return_inverse=True)
        self._cell_signals, self._cell_states = np.divmod(cells, size)
        self._successor_matrix = sparse.csr_array(
            (self.probability, (rows, self.state)), shape=(len(cells), size)
        )
