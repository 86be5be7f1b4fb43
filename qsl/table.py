"""Named columns of cells, whatever file they came from, and cells as text or token ids."""

from __future__ import annotations

import json
import math
import operator
import re
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Number
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from qsl.errors import InputError
from qsl.wording import counted

if TYPE_CHECKING:
    import pyarrow as pa

MAX_COLUMNS = 1000
MAX_COLUMN_LENGTH = 2**31  # in tokens or characters
_INT32 = np.iinfo(np.int32)

# The names that are looked for, in order of preference. The official datasets' come first.
TOKEN_COLUMNS = ("tok_input", "input_tokens")
TEXT_COLUMNS = ("text_input", "input", "prompt", "text")
CHAT_COLUMNS = ("messages", "conversations", "conversation", "turns")
PROMPT_COLUMNS = TEXT_COLUMNS + CHAT_COLUMNS
REFERENCE_COLUMNS = ("output", "gt_output", "ground_truth")


@dataclass(frozen=True)
class Table:
    source: str  # what messages call it
    columns: dict[str, list[Any]]
    lines: Sequence[int] = ()  # where each row starts, if the file has a row a line
    header_line: int | None = None
    notes: tuple[str, ...] = ()  # what the reader skipped or had to decide

    def __post_init__(self) -> None:
        if len({len(cells) for cells in self.columns.values()}) > 1:
            raise InputError(f"{self.source}: its columns differ in length")
        check_width(self.source, len(self.columns))
        if not len(self):
            raise InputError(f"{self.source} has no rows")

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), []))

    def head(self, n: int) -> Table:
        require_rows(self.source, n, len(self))
        return replace(self, columns={name: cells[:n] for name, cells in self.columns.items()})

    def find(self, *names: str) -> str | None:
        """The table's spelling of the first of `names` it has, ignoring case, spaces and underscores."""
        for name in names:
            if name in self.columns:
                return name
            alike = [have for have in self.columns if spelling(have) == spelling(name)]
            if len(alike) > 1:
                raise InputError(f"{self.source}: column {name!r} could be any of {alike}")
            if alike:
                return alike[0]
        return None

    def require(self, name: str) -> str:
        found = self.find(name)
        if found is None:
            raise self.lacks(f"column {name!r}")
        return found

    def lacks(self, what: str) -> InputError:
        header = f", from the header on line {self.header_line}" if self.header_line else ""
        return InputError(f"{self.source} has no {what}; its columns are {list(self.columns)}{header}")

    def cells(self, column: str) -> list[Any]:
        return self._within_limit(self.columns[column], column)

    def texts(self, column: str) -> list[str]:
        return [self.text(cell, row, column) for row, cell in enumerate(self.cells(column))]

    def token_ids(self, column: str) -> list[NDArray[np.int32]]:
        # A tokenizer gives a batch, even of one prompt.
        cells = [cell[0] if _is_nested(cell) and len(cell) == 1 else cell for cell in self.columns[column]]
        return [
            self._token_ids(cell, row, column) for row, cell in enumerate(self._within_limit(cells, column))
        ]

    def _within_limit(self, cells: list[Any], column: str) -> list[Any]:
        """A small pickle can put one long cell into every row."""
        if sum(map(operator.length_hint, cells)) > MAX_COLUMN_LENGTH:
            raise InputError(
                f"{self.source}: column {column!r} has more than the limit of "
                f"{MAX_COLUMN_LENGTH:,} tokens or characters"
            )
        return cells

    def text(self, cell: Any, row: int, column: str) -> str:
        if _is_missing(cell):
            raise self.cell_error(row, column, "has no value")
        # Numbers pass: answers to arithmetic are often stored as such.
        if not isinstance(cell, str | Number):
            raise self.cell_error(row, column, f"is not text: {reprlib.repr(cell)}")
        text = str(cell)
        try:
            text.encode()
        except UnicodeEncodeError as error:  # JSON can spell half an emoji; tokenizers reject it
            raise self.cell_error(row, column, f"has a broken character at position {error.start}") from None
        return text

    def _token_ids(self, cell: Any, row: int, column: str) -> NDArray[np.int32]:
        if _is_missing(cell):
            raise self.cell_error(row, column, "has no value")
        try:
            if _is_nested(cell):  # NumPy would first expand it, however large
                raise ValueError
            ids = np.asarray(json.loads(cell) if isinstance(cell, str) else cell)
            if ids.dtype == object:
                ids = np.asarray(ids.tolist())
        except (ValueError, TypeError, RecursionError):
            raise self.cell_error(row, column, f"is not a list of token ids: {reprlib.repr(cell)}") from None
        if ids.ndim == 2 and len(ids) == 1:  # the batch was an array, a tensor or JSON text
            ids = ids[0]
        if ids.size == 0:
            raise self.cell_error(row, column, "is an empty prompt")
        if ids.ndim != 1 or ids.dtype.kind not in "iu":
            raise self.cell_error(row, column, f"is not a list of integer token ids: {reprlib.repr(cell)}")
        if ids.max() > _INT32.max or ids.min() < _INT32.min:
            raise self.cell_error(row, column, "has a token id that does not fit in 32 bits")
        return ids.astype(np.int32)

    def cell_error(self, row: int, column: str, cause: str) -> InputError:
        return row_error(self.source, row, f", column {column!r} {cause}", self.lines)


def row_error(source: str, row: int, cause: str, lines: Sequence[int] = ()) -> InputError:
    return InputError(f"{source}: row {row}{cause}" + (f" (line {lines[row]})" if lines else ""))


def check_width(source: object, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(f"{source} has {columns:,} columns, and the limit is {MAX_COLUMNS:,}")


def require_rows(source: object, samples: int, rows: int) -> None:
    if not 1 <= samples <= rows:
        raise InputError(f"{source}: {samples:,} samples were asked for, but it has {counted(rows, 'row')}")


def spelling(name: str) -> str:
    return re.sub(r"[\s_]+", "_", name.strip().lower())


def _is_nested(cell: Any) -> bool:
    return isinstance(cell, list | tuple) and bool(cell) and isinstance(cell[0], list | tuple)


def _is_missing(cell: Any) -> bool:
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def table_of_records(source: str, records: Sequence[Any], lines: Sequence[int] = ()) -> Table:
    """From one dict a row. A key that a row lacks becomes None."""
    for row, record in enumerate(records):
        if not isinstance(record, dict):
            raise row_error(
                source, row, f" is not an object with named fields: {reprlib.repr(record)}", lines
            )
    names = dict.fromkeys(name for record in records for name in record)
    check_width(source, len(names))
    return Table(source, {str(name): [record.get(name) for record in records] for name in names}, lines)


def table_of_arrow(source: str, table: pa.Table) -> Table:
    from pyarrow import types

    def cells(column: pa.ChunkedArray) -> list[Any]:
        # Token lists become array views instead of millions of Python integers.
        is_list = types.is_list(column.type) or types.is_large_list(column.type)
        return list(column.to_numpy()) if is_list else column.to_pylist()

    return Table(source, dict(zip(table.column_names, map(cells, table.columns), strict=True)))
