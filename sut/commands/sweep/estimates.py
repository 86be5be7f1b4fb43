"""Figures with 95% intervals, and when a load has been held long enough."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from accuracy import stats
from sut.harness.dispatcher import Query
from sut.loadgen.settings.early_stopping import fewest_queries, passes
from sut.records.sweep import Point

TOLERANCE = 0.05  # of a steady throughput: its interval's half width, and the gap between its halves
FEWEST_BLOCKS, MOST_BLOCKS = 3, 10  # more are merged, since short ones depend on each other
LEAST_STREAMED_MS = 0.02  # tokens that follow each other more closely came in one piece
HELD = 0.99  # the share of requests that a limit holds
FEWEST_FOR_A_PROOF = fewest_queries(0, HELD)


class Answered(NamedTuple):
    issued_at: float
    finished_at: float
    ttft_ms: float
    tpot_ms: float
    input_tokens: int
    output_tokens: int
    cached_tokens: float = math.nan  # unless the backend tells

    @classmethod
    def of(cls, query: Query) -> Answered:
        seconds, cached = query.latencies(), query.cached_tokens
        ms = 1000 * seconds["ttft"], 0 if query.in_one_piece else 1000 * seconds["tpot"]
        lengths = len(query.prompt), len(query.output)
        return cls(query.issued_at, query.finished_at, *ms, *lengths, math.nan if cached is None else cached)


class Mark(NamedTuple):
    """The end of a block, with the totals so far."""

    time: float
    tokens: int
    answers: int


@dataclass(frozen=True)
class Window:
    marks: Sequence[Mark]

    @property
    def seconds(self) -> float:
        return self.marks[-1].time - self.marks[0].time

    @property
    def tokens_per_second(self) -> float:
        return (self.marks[-1].tokens - self.marks[0].tokens) / self.seconds

    @property
    def margin(self) -> float:
        """Half the interval of the throughput, from how its blocks scatter."""
        blocks = min(len(self.marks) - 1, MOST_BLOCKS)
        kept = np.linspace(0, len(self.marks) - 1, blocks + 1).round().astype(int)
        seconds, tokens, _ = np.diff([self.marks[index] for index in kept], axis=0).T
        error = stats.standard_error(tokens - self.tokens_per_second * seconds) / seconds.mean()
        return float(stats.student_t(blocks - 1) * error)

    @property
    def halves(self) -> tuple[Window, Window]:
        middle = (len(self.marks) - 1) // 2
        return Window(self.marks[: middle + 1]), Window(self.marks[middle:])

    @property
    def steady(self) -> bool:
        first, second = (half.tokens_per_second for half in self.halves)
        return max(self.margin, abs(second - first)) <= TOLERANCE * self.tokens_per_second

    def lasts(self, seconds: float) -> bool:
        return len(self.marks) > FEWEST_BLOCKS and self.seconds >= seconds


def final_window(marks: Sequence[Mark], least: float, most: float) -> Window | None:
    """None while the load must go on. The later half counts alone if only that is steady."""
    whole = Window(marks)
    for window in (whole, whole.halves[1]):
        if window.lasts(least) and window.steady:
            return window
    return whole if whole.lasts(most) else None


class Proof:
    """Counts the late requests as they come, since sorting them would hold the load up."""

    def __init__(self, limits_ms: Mapping[str, float]) -> None:
        self._limits_ms, self._late = limits_ms, dict.fromkeys(limits_ms, 0)
        self._requests, self._next_look = 0, FEWEST_FOR_A_PROOF if limits_ms else 0

    def add(self, answer: Answered) -> None:
        self._requests += 1
        for name, limit in self._limits_ms.items():
            self._late[name] += getattr(answer, f"{name}_ms") > limit

    def is_refuted(self) -> bool:
        late = max(self._late.values(), default=0)
        return late > 0 and stats.binomial_cdf(late - 1, self._requests, 1 - HELD) > HELD

    def is_settled(self) -> bool:
        """It looks only when the requests have doubled, since each look gives chance another try."""
        requests, late = self._requests, max(self._late.values(), default=0)
        if requests < self._next_look:
            return False
        self._next_look = 2 * requests
        return not self._limits_ms or passes(requests, late, HELD)


def point_of(
    users: int, window: Window, measured: Sequence[Answered] | np.ndarray, limits_ms: Mapping[str, float]
) -> Point:
    """A limit is proven by the test that LoadGen makes of a Server run."""
    _, _, ttft, tpot, prompts, answers, cached = np.asarray(measured).T
    rate, margin, blocks = window.tokens_per_second, window.margin, min(len(window.marks) - 1, MOST_BLOCKS)
    streamed = stats.percentile(tpot, 50) >= LEAST_STREAMED_MS
    observed = {"ttft": ttft, "tpot": tpot} if streamed else {"ttft": ttft}
    ms = {
        f"{name}_p{rank}": stats.percentile(observed[name], rank)
        for name in observed
        for rank in (50, 90, 99)
    }
    intervals: dict[str, stats.Interval] = {"tokens_per_second": (max(rate - margin, 0), rate + margin)}
    for name, values in observed.items():
        intervals |= {f"{name}_p{rank}_ms": _interval(values, rank, blocks) for rank in (90, 99)}
    if streamed:
        fast, slow = (1000 / end if end else None for end in intervals["tpot_p90_ms"])
        intervals["tokens_per_second_per_user"] = slow, fast
    late = {
        name: int((observed[name] > limit).sum()) for name, limit in limits_ms.items() if name in observed
    }
    missed = [name for name in late if ms[f"{name}_p99"] > limits_ms[name]]
    proven = [name for name in late if passes(len(measured), late[name], HELD)]
    return Point(
        concurrency=users,
        tokens_per_second=rate,
        tokens_per_second_per_user=1000 / ms["tpot_p90"] if streamed else None,
        requests_per_second=(window.marks[-1].answers - window.marks[0].answers) / window.seconds,
        ttft_p50_ms=ms["ttft_p50"],
        ttft_p90_ms=ms["ttft_p90"],
        ttft_p99_ms=ms["ttft_p99"],
        tpot_p50_ms=ms.get("tpot_p50"),
        tpot_p90_ms=ms.get("tpot_p90"),
        tpot_p99_ms=ms.get("tpot_p99"),
        missed=missed,
        unproven=[name for name in limits_ms if name not in missed + proven],
        steady=window.steady,
        seconds=window.seconds,
        requests=len(measured),
        mean_input_tokens=float(prompts.mean()),
        mean_output_tokens=float(answers.mean()),
        intervals=intervals,
        cached_share=None if np.isnan(cached).all() else float(np.nansum(cached) / prompts.sum()),
    )


def _interval(values: np.ndarray, percent: int, blocks: int) -> stats.Interval:
    """Requests in one batch share their luck, so it is at least as wide as the blocks' scatter makes it."""
    low, high = stats.percentile_interval(values, percent)
    if low is None or not (value := stats.percentile(values, percent)):
        return low, high
    estimates = stats.by_block(values, blocks, partial(stats.percentile, percent=percent))
    reach = math.exp(min(stats.block_margin(estimates), 100))
    return min(low, value / reach), high and max(high, value * reach)
