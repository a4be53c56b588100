"""Grid worlds written as text.

    ; Lines that start with a semicolon are comments.
    step = -1                           ; the reward of every move
    slip = 0.1                          ; the probability of going sideways instead
    G = reward 20, ends                 ; what entering a cell does
    $ = reward 90, ends, chance 0.1     ; ... on one entry in ten
    ~ = slip 0.5                        ; leaving this cell is more slippery

    S.~~.G
    .#HH#.
    ..$...

State `row·width + column` and the actions left, down, right, up are numbered as in FrozenLake.
"""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from klr_rl.exact.mdp.model import TabularMDP
from klr_rl.utils.text_io import read_text

ACTIONS = ("left", "down", "right", "up")
MOVES = np.array([(0, -1), (1, 0), (0, 1), (-1, 0)])  # (row, column) steps of the actions.
MAX_CELLS = 4_000_000


@dataclass(frozen=True)
class Cell:
    """The properties of a map symbol."""

    reward: float = 0.0  # For a move that ends here, added to the step's reward.
    ends: bool = False
    chance: float = 1.0  # The probability that `reward` and `ends` apply.
    slip: float | None = None  # Replaces the map's own on moves from here.
    wall: bool = False
    start: bool = False


DEFAULT_LEGEND = {
    ".": Cell(),
    "F": Cell(),
    "#": Cell(wall=True),
    "S": Cell(start=True),
    "G": Cell(reward=1.0, ends=True),
    "H": Cell(reward=-1.0, ends=True),
    "~": Cell(slip=0.5),
}


@dataclass(frozen=True)
class Grid:
    """A parsed map. Walls, and cells that always end the episode, are states of value 0."""

    rows: tuple[str, ...]
    legend: dict[str, Cell]
    step: float = 0.0
    slip: float = 0.0

    @property
    def shape(self) -> tuple[int, int]:
        """The number of rows and of columns."""
        return len(self.rows), len(self.rows[0])

    def get_cell(self, state: int) -> Cell:
        """The cell of a state."""
        row, column = divmod(state, self.shape[1])
        return self.legend[self.rows[row][column]]

    def get_layer(self, name: str) -> np.ndarray:
        """One field of `Cell` forevery state: (S,)."""
        symbols, kinds = np.unique(list("".join(self.rows)), return_inverse=True)
        values = [getattr(self.legend[symbol], name) for symbol in symbols]
        return np.array([self.slip if value is None else value for value in values])[kinds]

    def standable(self) -> np.ndarray:
        """Whether an episode can be in progress in each state: (S,)."""
        always_ends = self.get_layer("ends") & (self.get_layer("chance") == 1)
        return ~(self.get_layer("wall") | always_ends)

    def to_mdp(self) -> TabularMDP:
        """The model. Its outcomes are laid out as (state, action, direction, event or none)."""
        # Ahead, then to either side.
        directions = np.array([(a, a - 1, a + 1) for a in range(4)]) % 4
        target = self.compute_neighbors()[:, directions, None]
        slip = self.get_layer("slip")[:, None, None, None]
        p_move = np.concatenate([1 - slip, slip / 2, slip / 2], axis=2)
        is_event = np.array([True, False])
        chance = self.get_layer("chance")[target]
        probability = p_move * np.where(is_event, chance, 1 - chance)
        reward = self.step + is_event * self.get_layer("reward")[target]
        terminated = is_event & self.get_layer("ends")[target]
        next_state = np.repeat(target, 2, axis=3)

        final_states = np.flatnonzero(~self.standable())
        probability[final_states] = np.eye(1, 6).reshape(3, 2)
        reward[final_states], terminated[final_states] = 0.0, True
        next_state[final_states] = final_states[:, None, None, None]
        start = self.get_layer("start")
        return TabularMDP(
            n_states=len(start),
            n_actions=4,
            offsets=6 * np.arange(4 * len(start) + 1),
            next_state=next_state.ravel(),
            probability=probability.ravel(),
            reward=reward.ravel(),
            terminated=terminated.ravel(),
            start=start / start.sum(),
            action_labels=ACTIONS,
        )

    def compute_neighbors(self) -> np.ndarray:
        """Where a move in each direction leads: (S, 4). Walls and edges block it."""
        states = np.arange(math.prod(self.shape), dtype=np.int32)
        rows, columns = np.divmod(states[:, None], self.shape[1])
        moved = (rows + MOVES[:, 0], columns + MOVES[:, 1])
        target = np.ravel_multi_index(moved, self.shape, mode="clip").astype(np.int32)
        return np.where(self.get_layer("wall")[target], states[:, None], target)


def read_grid(path: str | Path) -> Grid:
    """Parse a map file."""
    text = read_text(path, 8 * MAX_CELLS)
    try:
        return parse_grid(text)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def parse_grid(text: str) -> Grid:
    """Parse a map. Spaces between cells, blank lines and comments are ignored."""
    legend = dict(DEFAULT_LEGEND)
    settings: dict[str, float] = {}
    rows: dict[int, str] = {}
    for number, line in enumerate(text.splitlines(), start=1):
        name, equals, value = (part.strip() for part in line.partition(";")[0].partition("="))
        try:
            if not equals:
                rows |= {number: "".join(name.split())} if name else {}
            elif name.lower() in ("step", "slip"):
                settings[name.lower()] = _parse_number(name.lower(), value)
            elif len(name) == 1:
                legend[name] = _parse_cell(value, start=name == "S")
            else:
                raise ValueError(f"{name!r} is not step, slip or a one-character symbol")
        except ValueError as error:
            raise ValueError(f"line {number}: {error}") from None
    _check_rows(rows, legend)
    return Grid(tuple(rows.values()), legend, **settings)


def _parse_cell(description: str, start: bool) -> Cell:
    properties: dict[str, Any] = {"start": start}
    for phrase in filter(None, re.split(r"\s*,(?!\d)\s*", description.lower())):
        word, *rest = phrase.split(maxsplit=1)
        if word in ("reward", "chance", "slip"):
            properties[word] = _parse_number(word, "".join(rest))
        elif word in ("ends", "wall", "start") and not rest:
            properties[word] = True
        else:
            known = "reward N, chance P, slip P, ends, wall or start"
            raise ValueError(f"{phrase!r} is not one of {known}, separated by commas")
    return Cell(**properties)


def _parse_number(name: str, text: str) -> float:
    try:
        value = float(text.replace("−", "-"))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"{name} must be a number such as 0.25, not {text!r}")
    if name in ("slip", "chance") and not 0 <= value <= 1:
        raise ValueError(f"{name} must be from 0 to 1, not {text}")
    return value


def _check_rows(rows: dict[int, str], legend: dict[str, Cell]) -> None:
    width = len(next(iter(rows.values()), ""))
    if width * len(rows) > MAX_CELLS:
        raise ValueError(f"the map has more than {MAX_CELLS:,} cells")
    for number, row in rows.items():
        for symbol in sorted(set(row) - legend.keys(), key=row.index):
            raise ValueError(
                f"line {number}: unknown symbol {symbol!r}; "
                f"define it with a line such as '{symbol} = reward 5, ends'"
            )
        if len(row) != width:
            raise ValueError(f"line {number}: {len(row)} cells, but the first row has {width}")
    if not any(legend[symbol].start for symbol in set("".join(rows.values()))):
        raise ValueError("the map has no start cell S")
