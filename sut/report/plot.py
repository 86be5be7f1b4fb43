"""A chart's geometry. Places are percentages, so that the template's SVG fits any width with legible text."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

MOST_TICKS = 6
DIGIT_WIDTH, LABEL_HEIGHT = 2.5, 5  # in percent of a narrow chart


@dataclass(frozen=True)
class Axis:
    title: str
    ticks: list[float]
    end: float
    logarithmic: bool = False

    @classmethod
    def from_zero(cls, title: str, top: float) -> Axis:
        least = (top if top > 0 else 1) / (MOST_TICKS - 1)
        steps = (factor * 10.0 ** math.floor(math.log10(least)) for factor in (1, 2, 5, 10))
        step = next(step for step in steps if step >= least)
        ticks = [step * index for index in range(max(1, math.ceil(top / step)) + 1)]
        return cls(title, ticks, ticks[-1])

    def cut_at(self, end: float) -> Axis:
        return replace(self, ticks=[tick for tick in self.ticks if tick <= end], end=end)

    @classmethod
    def spanning(cls, title: str, values: Iterable[float], wide: float = 30) -> Axis:
        """Logarithmic if the values span a factor of `wide` or more."""
        positive = [value for value in values if value > 0] or [1]
        low, high = min(positive), 1.05 * max(positive)
        if high < wide * low:
            return cls.from_zero(title, high)
        first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
        stride = math.ceil((last - first) / (MOST_TICKS - 1))
        ticks = [10.0**power for power in range(first, last + stride, stride)]
        return cls(f"{title}, log scale", ticks, ticks[-1], logarithmic=True)

    def place(self, value: float) -> float:
        ends = self.ticks[0], self.end, min(max(value, self.ticks[0]), self.end)
        low, high, at = map(math.log, ends) if self.logarithmic else ends
        return round(100 * (at - low) / (high - low), 2)

    def edges(self, bins: int) -> np.ndarray:
        """Bins of equal width on the page."""
        return (np.geomspace if self.logarithmic else np.linspace)(self.ticks[0], self.end, bins + 1)


@dataclass(frozen=True)
class Dot:
    x: float
    y: float
    kind: str
    text: str
    large: bool = False
    label: str = ""
    span: tuple[float, ...] = ()  # the ends of y's interval


@dataclass(frozen=True)
class Series:
    colour: int
    points: list[tuple[float, float]]
    filled: bool = True
    dots: list[Dot] = field(default_factory=list)

    @classmethod
    def steps(cls, colour: int, edges: np.ndarray, heights: np.ndarray) -> Series:
        corners = zip(np.repeat(edges, 2).tolist(), [0, *np.repeat(heights, 2).tolist(), 0], strict=True)
        return cls(colour, list(corners))


@dataclass(frozen=True)
class Rule:
    """A line across the chart, at a value of one axis."""

    axis: str
    value: float
    kind: str
    text: str


@dataclass(frozen=True)
class Label:
    text: str
    colour: int
    x: float
    y: float
    side: int  # 1 is right of that place, and -1 left


@dataclass(frozen=True)
class Chart:
    title: str
    x: Axis
    y: Axis
    series: list[Series]
    rules: list[Rule] = field(default_factory=list)
    captions: list[str] = field(default_factory=list)
    wide: bool = False

    def labels(self) -> list[Label]:
        """Each goes right of its dot, or else left, where it covers no dot and no other label.

        If both sides are taken it is left out. A large or an earlier dot chooses first.
        """
        dots = [(series.colour, dot) for series in self.series for dot in series.dots]
        places = {dot: (self.x.place(dot.x), self.y.place(dot.y)) for _, dot in dots}
        taken = [(x - DIGIT_WIDTH, x + DIGIT_WIDTH, y) for x, y in places.values()]  # left, right and height
        labels = []
        for colour, dot in sorted(dots, key=lambda each: not each[1].large):
            (x, y), reach = places[dot], DIGIT_WIDTH * (len(dot.label) + 1)
            for side in (1, -1) if dot.label else ():
                left, right = sorted([x + side * DIGIT_WIDTH, x + side * reach])
                level = [(start, end) for start, end, at in taken if 0 < at - y < 2 * LABEL_HEIGHT]
                if left > 0 and right < 100 and not any(left < end and start < right for start, end in level):
                    taken.append((left, right, y + LABEL_HEIGHT))
                    labels.append(Label(dot.label, colour, x, y, side))
                    break
        return labels

    def outline(self, series: Series) -> str:
        return " ".join(f"{self.x.place(x):g},{100 - self.y.place(y):.4g}" for x, y in series.points)
