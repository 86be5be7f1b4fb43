"""What only the page of a run, or of several, shows: a row for each fact, and a column for each run."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from qsl import InputError
from sut.comparison.load import Run
from sut.comparison.outcome import Comparison
from sut.comparison.verdict import judge
from sut.records.samples import AnswerRecord
from sut.report.rows import Headline, device_text, host_label, model_text, samples_headline, speed_headlines
from sut.wording import figure, in_full

ANSWERS_SHOWN = 3  # of the best and of the worst, for each metric


def headlines(run: Run) -> list[Headline]:
    if run.failed:
        finished = Headline("Samples", f"{run.finished_samples:,}", "finished before the run ended")
        return [finished] if run.finished_samples else []
    found = speed_headlines(run.result, {name: run.limit_ms(name) for name in ("ttft", "tpot")})
    if run.tuning and (rate := run.tuning.target_qps):
        found.insert(0, Headline("Tuned target", in_full(rate), "QPS", rate))
    return [*found, samples_headline(run.result)] if run.result.samples else found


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


def facts(run: Run) -> dict[str, dict[str, str]]:
    """Group, then name, then text. The first group is the one that is shown unfolded."""
    result = run.result
    main = {
        "Model": result.model and model_text(result),
        "Benchmark": f"{result.title}, {result.scenario}, {result.mode}",
        "Synthetic traffic": result.traffic,
        "Engine": result.engine,
        "Precision": result.dtype,
        "Device": device_text(result),
        host_label(result, "processor"): result.hardware.get("processor"),
        "Target QPS": result.settings.get("target_qps"),
        host_label(result, "peak memory"): result.peak_memory_bytes and _gigabytes(result.peak_memory_bytes),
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


def _gigabytes(count: float) -> str:
    return f"{figure(count / 1e9)} GB"


def _text(name: str, value: Any) -> str:
    if isinstance(value, int) and name.endswith("_bytes"):
        return f"{value} ({_gigabytes(value)})"
    if isinstance(value, float):
        return f"{value:.10g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def side_by_side(columns: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Each name that any column has, with every column's value for it, or None."""
    names = dict.fromkeys(name for column in columns for name in column)
    return {name: [column.get(name) for column in columns] for name in names}
