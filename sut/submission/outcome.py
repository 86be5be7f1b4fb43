"""What `sut submit` reports. docs/submitting.md describes each key."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qsl import InputError

if TYPE_CHECKING:
    from sut.submission.inference.runs import Measured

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

    @property
    def exit_code(self) -> int:
        return _EXIT_CODES[self.status]

    def add(self, measured: Measured, folder: Path) -> None:
        run = measured.performance
        self.results.append(
            {
                "scenario": run.scenario,
                "target_qps": run.settings["target_qps"],
                "tokens_per_second": run.tokens_per_second,
                "scores": measured.scores,
                "compliance": [test.test for test in measured.compliance],
                "folder": str(folder),
            }
        )


class Stopped(Exception):
    """Ends a submission with this status. Its finished runs are kept."""

    def __init__(self, status: str, reasons: list[str]) -> None:
        self.status, self.reasons = status, reasons


def refuse(faults: Iterable[str]) -> None:
    if found := list(dict.fromkeys(faults)):
        raise InputError("This cannot be submitted.\n" + "\n".join(f"- {fault}" for fault in found))


def stop_at(faults: Iterable[str]) -> None:
    if found := list(faults):
        raise Stopped("refused", found)


def slug(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9.-]+", "_", name).strip("_.-") or "unnamed"
