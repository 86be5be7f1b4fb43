"""What the supervised process tells its supervisor."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from multiprocessing.connection import Connection

from sut.harness.supervision.counters import Counter
from sut.options import RunOptions
from sut.progress import Watcher
from sut.records.result import RunResult


class Phase(Enum):
    PREPARING = "preparing"
    LOADING = "loading"
    RUNNING = "running"
    CLOSING = "closing"
    SCORING = "scoring"


@dataclass(frozen=True)
class Stage:
    """Progress. While running, the board's counts less their values here are the stage's own."""

    phase: Phase
    name: str
    done: int = 0
    total: int | None = None
    tokens_before: int = 0
    samples_before: int = 0


@dataclass(frozen=True)
class Notice:
    message: str
    warns: bool = True


@dataclass(frozen=True)
class Draft:
    result: RunResult
    claimed: bool  # whether the output folder is this run's yet


@dataclass(frozen=True)
class Ending:
    refusal: str | None = None  # the message of an InputError
    failure: str | None = None


class Reporter(Watcher):
    def __init__(self, connection: Connection, board: memoryview, result: RunResult) -> None:
        self.board = board
        self.phase = Phase.PREPARING
        self.claimed = False
        self._connection, self._result = connection, result
        self._sending = threading.Lock()

    def _send(self, *messages: object) -> None:
        with self._sending:
            for message in messages:
                self._connection.send(message)

    def enter(self, phase: Phase, name: str, total: int | None = None) -> None:
        self.phase = phase
        stage = Stage(phase, name, 0, total, self.board[Counter.TOKENS], self.board[Counter.FINISHED])
        self._send(Draft(self._result, self.claimed), stage)

    def progress(self, stage: str, done: int = 0, total: int | None = None, detail: str = "") -> None:
        self._send(Stage(self.phase, stage, done, total))

    def inform(self, message: str) -> None:
        self._send(Notice(message, warns=False))

    def notice(self, message: str) -> None:
        self._result.notes.append(message)
        self._send(Notice(message))

    def end(self, ending: Ending) -> None:
        self._send(Draft(self._result, self.claimed), ending)


Fail = Callable[[BaseException], None]  # ends the job from any of its threads, and never returns
Job = Callable[[RunOptions, RunResult, Reporter, Fail], None]  # must be picklable
