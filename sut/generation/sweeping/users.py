"""A closed loop: each user sends its next request the moment that it has its answer."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np

from sut.generation.sweeping.estimates import Mark, Window, final_window, percentile_interval
from sut.harness.runs.dispatch import Query
from sut.harness.runs.session import Session
from sut.harness.supervision.counters import Counter
from sut.harness.workloads.traffic import PROMPT_STEP, evenly_spread
from sut.records.sweep import Interval, Point

BLOCKS_IN_LEAST = 8  # a block lasts at least the minimum duration over this
MOST_OPENING_ROUNDS = 3  # a first request that is lost or starved must not hold the measurement up
LEAST_STREAMED_MS = 0.02  # tokens that follow each other more closely came in one piece
Prompts = Iterator[tuple[int, np.ndarray]]


class Answered(NamedTuple):
    issued_at: float
    finished_at: float
    ttft_ms: float
    tpot_ms: float
    input_tokens: int
    output_tokens: int


def endless_prompts(session: Session) -> Prompts:
    """Rows in an order in which a short stretch has about the mix of lengths of them all."""
    dataset = session.workload.dataset
    if session.options.sends_new_prompts:
        # Unseeded, so that no server has the words in this order from another curve or an earlier sweep.
        shuffled = np.random.default_rng().permutation
        return ((row, shuffled(dataset.prompt(row))) for row in itertools.cycle(range(len(dataset))))
    ranks = evenly_spread(len(dataset), PROMPT_STEP).argsort().argsort()
    rows = dataset.lengths.argsort(kind="stable")[ranks].tolist()
    return ((row, dataset.prompt(row)) for row in itertools.cycle(rows))


class Users:
    """They all begin at once, on an idle backend. That burst is not measured."""

    def __init__(
        self, session: Session, prompts: Prompts, count: int, durations: tuple[float, float]
    ) -> None:
        self._session, self._prompts, self._count = session, prompts, count
        self._least, self._most = durations
        self.answers: list[Answered] = []
        self._sending, self._opening = True, count
        self._start = self._burst_end = time.perf_counter()
        self._last_mark: Mark | None = None
        self._marks: SimpleQueue[Mark] = SimpleQueue()

    def hold(self) -> Point:
        dispatcher = self._session.dispatcher
        first = list(itertools.islice(self._prompts, self._count))
        dispatcher.on_answer = self._answered
        for row, prompt in first:
            dispatcher.send(row, self._start, prompt)
        marks = [self._marks.get()]
        while not (window := final_window(marks, self._least, self._most)):
            marks.append(self._marks.get())
        self._sending = False
        dispatcher.drain()
        return self._point(window)

    def _answered(self, query: Query) -> None:
        """On the backend's thread, so that the next request waits before the backend looks for one."""
        now, latencies = time.perf_counter(), query.latencies(0)
        ttft_ms, tpot_ms = 1000 * latencies["ttft"], 1000 * latencies["tpot"]
        self.answers.append(
            Answered(
                query.issued_at, query.finished_at, ttft_ms, tpot_ms, len(query.prompt), len(query.output)
            )
        )
        if not self._sending:
            return
        row, prompt = next(self._prompts)
        self._session.dispatcher.send(row, now, prompt)
        if query.issued_at == self._start and not self._last_mark:
            self._opening -= 1
            self._burst_end = max(self._burst_end, query.first_token_at)
        if self._ends_block(now):
            self._last_mark = Mark(now, self._session.reporter.counters[Counter.TOKENS], len(self.answers))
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

    def _point(self, window: Window) -> Point:
        measured = self._measured(window)
        _, _, ttft, tpot, prompts, answers = np.array(measured).T
        rate, margin = window.tokens_per_second, window.margin
        (ttft_p50, ttft_p90, ttft_p99), (tpot_p50, tpot_p90, tpot_p99) = (
            np.percentile(values, [50, 90, 99], method="inverted_cdf").tolist() for values in (ttft, tpot)
        )
        intervals: dict[str, Interval] = {"tokens_per_second": (max(rate - margin, 0), rate + margin)}
        for name, values in (("ttft", ttft), ("tpot", tpot)):
            intervals |= {f"{name}_p{rank}_ms": percentile_interval(values, rank / 100) for rank in (90, 99)}
        if streamed := tpot_p90 >= LEAST_STREAMED_MS:
            fast, slow = (1000 / ms if ms else None for ms in intervals["tpot_p90_ms"])
            intervals["tokens_per_second_per_user"] = slow, fast
        return Point(
            concurrency=self._count,
            tokens_per_second=rate,
            tokens_per_second_per_user=1000 / tpot_p90 if streamed else None,
            requests_per_second=(window.marks[-1].answers - window.marks[0].answers) / window.seconds,
            ttft_p50_ms=ttft_p50,
            ttft_p90_ms=ttft_p90,
            ttft_p99_ms=ttft_p99,
            tpot_p50_ms=tpot_p50,
            tpot_p90_ms=tpot_p90,
            tpot_p99_ms=tpot_p99,
            steady=window.steady,
            seconds=window.seconds,
            requests=len(measured),
            mean_input_tokens=float(prompts.mean()),
            mean_output_tokens=float(answers.mean()),
            intervals=intervals,
        )
