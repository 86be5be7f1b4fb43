"""points.jsonl, sweep.json and sweep.csv. docs/sizing.md describes each key."""

from __future__ import annotations

import csv
import io
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path

from accuracy.stats import Interval
from sut.records.folder import Folder
from sut.records.result import RunResult
from sut.records.storage import json_text, read_json

FORMAT = 1
SWEEP_FILE, SWEEP_TABLE, SWEEP_PAGE = "sweep.json", "sweep.csv", "sweep.html"
WITH_INTERVALS = (
    "tokens_per_second",
    "tokens_per_second_per_user",
    "ttft_p90_ms",
    "ttft_p99_ms",
    "tpot_p90_ms",
    "tpot_p99_ms",
)


@dataclass(frozen=True, kw_only=True)
class Point:
    """One configuration under one concurrency."""

    configuration: str = ""
    concurrency: int
    tokens_per_second: float
    tokens_per_second_per_user: float | None  # None, as are the TPOTs, if answers are not streamed
    requests_per_second: float
    ttft_p50_ms: float
    ttft_p90_ms: float
    ttft_p99_ms: float
    tpot_p50_ms: float | None
    tpot_p90_ms: float | None
    tpot_p99_ms: float | None
    missed: list[str] = field(default_factory=list)  # the limits: "ttft", "tpot"
    unproven: list[str] = field(default_factory=list)  # those that it kept, in too few requests
    cost_per_million_tokens: float | None = None
    machines: int | None = None
    steady: bool
    seconds: float
    requests: int
    mean_input_tokens: float
    mean_output_tokens: float
    intervals: dict[str, Interval] = field(default_factory=dict)

    def p99_ms(self, latency: str) -> float:
        """0 if it was not observed."""
        return self.ttft_p99_ms if latency == "ttft" else self.tpot_p99_ms or 0

    @property
    def proven(self) -> bool:
        return self.steady and not (self.missed or self.unproven)


@dataclass(frozen=True)
class Curve:
    configuration: str
    result: RunResult


@dataclass(frozen=True, kw_only=True)
class Sizing:
    """What the sweep concludes."""

    text: str
    point: Point | None = None
    candidate: Point | None = None  # a faster one, or the only one, that is not proven
    tune_command: str | None = None
    accuracy_commands: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(kw_only=True)
class Sweep:
    """The content of sweep.json."""

    format: int = FORMAT
    answer: Sizing
    limits_ms: dict[str, float] = field(default_factory=dict)
    target_qps: float | None = None
    price_per_hour: float | None = None
    points: list[Point] = field(default_factory=list)
    curves: list[Curve] = field(default_factory=list)
    out: str

    @property
    def exit_code(self) -> int:
        found = self.answer.point or (self.answer.candidate and not self.limits_ms)
        return max(0 if found else 1, *(curve.result.exit_code for curve in self.curves))

    def to_json(self) -> str:
        return json_text(self)

    def to_csv(self) -> str:
        """A row for each point, the answer's first."""
        names = [each.name for each in fields(Point) if each.name not in ("intervals", "unproven")]
        ends = [f"{name}_{end}" for name in WITH_INTERVALS for end in ("low", "high")]
        table = csv.writer(text := io.StringIO(), lineterminator="\n")
        table.writerow(["answer", *names, *ends, "unproven"])
        for point in sorted(self.points, key=lambda point: point != self.answer.point):
            cells = asdict(point) | {"missed": " ".join(point.missed)}
            bounds = [end for name in WITH_INTERVALS for end in point.intervals.get(name, (None, None))]
            row = [point == self.answer.point, *(cells[name] for name in names), *bounds]
            table.writerow([*row, " ".join(point.unproven)])
        return text.getvalue()

    def save(self) -> None:
        Folder(self.out).write(SWEEP_FILE, self.to_json() + "\n")
        Folder(self.out).write(SWEEP_TABLE, self.to_csv())

    @classmethod
    def load(cls, folder: Path | str) -> Sweep:
        return read_json(Path(folder, SWEEP_FILE), cls, FORMAT)
