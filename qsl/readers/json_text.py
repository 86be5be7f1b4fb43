"""JSON and JSON Lines as a Table. Tools write either under both .json and .jsonl."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from qsl.errors import InputError
from qsl.files import read_text
from qsl.table import CHAT_COLUMNS, TEXT_COLUMNS, TOKEN_COLUMNS, Table, spelling, table_of_records


def read_json(path: Path, wanted: frozenset[str]) -> Table:
    text = read_text(path)
    # splitlines would also split at U+2028.
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    first = next(iter(lines.values()), "").strip()
    if len(lines) != 1 and not first.startswith("[") and not first.endswith(("{", "[", ",", ":")):
        records = [_parse(line, path, first_line=number) for number, line in lines.items()]
        return table_of_records(str(path), records, list(lines))
    content = _parse(text, path, first_line=1)
    if isinstance(content, list):
        return table_of_records(str(path), content)
    table = _table_of_object(str(path), content, wanted) if isinstance(content, dict) else None
    return table or table_of_records(str(path), [content], list(lines)[:1])


def _table_of_object(source: str, content: dict[str, Any], wanted: frozenset[str]) -> Table | None:
    """The layouts of DataFrame.to_json and to_dict, and a list under one key. None if the object is a row."""
    if not content or any(_is_prompt(name, value) for name, value in content.items()):
        return None
    values, data = list(content.values()), content.get("data")
    if isinstance(content.get("columns"), list) and _is_list_of(data, list):
        return _table_of_split(source, content["columns"], content["data"])
    if _is_list_of(data, dict):
        return table_of_records(source, content["data"])
    if all(_is_list_of(value, dict) for value in values):
        if len(values) > 1:
            raise InputError(
                f"{source} holds several lists of rows, {list(content)}. Save one of them alone."
            )
        return table_of_records(source, values[0])
    if _is_list_of(values, dict):
        return _table_of_labelled(source, content, wanted)
    if _is_list_of(values, list) and any(_is_list_of(value, str | list) for value in values):
        return Table(source, content)
    return None


def _is_prompt(name: str, value: Any) -> bool:
    """Whether this is one row's prompt, as opposed to a column of them."""
    if spelling(name) not in (*TOKEN_COLUMNS, *TEXT_COLUMNS, *CHAT_COLUMNS):
        return False
    is_chat = spelling(name) in CHAT_COLUMNS and _is_list_of(value, str)
    return is_chat or isinstance(value, str) or _is_list_of(value, int | dict)


def _table_of_split(source: str, names: list[Any], rows: list[list[Any]]) -> Table:
    for row, cells in enumerate(rows):
        if len(cells) != len(names):
            raise InputError(f"{source}: row {row} does not have a value for each of the columns {names}")
    return table_of_records(source, [_unique(list(zip(names, cells, strict=True))) for cells in rows])


def _table_of_labelled(source: str, content: dict[str, dict[str, Any]], wanted: frozenset[str]) -> Table:
    """{column: {row: cell}} or {row: {column: cell}}. Only the keys can tell which."""

    def likeness_to_columns(keys: Iterable[str]) -> tuple[bool, bool]:
        return any(spelling(key) in wanted for key in keys), not all(key.isdigit() for key in keys)

    inner = dict.fromkeys(key for value in content.values() for key in value)
    if likeness_to_columns(inner) > likeness_to_columns(content):
        return table_of_records(source, list(content.values()))
    if likeness_to_columns(inner) == likeness_to_columns(content):
        raise InputError(
            f"{source}: its keys do not show which are columns and which are rows. "
            'Save it with to_json(orient="records").'
        )
    return Table(source, {name: [cells.get(row) for row in inner] for name, cells in content.items()})


def _is_list_of(value: Any, kind: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, kind) for item in value)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A dict would keep only the last value of a repeated key."""
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is repeated")
    return fields


def _parse(text: str, path: Path, *, first_line: int) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_unique)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}: line {first_line + error.lineno - 1}, character {error.colno} is not valid JSON "
            f"({error.msg}). A dataset is one JSON value, or one object on each line."
        ) from None
    except RecursionError:
        raise InputError(f"{path}: the JSON from line {first_line} is nested too deeply") from None
    except ValueError as error:  # a repeated key, or an integer of thousands of digits
        raise InputError(f"{path}: the JSON from line {first_line} cannot be read: {error}") from None
