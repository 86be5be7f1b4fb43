"""Reading a run that may be another harness's, from LoadGen's logs and accuracy.txt."""

from __future__ import annotations

from pathlib import Path

from accuracy import read_accuracy_txt
from qsl import InputError
from qsl.files import read_text
from sut.comparison.load import Run, read_configurations, read_run
from sut.loadgen.logs.detail import DetailLog
from sut.loadgen.logs.explain import explain, read_logs
from sut.loadgen.logs.files import find_logs
from sut.loadgen.logs.findings import LATENCIES
from sut.records.claim import RESERVED
from sut.records.generation import BENCH_FILE
from sut.records.result import RESULT_FILE, SCORES_FILE, RunResult
from sut.records.sweep import SWEEP_FILE

_NO_FIGURES = ("error", "unfinished")  # checks of `explain`


def read_any(path: Path, name: str) -> Run:
    folder = path if path.is_dir() else path.parent
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if (path == folder or path.name in (SWEEP_FILE, BENCH_FILE)) and (
        run := read_configurations(folder, name)
    ):
        return run
    if (path == folder or path.name in RESERVED) and _is_ours(folder):
        return read_run(folder, name)
    result = RunResult(benchmark="", scenario="", mode="accuracy", device="", out=str(folder), started="")
    result.status, result.reasons = "trial", []
    run, scores = Run(name=name, result=result, ours=False), folder / SCORES_FILE
    only_scores = path == folder and scores.is_file() and not any(folder.glob("*mlperf_log_*"))
    if not (path == scores or only_scores):
        scores = _add_logs(run, path) / SCORES_FILE
    if scores.is_file():
        result.scores = read_accuracy_txt(scores)
        if not result.scores:
            result.reasons.append(f"Its {SCORES_FILE} holds no score.")
    elif result.mode == "accuracy" and not run.log:
        result.reasons.append(f"It has neither a whole accuracy log nor an {SCORES_FILE}.")
    return run


def _is_ours(folder: Path) -> bool:
    """Another harness may keep a result.json of its own, which has no `format`. Ours must be whole."""
    path = folder / RESULT_FILE
    return path.is_file() and not (any(folder.glob("*mlperf_log_*")) and '"format"' not in read_text(path))


def _add_logs(run: Run, path: Path) -> Path:
    """Returns their folder."""
    told, (folder, files), result = explain(path), find_logs(path), run.result
    log = read_logs(files)
    result.scenario, result.mode, result.reasons = told.scenario or "", told.mode or "accuracy", told.reasons
    result.status = {True: "valid", False: "invalid", None: "trial"}[told.valid]
    if any(finding.check in _NO_FIGURES for finding in told.findings):
        result.status = "failed"
    result.tokens_per_second, result.samples_per_second = told.tokens_per_second, told.samples_per_second
    result.latency_ms, result.options = told.latency_ms, {"audit_conf": told.compliance_test}
    result.settings = {f"{name}_ms": limit for name, limit in told.limits_ms.items()}
    result.settings["target_qps"] = log.first("effective_target_qps")
    if result.mode == "accuracy":  # it is held to its answers
        run.log = files["accuracy"] if told.accuracy_log == "complete" else None
        return folder
    result.dataset = {
        "rows": log.first("qsl_reported_total_count"),
        "performance_sample_count": int(log.first("effective_performance_sample_count") or 0),
    }
    result.samples = _least_samples(log)
    for latency, (_, _, least, _) in LATENCIES.items():
        logged = {percent: log.percentile_ms(latency, percent) for percent in (50, 90, 95, 97, 99, 99.9)}
        if known := {percent: ms for percent, ms in logged.items() if ms}:
            run.percentiles[latency] = {0: (log.first(least) or 0) / 1e6, **known}
    return folder


def _least_samples(log: DetailLog) -> int:
    """A summary does not count them."""
    if log.first("effective_scenario") == "Offline" and (samples := log.first("effective_samples_per_query")):
        return int(samples)
    if queries := log.first("result_query_count"):
        return int(queries)
    if log.too_short or log.first("result_min_queries_met") is False:
        return 0
    in_time = (log.samples_per_second or 0) * (log.first("effective_min_duration_ms") or 0) / 1000
    return int(max(in_time, log.first("effective_min_query_count") or 0))
