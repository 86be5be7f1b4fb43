"""Figures with 95% intervals, and when a load has been held long enough."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from accuracy.stats import student_t
from sut.records.sweep import Interval

TOLERANCE = 0.05  # of a steady throughput: its interval's half width, and the gap between its halves
FEWEST_BLOCKS, MOST_BLOCKS = 3, 10  # more are merged, since short ones depend on each other
_TAIL = 0.025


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
        scatter = np.std(tokens - self.tokens_per_second * seconds, ddof=1)
        return float(student_t(blocks - 1) * scatter / (blocks**0.5 * seconds.mean()))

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


def percentile_interval(values: NDArray[np.float64], share: float) -> Interval:
    """Two of the values, between which the true percentile lies whatever their distribution."""
    ordered, count = np.sort(values), len(values)
    # The number of values below the true percentile is binomial.
    below = np.arange(count)
    ratios = np.log((count - below) / (below + 1) * share / (1 - share))
    at_most = np.exp(count * np.log1p(-share) + np.concatenate([[0], ratios.cumsum()])).cumsum()
    low, high = np.searchsorted(at_most, [_TAIL, 1 - _TAIL])
    return float(ordered[low - 1]) if low else None, float(ordered[high]) if high < count else None
