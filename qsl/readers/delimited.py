"""CSV and TSV as a Table."""

from __future__ import annotations

import csv
import re
import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from qsl.errors import InputError
from qsl.files import format_suffix, read_text
from qsl.table import Table, check_width, spelling
from qsl.wording import counted

MAX_TITLE_LINES = 20
_SEPARATOR_HINT = re.compile(r'"?sep=(.)"?[,;\t ]*', re.IGNORECASE)  # Excel's


class _Row(NamedTuple):
    line: int
    last_line: int
    cells: list[str]


def read_delimited(path: Path, wanted: frozenset[str]) -> Table:
    text = read_text(path)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # the default is below a long prompt
    lines = text.split("\n")
    header_line, separator, titles = _find_header(path, lines, wanted)
    (_, _, header), *rest = _rows(path, lines, header_line, separator)
    while header and not header[-1].strip():  # spreadsheets pad rows with empty cells
        header.pop()
    check_width(path, len(header))
    # With one column, "" is how an empty cell is written.
    body = [row for row in rest if _width(row.cells) or (len(header) == 1 and row.cells == [""])]
    for line, _, cells in body:
        if len(cells) < len(header) or _width(cells[len(header) :]):
            raise InputError(
                f"{path}: line {line} has {counted(len(cells), 'cell')}, but the header on line "
                f"{header_line} has {len(header)}. Cells holding the separator need quotes."
            )
        if cells[: len(header)] == header:
            raise InputError(f"{path}: line {line} repeats the header. If files were joined, delete it.")
    names = [name.strip() for name in header]
    for name in names:
        if name and names.count(name) > 1:
            raise InputError(f"{path}: the header on line {header_line} has two columns named {name!r}")

    notes = [f"{path}: the title above line {header_line} is skipped: {reprlib.repr(titles)}."] * bool(titles)
    if len(names) == 1 and body:
        notes += _doubts_about_one_column(path, rest, body, separator)
    columns = {name: [row.cells[index] for row in body] for index, name in enumerate(names) if name}
    return Table(str(path), columns, [row.line for row in body], header_line, tuple(notes))


def _find_header(path: Path, lines: list[str], wanted: frozenset[str]) -> tuple[int, str, list[str]]:
    """The header's line, its separator, and the titles above it. By default it is the first row."""
    default = "\t" if format_suffix(path) == ".tsv" else ","
    stated = None
    above: list[tuple[int, str, list[str]]] = []
    for number, line in enumerate(lines, 1):
        if not above and (hint := _SEPARATOR_HINT.fullmatch(line)):
            stated = hint[1]
            continue
        # Prompts are full of punctuation, so only the header can tell which separator is meant.
        separator = stated or max(default + ",;\t|", key=line.count)
        cells = [
            cell for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True)) if cell
        ]
        if not _width(cells):
            continue
        known = [spelling(cell) in wanted for cell in cells]
        # A row of data may hold the word "text" too, but then the real header above it is no narrower.
        # A title's own commas are followed by a space, which sets it apart from a header that has none.
        spaced = f"{separator} "
        titles = (
            len(title) < len(cells) or (spaced in lines[at - 1] and spaced not in line)
            for at, _, title in above
        )
        if any(known) and (all(known) or all(titles)):
            return number, separator, [" ".join(title) for _, _, title in above]
        above.append((number, separator, cells))
        if len(above) > MAX_TITLE_LINES:
            break
    if not above:
        raise InputError(f"{path} has no rows")
    return above[0][0], above[0][1], []


def _rows(path: Path, lines: list[str], header_line: int, separator: str) -> list[_Row]:
    """The header and all that follows it."""
    table_lines = lines[header_line - 1 :]
    spaced = f"{separator} " in table_lines[0]  # typed as "a, b": the space belongs to the separator
    ended = (line + "\n" for line in table_lines)
    reader = csv.reader(ended, delimiter=separator, skipinitialspace=spaced, strict=True)
    rows, line = [], header_line
    try:
        for cells in reader:
            rows.append(_Row(line, last_line := header_line + reader.line_num - 1, cells))
            line = last_line + 1
    except csv.Error as error:
        # Much TSV is written with no quoting at all. A doubled quote shows that this file is not.
        if separator == "\t" and _are_rows(table_lines, table_lines[0]) and not _has_quoting(table_lines):
            return [_Row(at, at, text.split("\t")) for at, text in enumerate(table_lines, header_line)]
        raise InputError(f"{path}: the row on line {line} has a stray or unclosed quote ({error})") from None
    for first, last, _ in rows if separator == "\t" else ():
        if last > first and _are_rows(lines[first - 1 : last], table_lines[0]):
            raise InputError(
                f"{path}: lines {first} to {last} each look like a row, but quotes join them into one. "
                "If they are one row, save the file as CSV or JSON Lines. If not, put each cell that starts "
                'with " in quotes, and double its own.'
            )
    return rows


def _are_rows(lines: list[str], header: str) -> bool:
    """Whether each line has the header's tabs. One that starts with a tab is more likely indented code."""
    tabs = header.count("\t")
    return tabs > 0 and all(
        line.count("\t") == tabs and (line[0] != "\t" or header[0] == "\t") for line in lines if line.strip()
    )


def _has_quoting(lines: list[str]) -> bool:
    return '"' in lines[0] or any('""' in line for line in lines)


def _doubts_about_one_column(path: Path, rows: list[_Row], body: list[_Row], separator: str) -> Iterator[str]:
    """With no separator to count, nothing shows where a row was meant to end."""
    kept = {row.line for row in body}
    if blank := [row.line for row in rows if row.line < body[-1].line and row.line not in kept]:
        yield f"{path}: skipped {counted(len(blank), 'blank line')} in its one column, from line {blank[0]}."
    if separator == "\t" and (joined := [row for row in body if row.last_line > row.line]):
        yield (
            f"{path}: quotes join lines {joined[0].line} to {joined[0].last_line} into one row "
            f"({counted(len(joined), 'such row')} in all)."
        )


def _width(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
