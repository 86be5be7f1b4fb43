"""Scores, the bounds on them, and accuracy.txt."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from accuracy.graders import ROUGE_METRICS
from accuracy.scheme import Form
from qsl.files import MAX_PRINTOUT_BYTES, read_text

# 'name': 1.5, with the number quoted or not, and in NumPy 2's np.float64(...) or not.
_FIGURE = re.compile(r"'([\w-]+)':\s+(?:np\.\w+\()?'?(\d+(?:\.\d*)?(?:e[-+]?\d+)?)(?=['),}]|\s*$)", re.M)


@dataclass(frozen=True)
class Bound:
    minimum: float | None = None
    maximum: float | None = None

    def __post_init__(self) -> None:
        if any(math.isnan(limit or 0) for limit in (self.minimum, self.maximum)):
            raise ValueError("a bound must be a number, since every score would pass nan")


@dataclass(frozen=True)
class ScoredAnswer:
    qsl_idx: int
    metric: str
    score: float | None  # from 0 to 100; None if it was not scored
    answer: str
    reference: str
    why: str | None = None  # it has no conclusion, or its program failed or was not run


@dataclass(frozen=True)
class Score:
    scores: dict[str, float | int]
    token_dtype: str
    passed: bool | None  # None without bounds
    failures: list[str]  # why it did not pass
    warnings: list[str]
    bounds: dict[str, Bound] = field(default_factory=dict)
    unscored: dict[str, str] = field(default_factory=dict)  # metric -> why
    answers: list[ScoredAnswer] = field(default_factory=list, repr=False)
    form: Form = "dict"
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)  # 95%, of the graded metrics
    at_token_limit: int | None = None  # answers that the limit cut off. None where that is unknown

    def accuracy_txt(self) -> str:
        """The reference scorer's output. The checker matches a Python dict's quoting, so JSON will not do."""
        notes = f"Not scored: {', '.join(self.unscored)}\n" if self.unscored else ""
        if self.form == "lines":
            return notes + "".join(f"\n{name!r}: {value:.3f}" for name, value in self.scores.items()) + "\n"
        quoted = ROUGE_METRICS if self.form == "quoted" else ()
        figures = {name: str(value) if name in quoted else value for name, value in self.scores.items()}
        return f"{notes}\nResults\n\n{figures}\n"


def read_accuracy_txt(path: Path | str) -> dict[str, float]:
    return figures_in(read_text(Path(path), MAX_PRINTOUT_BYTES))


def figures_in(printed: str) -> dict[str, float]:
    """The figures in what a scorer printed, ours or an official one."""
    # What comes before the heading is progress, in which mixtral's scorer prints dicts of its own.
    results = re.split(r"^Results\s*$", printed, flags=re.M)[-1]
    return {
        name: int(number) if number.isdigit() else float(number) for name, number in _FIGURE.findall(results)
    }


def missed_bounds(scores: Mapping[str, float | int], bounds: Mapping[str, Bound]) -> list[str]:
    missed = []
    for metric, bound in bounds.items():
        value = scores.get(metric)
        if value is None:
            missed.append(f"{metric} has a bound but no score")
        elif bound.minimum is not None and value < bound.minimum:
            missed.append(f"{metric} is {value}, below the minimum of {bound.minimum:.10g}")
        elif bound.maximum is not None and value > bound.maximum:
            missed.append(f"{metric} is {value}, above the maximum of {bound.maximum:.10g}")
    return missed
