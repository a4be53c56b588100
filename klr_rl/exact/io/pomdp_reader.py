"""Reads Cassandra's .pomdp format. Line breaks mean nothing in it, and a later entry wins."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from klr_rl.exact.mdp.pomdp import MAX_ENTRIES, TabularPOMDP
from klr_rl.utils.text_io import read_text

MAX_BYTES = 500_000_000
MAX_WRITTEN_ENTRIES = 40 * MAX_ENTRIES  # A wildcard lets a few bytes write a whole array.
SUM_TOLERANCE = 1e-3  # Public files round their probabilities to a few digits.
_SETS = ("states", "actions", "observations")
_KEYWORDS = {*_SETS, "discount", "values", "start", "T", "O", "R"}
_AFTER_KEYWORD = (":", "include", "exclude")
_AXES = {
    "T": ("actions", "states", "states"),
    "O": ("actions", "states", "observations"),
    "R": ("actions", "states", "states", "observations"),
}
_TOKEN = re.compile(r"[:*]|[+-]\s+(?=[\d.])[^\s:*]+|[^\s:*]+")
_ALL = slice(None)


def read_pomdp(path: str | Path) -> TabularPOMDP:
    """The model in a .pomdp file. With `values: cost`, its rewards are the negated costs."""
    return _Parser(path).parse_model()


class _Parser:
    def __init__(self, path: str | Path) -> None:
        self.path, self.tokens = path, _iterate_tokens(read_text(path, MAX_BYTES))
        self.token, self.line, self.previous_line = "", 1, 1
        self.preamble: dict[str, Any] = {}
        self.indices: dict[str, dict[Any, int]] = {}
        self.tables: dict[str, np.ndarray] = {}
        self.row_lines: dict[str, np.ndarray] = {}  # The line that last wrote to each row.
        self.reward_entries: list[tuple[tuple[Any, ...], np.ndarray]] = []
        self.written_count = 0
        self.following = next(self.tokens, ("", 1))
        self._take_token()

    def parse_model(self) -> TabularPOMDP:
        while self.token:
            if self.token not in _KEYWORDS:
                self._fail(f"expected T, O, R or a declaration, but found {self.token!r:.40}")
            if (keyword := self._take_token()) in _AXES:
                self._parse_entry(keyword)
            else:
                self._parse_declaration(keyword)
        self._allocate_tables()
        return TabularPOMDP(
            self._normalize_rows("T"),
            self._normalize_rows("O"),
            self._look_up_rewards,
            self.preamble.get("start"),
            self.preamble.get("discount"),
            *(self.preamble[name] for name in _SETS),
        )

    def _fail(self, cause: str, line: int | None = None) -> NoReturn:
        raise ValueError(f"{self.path}, line {line or self.line}: {cause}")

    def _take_token(self) -> str:
        token, self.previous_line = self.token, self.line
        self.token, self.line = self.following
        self.following = next(self.tokens, ("", self.line))
        return token

    def _take_colon(self, keyword: str) -> None:
        if self._take_token() != ":":
            self._fail(f"expected ':' after {keyword}", self.previous_line)

    def _take_list(self) -> list[str]:
        items: list[str] = []
        # A name such as R is a keyword only before a colon.
        while self.token and not (self.token in _KEYWORDS and self.following[0] in _AFTER_KEYWORD):
            if self.token == ":":
                self._fail(f"unknown keyword {items[-1] if items else ''!r:.40}")
            items.append(self._take_token())
        return items

    def _parse_declaration(self, keyword: str) -> None:
        line, is_listed = self.previous_line, self.token in ("include", "exclude")
        mode = self._take_token() if keyword == "start" and is_listed else ""
        self._take_colon(keyword)
        if keyword in self.preamble:
            self._fail(f"{keyword} is declared twice", line)
        items = self._take_list()
        if keyword in _SETS:
            value: Any = self._parse_labels(keyword, items, line)
        elif keyword == "start":
            value = self._parse_start(mode, items, line)
        elif keyword == "values":
            if (value := " ".join(items)) not in ("reward", "cost"):
                self._fail(f"values must be reward or cost, not {value!r:.40}", line)
        elif not 0 <= (value := _convert_number(" ".join(items))) <= 1:
            self._fail(f"discount must be a number from 0 to 1, not {' '.join(items)!r:.40}", line)
        self.preamble[keyword] = value

    def _parse_labels(self, keyword: str, items: list[str], line: int) -> Sequence[Any]:
        is_count = len(items) == 1 and not math.isnan(_convert_number(items[0]))
        if not items or (is_count and not (items[0].isdecimal() and float(items[0]) > 0)):
            self._fail(f"{keyword} must be a count of at least 1, or a list of names", line)
        sizes = {name: len(self.preamble.get(name, "1")) for name in _SETS}
        sizes[keyword] = float(items[0]) if is_count else len(items)  # type: ignore[assignment]
        if sizes["actions"] * sizes["states"] * max(sizes["states"], sizes[_SETS[2]]) > MAX_ENTRIES:
            self._fail(
                f"too many {keyword}: the limit is {MAX_ENTRIES:,} for actions × states × states, "
                "and for actions × states × observations",
                line,
            )
        self.indices[keyword] = {} if is_count else {name: i for i, name in enumerate(items)}
        if not is_count and len(self.indices[keyword]) < len(items):
            repeated = next(x for i, x in enumerate(items) if self.indices[keyword][x] != i)
            self._fail(f"{keyword} has the name {repeated!r:.40} twice", line)
        return range(int(items[0])) if is_count else items

    def _parse_start(self, mode: str, items: list[str], line: int) -> np.ndarray:
        if "states" not in self.preamble:
            self._fail("start must follow states", line)
        count, weights = len(self.preamble["states"]), np.array(list(map(_convert_number, items)))
        if not mode and items == ["uniform"]:
            return np.full(count, 1 / count)
        is_index = len(items) == 1 and items[0].isdecimal() and int(items[0][:18]) < count
        if mode or is_index or all(item in self.indices["states"] for item in items):
            is_listed = np.zeros(count, bool)
            for item in items:
                is_listed[self._find_index("states", item, line)] = True
            if not (weights := is_listed != (mode == "exclude")).any():
                self._fail("start leaves no state to start in", line)
        elif np.isnan(weights).any():
            self._fail(
                f"start has the unknown state {items[np.isnan(weights).argmax()]!r:.40}", line
            )
        elif len(items) != count:
            self._fail(f"start needs {count} probabilities, but has {len(items)}", line)
        elif weights.min() < 0 or abs(weights.sum() - 1) > SUM_TOLERANCE:
            self._fail(f"start must be probabilities that sum to 1, not {weights.sum():g}", line)
        return weights / weights.sum()

    def _find_index(self, axis: str, token: str, line: int) -> Any:
        if token == "*":
            return _ALL
        if token in self.indices[axis]:
            return self.indices[axis][token]
        count = len(self.preamble[axis])
        if not (token.isdecimal() and float(token) < count):
            self._fail(f"{token!r:.40} is none of the {count} {axis}, which count from 0", line)
        return int(token)

    def _allocate_tables(self) -> None:
        for name in (name for name in _SETS if name not in self.preamble):
            self._fail(f"{name} must be declared, before the first T, O or R")
        for key in () if self.tables else "TO":
            self.tables[key] = np.zeros([len(self.preamble[axis]) for axis in _AXES[key]])
            self.row_lines[key] = np.zeros(self.tables[key].shape[:2], int)

    def _parse_entry(self, key: str) -> None:
        self._allocate_tables()
        line, axes, index = self.previous_line, _AXES[key], list[Any]()
        while len(index) < len(axes) and (not index or self.token == ":"):
            self._take_colon(key)
            index.append(self._find_index(axes[len(index)], self._take_token(), self.previous_line))
        shape = [len(self.preamble[axis]) for axis in axes[len(index) :]]
        if len(shape) > 2:
            self._fail("R needs an action and a state before its numbers", line)
        values, lines = self._parse_values(key, shape, line)
        if key == "R":
            self.reward_entries.append(((*index, *[_ALL] * len(shape)), values))
            return
        self.tables[key][*index], self.row_lines[key][*index[:2]] = values, lines
        self.written_count += self.tables[key][*index].size
        if self.written_count > MAX_WRITTEN_ENTRIES:
            self._fail(f"wildcards have written over the limit of {MAX_WRITTEN_ENTRIES:,} entries")

    def _parse_values(self, key: str, shape: list[int], line: int) -> tuple[np.ndarray, Any]:
        """An entry's numbers, and the line of each row."""
        if key != "R" and shape and self.token in ("uniform", "identity", "reset"):
            word, size = self._take_token(), shape[-1]
            if word == "identity" and shape != [size, size]:
                self._fail("identity needs a whole square matrix", line)
            if word == "reset" and (key != "T" or len(shape) > 1):
                self._fail("reset stands for one row of T", line)
            uniform = np.full(size, 1 / size)
            start = self.preamble.get("start", uniform) if word == "reset" else uniform
            return np.eye(size) if word == "identity" else start, line
        numbers, lines, count = list[float](), [], math.prod(shape)
        while len(numbers) < count:
            if not math.isfinite(number := _convert_number(self.token)):
                is_end = not self.token or self.token in _KEYWORDS
                found = f"has {len(numbers)}" if is_end else f"has {self.token!r:.40}"
                self._fail(f"{key} needs {count} numbers here, but {found}", line * is_end)
            if key != "R" and not 0 <= number <= 1 + SUM_TOLERANCE:
                self._fail(f"the probability {self.token} is not from 0 to 1")
            lines += [self.line] * (len(shape) == 2 and not len(numbers) % shape[1])
            numbers.append(number)
            self._take_token()
        if not math.isnan(_convert_number(self.token)):
            self._fail(f"{key} on line {line} needs {count} numbers, but has more")
        return np.reshape(numbers, shape), lines or line

    def _normalize_rows(self, key: str) -> np.ndarray:
        sums = self.tables[key].sum(axis=2)
        for action, state in np.argwhere(abs(sums - 1) > SUM_TOLERANCE)[:1]:
            labels = self.preamble["actions"][action], self.preamble["states"][state]
            cause = f"sums to {sums[action, state]:g}, not 1"
            line = self.row_lines[key][action, state]
            row = f"{key} for action {labels[0]!r:.40} and state {labels[1]!r:.40}"
            self._fail(f"{row} {cause if line else 'is missing'}", line)
        return self.tables[key] / sums[..., None]

    def _look_up_rewards(self, *indices: np.ndarray) -> np.ndarray:
        """At the possible outcomes, since an array of all would be far larger."""
        sizes = [len(self.preamble[axis]) for axis in _AXES["R"]]
        winners = np.full(len(indices[0]), -1)  # The last entry that covers each outcome.
        patterns: dict[tuple[int, ...], dict[int, int]] = {}
        strides = [math.prod(sizes[axis + 1 :]) for axis in range(4)]
        for number, (index, _) in enumerate(self.reward_entries):
            axes = tuple(axis for axis in range(4) if index[axis] != _ALL)
            patterns.setdefault(axes, {})[sum(index[i] * strides[i] for i in axes)] = number
        for axes, numbers_by_key in patterns.items():
            keys, numbers = np.array(sorted(numbers_by_key.items())).T
            queries = sum((indices[i] * np.int64(strides[i]) for i in axes), 0 * winners)
            rows = keys.searchsorted(queries).clip(max=len(keys) - 1)
            winners = np.maximum(winners, np.where(keys[rows] == queries, numbers[rows], -1))
        blocks = [values for _, values in self.reward_entries] + [np.zeros(())]
        offsets = np.cumsum([0, *(block.size for block in blocks[:-1])])[winners]
        dimensions = np.array([block.ndim for block in blocks])[winners]
        offsets += (dimensions > 0) * indices[3] + (dimensions > 1) * indices[2] * sizes[3]
        rewards = np.concatenate([block.ravel() for block in blocks])[offsets]
        return 0.0 - rewards if self.preamble.get("values") == "cost" else rewards


def _iterate_tokens(text: str) -> Iterator[tuple[str, int]]:
    for number, line in enumerate(text.split("\n"), 1):
        for token in _TOKEN.findall(line.partition("#")[0]):
            yield "".join(token.split()), number


def _convert_number(token: str) -> float:
    """NaN for a name, even one that Python reads as a number, such as "inf"."""
    try:
        return math.nan if token[:1].isalpha() or "_" in token else float(token)
    except ValueError:
        return math.nan
