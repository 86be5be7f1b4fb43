"""What is read of the files that MLCommons' Endpoints client writes, and the point that they make."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

CONFIG_FILE, ROWS_FILE, EVENTS_FILE = "config.yaml", "sample_idx_map.json", "events.jsonl"
SUMMARY_FILE, ACCURACY_FILE = "performance/result_summary.json", "accuracy/accuracy_results.json"
TURNS_FILE = "scores.json"


@dataclass(frozen=True)
class Distribution:
    total: float = 0
    percentiles: dict[float, float] = field(default_factory=dict)
    avg: float | None = None


@dataclass(frozen=True)
class FullRun:
    output_sequence_lengths: Distribution = Distribution()


@dataclass(frozen=True)
class ClientSummary:
    n_samples_issued: int
    n_samples_completed: int
    n_samples_failed: int
    duration_ns: float | None = None
    complete: bool = True
    git_sha: str | None = None
    ttft: Distribution = Distribution()  # in nanoseconds, as is tpot
    tpot: Distribution = Distribution()
    output_sequence_lengths: Distribution = Distribution()
    finish_reason_counts: dict[str, int] | None = None
    steady_state: Any = None  # its verdict, from a client that looks for one
    latency: Distribution = Distribution()
    output_sequence_lengths_full_run: FullRun | None = None  # with the turns after the timing has ended

    @property
    def seconds(self) -> float:
        return (self.duration_ns or 0) / 1e9


@dataclass(frozen=True)
class DatasetScore:
    dataset_name: str
    score: Any  # a number, or several by name
    total_samples: int
    complete: bool = True
    dataset_type: str = "accuracy"
    breakdown: dict[str, Any] | None = None


@dataclass(frozen=True)
class TurnCounts:
    missing: int


@dataclass(frozen=True)
class InlineScores:
    turns: TurnCounts


@dataclass(frozen=True)
class ClientAccuracy:
    accuracy_scores: list[DatasetScore]


@dataclass(frozen=True, kw_only=True)
class CurvePoint:
    """The figures that MLPerf Endpoints publishes, as its checker derives them."""

    concurrency: int
    tokens_per_second: float
    tokens_per_second_per_user: float
    ttft_p90_ms: float
    seconds: float
    requests: int
    scores: dict[str, float]  # empty where there is no accuracy run
    steady: bool = False  # the figures cover a steady window, and not the whole run
    interactivity: float | None = None  # output tokens per second of a request's whole time

    @classmethod
    def of(cls, concurrency: int, summary: ClientSummary, scores: dict[str, float]) -> CurvePoint:
        tokens, waited = summary.output_sequence_lengths.total, summary.latency.total
        return cls(
            concurrency=concurrency,
            tokens_per_second=tokens / summary.seconds,
            tokens_per_second_per_user=1e9 / summary.tpot.percentiles[90],
            ttft_p90_ms=summary.ttft.percentiles[90] / 1e6,
            seconds=summary.seconds,
            requests=summary.n_samples_completed,
            scores=scores,
            interactivity=1e9 * tokens / waited if waited else None,
        )
