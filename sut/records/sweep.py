"""points.jsonl, sweep.json and sweep.csv. docs/sizing.md describes each key."""

from __future__ import annotations

import csv
import io
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path

from accuracy.stats import Interval
from sut.records.folder import Folder
from sut.records.result import INTERRUPTED, UNFINISHED, RunResult
from sut.records.storage import json_text, read_json
from sut.wording import figure, in_full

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
    """One configuration under one load."""

    configuration: str = ""
    concurrency: int  # under random arrivals, the mean in flight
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
    rate: float | None = None  # of random arrivals. None if users waited for their answers
    cached_share: float | None = None  # of the prompts' tokens, if the backend tells
    refuted: bool = False  # random arrivals missed a limit so often that no single burst explains it
    mean_turns: float | None = None  # of a chat, if the requests were the turns of chats

    @property
    def load(self) -> str:
        return f"{figure(self.rate, 4)} requests/s" if self.rate else f"concurrency {self.concurrency:,}"

    @property
    def order(self) -> tuple[float, int]:
        return self.rate or 0, self.concurrency

    @property
    def answer_seconds(self) -> float:
        """The mean, by Little's law."""
        return self.concurrency / self.requests_per_second

    def p99_ms(self, latency: str) -> float:
        """0 if it was not observed."""
        return self.ttft_p99_ms if latency == "ttft" else self.tpot_p99_ms or 0

    @property
    def proven(self) -> bool:
        return self.steady and not (self.missed or self.unproven)

    @property
    def lacks_tpot(self) -> bool:
        """It has a limit on that, and its answers came in one piece."""
        return "tpot" in self.unproven and self.tpot_p99_ms is None

    @property
    def doubts(self) -> list[str]:
        over = [f"over {name.upper()}" for name in self.missed]
        return (over or ["unproven"] * bool(self.unproven)) + ["not steady"] * (not self.steady)


@dataclass(frozen=True)
class Curve:
    configuration: str
    result: RunResult
    arrivals: RunResult | None = None  # of the second run, which counted its machines

    @property
    def results(self) -> list[RunResult]:
        return [self.result, *filter(None, [self.arrivals])]

    @property
    def failure(self) -> RunResult | None:
        """The run in which its backend failed. One that was stopped or killed has that status too."""
        failed = (result for result in self.results if result.status == "failed")
        return next((each for each in failed if each.reasons not in ([UNFINISHED], [INTERRUPTED])), None)


@dataclass(frozen=True)
class Loss:
    """What `sut fidelity` found of a configuration's precision."""

    configuration: str
    against: str
    dataset: str
    rows: int
    agreement: float
    agreement_interval: Interval
    kl: float
    perplexity_ratio: float


@dataclass(frozen=True)
class Gain:
    """Two points under one load, whose configurations differ in one setting."""

    configuration: str
    against: str
    load: str
    tokens_per_second_ratio: float | None  # None if their intervals overlap
    ttft_p50_ms: tuple[float, float]  # without the setting, and with it
    tpot_p50_ms: tuple[float | None, float | None]


@dataclass(frozen=True, kw_only=True)
class Sizing:
    """What the sweep concludes."""

    text: str
    point: Point | None = None
    candidate: Point | None = None  # a faster one, or the only one, that is not proven
    least_machines: int | None = None  # if the count is not settled: it is from this to the point's
    gains: list[Gain] = field(default_factory=list)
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
    min_agreement: float | None = None
    stopped: bool = False
    losses: list[Loss] = field(default_factory=list)
    points: list[Point] = field(default_factory=list)
    curves: list[Curve] = field(default_factory=list)
    out: str

    def points_of(self, configuration: str) -> list[Point]:
        return [point for point in self.points if point.configuration == configuration]

    def without_failures(self) -> Sweep:
        """What an answer may rest on. A backend that failed once may do so under a load that it held."""
        curves = [curve for curve in self.curves if not curve.failure]
        points = [point for curve in curves for point in self.points_of(curve.configuration)]
        return replace(self, curves=curves, points=points)

    def service(self, point: Point) -> str:
        target = self.target_qps or 0
        if not point.mean_turns:
            return f"{in_full(target)} requests/s"
        return f"{in_full(target)} turns/s ({figure(target / point.mean_turns)} new chats/s)"

    def loss(self, configuration: str) -> Loss | None:
        return next((loss for loss in self.losses if loss.configuration == configuration), None)

    def agreement(self, configuration: str) -> float:
        """0 if it was not measured."""
        return loss.agreement if (loss := self.loss(configuration)) else 0

    def allows(self, configuration: str) -> bool:
        return self.agreement(configuration) >= (self.min_agreement or 0)

    @property
    def exit_code(self) -> int:
        found = self.answer.point or (self.answer.candidate and not self.limits_ms)
        return max([0 if found else 1, *(each.exit_code for curve in self.curves for each in curve.results)])

    def to_json(self) -> str:
        return json_text(self)

    def to_csv(self) -> str:
        """A row for each point, the answer's first."""
        last = ["unproven", "rate", "cached_share"]  # readers may count the columns before these
        names = [
            each.name
            for each in fields(Point)
            if each.name not in ("intervals", "refuted", "mean_turns", *last)
        ]
        ends = [f"{name}_{end}" for name in WITH_INTERVALS for end in ("low", "high")]
        table = csv.writer(text := io.StringIO(), lineterminator="\n")
        table.writerow(["answer", *names, *ends, *last, "agreement"])
        for point in sorted(self.points, key=lambda point: point != self.answer.point):
            cells = asdict(point) | {"missed": " ".join(point.missed)}
            bounds = [end for name in WITH_INTERVALS for end in point.intervals.get(name, (None, None))]
            row = [point == self.answer.point, *(cells[name] for name in names), *bounds]
            agreement = self.agreement(point.configuration) or None
            table.writerow([*row, " ".join(point.unproven), point.rate, point.cached_share, agreement])
        return text.getvalue()

    def save(self) -> None:
        Folder(self.out).write(SWEEP_FILE, self.to_json() + "\n")
        Folder(self.out).write(SWEEP_TABLE, self.to_csv())

    @classmethod
    def load(cls, folder: Path | str) -> Sweep:
        return read_json(Path(folder, SWEEP_FILE), cls, FORMAT)
