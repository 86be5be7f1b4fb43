"""What `sut submit` reports. docs/submitting.md describes each key."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from qsl import InputError

_EXIT_CODES = {"done": 0, "refused": 1, "failed": 3}


@dataclass(kw_only=True)
class Submission:
    status: str = "done"
    reasons: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    rehearsal: bool
    checked: bool | None = None  # whether the official checker accepted it; None if it was not run
    results: list[dict[str, Any]] = field(default_factory=list)
    out: str
    suite: str = "inference"
    dry_run: bool = False
    plan: list[str] = field(default_factory=list)  # the runs, and then their time
    commands: list[str] = field(default_factory=list)  # MLCommons' own, which upload the folder

    @property
    def exit_code(self) -> int:
        return _EXIT_CODES[self.status]


class Stopped(Exception):
    """Ends a submission with this status. Its finished runs are kept."""

    def __init__(self, status: str, reasons: list[str]) -> None:
        self.status, self.reasons = status, reasons


def refuse(violations: Iterable[str]) -> None:
    if found := list(dict.fromkeys(violations)):
        raise InputError("This cannot be submitted.\n" + "\n".join(f"- {each}" for each in found))


def stop_at(violations: Iterable[str]) -> None:
    if found := list(violations):
        raise Stopped("refused", found)


def slug(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9.-]+", "_", name).strip("_.-") or "unnamed"
