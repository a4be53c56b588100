"""Named columns of numbers from a CSV or Parquet file, in time and memory linear in its size."""

__lazy_modules__ = ["pyarrow", "pyarrow.compute", "pyarrow.csv", "pyarrow.parquet"]

import csv
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.csv
import pyarrow.parquet

from klr_rl.exact.io.csv_numbers import FLAGS, infer_decimal_marks, parse_number
from klr_rl.utils.text_io import read_first_lines

PARQUET_SUFFIXES = (".parquet", ".pq")


def normalize_name(name: str) -> str:
    """So that "Next Observation 0" names the column next_observation_0."""
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


class ColumnReader:
    """`names` is known at once, and `load_columns` then reads those that are needed."""

    def __init__(self, path: Path, known_name: str) -> None:
        self.path, self.is_parquet = path, path.suffix.lower() in PARQUET_SUFFIXES
        self.first_row = 1  # A spreadsheet also counts the header.
        self.blank_rows: list[int] = []
        if self.is_parquet:
            self.names = pa.parquet.read_schema(path).names
        else:
            self._find_header(known_name)

    def load_columns(self, names: Sequence[str]) -> None:
        """Rows that are empty in all of them are left out."""
        for name in (name for name in names if self.names.count(name) > 1):
            raise ValueError(f"two columns are called {name!r}")
        table = (
            pa.parquet.read_table(self.path, columns=names)
            if self.is_parquet
            else self._read_csv(names)
        )
        is_empty = np.ones(len(table), bool)
        for column in table.columns:
            is_empty &= column.is_null().to_numpy()
        self.rows = np.delete(np.arange(len(table) + len(self.blank_rows)), self.blank_rows)[
            ~is_empty
        ]
        if not len(self.rows):
            raise ValueError("the log has no rows")
        self.table = table.filter(~is_empty) if is_empty.any() else table

    def fail(self, row: int, name: str, cause: str) -> NoReturn:
        raise ValueError(f"row {self.rows[row] + self.first_row}, column {name!r}: {cause}")

    def read_labels(self, name: str) -> np.ndarray:
        """Integers that are equal where the cells are."""
        column = self._get_complete_column(name).combine_chunks()
        return column.dictionary_encode().indices.to_numpy()

    def read_numbers(self, name: str) -> np.ndarray:
        """(n, 1), or (n, k) for a Parquet column of lists. Times become integers."""
        column, width = self._get_complete_column(name), 1
        if hasattr(column.type, "value_field"):
            lengths = pa.compute.list_value_length(column).to_numpy()
            for row in np.flatnonzero(lengths != lengths[0])[:1]:
                self.fail(row, name, f"it has {lengths[row]} numbers, not {lengths[0]}")
            column, width = pa.compute.list_flatten(column), lengths[0]
        values = column.to_numpy()
        if values.dtype.kind in "mM":
            values = values.astype(np.int64)
        elif values.dtype.kind not in "biuf":
            values = self._parse_cells(name, column.cast(pa.string()).combine_chunks(), width)
        if values.dtype.kind == "f" and (abs(values) < 2**53).all() and not (values % 1).any():
            values = values.astype(np.int64)  # As in 1.0, which pandas writes for 1.
        return values.reshape(-1, width)

    def _get_complete_column(self, name: str) -> Any:
        if (column := self.table[name]).null_count:
            self.fail(column.is_null().to_numpy().argmax(), name, "the value is missing")
        return column

    def _parse_cells(self, name: str, column: Any, width: int) -> np.ndarray:
        """As a spreadsheet shows numbers and booleans."""
        encoded = column.dictionary_encode()
        cells, codes = (
            [x.strip() for x in encoded.dictionary.to_pylist()],
            encoded.indices.to_numpy(),
        )
        mark = "." if self.is_parquet else infer_decimal_marks([], cells, self.separator)[1]
        numbers = np.empty(len(cells))
        for index, cell in enumerate(cells):
            try:
                if not cell:
                    raise ValueError("the value is missing")
                is_word = cell.isalpha() and cell.casefold() in FLAGS
                numbers[index] = (
                    FLAGS[cell.casefold()] if is_word else parse_number("it", cell, mark)
                )
            except ValueError as error:
                self.fail((codes == index).argmax() // width, name, str(error))
        return numbers[codes]

    def _find_header(self, known_name: str) -> None:
        lines, self.encoding = read_first_lines(self.path)
        for index, line in enumerate(lines[:50]):
            for separator in ",;\t|":
                names = [name.strip() for name in next(csv.reader([line], delimiter=separator), [])]
                if len(names) > 2 and normalize_name(known_name) in map(normalize_name, names):
                    self.names, self.separator, self.first_row = names, separator, index + 2
                    has_commas = separator != "," and re.search(
                        r"\d,\d", "".join(lines[index + 1 :])
                    )
                    self.decimal_mark = "," if has_commas else "."
                    return
        raise ValueError(
            f"no row is a header with the column {known_name!r}: name yours with reward="
        )

    def _skip_blank_row(self, row: Any) -> str:
        if row.text.strip():
            return "error"
        self.blank_rows.append(row.number - self.first_row)
        return "skip"

    def _read_csv(self, names: Sequence[str]) -> Any:
        return pa.csv.read_csv(
            self.path,
            pa.csv.ReadOptions(
                skip_rows=self.first_row - 1,
                column_names=self.names,
                encoding=self.encoding,
                use_threads=False,  # An error then has its row's number.
            ),
            pa.csv.ParseOptions(
                delimiter=self.separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=self._skip_blank_row,
            ),
            pa.csv.ConvertOptions(
                include_columns=names, decimal_point=self.decimal_mark, strings_can_be_null=True
            ),
        )
