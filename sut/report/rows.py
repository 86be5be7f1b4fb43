"""The page's tables: a row for each fact, and a column for each run."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from accuracy import Bound, missed_bounds
from qsl import InputError
from sut.comparison.load import Run
from sut.comparison.outcome import Comparison
from sut.comparison.verdict import judge
from sut.records.samples import AnswerRecord
from sut.wording import bound_text, duration, figure, in_full, interval_text

ANSWERS_SHOWN = 3  # of the best and of the worst, for each metric


@dataclass(frozen=True)
class Headline:
    value: float | None  # None where a ratio between runs would mean nothing
    text: str
    unit: str = ""
    remark: str = ""
    missed: bool = False


def headlines(run: Run) -> dict[str, Headline]:
    result, found = run.result, {}
    if result.status == "failed":
        finished = Headline(None, f"{run.finished_samples:,}", remark="finished before the run ended")
        return {"Samples": finished} if run.finished_samples else {}
    if run.tuning and (rate := run.tuning.target_qps):
        found["Tuned target"] = Headline(rate, in_full(rate), "QPS")
    if (speed := result.tokens_per_second) is not None:
        rate_text = f"{figure(result.samples_per_second)} samples/s" if result.samples_per_second else ""
        found["Throughput"] = Headline(speed, f"{speed:,.1f}", "tokens/s", rate_text)
    for name in ("ttft", "tpot"):
        if (p99 := result.latency_ms.get(f"{name}_p99")) is not None:
            limit, median = run.limit_ms(name), result.latency_ms.get(f"{name}_p50")
            remarks = [f"{word} {figure(ms)}" for word, ms in (("limit", limit), ("median", median)) if ms]
            missed = limit is not None and p99 > limit
            found[f"{name.upper()} p99"] = Headline(p99, figure(p99), "ms", ", ".join(remarks), missed)
    if result.scenario == "SingleStream" and (p90 := result.latency_ms.get("latency_p90")):
        found["Latency p90"] = Headline(p90, figure(p90), "ms")
    if result.samples:
        tokens = f"{result.input_tokens:,} tokens in, {result.output_tokens:,} out"
        took = f"in {duration(result.seconds)}" if result.seconds else ""
        found["Samples"] = Headline(None, f"{result.samples:,}", took, tokens)
    return found


def comparisons(runs: Sequence[Run]) -> list[Comparison | str]:
    """For each run after the first: how it compares with the first, or why it cannot be compared."""
    found: list[Comparison | str] = []
    for run in runs[1:]:
        try:
            found.append(judge(runs[0], run))
        except InputError as refusal:
            found.append(str(refusal))
    return found


@dataclass(frozen=True)
class Extremes:
    """The best and the worst answers under one metric. No answer is among both."""

    count: int
    best: list[AnswerRecord]
    worst: list[AnswerRecord]


def extremes_of(run: Run) -> dict[str, Extremes]:
    scored, found = [each for each in run.answers.values() if each.score is not None], {}
    for metric in dict.fromkeys(each.metric for each in scored if each.metric):
        ranked = sorted(
            (each for each in scored if each.metric == metric), key=lambda each: -(each.score or 0)
        )
        best = min((len(ranked) + 1) // 2, ANSWERS_SHOWN)
        found[metric] = Extremes(len(ranked), ranked[:best], ranked[best:][::-1][:ANSWERS_SHOWN])
    return found


@dataclass(frozen=True)
class ScoreCell:
    text: str
    remark: str = ""
    verdict: str = ""
    # For the bar, in percent of its width.
    at: float | None = None
    low: float = 0
    high: float = 100


def score_cells(run: Run) -> dict[str, ScoreCell]:
    result, scores, cells = run.result, run.result.scores or {}, {}
    for metric in dict.fromkeys([*scores, *result.bounds, *result.unscored]):
        value = scores.get(metric)
        text = "not scored" if value is None else f"{value:.12g}"
        text += " (approximate)" if metric in result.approximate_scores else ""
        ends = result.intervals.get(metric)
        why = interval_text(ends) if ends else result.unscored.get(metric, "")
        if metric not in result.bounds:
            cells[metric] = ScoreCell(text, why)
            continue
        low, high = (result.bounds[metric].get(end) for end in ("minimum", "maximum"))
        bound = Bound(minimum=low, maximum=high)
        if value is None:
            cells[metric] = ScoreCell(text, f"{bound_text(bound)}. {why}", "failed")
            continue
        verdict = "failed" if missed_bounds(scores, {metric: bound}) else "passed"
        scale = 85 / (max(value, low or 0, high or 0) or 1)
        band = scale * (low or 0), 100 if high is None else scale * high
        remark = "; ".join(filter(None, [bound_text(bound), why]))
        cells[metric] = ScoreCell(text, remark, verdict, scale * value, *band)
    if result.at_token_limit is not None:
        cells["cut off"] = ScoreCell(f"{result.at_token_limit:,}", "answers that hit the token limit")
    return cells


def facts(run: Run) -> dict[str, dict[str, str]]:
    """Group, then name, then text. The first group is the one that is shown unfolded."""
    result = run.result
    main = {
        "Model": result.model and result.model + (" with random weights" if result.random_weights else ""),
        "Benchmark": f"{result.title}, {result.scenario}, {result.mode}",
        "Made-up traffic": result.traffic,
        "Engine": result.engine,
        "Precision": result.dtype,
        "Device": result.device + (f" ({result.backend['isa']})" if "isa" in result.backend else ""),
        "Processor": result.hardware.get("processor"),
        "Target QPS": result.settings.get("target_qps"),
        "Peak memory": result.peak_memory_bytes and _gibibytes(result.peak_memory_bytes),
        "Started": result.started,
    }
    groups = {
        "What ran": main,
        "LoadGen's settings": result.settings,
        "Dataset": result.dataset,
        "Backend": result.backend,
        "Hardware": result.hardware,
        "Versions": result.versions,
        "Options": result.options,
    }
    return {
        title: {name: _text(name, value) for name, value in group.items() if value is not None}
        for title, group in groups.items()
    }


def _gibibytes(count: float) -> str:
    return f"{figure(count / 2**30)} GiB"


def _text(name: str, value: Any) -> str:
    if isinstance(value, int) and name.endswith("_bytes"):
        return f"{value} ({_gibibytes(value)})"
    if isinstance(value, float):
        return f"{value:.10g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def side_by_side(columns: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Each name that any column has, with every column's value for it, or None."""
    names = dict.fromkeys(name for column in columns for name in column)
    return {name: [column.get(name) for column in columns] for name in names}
