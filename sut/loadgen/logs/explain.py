"""Why a LoadGen test, anyone's, is VALID or not, and what to change."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field, replace
from pathlib import Path

from accuracy.log import EmptyLog, TruncatedLog, read_entries
from qsl import InputError
from qsl.files import user_path
from qsl.wording import counted
from sut.loadgen.logs.audit import AUDIT_WARNING, JUDGED_BY_ANSWERS, compliance_test
from sut.loadgen.logs.detail import DetailLog
from sut.loadgen.logs.files import find_logs
from sut.loadgen.logs.findings import Finding, conf_value, error_findings, invalid_findings, limits_ms
from sut.loadgen.logs.notes import performance_notes
from sut.loadgen.logs.rerun import forecast
from sut.loadgen.logs.summary import read_summary
from sut.records.result import RunResult

MOST_WARNINGS = 5
_SAME_IN_BOTH_LOGS = ("result_validity", "result_max_latency_ns")
_ACCURACY_LOG_STATES: dict[type, str] = {TruncatedLog: "truncated", EmptyLog: "empty"}


@dataclass(frozen=True)
class Rerun:
    user_conf: list[str]
    samples: int | None
    seconds: float | None


@dataclass(kw_only=True)
class Explanation:
    """docs/explaining.md describes each member."""

    valid: bool | None = None
    scenario: str | None = None
    mode: str | None = None
    compliance_test: str | None = None
    tokens_per_second: float | None = None
    samples_per_second: float | None = None
    latency_ms: dict[str, float] = field(default_factory=dict)
    limits_ms: dict[str, float] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    rerun: Rerun | None = None
    accuracy_log: str | None = None
    notes: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)

    @property
    def reasons(self) -> list[str]:
        return [finding.reason for finding in self.findings]

    @property
    def exit_code(self) -> int:
        return 1 if self.valid is False else 0


def explain(path: Path | str) -> Explanation:
    """`path` is a folder, a summary, a detail log or an accuracy log. The logs beside it are read too."""
    path = user_path(path)
    try:
        folder, files = find_logs(path)
        own_run = None
        if not files or any(file.name.startswith("mlperf_log_") for file in files.values()):
            with contextlib.suppress(InputError):  # another SUT's logs have no result.json of ours
                own_run = RunResult.load(folder)
        if not (files or own_run):
            raise InputError(f"{path} holds no logs of LoadGen's, such as mlperf_log_summary.txt.")
        return _explain(read_logs(files), files, own_run)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror}.") from error
    except InputError:
        raise
    except (TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise InputError(f"{path}: a value in the logs is not as LoadGen writes it ({error}).") from error


def read_logs(files: dict[str, Path]) -> DetailLog:
    """Merges the summary and the detail log. The detail log's figures win, since they have more digits."""
    summary = read_summary(files["summary"]).values if "summary" in files else {}
    detail = DetailLog.read_file(files["detail"]) if "detail" in files else DetailLog({}, {})
    if any(
        summary[key] != detail.values[key]
        for key in _SAME_IN_BOTH_LOGS
        if key in summary and key in detail.values
    ):
        raise InputError(
            f"{files['summary']} and {files['detail']} come from different tests. Move one away."
        )
    values = summary | detail.values
    if "num_errors" in summary:  # the summary is written later, so it has counted more of them
        values["num_errors"] = summary["num_errors"]
    if values.get("effective_test_mode") == "FindPeakPerformance" and "effective_target_qps" in summary:
        # The detail log has only the rate at which the search began.
        values["effective_target_qps"] = summary["effective_target_qps"]
    return replace(detail, values=values)


def _explain(log: DetailLog, files: dict[str, Path], own_run: RunResult | None) -> Explanation:
    values = log.values
    scenario = values.get("effective_scenario") or (own_run and own_run.scenario)
    told = Explanation(
        scenario=str(scenario) if scenario else None,
        mode=own_run.mode if own_run else _mode(log),
        compliance_test=compliance_test(log),
        limits_ms=limits_ms(log),
        files=list(map(str, files.values())),
    )
    if own_run and (own_run.status == "failed" or not files):
        told.findings = [Finding("failed", reason) for reason in own_run.reasons] + error_findings(log)
        told.valid = False if told.findings else None
        return told

    told.findings = error_findings(log)
    if told.mode == "accuracy":
        _judge_accuracy_run(told, log, own_run)
    elif files.keys() != {"accuracy"}:
        if not told.findings:  # after an error, LoadGen's figures leave out the affected samples
            told.tokens_per_second, told.samples_per_second = log.tokens_per_second, log.samples_per_second
            told.latency_ms = (own_run and own_run.latency_ms) or log.latency_ms  # it knows what was observed
        told.findings += invalid_findings(log)
        told.valid = not told.findings
        if told.findings:
            told.rerun = _plan_rerun(told, log, own_run)
        elif own_run and own_run.status == "invalid":  # for a cause that LoadGen does not see
            told.findings = [Finding("failed", reason) for reason in own_run.reasons]
        told.notes += performance_notes(told.findings, log, own_run)
    if "accuracy" in files:
        _judge_accuracy_log(told, files["accuracy"], log)
    if told.mode == "accuracy" and told.valid is None:
        told.notes.insert(0, f"LoadGen gives an accuracy run no verdict.{_how_to_score(told)}")
    # A performance run's notes have already said what its audit.config means.
    warnings = [text for text in log.warnings if told.mode != "performance" or AUDIT_WARNING not in text]
    told.notes += [f"LoadGen warned: {warning}" for warning in warnings[:MOST_WARNINGS]]
    if log.first_damaged_line:
        told.notes.append(
            f"{files['detail']} is not as LoadGen writes it, first on line {log.first_damaged_line}. "
            "What such lines said is missing here."
        )
    if told.findings:
        told.valid = False
    return told


def _mode(log: DetailLog) -> str | None:
    if mode := log.values.get("effective_test_mode"):
        return "accuracy" if mode == "AccuracyOnly" else "performance"
    if "result_validity" in log.values:
        return "performance"
    return "accuracy" if "num_errors" in log.values else None  # its summary has only the last lines


def _judge_accuracy_run(told: Explanation, log: DetailLog, own_run: RunResult | None) -> None:
    if log.first("num_errors", "power_end") is None:
        told.findings.append(Finding("unfinished", "The test crashed, was killed or still runs."))
    if own_run and own_run.status != "trial":
        told.findings += [
            Finding("accuracy", reason) for reason in own_run.reasons if reason not in told.reasons
        ]
        told.valid = own_run.status == "valid"


def _how_to_score(told: Explanation) -> str:
    if told.accuracy_log is None:
        return " `sut score` needs its accuracy log, which is not beside these logs."
    scorable = told.accuracy_log == "complete" and not told.findings
    return " `sut score` holds its log to the bounds." if scorable else ""


def _judge_accuracy_log(told: Explanation, path: Path, log: DetailLog) -> None:
    sampled = told.compliance_test not in (None, "TEST04")  # the test is judged by some of its answers
    needed = told.mode != "performance"
    try:
        answered = len({entry.qsl_idx for entry in read_entries(path)})
    except InputError as error:
        told.accuracy_log = _ACCURACY_LOG_STATES.get(type(error), "broken")
        if told.accuracy_log == "truncated" and not needed:
            if sampled:
                told.notes.append(f"{path} was truncated for submission, so it cannot be checked again.")
        elif told.accuracy_log == "truncated" or (told.accuracy_log == "empty" and told.mode is None):
            told.notes.append(str(error))
        elif sampled:
            state = f"is {told.accuracy_log}, so {told.compliance_test} cannot be checked"
            told.findings.append(Finding("accuracy_log", f"{path} {state}. Run the test again."))
        elif needed:
            told.findings.append(Finding("accuracy_log", str(error)))
        return
    told.accuracy_log = "complete"
    rows = log.values.get("qsl_reported_total_count", 0)
    expected = min(rows, log.values.get("effective_accuracy_sample_count") or rows)
    if needed and answered < expected:
        reason = f"The accuracy log answers {answered:,} of {counted(expected, 'sample')}."
        told.findings.append(Finding("accuracy_log", reason, answered, expected))
    elif needed or sampled:
        told.notes.append(f"The accuracy log is whole, and answers {counted(answered, 'sample')}.")


def _plan_rerun(told: Explanation, log: DetailLog, own_run: RunResult | None) -> Rerun:
    if told.compliance_test in JUDGED_BY_ANSWERS and not any(
        finding.check in ("error", "unfinished") for finding in told.findings
    ):
        return Rerun([], None, None)
    changes = {key: value for finding in told.findings for key, value in finding.changes.items()}
    model = own_run.settings.get("loadgen_model", "*") if own_run else "*"  # the logs do not name it
    lines = [f"{model}.{told.scenario}.{key} = {conf_value(value)}" for key, value in changes.items()]
    try:
        return Rerun(lines, *forecast(log, changes))
    except KeyError:  # the test ended before it logged its speed
        return Rerun(lines, None, None)
