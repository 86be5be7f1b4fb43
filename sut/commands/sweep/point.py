"""One point of a curve: a closed loop, held until its figures are steady or proven."""

from __future__ import annotations

import time
from queue import SimpleQueue

from sut.commands.sweep.estimates import Answered, Mark, Proof, Window, final_window, point_of
from sut.harness.dispatcher import Query
from sut.harness.loads.closed_loop import ClosedLoop
from sut.harness.loads.traffic import Traffic
from sut.harness.session import Session
from sut.harness.supervisor.counters import Counter
from sut.options.sweep import SweepOptions
from sut.records.sweep import Point

BLOCKS_IN_LEAST = 8  # a block lasts at least the minimum duration over this
MOST_OPENING_ROUNDS = 3  # a first request that is lost or starved must not hold the measurement up


class PointMeter:
    """The users all begin at once, on an idle backend. That burst is not measured."""

    def __init__(
        self, session: Session, traffic: Traffic, count: int, options: SweepOptions, proving: bool
    ) -> None:
        self._loop = ClosedLoop(session.dispatcher, traffic, self._answered)
        self._counters, self._count = session.reporter.counters, count
        self._least, self._most = options.durations
        self._limits_ms, self._proof = options.limits_ms, Proof(options.limits_ms) if proving else None
        self._most = options.proof_seconds if proving else self._most
        self.answers: list[Answered] = []
        self._opening = count
        self._start = self._burst_end = time.perf_counter()
        self._last_mark: Mark | None = None
        self._marks: SimpleQueue[Mark] = SimpleQueue()

    def hold(self) -> Point:
        self._loop.start(self._count, self._start)
        marks = [self._marks.get()]
        while not (window := self._final_window(marks)):
            marks.append(self._marks.get())
        self._loop.stop()
        measured = self._measured(Window(marks) if self._proof else window)  # a proof drops no request
        return point_of(self._count, window, measured, self._limits_ms)

    def _final_window(self, marks: list[Mark]) -> Window | None:
        window, whole = final_window(marks, self._least, self._most), Window(marks)
        if not self._proof or whole.lasts(self._most):
            return window
        if whole.lasts(self._least) and self._proof.is_refuted():
            return window or whole
        return window if window and self._proof.is_settled() else None

    def _answered(self, query: Query) -> None:
        now = time.perf_counter()
        self.answers.append(Answered.of(query))
        if not self._loop.sending:
            return
        if self._proof and self._last_mark and query.issued_at > self._burst_end:
            self._proof.add(self.answers[-1])
        if query.issued_at == self._start and not self._last_mark:
            self._opening -= 1
            self._burst_end = max(self._burst_end, query.first_token_at)
        if self._ends_block(now):
            self._last_mark = Mark(now, self._counters[Counter.TOKENS], len(self.answers))
            self._marks.put(self._last_mark)

    def _ends_block(self, now: float) -> bool:
        """A block is whole rounds of as many answers as users, since users of like lengths move in waves."""
        if not (last := self._last_mark):
            return not self._opening or len(self.answers) >= MOST_OPENING_ROUNDS * self._count
        whole = (len(self.answers) - last.answers) % self._count == 0
        return whole and now - last.time >= self._least / BLOCKS_IN_LEAST

    def _measured(self, window: Window) -> list[Answered]:
        """Those that finished in the window, and those that an unfair backend had kept waiting through it."""
        start, end = window.marks[0], window.marks[-1]
        within = [
            each for each in self.answers[start.answers : end.answers] if each.issued_at > self._burst_end
        ]
        slowest = max(each.finished_at - each.issued_at for each in within)
        return within + [each for each in self.answers[end.answers :] if end.time - each.issued_at > slowest]
