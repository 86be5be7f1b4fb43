"""One point at random arrivals: an open loop, held until its trial is settled."""

from __future__ import annotations

import itertools
import math
from array import array
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from sut.commands.sweep.estimates import Answered
from sut.commands.sweep.trial import Trial
from sut.harness.dispatcher import Dispatcher, Query
from sut.harness.loads.open_loop import Tally, send_on_schedule
from sut.harness.loads.traffic import Traffic
from sut.records.sweep import Point

WIDTH = len(Answered._fields)


class ArrivalMeter:
    def __init__(self, dispatcher: Dispatcher, traffic: Traffic, trial: Trial, patience: float) -> None:
        """Without a limit on it, a TTFT of `patience` seconds shows that the backend has fallen behind."""
        self._dispatcher, self._traffic, self._trial = dispatcher, traffic, trial
        self._tally = Tally({"ttft": patience} | {name: ms / 1000 for name, ms in trial.limits_ms.items()})
        # Rows of `Answered`, 0 until then. To convert or collect so many tuples would stall the sender.
        self._table = array("d")
        self._whole = 0  # so many of the first have their answers
        self._looks = list(trial.looks)
        self._judge = ThreadPoolExecutor(1)  # the sender cannot wait for the statistics
        self._verdict: Future[Point] | None = None
        self._settled: Point | None = None

    @property
    def answers(self) -> list[Answered]:
        rows = self._first(self._tally.sent)
        return [Answered._make([*row[:4], int(row[4]), int(row[5]), row[6]]) for row in rows]

    def _first(self, count: int) -> np.ndarray:
        return np.frombuffer(self._table[: count * WIDTH]).reshape(-1, WIDTH)

    def hold(self) -> Point:
        times = itertools.chain.from_iterable(
            map(np.ndarray.tolist, self._trial.times(np.random.default_rng()))
        )
        with self._judge:
            send_on_schedule(self._dispatcher, times, self._send, self._is_over)
        return self._settled or self._trial.point(self._first(self._tally.sent))

    def _send(self, at: float) -> None:
        place = len(self._table)
        self._table.extend([0] * WIDTH)

        def answered(query: Query) -> None:
            self._table[place : place + WIDTH] = array("d", Answered.of(query))

        self._tally.add(*self._traffic.send(at, answered))

    def _is_over(self) -> bool:
        while self._whole < self._tally.sent and self._table[self._whole * WIDTH]:
            self._whole += 1
        if self._verdict and self._verdict.done():
            point, self._verdict = self._verdict.result(), None
            self._settled = point if self._trial.is_settled(point) else None
        elif not self._verdict and self._whole >= min(self._looks, default=math.inf):
            self._verdict = self._judge.submit(self._trial.point, self._first(self._looks.pop(0)))
        return bool(self._settled) or not self._trial.allows(
            max(self._tally.late().values()), self._tally.sent
        )
