"""TEST06, TEST07 and TEST09: a performance run under an audit.config, then a look at its answers."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from accuracy.log import LOG_NAME, Entry, read_entries
from accuracy.payload import TOKEN_DTYPES, count_violation, find_token_dtype, first_token_violation
from qsl import InputError
from qsl.files import user_path
from sut.commands.score import score
from sut.harness.job import one_test, run_in_session
from sut.loadgen.logs.audit import LOG_SEED
from sut.loadgen.logs.detail import DETAIL_LOG, SUMMARY_LOG, DetailLog
from sut.loadgen.logs.findings import error_reasons
from sut.loadgen.settings.conf import Line, conf_text
from sut.options import RunOptions, choose
from sut.progress import Watcher
from sut.records.claim import Claim
from sut.records.folder import Folder, folder_errors
from sut.records.result import RESULT_FILE, RunResult
from sut.records.storage import write_whole
from sut.report.html import add_report
from sut.submission.upload import copy_files
from sut.workloads.benchmark import Benchmark, load_benchmark
from sut.workloads.workload import model_of

TESTS = ("TEST06", "TEST07", "TEST09")
TEXT_LOGS = (SUMMARY_LOG, DETAIL_LOG)
_SHARED = {
    "mode": 2,
    "accuracy_log_rng_seed": LOG_SEED,
    "min_duration": 0,
    "sample_concatenate_permutation": 0,
}
_TEST06 = {"accuracy_log_sampling_target": 100, "min_query_count": 100}


@dataclass(frozen=True)
class Compliance:
    test: str
    passed: bool
    reasons: list[str]  # why it did not pass
    findings: list[str]  # the lines that the checker reads
    folder: str  # TESTxx, as the submission tree holds it


def _audit_settings(test: str, benchmark: Benchmark) -> dict[str, int | float]:
    particular = {str(name): values for name, values in benchmark.compliance_settings.items()}.get(test, {})
    if test == "TEST06":
        if not benchmark.token_latencies:
            raise InputError(f"{benchmark.name} reports no first tokens or token counts for TEST06 to check.")
        return {**_SHARED, **_TEST06, **particular}
    if not particular:
        raise InputError(
            f"{benchmark.name} has no {test}. Its tests: {', '.join(benchmark.compliance) or 'none'}."
        )
    return {**_SHARED, "performance_issue_unique": 1, **particular}


def run_compliance(test: str, options: RunOptions, watcher: Watcher | None = None) -> RunResult:
    """The LoadGen run alone. It is too short to be VALID, which its verification does not mind."""
    with compliance_run(test, options, watcher or Watcher()) as result:
        return result


@contextmanager
def compliance_run(test: str, options: RunOptions, watcher: Watcher) -> Iterator[RunResult]:
    """The run's folder stays locked in the block, so that what is verified there is this run."""
    test = choose("test", test, TESTS)
    if options.accuracy or options.samples or options.audit_conf:
        raise InputError(f"{test} sets the mode and the count: drop --accuracy, --samples and --audit-conf.")
    options = replace(options, dataset=dataset_of(test, options), out=Claim.of(options, test).path)
    with audited(test, options) as under_audit, run_in_session(one_test, under_audit, watcher) as result:
        add_report(result, watcher)
        yield result


def dataset_of(test: str, options: RunOptions) -> Path | None:
    """TEST07 has a published file of its own."""
    benchmark = load_benchmark(options.benchmark)
    is_published = test == "TEST07" and "test07_dataset" in benchmark.downloads
    return benchmark.fetched("test07_dataset") if is_published and not options.dataset else options.dataset


@contextmanager
def audited(test: str, options: RunOptions) -> Iterator[RunOptions]:
    """The options with the test's audit.config, which lasts as long as the context."""
    settings = _audit_settings(test, load_benchmark(options.benchmark))
    with tempfile.TemporaryDirectory() as scratch:
        audit = Path(scratch, "audit.config")
        audit.write_text(conf_text(Line("*", "*", key, str(value)) for key, value in settings.items()))
        yield replace(options, audit_conf=audit)


def verify_compliance(
    test: str, logs: Path | str, options: RunOptions, watcher: Watcher | None = None
) -> Compliance:
    """Judges the logs of any SUT, and writes the test's folder into `options.out`, or else beside them."""
    test, benchmark = choose("test", test, TESTS), load_benchmark(options.benchmark)
    settings, logs = _audit_settings(test, benchmark), user_path(logs)
    if not (logs / LOG_NAME).is_file():
        raise InputError(f"{logs} holds no {LOG_NAME}. Give the folder of the compliance run.")
    detail = DetailLog.read(logs) if (logs / DETAIL_LOG).exists() else DetailLog({}, {})
    eos = frozenset[int]()
    if test == "TEST06":
        eos = model_of(benchmark, options).eos
    reasons, findings = error_reasons(detail), list[str]()
    if detail.values.get("effective_test_mode", "PerformanceOnly") != "PerformanceOnly":
        reasons.append("This was no performance run, so the test's audit.config was not in effect.")
    try:
        entries = read_entries(logs / LOG_NAME)
        dtype = find_token_dtype(entries, None, logs / LOG_NAME)
    except InputError as error:  # the official TEST06 passes an empty log
        reasons.append(f"No answers can be checked: {error}")
    else:
        if test == "TEST06":
            offline = detail.values.get("effective_scenario", options.scenario) == "Offline"
            findings, violations = _test06(entries, dtype, eos, offline)
        elif test == "TEST07":
            findings, violations = _test07(logs, options, settings, watcher)
        else:
            findings, violations = _test09(entries, dtype, settings)
        reasons += violations
    if test != "TEST06":
        findings.append("TEST FAIL" if reasons else "TEST PASS")
    elif reasons and not any(line.endswith("False") for line in findings):
        findings = ["TEST06 verification failed"]  # the checker reads the three lines alone
    else:
        findings.append(f"TEST06 verification {'failed' if reasons else 'complete'}")
    _write(test, logs, folder := Folder(options.out or logs, watcher), findings)
    return Compliance(test, not reasons, reasons, findings, str(folder.path / test))


def _test06(
    entries: list[Entry], dtype: str, eos: frozenset[int], offline: bool
) -> tuple[list[str], list[str]]:
    def absent(key: str) -> str | None:
        lacking = next((entry for entry in entries if getattr(entry, key) in (None, b"")), None)
        return f"{lacking} has no {key}. Was use_token_latencies on?" if lacking else None

    def ends_twice(entry: Entry) -> bool:
        last = np.frombuffer(entry.data, TOKEN_DTYPES[dtype])[-2:].tolist()
        return len(last) == 2 and eos.issuperset(last)

    padded = next(filter(ends_twice, entries), None)
    violations = {
        "First token": None if offline else absent("token_data") or first_token_violation(entries, dtype),
        "EOS": f"{padded} ends with more than one EOS. Cut it after the first." if padded else None,
        "Sample length": absent("token_count") or count_violation(entries, dtype),
    }
    findings = [
        f"{name} check pass: {'Skipped' if offline and name == 'First token' else not violation}"
        for name, violation in violations.items()
    ]
    return findings, [violation for violation in violations.values() if violation]


def _test07(
    logs: Path, options: RunOptions, settings: dict[str, int | float], watcher: Watcher | None
) -> tuple[list[str], list[str]]:
    scored = score(
        logs,
        dataset=options.dataset if (logs / RESULT_FILE).exists() else dataset_of("TEST07", options),
        model=options.model,
        benchmark=options.benchmark,
        revision=options.revision,
        trust_pickle=options.trust_pickle,
        trust_remote_code=options.trust_remote_code,
        watcher=watcher,
    )
    value, threshold = scored.scores.get("exact_match"), settings["test07_accuracy_threshold"]
    violations = []
    if value is None:
        violations.append(
            "The dataset has rows that are not scored here. TEST07 has a file of its own, all GPQA."
        )
    elif value < threshold:
        violations.append(f"exact_match is {value}, below the threshold of {threshold}.")
    return [f"Accuracy score: {value}", f"Accuracy threshold: {threshold}"], violations


def _test09(
    entries: list[Entry], dtype: str, settings: dict[str, int | float]
) -> tuple[list[str], list[str]]:
    mean = sum(len(entry.data) for entry in entries) / TOKEN_DTYPES[dtype].itemsize / len(entries)
    least, most = settings["test09_min_output_tokens"], settings["test09_max_output_tokens"]
    findings = [f"Samples: {len(entries)}", f"Mean output tokens: {mean:.2f}", f"Allowed: {least} to {most}"]
    inside = least <= mean <= most
    return findings, [] if inside else [f"Answers average {mean:.2f} tokens, outside {least} to {most}."]


def files_of(test: str) -> list[str]:
    """Those in the test's folder, the verdict first."""
    verdict = "verify_output_len.txt" if test == "TEST09" else "verify_accuracy.txt"
    text_logs = [f"performance/run_1/{name}" for name in TEXT_LOGS if test != "TEST06"]
    return [f"{test}/{name}" for name in (verdict, f"accuracy/{LOG_NAME}", *text_logs)]


def _write(test: str, logs: Path, folder: Folder, findings: list[str]) -> None:
    verdict, *copies = files_of(test)
    # The logs to verify may be the copies themselves.
    copies = [name for name in copies if (folder.path / name).parent.resolve() != logs.resolve()]
    with folder_errors(folder.path / test), folder.writing(verdict, *copies):
        folder.delete([verdict, *copies])
        copy_files({name: log for name in copies if (log := logs / Path(name).name).exists()}, folder.path)
        write_whole(folder.path / verdict, "\n".join(findings) + "\n")
