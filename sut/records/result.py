"""A run's outcome, and the names of its files."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from qsl import InputError
from sut.options.run import DEMO
from sut.records.declarations import Declarations
from sut.records.fingerprint import Fingerprint
from sut.records.folder import Folder
from sut.records.storage import json_text, read_json

FORMAT = 1
RESULT_FILE = "result.json"
REPORT_FILE = "report.html"
TUNING_FILE = "tune.json"
GENERATIONS_FILE, ITERATIONS_FILE, TRACE_FILE = "generations.jsonl", "iterations.jsonl", "trace.json"
POINTS_FILE = "points.jsonl"
SCORES_FILE, ANSWERS_FILE, REQUESTS_FILE = "accuracy.txt", "answers.jsonl", "requests.jsonl"
SERVER_LOG_FILE = "launched_server.log"
UNFINISHED, INTERRUPTED = "The run did not finish.", "The run was interrupted."
_EXIT_CODES = {"valid": 0, "trial": 0, "invalid": 1, "failed": 3}


@dataclass(kw_only=True)
class RunResult:
    """The content of result.json. docs/results.md describes each key."""

    format: int = FORMAT
    status: str = "failed"
    reasons: list[str] = field(default_factory=lambda: [UNFINISHED])
    notes: list[str] = field(default_factory=list)
    submittable: bool = False
    division: str | None = None  # the strictest that it could enter
    division_reasons: list[str] = field(default_factory=list)  # why not the closed one
    random_weights: bool = False
    traffic: str | None = None  # its description, if it is synthetic
    benchmark: str
    model: str | None = None
    revision: str | None = None
    scenario: str
    mode: str
    engine: str | None = None
    device: str
    dtype: str | None = None
    samples: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    tokens_per_second: float | None = None
    samples_per_second: float | None = None
    seconds: float | None = None
    load_seconds: float | None = None
    latency_ms: dict[str, float] = field(default_factory=dict)
    scores: dict[str, int | float] | None = None  # counts stay integers when they are read
    approximate_scores: list[str] = field(default_factory=list)  # only an older result has any
    scored_from: dict[str, str] = field(default_factory=dict)  # digests of the accuracy log and the tokenizer
    reasoning_opened: bool | None = None  # by the prompts
    bounds: dict[str, dict[str, float | None]] = field(default_factory=dict)
    unscored: dict[str, str] = field(default_factory=dict)
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)  # 95%, of the scores
    at_token_limit: int | None = None
    peak_memory_bytes: int | None = None
    out: str
    started: str
    options: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    dataset: dict[str, Any] = field(default_factory=dict)
    backend: dict[str, Any] = field(default_factory=dict)
    hardware: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    own_modules: dict[str, str] = field(default_factory=dict)  # by name, each one's absolute path
    fingerprint: Fingerprint | None = None

    @property
    def exit_code(self) -> int:
        return _EXIT_CODES[self.status]

    @property
    def title(self) -> str:
        return title_of(self.benchmark, self.options.get("benchmark"), self.options.get("dataset"))

    @property
    def precision(self) -> str | None:
        """For a line in which nothing else says what the word is about."""
        return "unknown precision" if self.dtype == "unknown" else self.dtype

    @property
    def standing(self) -> str:
        """What the result is worth to MLPerf. One of release 0.1.0 that is submittable names no division."""
        names = {"closed": "could enter the closed division", "open": "could enter only the open division"}
        return names.get(self.division or "", "" if self.submittable else "no official MLPerf result")

    @property
    def declarations(self) -> Declarations:
        return Declarations.of(self.backend)

    @property
    def is_saved(self) -> bool:
        """Whether the result.json in its folder is this run's."""
        with suppress(InputError):
            return self.load(self.out).started == self.started
        return False

    def add_sample(self, input_tokens: int, output_tokens: int) -> None:
        self.samples += 1
        self.input_tokens += input_tokens
        self.output_tokens += output_tokens

    def to_json(self) -> str:
        # These two hold only numbers, so one that JSON lacks is left out, where others become null.
        scores = self.scores and _finite(self.scores)
        return json_text(replace(self, scores=scores, latency_ms=_finite(self.latency_ms)))

    def save(self) -> None:
        Folder(self.out).write(RESULT_FILE, self.to_json() + "\n")

    @classmethod
    def load(cls, folder: Path | str) -> RunResult:
        return read_json(Path(folder, RESULT_FILE), cls, FORMAT)


def title_of(benchmark: str, asked_benchmark: str | None, dataset: Path | str | None) -> str:
    """A run that gives a dataset and no benchmark takes only its settings from the demo."""
    return Path(dataset).name if dataset and asked_benchmark == DEMO else benchmark


def _finite(figures: dict[str, float]) -> dict[str, float]:
    return {name: value for name, value in figures.items() if math.isfinite(value)}
