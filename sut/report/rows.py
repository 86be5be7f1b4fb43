"""The rows of the tables that both the terminal and the pages show. Every command loads this at its start."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import TYPE_CHECKING

from qsl.wording import counted
from sut.options.lengths import Lengths
from sut.wording import bound_text, figure, interval_text

if TYPE_CHECKING:
    from accuracy import Bound, Score
    from sut.loadgen.logs.explain import Explanation
    from sut.records.endpoints import CurvePoint
    from sut.records.generation import Bench, Spread, Timing
    from sut.records.result import RunResult

Grid = list[list[str]]  # the header, and then the rows
BENCH_LEGEND = (
    "Times are the mean / median / standard deviation / 99th percentile over the iterations. "
    "Of fewer than 100, the last is the slowest."
)


@dataclass(frozen=True)
class Headline:
    name: str
    text: str
    remark: str = ""
    value: float | None = None  # None where a ratio between runs would mean nothing
    # These are a latency's, in ms.
    rank: str = ""
    median: float | None = None
    limit: float | None = None


def speed_headlines(run: RunResult | Explanation, limits_ms: Mapping[str, float | None]) -> list[Headline]:
    found = []
    if (speed := run.tokens_per_second) is not None:
        found.append(Headline("Tokens/s", f"{speed:,.1f}", value=speed))
    if rate := run.samples_per_second:
        found.append(Headline("Samples/s", f"{rate:,.2f}", value=rate))
    for name in ("ttft", "tpot"):
        if (ms := run.latency_ms.get(f"{name}_p99")) is not None:
            median, limit = run.latency_ms.get(f"{name}_p50"), limits_ms.get(name)
            found.append(Headline(name.upper(), f"{ms:,.1f}", "", ms, "p99", median, limit))
    if run.scenario == "SingleStream" and (ms := run.latency_ms.get("latency_p90")) is not None:
        found.append(Headline("Latency", f"{ms:,.1f}", value=ms, rank="p90"))
    return found


def samples_headline(result: RunResult) -> Headline:
    took = "" if result.seconds is None else f"in {figure(result.seconds)} s: "
    tokens = f"{result.input_tokens:,} tokens in, {result.output_tokens:,} out"
    return Headline("Samples", f"{result.samples:,}", took + tokens)


@dataclass(frozen=True)
class ScoreRow:
    name: str
    text: str
    value: float | None = None
    bound: Bound | None = None
    met: bool = False
    interval: str = ""
    why: str = ""  # it has no score

    @property
    def demand(self) -> str:
        return bound_text(self.bound) if self.bound else ""


def score_rows(scored: RunResult | Score) -> list[ScoreRow]:
    """For every metric that has a score, a bound or a reason to lack a score."""
    from accuracy import Bound, missed_bounds  # here, since it loads NumPy

    scores, rows = scored.scores or {}, []
    for metric in dict.fromkeys([*scores, *scored.bounds, *scored.unscored]):
        value, ends, stored = scores.get(metric), scored.intervals.get(metric), scored.bounds.get(metric)
        text = "not scored" if value is None else str(round(value, 10))
        text += " (approximate)" * (metric in getattr(scored, "approximate_scores", ()))  # of older results
        bound = Bound(**stored) if isinstance(stored, dict) else stored
        met = bound is not None and not missed_bounds(scores, {metric: bound})
        interval = interval_text(ends) if ends else ""
        rows.append(ScoreRow(metric, text, value, bound, met, interval, scored.unscored.get(metric, "")))
    if scored.at_token_limit is not None:
        rows.append(ScoreRow("Cut off", f"{counted(scored.at_token_limit, 'answer')} hit the token limit"))
    return rows


def model_text(result: RunResult) -> str:
    return f"{result.model or result.benchmark}{' with RANDOM WEIGHTS' * result.random_weights}"


def device_text(result: RunResult) -> str:
    return result.device + (f" ({result.backend['isa']})" if "isa" in result.backend else "")


def host_label(result: RunResult, fact: str) -> str:
    """The facts of a host are this machine's, and a server may run on another."""
    return f"Client's {fact}" if result.device == "endpoint" else fact.capitalize()


def grid_of(rows: Sequence[Mapping[str, str]]) -> Grid:
    header = list(dict.fromkeys(name for row in rows for name in row))
    return [header, *([row.get(name, "-") for name in header] for row in rows)]


def _spread(spread: Spread | None) -> str:
    return " / ".join(map(figure, astuple(spread))) if spread else "-"


def _timing_cells(timing: Timing) -> dict[str, str]:
    result = timing.result
    cells = {
        "": timing.label,
        "Ran as": f"{result.engine}, {result.precision}",
        "Tokens/s": figure(result.tokens_per_second) if result.tokens_per_second else "FAILED",
        "Prefill, ms": _spread(timing.prefill_ms),
        "Per token, ms": _spread(timing.per_token_ms),
    }
    sizes = {
        host_label(result, "peak memory"): result.peak_memory_bytes,
        "On the device": result.backend.get("device_peak_bytes"),
    }
    cells |= {name: f"{size / 1e9:.2f} GB" for name, size in sizes.items() if size}
    if accepted := result.backend.get("acceptance_length"):
        cells["Tokens a step"] = figure(accepted)
    if timing.speed_up:
        cells["Speed-up"] = f"{timing.speed_up:.2f}x"
    return cells


def bench_title(bench: Bench) -> str:
    result = bench.timings[0].result
    options = result.options
    answers = options.get("output_tokens") or options["max_new_tokens"]
    most = "at most " if options.get("draft") else ""
    shape = f"{Lengths.parse(options['input_tokens'])} tokens in, {most}{Lengths.parse(answers)} out"
    return f"{model_text(result)}, {shape}, on {result.device}"


def bench_grid(bench: Bench) -> Grid:
    return grid_of(list(map(_timing_cells, bench.timings)))


def bench_notes(bench: Bench) -> list[str]:
    failures = [f"{timing.label}: {reason}" for timing in bench.timings for reason in timing.result.reasons]
    return [BENCH_LEGEND, *failures]


def curve_grid(points: Sequence[CurvePoint]) -> Grid:
    grid = [["Concurrency", "Tokens/s", "Per user", "TTFT p90, ms", "Requests", "Seconds", "Accuracy"]]
    for each in points:
        speeds = each.tokens_per_second, each.tokens_per_second_per_user, each.ttft_p90_ms
        scores = ", ".join(f"{name} {score}" for name, score in each.scores.items())
        grid.append([*map(figure, [each.concurrency, *speeds, each.requests, each.seconds]), scores])
    return grid
