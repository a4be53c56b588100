"""Action masks (Huang and Ontañón, arXiv 2006.14171), and those known for Discrete states.

A mask has one entry for each value of each discrete component of the action, in order.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from klr_rl.agents.networks.arrays import DeviceConstant
from klr_rl.agents.networks.observations import DEFAULT_KEY, MASK_KEY, Observations
from klr_rl.risk import Array

MAX_TABLE_ENTRIES = 200_000_000
_UNKNOWN, _KNOWN, _VARYING = range(3)


class ActionMasks:
    """With Discrete observations, `table` has the mask that each state has shown."""

    def __init__(self, observation_space: spaces.Space, component_sizes: tuple[int, ...]) -> None:
        self.size, self.offsets = sum(component_sizes), np.cumsum([0, *component_sizes[:-1]])
        space: Any = observation_space
        has_table = isinstance(space, spaces.Discrete) and space.n <= MAX_TABLE_ENTRIES / self.size
        self.first_state, count = (int(space.start), int(space.n)) if has_table else (0, 0)
        self.table = DeviceConstant(np.ones((count, self.size), bool))
        self.status = np.full(count, _UNKNOWN, np.int8)
        self.is_tabular = has_table  # False once one state has shown two masks.

    @property
    def is_complete(self) -> bool:
        return self.is_tabular and bool((self.status == _KNOWN).all())

    def validate(self, masks: Any, count: int, is_final: Any = False) -> np.ndarray:
        """A (count, size) copy. A final state needs no legal action."""
        masks = np.array(masks, bool)
        if masks.size != count * self.size or (masks.ndim > 1 and count not in (1, len(masks))):
            raise ValueError(
                f"the action masks of {count} observations need the shape ({count}, {self.size}), "
                f"with an entry for each value of each component, but have {masks.shape}. To "
                "ignore an environment's masks, set use_action_masks=False"
            )
        masks = masks.reshape(count, self.size)
        has_action = np.logical_or.reduceat(masks, self.offsets, axis=1)
        if np.count_nonzero(has_action) < has_action.size:
            is_empty = ~has_action.all(axis=1)
            if (is_empty & np.logical_not(is_final)).any():
                raise ValueError("an action mask allows no action, in a state that is not final")
            masks[is_empty] = True
        return masks

    def record(self, states: np.ndarray, masks: np.ndarray) -> None:
        if not len(self.status):
            return
        rows, table = states - self.first_state, self.table.array
        if np.count_nonzero(is_new := self.status[rows] == _UNKNOWN):
            table[rows[is_new]], self.status[rows[is_new]] = masks[is_new], _KNOWN
            self.table.set(table)
        if np.count_nonzero(differs := table[rows] != masks):
            self.status[rows[differs.any(axis=1)]], self.is_tabular = _VARYING, False

    def get_masks(self, observations: Observations) -> Array | None:
        """Those that the batch carries, or else the table's, or else None."""
        if MASK_KEY in observations or not len(self.status):
            return observations.get(MASK_KEY)
        states = observations[DEFAULT_KEY]
        return self.table.get(states)[states - self.first_state]

    def are_known(self, states: np.ndarray, allow_unvisited: bool = False) -> np.ndarray:
        if not len(self.status):
            return np.zeros(len(states), bool)
        status = self.status[states.astype(np.int64) - self.first_state]
        return status != _VARYING if allow_unvisited else status == _KNOWN

    def get_state(self) -> dict[str, np.ndarray]:
        return {"table": self.table.array.copy(), "status": self.status.copy()}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        self.status[:], self.table.array[:] = state["status"], state["table"]
        self.table.set(self.table.array)
        self.is_tabular = bool(len(self.status)) and _VARYING not in self.status
