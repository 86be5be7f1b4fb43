"""What a comparison finds. docs/comparing.md describes each member."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Literal

from qsl import InputError
from sut.wording import figure

Kind = Literal["throughput", "latency", "score", "count"]
Verdict = Literal["worse", "better", "mixed", "similar", "changed", "inconclusive"]
# In percent. A smaller change in speed counts as none, since a machine drifts by as much between runs.
SLIGHT = {"throughput": 5, "latency": 10, "score": 1}


@dataclass(frozen=True)
class Tolerances:
    """In percent of the old run's figure. None holds a figure to nothing."""

    max_slowdown: float | None = None
    max_latency_rise: float | None = None
    max_score_drop: float | None = None

    def __post_init__(self) -> None:
        for name, percent in vars(self).items():
            if percent is not None and not 0 <= percent < math.inf:
                raise InputError(f"--{name.replace('_', '-')} is a percentage from 0 up, not {percent:g}.")

    @property
    def given(self) -> bool:
        return any(percent is not None for percent in vars(self).values())


@dataclass(kw_only=True)
class Difference:
    name: str  # its key in result.json
    label: str
    kind: Kind
    old: float
    new: float
    change_percent: float | None  # None if the old figure is 0
    decides: bool = False  # whether it enters the conclusion. Only then has it an interval and a verdict
    low: float | None = None  # the ends of the interval of new minus old. None if open
    high: float | None = None
    verdict: Verdict | None = None
    tolerance_percent: float | None = None
    beyond_tolerance: bool = False
    where: str = ""  # the configuration and the concurrency, in a sweep or a bench
    intervals_overlap: bool = False  # whether chance could explain the change

    @classmethod
    def of(cls, name: str, label: str, kind: Kind, old: float, new: float, where: str) -> Difference:
        change = 100 * (new - old) / old if old else None
        return cls(name=name, label=label, kind=kind, old=old, new=new, change_percent=change, where=where)

    def judge(self) -> None:
        slight = self.old * SLIGHT[self.kind] / 100
        low, high = -math.inf if self.low is None else self.low, math.inf if self.high is None else self.high
        self.intervals_overlap = low <= 0 <= high
        if self.intervals_overlap or (self.kind != "score" and abs(self.new - self.old) < slight):
            self.verdict = "similar" if max(-low, high) <= slight else "inconclusive"
        else:
            self.verdict = "worse" if self.worse else "better"

    @property
    def interval(self) -> str:
        if not (self.decides and self.old):
            return ""
        low, high = ("?" if end is None else f"{end / self.old:+,.1%}" for end in (self.low, self.high))
        return f"{low} to {high}"

    @property
    def placed_label(self) -> str:
        return f"{self.label} at {self.where}" if self.where else self.label

    @property
    def worse(self) -> bool:
        return self.new > self.old if self.kind == "latency" else self.new < self.old

    @property
    def texts(self) -> tuple[str, str]:
        """The old figure and the new one."""
        digits = 6 if self.kind == "score" else 4
        return figure(self.old, digits), figure(self.new, digits)

    @property
    def change(self) -> str:
        return "" if self.change_percent is None else f"{self.change_percent:+,.1f}%"


@dataclass(frozen=True)
class PairedScore:
    metric: str
    samples: int
    mean_difference: float  # new minus old, in points of 100
    low: float  # the ends of its interval
    high: float
    better: int
    worse: int
    verdict: Verdict

    @property
    def interval(self) -> str:
        return f"95% interval {self.low:+.2f} to {self.high:+.2f}"


@dataclass(frozen=True)
class ChangedAnswer:
    qsl_idx: int
    metric: str | None
    old_score: float | None
    new_score: float | None
    old_answer: str
    new_answer: str
    reference: str | None
    prompt: str | None


def shared_start(old: str, new: str) -> int:
    """How many characters come before two answers part."""
    return sum(takewhile(bool, map(str.__eq__, old, new)))


@dataclass(kw_only=True)
class AnswerChanges:
    samples: int
    identical: int
    identical_share: float
    compared_by: Literal["text", "tokens"]
    paired: list[PairedScore] = field(default_factory=list)
    most_changed: list[ChangedAnswer] = field(default_factory=list)


@dataclass(kw_only=True)
class Comparison:
    old: str
    new: str
    verdict: Verdict
    conclusion: str
    passed: bool | None  # None without a tolerance
    failures: list[str]
    differences: list[Difference]
    answers: AnswerChanges | None
    setup_changes: dict[str, tuple[str | None, str | None]]
    notes: list[str]

    @property
    def exit_code(self) -> int:
        return 1 if self.passed is False else 0
