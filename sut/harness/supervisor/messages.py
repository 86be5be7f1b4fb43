"""What the worker tells its supervisor, beside the progress and notices that any child sends."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from sut.harness.supervisor.counters import Counter, outstanding_work
from sut.options import RunOptions
from sut.progress import Watcher
from sut.records.claim import Claim
from sut.records.result import RunResult
from sut.system.child import Parent


class Phase(Enum):
    PREPARING = "preparing"
    LOADING = "loading"
    RUNNING = "running"
    WAITING = "waiting for another client"  # which sends the requests, and has a time limit of its own
    CLOSING = "closing"
    SCORING = "scoring"
    RELEASING = "releasing the hardware"  # the SUT's `close`, once the result is whole

    def place(self, counters: memoryview) -> str:
        """Where a failure came, as the end of a sentence."""
        return outstanding_work(counters) if self is Phase.RUNNING else f"while {self.value}"


@dataclass(frozen=True)
class Stage:
    """A part of a phase. The shared counters cover the whole run, so it notes where they stood."""

    phase: Phase
    name: str
    done: int = 0
    total: int | None = None
    tokens_before: int = 0
    samples_before: int = 0


@dataclass(frozen=True)
class PartialResult:
    """The result so far, which the supervisor saves if the worker dies."""

    result: RunResult


@dataclass(frozen=True)
class Claimed:
    """The output folder is now this run's. Its lock follows, since the supervisor writes there last."""


@dataclass(frozen=True)
class ServerStarted:
    log: Path


@dataclass(frozen=True)
class Ending:
    refusal: str | None = None  # the message of an InputError
    failure: str | None = None
    in_folder: bool = False  # whether the refusal is a FolderError


class Reporter(Watcher):
    def __init__(self, supervisor: Parent, counters: memoryview, result: RunResult, claim: Claim) -> None:
        self.counters = counters
        self.phase = Phase.PREPARING
        self.claimed = False
        self._supervisor, self._result, self.claim = supervisor, result, claim

    def send_result(self) -> None:
        self._supervisor.send(PartialResult(self._result))

    def claim_folder(self) -> None:
        """This process keeps the lock too: it may outlive a killed supervisor for a moment."""
        lock = self.claim.take(self._result, self)
        self.claimed = True
        self.send_result()
        self._supervisor.send(Claimed(), lock.descriptor)

    def enter(self, phase: Phase, name: str, total: int | None = None) -> None:
        self.phase = phase
        self.send_result()
        tokens, samples = self.counters[Counter.TOKENS], self.counters[Counter.FINISHED]
        self._supervisor.send(Stage(phase, name, 0, total, tokens, samples))

    def progress(self, stage: str, done: int = 0, total: int | None = None, detail: str = "") -> None:
        self._supervisor.progress(stage, done, total)

    def inform(self, message: str) -> None:
        self._supervisor.inform(message)

    def notice(self, message: str) -> None:
        self._result.notes.append(message)
        self._supervisor.notice(message)

    def keep_log(self, log: Path) -> None:
        self._supervisor.send(ServerStarted(log))


Fail = Callable[[BaseException], None]  # ends the job from any of its threads, and never returns
Job = Callable[[RunOptions, RunResult, Reporter, Fail], None]  # must be picklable
