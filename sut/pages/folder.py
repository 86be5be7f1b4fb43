"""What a run's folder holds, read and checked for the page."""

from __future__ import annotations

from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path

import numpy as np

from qsl import InputError
from sut.records.generation import BENCH_PAGE
from sut.records.result import ANSWERS_FILE, REQUESTS_FILE, RESULT_FILE, TUNING_FILE, RunResult
from sut.records.samples import AnswerRecord, RequestRecord
from sut.records.storage import read_json_lines
from sut.records.sweep import SWEEP_PAGE
from sut.records.tuning import Tuning

ANSWERS_SHOWN = 3  # of the best and of the worst, for each metric


@dataclass
class Extremes:
    """The best and the worst answers under one metric. No answer is among both."""

    count: int = 0
    ranked: list[AnswerRecord] = field(default_factory=list)

    def add(self, answer: AnswerRecord) -> None:
        self.count += 1
        self.ranked = sorted([*self.ranked, answer], key=lambda kept: -(kept.score or 0))
        del self.ranked[ANSWERS_SHOWN:-ANSWERS_SHOWN]

    @property
    def best(self) -> list[AnswerRecord]:
        return self.ranked[: (len(self.ranked) + 1) // 2]

    @property
    def worst(self) -> list[AnswerRecord]:
        return self.ranked[len(self.best) :][::-1]


class Requests:
    """requests.jsonl as columns. Points in time are in seconds from the first sample's issue."""

    def __init__(self, records: list[RequestRecord]) -> None:
        values = attrgetter("output_tokens", "issued_s", "queue_ms", "ttft_ms", "tpot_ms", "latency_ms")
        self.tokens, issued, queue_ms, *times = np.array(list(map(values, records)), float).T
        ttft_ms, tpot_ms, latency_ms = times
        self.ttft_ms, self.tpot_ms = (
            ttft_ms[~np.isnan(ttft_ms)],
            tpot_ms[~np.isnan(tpot_ms)],
        )  # where observed
        self.issued = issued - issued.min()
        self.taken = self.issued + queue_ms / 1000
        self.first_token = self.issued + np.nan_to_num(np.fmin(ttft_ms, latency_ms)) / 1000
        self.finished = self.first_token + np.nan_to_num(tpot_ms) * (self.tokens - 1) / 1000


@dataclass
class Run:
    name: str
    result: RunResult
    folder: Path
    requests: Requests | None = None
    answers: dict[str, Extremes] = field(default_factory=dict)
    tuning: Tuning | None = None
    finished_samples: int = 0  # of a failed run

    def limit_ms(self, latency: str) -> float | None:
        """LoadGen holds only a performance test to its latency limits."""
        return self.result.settings.get(f"{latency}_ms") if self.result.mode == "performance" else None


def read_run(folder: Path, name: str) -> Run:
    if not (folder / RESULT_FILE).is_file():
        for page in (SWEEP_PAGE, BENCH_PAGE):
            if (folder / page).is_file():
                raise InputError(f"{folder} has its own page, {page}. To compare two, use `sut compare`.")
        raise InputError(
            f"{folder} is no folder with a {RESULT_FILE}. "
            "For the logs of another SUT, use `sut explain` or `sut compare`."
        )
    run = Run(name, RunResult.load(folder), folder)
    if (folder / TUNING_FILE).exists():
        run.tuning = Tuning.load(folder)
    if run.result.status == "failed":  # its files may break off anywhere, and their figures mean nothing
        run.finished_samples = _whole_lines(folder / REQUESTS_FILE)
        return run
    if records := list(read_json_lines(folder / REQUESTS_FILE, RequestRecord)):
        run.requests = Requests(records)
    for answer in read_json_lines(folder / ANSWERS_FILE, AnswerRecord):
        if answer.metric and answer.score is not None:
            run.answers.setdefault(answer.metric, Extremes()).add(answer)
    return run


def _whole_lines(path: Path) -> int:
    if not path.is_file():
        return 0
    with path.open("rb") as lines:
        return sum(line.endswith(b"\n") for line in lines)
