"""What a run's folder holds, read and checked for the page."""

from __future__ import annotations

import codecs
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
from pydantic import FiniteFloat, TypeAdapter, ValidationError

from qsl import InputError
from qsl.files import open_bytes, read_text
from sut.records.result import RESULT_FILE, TUNING_FILE, RunResult

ANSWERS_SHOWN = 3  # at each end, for each metric
T = TypeVar("T")


@dataclass(frozen=True)
class Probe:
    target_qps: FiniteFloat
    passed: bool
    abandoned: bool
    confirmation: bool
    samples: int
    seconds: float
    ttft_p99_ms: FiniteFloat | None
    tpot_p99_ms: FiniteFloat | None
    tokens_per_second: float | None

    @property
    def outcome(self) -> str:
        return "passed" if self.passed else "abandoned" if self.abandoned else "failed"


@dataclass(frozen=True)
class Tuning:
    format: Literal[1]
    target_qps: FiniteFloat | None
    binding: str
    ttft_ms: FiniteFloat | None
    tpot_ms: FiniteFloat | None
    probes: list[Probe]


@dataclass(frozen=True)
class Answer:
    qsl_idx: int
    metric: str | None
    score: FiniteFloat | None
    prompt: str | None
    answer: str
    reference: str | None


@dataclass
class Extremes:
    """The best and the worst answers under one metric. No answer is among both."""

    count: int = 0
    ranked: list[Answer] = field(default_factory=list)

    def add(self, answer: Answer) -> None:
        self.count += 1
        self.ranked = sorted([*self.ranked, answer], key=lambda kept: -(kept.score or 0))
        del self.ranked[ANSWERS_SHOWN:-ANSWERS_SHOWN]

    @property
    def best(self) -> list[Answer]:
        return self.ranked[: (len(self.ranked) + 1) // 2]

    @property
    def worst(self) -> list[Answer]:
        return self.ranked[len(self.best) :][::-1]


@dataclass(frozen=True, slots=True)
class _Request:
    output_tokens: int
    issued_s: FiniteFloat
    queue_ms: FiniteFloat
    ttft_ms: FiniteFloat
    tpot_ms: FiniteFloat | None


class Requests:
    """requests.jsonl as columns. Moments are in seconds from the first sample's issue."""

    def __init__(self, rows: list[_Request]) -> None:
        self.tokens, issued, queue_ms, self.ttft_ms, tpot_ms = (
            np.array([getattr(row, name) for row in rows], dtype=float) for name in _Request.__slots__
        )
        self.tpot_ms = tpot_ms[~np.isnan(tpot_ms)]  # an answer of one token has none
        self.issued = issued - issued.min()
        self.taken = self.issued + queue_ms / 1000
        self.first_token = self.issued + self.ttft_ms / 1000
        self.finished = self.first_token + np.nan_to_num(tpot_ms) * (self.tokens - 1) / 1000


@dataclass
class Run:
    name: str
    result: RunResult
    requests: Requests | None = None
    answers: dict[str, Extremes] = field(default_factory=dict)
    tuning: Tuning | None = None

    def limit_ms(self, latency: str) -> float | None:
        """LoadGen holds only a performance test to its latency limits."""
        return self.result.settings.get(f"{latency}_ms") if self.result.mode == "performance" else None


def read_run(folder: Path, name: str) -> Run:
    if not (folder / RESULT_FILE).is_file():
        raise InputError(
            f"{folder} is no folder with a {RESULT_FILE}. For the logs of another SUT, use `sut explain`."
        )
    stored = asdict(RunResult.load(folder))
    run = Run(name, _checked(TypeAdapter(RunResult), stored, folder / RESULT_FILE))
    if (path := folder / TUNING_FILE).exists():
        run.tuning = _parsed(TypeAdapter(Tuning), read_text(path), path)
    if run.result.status == "failed":  # its files may break off anywhere, and their figures mean nothing
        return run
    if rows := list(_lines(folder / "requests.jsonl", _Request)):
        run.requests = Requests(rows)
    for answer in _lines(folder / "answers.jsonl", Answer):
        if answer.metric and answer.score is not None:
            run.answers.setdefault(answer.metric, Extremes()).add(answer)
    return run


def _lines(path: Path, kind: type[T]) -> Iterator[T]:
    if not path.exists() or not path.stat().st_size:
        return
    adapter = TypeAdapter(kind)
    with open_bytes(path) as stream:
        for number, line in enumerate(stream, start=1):
            if text := line.removeprefix(codecs.BOM_UTF8).decode().strip():
                yield _parsed(adapter, text, f"{path}, line {number}")


def _parsed(adapter: TypeAdapter[T], text: str, where: object) -> T:
    try:
        return _checked(adapter, json.loads(text), where)
    except json.JSONDecodeError as error:
        raise InputError(f"{where} is not JSON: {error.msg}.") from None


def _checked(adapter: TypeAdapter[T], value: Any, where: object) -> T:
    try:
        return adapter.validate_python(value)
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"{where}: {'.'.join(map(str, fault['loc']))}: {fault['msg']}.") from None
