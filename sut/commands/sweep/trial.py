"""Random arrivals at one rate: when each request is sent, what the answers show, and when that is enough."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from accuracy import stats
from sut.commands.sweep.estimates import (
    FEWEST_FOR_A_PROOF,
    HELD,
    MOST_BLOCKS,
    Answered,
    Mark,
    Window,
    point_of,
)
from sut.records.sweep import Point

FEWEST = 2 * MOST_BLOCKS  # requests
GROWTH = 1.5  # of the requests from one look to the next. Each look gives chance another try
# A queue forgets its state in about as many requests as the variance of the number in flight. One that grows,
# or is about to, never gets so many times that.
MEMORIES = 30
FEW_STRETCH, WANDER_STRETCH = 0.75, 1.5  # set on the queues of tests/commands/test_machines.py
LEAST_SHARE = 0.25  # of a proof's time. A lucky half minute may meet none of a server's pauses
DOUBT = 0.1  # on both sides, of a refutation. A wrong one costs a few machines, and never a limit
LATER = 1 / 3  # of the requests
BURST = 100  # so many requests may be late together at a rate that holds


class Trial:
    """It is judged at each of `looks`, once so many of its first requests have their answers."""

    def __init__(
        self,
        rate: float,
        limits_ms: Mapping[str, float],
        least: float,
        most: float,
        proving: bool,
        most_looks: int | None = None,
    ) -> None:
        self.rate, self.limits_ms, self.proving = rate, limits_ms, proving
        least = max(least, LEAST_SHARE * most * proving)
        self.looks = [max(math.ceil(rate * least), FEWEST_FOR_A_PROOF if proving and limits_ms else FEWEST)]
        while self.looks[-1] < (budget := int(rate * most)):
            self.looks.append(min(math.ceil(GROWTH * self.looks[-1]), budget))
        self.looks = self.looks[:most_looks]

    def times(self, random: np.random.Generator) -> Iterator[np.ndarray]:
        """Poisson arrivals. A few hundred may fall 10% short of the rate, and are then pressed together.

        They go on after the last look, whose requests must not finish on an idle backend.
        """
        reached = 0.0
        for start, end in itertools.pairwise([0, *self.looks, math.ceil(1.1 * self.looks[-1])]):
            times = random.exponential(1 / self.rate, end - start).cumsum()
            times = reached + times * min((end / self.rate - reached) / times[-1], 1)
            reached = times[-1]
            yield times

    def allows(self, late: int, sent: int) -> bool:
        """Whether, with so many late, it may yet pass."""
        if self.proving:  # which goes on until more than one burst has been late
            return late <= max(BURST, self.looks[0] / MOST_BLOCKS) + LATER * sent
        return late <= min(max((1 - HELD) * self.looks[-1], FEWEST / 2), BURST + 2 * (1 - HELD) * sent)

    def point(self, answers: Sequence[Answered] | np.ndarray) -> Point:
        """Of the first requests, in the order of their sending."""
        table = np.asarray(answers)
        in_flight = _in_flight(table)
        point = point_of(math.ceil(in_flight.mean()), _under_load(table), table, self.limits_ms)
        # Late requests come in bursts, which LoadGen's test takes for so many chances of their own.
        observed = {"ttft": table[:, 2], "tpot": table[:, 3]}
        doubtful = [
            name for name, ms in self.limits_ms.items() if _highest_p99(point, name, observed[name]) > ms
        ]
        return replace(
            point,
            rate=self.rate,
            refuted=self.proving
            and any(_is_often(observed[name] > self.limits_ms[name]) for name in point.missed),
            unproven=[
                name for name in self.limits_ms if name in {*point.unproven, *doubtful} - {*point.missed}
            ],
            steady=len(table) >= self.looks[0] and bool(MEMORIES * (in_flight.var() - 2) <= len(in_flight)),
        )

    def is_settled(self, point: Point) -> bool:
        if point.requests >= self.looks[-1] or point.proven or (point.steady and not self.proving):
            return True
        return point.refuted or any(
            self._is_out_of_reach(point, name) for name in point.missed + point.unproven
        )

    def _is_out_of_reach(self, point: Point, name: str) -> bool:
        """If even an exact p99 would not pass the last look. One that misses may yet be refuted."""
        if f"{name}_p99_ms" not in point.intervals:
            return True
        tail = point.p99_ms(name) - getattr(point, f"{name}_p50_ms")
        least = point.p99_ms(name) + tail * FEW_STRETCH * FEWEST_FOR_A_PROOF / self.looks[-1]
        return (
            name in point.unproven
            and point.requests >= LATER * self.looks[-1]
            and least > self.limits_ms[name]
        )


def _is_often(late: np.ndarray) -> bool:
    """Whether too many are late, by the scatter between blocks."""
    shares = [block.mean() for block in np.array_split(late, MOST_BLOCKS)]
    return bool(
        late.mean() - stats.student_t(MOST_BLOCKS - 1, DOUBT) * stats.standard_error(shares) > 1 - HELD
    )


def _in_flight(table: np.ndarray) -> np.ndarray:
    """At each arrival, once the idle backend has filled up. That climb would look like a growing queue."""
    issued, finished = table[:, 0], table[:, 1]
    filled = np.searchsorted(issued, issued[0] + np.percentile(finished - issued, 90))
    counts = np.arange(1, len(table) + 1) - np.searchsorted(np.sort(finished), issued)
    return counts[min(filled, len(table) // 2) :]


def _highest_p99(point: Point, name: str, values: np.ndarray) -> float:
    """A queue's worst bursts are rare, and a trial that has met none cannot tell so from its own scatter.

    So the tail is stretched while the requests are few, or their latency differs from block to block.
    """
    if (high := point.intervals.get(f"{name}_p99_ms", (None, None))[1]) is None:
        return math.inf
    wander = np.var([block.mean() for block in np.array_split(values, MOST_BLOCKS)]) / (values.var() or 1)
    stretch = FEW_STRETCH * FEWEST_FOR_A_PROOF / len(values) + WANDER_STRETCH * wander
    return float(high + stretch * (high - np.median(values)))


def _under_load(table: np.ndarray) -> Window:
    """From the first answer to the last request, or to the last answer if too few came before that."""
    _, finished, *_, tokens, _ = table[table[:, 1].argsort()].T
    count = int(np.searchsorted(finished, table[-1, 0]))
    count, totals = count if count >= FEWEST / 2 else len(table), tokens.cumsum()
    ends = np.unique(np.linspace(0, count - 1, MOST_BLOCKS + 1).round().astype(int)).tolist()
    return Window([Mark(float(finished[end]), int(totals[end]), end) for end in ends])
