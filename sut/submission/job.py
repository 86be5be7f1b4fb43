"""What one `sut submit` command holds and does in either suite."""

from __future__ import annotations

import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sut.progress import Watcher
from sut.submission.outcome import Submission, refuse
from sut.submission.questions import Ask, Questions
from sut.submission.source import build_files
from sut.submission.store import RunStore
from sut.submission.upload import Upload
from sut.workloads.benchmark import load_benchmark

RUNS_FOLDER = "runs"


@dataclass
class Job(ABC):
    definition: Any  # the suite's
    path: Path  # of the YAML file
    checker: Path | None
    outcome: Submission
    ask: Ask | None
    watcher: Watcher

    def __post_init__(self) -> None:
        self.root, self.rehearsal = Path(self.outcome.out), self.outcome.rehearsal
        self.folder = self.root / RUNS_FOLDER
        self.benchmark = load_benchmark(self.definition.benchmark)
        self.upload = Upload(self.root, self.folder, self.watcher)
        self.questions = Questions(self.folder / "system.json", self.ask, self.rehearsal)
        build_files()  # an installation that lacks them is refused now, and not after the runs

    @abstractmethod
    def carry_out(self) -> None:
        """Refuses what can be known to fail, makes and judges the runs, writes the upload, and checks it."""

    def admit(self, violations: Iterable[str], deviations: Iterable[str]) -> None:
        """Only a rehearsal may have `deviations`, such as another model or shorter runs."""
        self.deviations = list(dict.fromkeys(deviations))
        if self.deviations and not self.rehearsal:
            remedy = "To try the steps with another model, other data or shorter runs, add --rehearsal."
            violations = [*violations, *self.deviations, remedy]
        refuse(violations)

    def announce(self, plan: list[str], disk_bytes: int) -> None:
        """`disk_bytes` is what the runs may write."""
        if (free := shutil.disk_usage(self.folder).free) < disk_bytes:
            needs = (
                f"The runs may write {disk_bytes / 1e6:,.0f} MB, and {self.root} has {free / 1e6:,.0f} free."
            )
            refuse([f"{needs} Make room, or choose another --out."])
        self.outcome.plan = plan
        if not self.outcome.dry_run:  # whose summary has it
            for step in plan:
                self.watcher.inform(step)

    def new_store(self) -> RunStore:
        return RunStore(self.folder, self.watcher, self.outcome.notes)

    def remind(self, note: str) -> None:
        self.watcher.notice(note)
        self.outcome.notes.append(note)
