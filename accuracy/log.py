"""Reading and writing mlperf_log_accuracy.json."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qsl.errors import InputError
from qsl.files import read_text, reading

LOG_NAME = "mlperf_log_accuracy.json"


@dataclass(frozen=True, slots=True)
class Entry:
    position: int
    qsl_idx: int
    data: bytes
    token_data: bytes | None  # the first token, as reported for the time to first token
    token_count: int | None

    def __str__(self) -> str:
        return f"entry {self.position} (qsl_idx {self.qsl_idx})"


class EmptyLog(InputError):
    """As a performance run leaves it."""


class TruncatedLog(InputError):
    """Cut on purpose, as a submission must be."""


def log_text(answers: Mapping[int, bytes]) -> str:
    """A log as LoadGen writes it, for answers that were made without LoadGen. The keys are `qsl_idx`."""
    entries = (
        json.dumps({"seq_id": qsl_idx, "qsl_idx": qsl_idx, "data": data.hex().upper()})
        for qsl_idx, data in sorted(answers.items())
    )
    return "[\n" + ",\n".join(entries) + "\n]\n"


def read_entries(path: Path) -> list[Entry]:
    with reading(path):
        items = _parse(read_text(path), path)
        if not items:
            raise EmptyLog(
                f"{path} has no entries, as after a performance run; score a run made with --accuracy"
            )
        return [_entry(item, position, path) for position, item in enumerate(items)]


def _parse(text: str, path: Path) -> list[Any]:
    if not text or text.isspace():
        raise InputError(f"{path} is empty. The run crashed or is still going.")
    if not re.match(r"\s*\[", text):
        raise InputError(
            f"{path} is not a LoadGen accuracy log, which is a JSON list (see {LOG_NAME} in the run's folder)"
        )
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if re.search(r"^\.\.\. *$", text, re.MULTILINE):
            raise TruncatedLog(
                f"{path} was truncated for submission: its middle is replaced by '...'. "
                "Score the full log instead."
            ) from None
        if not text.rstrip().endswith("]"):
            raise InputError(
                f"{path} is truncated: it breaks off at line {error.lineno}. "
                "The run crashed or is still going."
            ) from None
        raise InputError(
            f"{path} is damaged at line {error.lineno}, character {error.colno}: {error.msg}"
        ) from None


def _entry(item: Any, position: int, path: Path) -> Entry:
    if not isinstance(item, dict) or type(item.get("qsl_idx")) is not int or "data" not in item:
        raise InputError(
            f"{path}: entry {position} lacks an integer qsl_idx or data; is this an accuracy log?"
        )
    where = f"{path}: entry {position} (qsl_idx {item['qsl_idx']})"
    count = item.get("token_count")
    if count is not None and type(count) is not int:
        raise InputError(f"{where} has a token_count that is not an integer: {count!r}")
    first = _unhex(item, "token_data", where) if "token_data" in item else None
    return Entry(position, item["qsl_idx"], _unhex(item, "data", where), first, count)


def _unhex(item: dict[str, Any], key: str, where: str) -> bytes:
    digits = item[key]
    if isinstance(digits, str) and len(digits) % 2:
        raise InputError(f"{where} has an odd number of hex digits ({len(digits)}) in {key}")
    try:
        return bytes.fromhex(digits)
    except (TypeError, ValueError):
        raise InputError(f"{where} has {key} that is not hexadecimal") from None
