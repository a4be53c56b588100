"""Transition tables as spreadsheets save them.

state,action,next_state,probability,reward,terminated
good,run,worn,0.1,10,no
"""

import csv
import difflib
import io
import re
import unicodedata
import warnings
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path

import numpy as np

from klr_rl.exact.errors import InvalidOutcomeError
from klr_rl.exact.io.csv_numbers import CURRENCY, FLAGS, infer_decimal_marks, parse_number
from klr_rl.exact.mdp.converters import Row, convert_rows
from klr_rl.exact.mdp.model import TabularMDP
from klr_rl.utils.text_io import read_text, unescape_cell

COLUMNS = ("state", "action", "next_state", "probability", "reward", "terminated")
MAX_BYTES = 200_000_000

_HEADINGS = {name.replace("_", ""): name for name in COLUMNS} | {
    "idstatefrom": "state",  # These three are the names that CRAAM and MDPs.jl write.
    "idaction": "action",
    "idstateto": "next_state",
    "prob": "probability",
    "ends": "terminated",
    "terminal": "terminated",
    "done": "terminated",
}
_MAX_TITLE_ROWS = 50
_NUMBER = re.compile(r"\W*\d[\d\WeE]*")
_INTEGER = re.compile(r"(0|-?[1-9]\d{0,17})([.,]0{1,2})?")

Cells = dict[int, list[str]]  # The cells of each numbered row, in the order of COLUMNS.


def read_csv(path: str | Path, start: Hashable | list[Hashable] = None) -> TabularMDP:
    """Read a table with a row for each outcome. An error names the row, as a spreadsheet counts.

    `start` is the label of the start state, or a list of equally likely ones. The default is the
    state of the first row.
    """
    text = unicodedata.normalize("NFC", read_text(path, MAX_BYTES))
    try:
        separator = _find_separator(text) or ","
        cells = _read_cells(_read_records(text, separator))
        rows = list(_parse_rows(cells, separator))
        model = TabularMDP.from_outcomes(**convert_rows(rows))
        return replace_start(model, rows[0][0] if start is None else start)
    except InvalidOutcomeError as error:
        raise ValueError(f"{path}: row {list(cells)[error.outcome]}: {error}") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def replace_start(model: TabularMDP, start: Hashable | list[Hashable]) -> TabularMDP:
    """A copy that starts in the state with this label, or uniformly in a list of them."""
    # Compared as text, since a command line cannot tell the label "7" from 7.
    indices = {str(label): index for index, label in enumerate(model.state_labels)}
    weights = np.zeros(model.n_states)
    for label in start if isinstance(start, list | range) and start else [start]:
        if (index := indices.get(unicodedata.normalize("NFC", str(label)))) is None:
            raise ValueError(
                f"start={label!r} is not a state label; the first are {list(indices)[:8]}"
            )
        weights[index] = 1
    return model.replace(start=weights / weights.sum())


def has_table_header(path: Path) -> bool:
    """Whether the file has a table's header, outside what a map has as comments and settings."""
    text = read_text(path, MAX_BYTES)[:100_000]
    return bool(_find_separator(re.sub(r"(?m)^(; |.*=).*", "", text)))


def _find_separator(text: str) -> str:
    """The separator that splits a line into a header. Empty if none does."""
    lines = text.split("\n", _MAX_TITLE_ROWS)[:_MAX_TITLE_ROWS]
    return next((s for line in lines for s in ",;\t|" if _is_header(line.split(s))), "")


def _is_header(record: Iterable[str]) -> bool:
    return len(set(map(_normalize_heading, record)) & set(COLUMNS)) >= 3


def _read_records(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Numbered rows. A quoted cell may span lines, unless it looks like rows of the table."""
    sentinel = f"\n#0{separator * 4}"  # A comment row, unless an open quote includes it in a cell.
    reader = csv.reader(io.StringIO(text + sentinel), delimiter=separator, skipinitialspace=True)
    number = 1
    try:
        for record in reader:
            for cell in record:
                parts = re.split(f"[\n{separator}]", cell) if "\n" in cell else []
                if cell.count(separator) >= 4 and any(map(_NUMBER.fullmatch, parts)):
                    raise csv.Error("the rows after it would be part of one cell")
            yield number, record
            number += 1
    except csv.Error as error:
        raise ValueError(f'row {number}: a quote (") is not closed: {error}') from None


def _read_cells(records: Iterator[tuple[int, list[str]]]) -> Cells:
    header = next((record for _, record in records if _is_header(record)), None)
    if header is None:
        raise ValueError(f"no header row with the columns {', '.join(COLUMNS[:-1])}")
    names = [_normalize_heading(cell) for cell in header]
    _check_header(header, names)
    indices = [names.index(name) if name in names else len(names) for name in COLUMNS]
    # For each extra column, the first row of each value. An unnamed first one is a row index.
    extras: dict[int, dict[str, int]] = {
        index: {} for index, name in enumerate(names) if name not in COLUMNS and (name or index)
    }
    cells = {}
    for number, record in records:
        is_note = not "".join(record[1:]).strip() and "".join(record[:1]).strip()[:1] in ("", "#")
        if is_note or record == header:
            continue
        if "".join(record[len(names) :]).strip():
            raise ValueError(
                f"row {number}: more cells than the header has; put quotes around any that hold "
                "the separator, such as a decimal comma"
            )
        record = record[: len(names)] + [""] * (len(names) + 1)
        cells[number] = [unescape_cell(record[index].strip()) for index in indices]
        for name, cell in zip(COLUMNS[:-1], cells[number], strict=False):
            if not cell:
                raise ValueError(f"row {number}: {name} is empty")
        for index, first_rows in extras.items():
            first_rows.setdefault(record[index].strip().lower(), number)
    for index, first_rows in extras.items():
        _check_extra_column(header[index], first_rows, "terminated" in names)
    return cells


def _check_extra_column(heading: str, first_rows: dict[str, int], has_terminated: bool) -> None:
    """Skipping a yes/no column, which may mark the end of an episode, could change the problem."""
    true_rows = [number for value, number in first_rows.items() if FLAGS.get(value)]
    if true_rows and first_rows.keys() - {"?", "n/a", "na"} <= FLAGS.keys():
        cause = f"row {true_rows[0]}: the yes/no column {heading!r} is unknown"
        if not has_terminated:
            raise ValueError(f"{cause}; name it terminated if it ends the episode, or remove it")
        warnings.warn(f"{cause}, and is ignored", stacklevel=4)


def _normalize_heading(cell: str) -> str:
    word = re.sub(r"[\W_]", "", cell.lower())
    return _HEADINGS.get(word, word)


def _check_header(header: list[str], names: list[str]) -> None:
    others = {name: cell for name, cell in zip(names, header, strict=True) if name not in COLUMNS}
    for column in COLUMNS:
        if names.count(column) > 1:
            raise ValueError(f"the header has more than one {column} column")
        near = difflib.get_close_matches(column, others, n=1, cutoff=0.7)
        # Ignoring a misspelled `terminated` would silently solve another problem.
        if column not in names and (near or column != "terminated"):
            hint = f"; is {others[near[0]]!r} meant to be it?" if near else ""
            raise ValueError(f"the header has no {column} column{hint}")


def _parse_rows(cells: Cells, separator: str) -> Iterator[Row]:
    states, actions = _parse_labels(cells, columns=(0, 2)), _parse_labels(cells, columns=(1,))
    probabilities, rewards = ([row[column] for row in cells.values()] for column in (3, 4))
    probability_mark, reward_mark = infer_decimal_marks(probabilities, rewards, separator)
    currencies: set[str] = set()
    for number, (state, action, target, probability, reward, flag) in cells.items():
        try:
            p = parse_number("probability", probability, probability_mark)
            r = parse_number("reward", reward, reward_mark)
            currencies.update(CURRENCY.findall(reward))
            if len(currencies) > 1:
                raise ValueError(f"rewards mix the currencies {' and '.join(sorted(currencies))}")
            if not 0 <= p <= 1:
                raise ValueError(f"probability {probability} is not between 0 and 1")
            if flag.lower() not in FLAGS:
                raise ValueError(f"terminated must be true or false, not {flag!r}")
        except ValueError as error:
            raise ValueError(f"row {number}: {error}") from None
        yield states[state], actions[action], states[target], p, r, FLAGS[flag.lower()]


def _parse_labels(cells: Cells, columns: tuple[int, ...]) -> dict[str, Hashable]:
    """Each spelling's label: an int if all are integers, and otherwise the text itself."""
    rows = {row[column]: number for number, row in cells.items() for column in columns}
    matches = [_INTEGER.fullmatch(text) for text in rows]
    if all(matches):
        return {match[0]: int(match[1]) for match in matches if match}
    spellings: dict[str, str] = {}
    for (text, number), match in zip(rows.items(), matches, strict=True):
        other = spellings.setdefault(match[1] if match else " ".join(text.lower().split()), text)
        if other != text and len(text + other) > 2:
            raise ValueError(
                f"row {number}: {text!r} differs only in case, spacing or decimals from {other!r} "
                f"in row {rows[other]}; make them identical or clearly distinct"
            )
    return {text: text for text in rows}
