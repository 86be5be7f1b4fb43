"""`sut compare`: reading two runs, each of them ours or another harness's."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np

from accuracy import Score, read_accuracy_txt
from accuracy.log import LOG_NAME, read_entries
from accuracy.payload import TOKEN_DTYPES, find_token_dtype
from qsl import InputError
from qsl.files import read_text, user_path
from sut.comparison.judging import judge
from sut.comparison.outcome import Comparison, Tolerances
from sut.comparison.parts import side_of, side_of_lists
from sut.comparison.sides import Side, by_row, limits_text, names_of
from sut.harness.logs.explain import explain, read_logs
from sut.harness.logs.files import find_logs
from sut.harness.runs.scoring import benchmark_of, score
from sut.harness.workloads.benchmark import load_benchmark
from sut.progress import Watcher
from sut.records.claim import RESERVED
from sut.records.generation import BENCH_FILE
from sut.records.result import RESULT_FILE, SCORES_FILE, RunResult
from sut.records.samples import AnswerRecord
from sut.records.sweep import SWEEP_FILE

_NO_FIGURES = ("error", "unfinished")  # checks of `explain`


def compare(
    old: Path | str,
    new: Path | str,
    *,
    max_slowdown: float | None = None,
    max_latency_rise: float | None = None,
    max_score_drop: float | None = None,
    benchmark: str | None = None,
    model: str | None = None,
    dataset: Path | str | None = None,
    trust_pickle: bool = False,
    watcher: Watcher | None = None,
) -> Comparison:
    """Each run is a folder, or a log in it. Tolerances are in percent. Different work raises InputError.

    `benchmark`, `model` and `dataset` are for scoring another harness's accuracy log, as in `sut.score`.
    """
    tolerances, watcher = Tolerances(max_slowdown, max_latency_rise, max_score_drop), watcher or Watcher()
    paths = [user_path(old), user_path(new)]
    watcher.progress("Reading the runs")
    runs = [_Run(path, name) for path, name in zip(paths, names_of(paths), strict=True)]
    scorer = partial(score, trust_pickle=trust_pickle, watcher=watcher)
    for run, other in (runs, runs[::-1]):
        if run.result or not run.log:
            continue
        if benchmark or model or dataset:
            run.score(partial(scorer, benchmark=benchmark, model=model, dataset=dataset))
        elif (ours := other.result) and other.side.answers:
            try:
                run.score(_scorer_of(ours, scorer))
            except InputError as error:
                run.side.notes.append(f"{run.side.name} was not scored as {other.side.name} was: {error}")
    if not all(run.side.answers for run in runs) and all(run.log for run in runs):
        for run in runs:
            run.read_tokens()
    return judge(runs[0].side, runs[1].side, tolerances)


def _scorer_of(ours: RunResult, scorer: Callable[..., Score]) -> Callable[[Path], Score]:
    benchmark, dataset = benchmark_of(ours), ours.dataset.get("path")
    if load_benchmark(benchmark).for_mode(accuracy=True).scoring.runs_programs:
        raise InputError("that runs the programs in its answers. To do so, give --benchmark and --dataset.")
    return partial(scorer, benchmark=benchmark, dataset=dataset, model=ours.model, revision=ours.revision)


class _Run:
    def __init__(self, path: Path, name: str) -> None:
        self.result: RunResult | None = None
        self.log: Path | None = None  # its accuracy log, if that holds every answer
        folder = path if path.is_dir() else path.parent
        if not path.exists():
            raise InputError(f"{path} does not exist.")
        if (path.is_dir() or path.name in (SWEEP_FILE, BENCH_FILE)) and (
            lists := side_of_lists(name, folder)
        ):
            self.side = lists
            return
        if path.is_dir() or path.name in RESERVED:
            self.result = _own_result(folder)
        if self.result:
            self.side = side_of(name, self.result, folder)
            if self.result.mode != "performance" and self.result.status != "failed":
                self.log = folder / LOG_NAME if (folder / LOG_NAME).is_file() else None
            return
        self.side, scores = Side(name=name, mode="accuracy"), folder / SCORES_FILE
        only_scores = path == folder and scores.is_file() and not any(folder.glob("*mlperf_log_*"))
        if not (path == scores or only_scores):
            scores = self._read_logs(path) / SCORES_FILE
        if scores.is_file():
            self.side.scores = read_accuracy_txt(scores)
            if not self.side.scores:
                self.side.reasons.append(f"Its {SCORES_FILE} holds no score.")
        elif self.side.mode == "accuracy" and not self.log:
            self.side.reasons.append(f"It has neither a whole accuracy log nor an {SCORES_FILE}.")
        if count := self.side.scores.get("gen_num") or self.side.scores.get("num-samples"):
            self.side.work["answers"] = (str(count),)

    def _read_logs(self, path: Path) -> Path:
        """Returns their folder."""
        told, (folder, files), side = explain(path), find_logs(path), self.side
        values = read_logs(files).values
        side.scenario, side.mode, side.reasons = told.scenario, told.mode or "accuracy", told.reasons
        side.status = {True: "valid", False: "invalid", None: None}[told.valid]
        if any(finding.check in _NO_FIGURES for finding in told.findings):
            side.status = "failed"
        side.target_qps, side.latency_ms = values.get("effective_target_qps"), told.latency_ms
        side.tokens_per_second, side.samples_per_second = told.tokens_per_second, told.samples_per_second
        if side.mode == "accuracy" and told.accuracy_log == "complete":
            self.log = files["accuracy"]
        sizes = values if side.mode == "performance" else {}  # an accuracy run is held to its answers
        rows, in_memory = map(sizes.get, ("qsl_reported_total_count", "effective_performance_sample_count"))
        side.work = {
            "rows": (rows and str(rows),),
            "performance_sample_count": (in_memory and f"{in_memory:.0f}",),
            "kind of test": ("compliance" if told.compliance_test else "ordinary",),
            "latency limits": (None, limits_text(told.limits_ms.get("ttft"), told.limits_ms.get("tpot"))),
        }
        return folder

    def score(self, scorer: Callable[[Path], Score]) -> None:
        assert self.log
        scored, side = scorer(self.log), self.side
        side.scores, side.approximate = side.scores | scored.scores, scored.approximate
        side.answers = by_row(AnswerRecord(**asdict(answer), prompt=None) for answer in scored.answers)

    def read_tokens(self) -> None:
        assert self.log
        entries = read_entries(self.log)
        dtype = TOKEN_DTYPES[find_token_dtype(entries, None, self.log)]
        self.side.tokens = {
            entry.qsl_idx: np.frombuffer(entry.data, dtype).astype(np.int32).tobytes()
            for entry in reversed(entries)
        }


def _own_result(folder: Path) -> RunResult | None:
    """Another harness may keep a result.json of its own, which has no `format`. Ours must be whole."""
    path = folder / RESULT_FILE
    foreign = any(folder.glob("*mlperf_log_*")) and path.is_file() and '"format"' not in read_text(path)
    return RunResult.load(folder) if path.is_file() and not foreign else None
