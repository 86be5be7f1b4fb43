"""generations.jsonl, iterations.jsonl and bench.json. docs/generating.md describes each key."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from accuracy.stats import percentile
from sut.records.folder import Folder
from sut.records.result import RunResult
from sut.records.storage import json_text, read_json

FORMAT = 1
BENCH_FILE, BENCH_PAGE = "bench.json", "bench.html"


@dataclass(frozen=True)
class Answer:
    """A line of generations.jsonl."""

    qsl_idx: int
    turn: int
    prompt: str | None  # None for a dataset's row
    text: str
    input_tokens: int
    output_tokens: int
    seconds: float
    tokens_per_second: float


@dataclass(frozen=True)
class Iteration:
    """A line of iterations.jsonl: the times of one batch."""

    # Both are None if some answers ended before others began, since the phases then overlap.
    prefill_ms: float | None
    per_token_ms: float | None
    total_ms: float


@dataclass(frozen=True)
class Spread:
    mean: float
    median: float
    deviation: float
    p99: float

    @classmethod
    def of(cls, values: Sequence[float | None]) -> Spread | None:
        if not (known := [value for value in values if value is not None]):
            return None
        deviation = np.std(known, ddof=1) if len(known) > 1 else 0
        return cls(*map(float, (np.mean(known), np.median(known), deviation, percentile(known, 99))))


@dataclass(frozen=True)
class Timing:
    """One point of a sweep."""

    label: str
    prefill_ms: Spread | None
    per_token_ms: Spread | None
    result: RunResult
    speed_up: float | None = None  # of the time per token, against block size 1


@dataclass(kw_only=True)
class Bench:
    """The content of bench.json."""

    format: int = FORMAT
    out: str
    timings: list[Timing] = field(default_factory=list)

    @property
    def exit_code(self) -> int:
        return max(timing.result.exit_code for timing in self.timings)

    def to_json(self) -> str:
        return json_text(self)

    def save(self) -> None:
        Folder(self.out).write(BENCH_FILE, self.to_json() + "\n")

    @classmethod
    def load(cls, folder: Path | str) -> Bench:
        return read_json(Path(folder, BENCH_FILE), cls, FORMAT)
