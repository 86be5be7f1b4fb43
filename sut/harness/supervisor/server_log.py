"""The log of a server that the worker started. The supervisor keeps it, since the worker may be killed."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from sut.records.result import SERVER_LOG_FILE
from sut.redaction import redact_file, redact_output
from sut.system.streams import inert

LAST_LINES, FIRST_ERRORS, LINE_CHARACTERS = 15, 3, 300
_COLOURS = re.compile(r"\x1b\[[\d;]*m")
_ERROR = re.compile(r"\b\w+(Error|Exception): |\berror: ")


def _lines(log: Path) -> Iterator[str]:
    with log.open(errors="replace") as file:
        for line in file:
            yield _COLOURS.sub("", line)


def end_of(log: Path) -> str:
    """Its last lines. vLLM's only say to look further up, so its first errors come before them."""
    errors: list[str] = []
    last: deque[str] = deque(maxlen=LAST_LINES)
    for whole in _lines(log):
        if line := whole.rstrip():
            last.append(line)
            if len(errors) < FIRST_ERRORS and _ERROR.search(line) and "WARNING" not in line:
                errors.append(line)
    if not last:
        return "The server's log is empty."
    earlier = [line for line in errors if line not in last]
    shown = redact_output("\n".join(["The server's log ends:", *earlier, *["..."] * bool(earlier), *last]))
    return "\n".join(inert(line[:LINE_CHARACTERS]) for line in shown.split("\n"))


def move_into(log: Path, folder: Path) -> None:
    redact_file(log)
    with (folder / SERVER_LOG_FILE).open("w") as kept:
        kept.writelines(_lines(log))
    log.unlink()
