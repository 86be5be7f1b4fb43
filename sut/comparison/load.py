"""The one reader of our folders, for the page and for `sut compare`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from operator import attrgetter
from pathlib import Path

import numpy as np

from accuracy.log import LOG_NAME
from qsl import InputError
from sut.records.generation import BENCH_FILE, BENCH_PAGE, Answer, Bench, Iteration, Spread
from sut.records.result import (
    ANSWERS_FILE,
    GENERATIONS_FILE,
    ITERATIONS_FILE,
    POINTS_FILE,
    REQUESTS_FILE,
    RESULT_FILE,
    TUNING_FILE,
    RunResult,
)
from sut.records.samples import AnswerRecord, RequestRecord
from sut.records.storage import read_json_lines
from sut.records.sweep import SWEEP_FILE, SWEEP_PAGE, Point, Sweep
from sut.records.tune import Tuning


class Requests:
    """requests.jsonl as columns, in the order of issue. Times are seconds from the first issue."""

    def __init__(self, records: Iterable[RequestRecord]) -> None:
        values = attrgetter("output_tokens", "issued_s", "queue_ms", "ttft_ms", "tpot_ms", "latency_ms")
        rows = np.fromiter(map(values, records), (float, 6))
        self.tokens, issued, queue_ms, ttft_ms, tpot_ms, whole_ms = rows[rows[:, 1].argsort(kind="stable")].T
        self.ttft_ms, self.tpot_ms = (ms[~np.isnan(ms)] for ms in (ttft_ms, tpot_ms))  # where observed
        self.issued = issued - issued.min()
        self.taken = self.issued + queue_ms / 1000
        self.first_token = self.issued + np.nan_to_num(np.fmin(ttft_ms, whole_ms)) / 1000
        self.finished = self.first_token + np.nan_to_num(tpot_ms) * (self.tokens - 1) / 1000
        self.latency_ms = 1000 * (self.finished - self.issued)


@dataclass(kw_only=True)
class Run:
    """A run, or the whole of a sweep or a bench, or one of their configurations or points."""

    name: str
    result: RunResult
    ours: bool = True  # or else `result` has only what LoadGen's logs say
    requests: Requests | None = None
    finished_samples: int = 0  # of a failed run
    answers: dict[int, AnswerRecord] = field(default_factory=dict)  # by row
    log: Path | None = None  # its accuracy log, if that holds every answer
    tuning: Tuning | None = None
    generations: list[Answer] = field(default_factory=list)
    iterations: list[Iteration] = field(default_factory=list)
    times: dict[str, Spread | None] = field(default_factory=dict)  # a bench's "prefill" and "per_token"
    points: list[Point] = field(default_factory=list)
    configurations: dict[str, Run] = field(default_factory=dict)  # by label
    percentiles: dict[str, dict[float, float]] = field(default_factory=dict)  # in ms, of another's latencies
    notes: list[str] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        return self.result.status == "failed"

    def limit_ms(self, latency: str) -> float | None:
        """LoadGen holds only a performance test to its latency limits."""
        return self.result.settings.get(f"{latency}_ms") if self.result.mode == "performance" else None


def read_run(folder: Path, name: str) -> Run:
    """The folder of a run, or of one configuration of a sweep or a bench."""
    if not (folder / RESULT_FILE).is_file():
        for page in (SWEEP_PAGE, BENCH_PAGE):
            if (folder / page).is_file():
                raise InputError(f"{folder} has its own page, {page}. To compare two, use `sut compare`.")
        raise InputError(
            f"{folder} is no folder with a {RESULT_FILE}. "
            "For the logs of another SUT, use `sut explain` or `sut compare`."
        )
    run = Run(name=name, result=RunResult.load(folder))
    if (folder / TUNING_FILE).exists():
        run.tuning = Tuning.load(folder)
    if run.failed:  # its files may break off anywhere, and their figures mean nothing
        run.finished_samples = _whole_lines(folder / REQUESTS_FILE)
        return run
    if first := next(records := read_json_lines(folder / REQUESTS_FILE, RequestRecord), None):
        run.requests = Requests(chain([first], records))
    if run.result.mode != "performance" and (folder / LOG_NAME).is_file():
        run.log = folder / LOG_NAME
    run.answers = by_row(read_json_lines(folder / ANSWERS_FILE, AnswerRecord))
    run.generations = list(read_json_lines(folder / GENERATIONS_FILE, Answer))
    run.points = list(read_json_lines(folder / POINTS_FILE, Point))
    run.iterations = list(read_json_lines(folder / ITERATIONS_FILE, Iteration))
    for phase in ("prefill", "per_token"):
        run.times[phase] = Spread.of([getattr(each, f"{phase}_ms") for each in run.iterations])
    return run


def read_configurations(folder: Path, name: str) -> Run | None:
    """None unless it is the `--out` of a sweep or a bench."""
    runs = {}
    if (folder / SWEEP_FILE).is_file():
        sweep = Sweep.load(folder)
        for curve in sweep.curves:
            points = [point for point in sweep.points if point.configuration == curve.configuration]
            runs[curve.configuration] = Run(name=name, result=curve.failure or curve.result, points=points)
    elif (folder / BENCH_FILE).is_file():
        for timing in Bench.load(folder).timings:
            times = {"prefill": timing.prefill_ms, "per_token": timing.per_token_ms}
            runs[timing.label] = run = Run(name=name, result=timing.result, times=times)
            if not run.failed:
                own = folder / Path(timing.result.out).name  # the whole may have been moved
                run.iterations = list(read_json_lines(own / ITERATIONS_FILE, Iteration))
    else:
        return None
    if not runs:
        raise InputError(f"{name} holds no measurement.")
    # They were all asked for the same work, so any that ran stands for the whole.
    return replace(min(runs.values(), key=attrgetter("failed")), configurations=runs)


def by_row(answers: Iterable[AnswerRecord]) -> dict[int, AnswerRecord]:
    """A row that was answered more than once counts by its first answer."""
    rows: dict[int, AnswerRecord] = {}
    for answer in answers:
        rows.setdefault(answer.qsl_idx, answer)
    return rows


def names_of(paths: Sequence[Path]) -> list[str]:
    """As much of the end of each path as tells them apart."""
    resolved = [path.resolve() for path in paths]
    shared = os.path.commonpath([path.parent for path in resolved])
    return [str(path.relative_to(shared)) for path in resolved]


def _whole_lines(path: Path) -> int:
    if not path.is_file():
        return 0
    with path.open("rb") as lines:
        return sum(line.endswith(b"\n") for line in lines)
