"""The programs that have passed, kept as they come, so that interrupted scoring does not run them again.

No failure is kept. A limit, a busy machine or a missing library can cause one that looks like any other.
"""

from __future__ import annotations

import hashlib
import json
from contextlib import suppress
from functools import cache
from pathlib import Path

from accuracy.programs.languages import Program


class Journal:
    """A line for each key. A file that cannot be used costs only time."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self.passed: set[str] = set()
        if path:
            with suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                self.passed = set(path.read_text(errors="replace").splitlines())

    def add(self, key: str) -> None:
        if self._path:
            with suppress(OSError), self._path.open("a") as file:
                file.write(f"\n{key}")  # the last write may have been cut short


def key_of(program: Program, tools: str) -> str:
    """Of all that decides a verdict: the program, its tests, the tools and this scorer."""
    tests = (
        program.tests if isinstance(program.tests, str) else [program.tests.length, program.tests.checksum]
    )
    facts = [
        program.language,
        program.code,
        tests,
        program.entry_point,
        program.as_official,
        tools,
        _own_code(),
    ]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]


@cache
def _own_code() -> str:
    files = sorted(path for path in Path(__file__).parent.rglob("*") if path.suffix in (".py", ".js"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
