"""Read text as spreadsheets and editors save it, and write CSV that they open as it was meant."""

import codecs
import csv
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import charset_normalizer

from klr_rl.utils.file_io import open_output

# Text that a spreadsheet would run as a formula. Leading apostrophes make escaping reversible.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


def read_text(path: str | Path, max_bytes: int) -> str:
    """The text of a UTF-8, UTF-16 or Windows-1252 file, with "\\n" as its line terminator."""
    with Path(path).open("rb") as file:
        data = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise ValueError(f"{path} is larger than the limit of {max_bytes:,} bytes")
    return _decode_text(data, path)[0]


def read_first_lines(path: Path) -> tuple[list[str], str]:
    """The lines of a large file's first megabyte, and their encoding."""
    with path.open("rb") as file:
        data = file.read(2**20)
    text, encoding = _decode_text(
        data.rstrip(bytes(range(128, 256))), path
    )  # Not half a character.
    return text.split("\n"), encoding


def _decode_text(data: bytes, path: str | Path) -> tuple[str, str]:
    # An empty sample disables the prose heuristics, which misread tables: UTF-8 with many € signs
    # as cp1252, for one. The first encoding that decodes the whole file is then the best.
    match = charset_normalizer.from_bytes(
        data,
        cp_isolation=["utf_8", "utf_16", "cp1252"],
        steps=1,
        chunk_size=0,
        preemptive_behaviour=False,
    ).best()
    if match is None:
        raise ValueError(f"{path} is not UTF-8, UTF-16 or Windows-1252 text: save it as UTF-8")
    return re.sub(r"\r\n?", "\n", str(match)), match.encoding


def write_csv(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    """Write these rows, the header first, as a command's output. NaN becomes an empty cell."""
    with open_output(path) as stream:
        writer = csv.writer(codecs.getwriter("utf-8")(stream))
        writer.writerows(map(_escape_cell, row) for row in rows)


def unescape_cell(cell: str) -> str:
    """Remove the apostrophe that `write_csv` puts before a formula."""
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


def _escape_cell(value: Any) -> Any:
    if isinstance(value, str) and _FORMULA.match(value):
        return f"'{value}"
    return None if value != value else value
