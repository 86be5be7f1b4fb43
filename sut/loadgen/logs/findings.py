"""Which of LoadGen's checks a test failed, by how much, and which user.conf keys would mend it."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from qsl.wording import counted
from sut.loadgen.logs import rerun
from sut.loadgen.logs.audit import JUDGED_BY_ANSWERS, compliance_test
from sut.loadgen.logs.detail import DetailLog
from sut.loadgen.settings import early_stopping
from sut.loadgen.settings.counts import STREAM_SLACK
from sut.wording import figure, in_full, queries, rounded

MOST_ERRORS = 5
OFFLINE_MARGIN = 1.05  # on top of LoadGen's own slack
LONGEST_EXTENSION = 4  # a rerun that needs over this many times the queries gets a lower rate instead
_ERROR_REMEDIES = {
    "Multiple conf files": "Call FromConfig once in a process: LoadGen reads its own mlperf.conf.",
    "Number of tokens need": "The SUT must answer with two tokens or more.",
    "n_tokens argument missing": "The SUT must give each response its count of tokens.",
    "before it's first token": "The SUT must call FirstTokenComplete before it completes a sample.",
    "after sample was completed": "The SUT must call FirstTokenComplete before it completes a sample.",
    "a sample twice": "The SUT must report each first token and each completion once.",
    "uncommitted changes": "Use a released LoadGen, or build it from a clean checkout.",
}
# The user.conf keys that end a test early: the key in the log, and the error that LoadGen then logs.
_CAPS = {
    "max_query_count": ("effective_max_query_count", "Max query count reached"),
    "max_duration": ("effective_max_duration_ms", "Max test duration reached"),
    "max_async_queries": ("effective_max_async_queries", "Too many outstanding queries"),
}
_CHECKS = {
    "result_perf_constraints_met": "latency",
    "result_min_duration_met": "min_duration",
    "result_min_queries_met": "min_queries",
    "early_stopping_met": "early_stopping",
}
# For each latency: its name, and the keys of its limit, its least and its greatest value.
LATENCIES = {
    "ttft": (
        "TTFT",
        "requested_server_ttft_latency",
        "result_first_token_min_latency_ns",
        "result_first_token_max_latency_ns",
    ),
    "tpot": (
        "TPOT",
        "requested_server_tpot_latency",
        "result_time_to_output_token_min",
        "result_time_to_output_token_max",
    ),
    "latency": ("Latency", "effective_target_latency_ns", "result_min_latency_ns", "result_max_latency_ns"),
}


@dataclass(frozen=True)
class Finding:
    """One failed check. docs/explaining.md lists the checks, with the units of their figures."""

    check: str
    reason: str
    measured: float | None = None
    required: float | None = None
    changes: dict[str, float] = field(default_factory=dict)  # user.conf's keys, with their new values
    guess: bool = False  # whether `changes` depend on latencies that only a rerun can show


def error_reasons(log: DetailLog) -> list[str]:
    """LoadGen calls a run VALID whatever errors it has logged. We do not."""
    return [finding.reason for finding in error_findings(log)]


def invalid_reasons(log: DetailLog) -> list[str]:
    return [finding.reason for finding in invalid_findings(log)]


def error_findings(log: DetailLog) -> list[Finding]:
    findings = []
    for message, count in list(log.errors.items())[:MOST_ERRORS]:
        caps = {key: 0.0 for key, (_, error) in _CAPS.items() if error in message}
        remedies = [remedy for start, remedy in _ERROR_REMEDIES.items() if start in message]
        times = f" ({count:,} times)" if count > 1 else ""
        parts = [f"LoadGen logged an error{times}: {message.rstrip('.!')}.", *remedies, _setting(caps)]
        findings.append(Finding("error", " ".join(parts).strip(), count, 0, caps))
    if (others := len(log.errors) - MOST_ERRORS) > 0:
        findings.append(Finding("error", f"LoadGen logged {counted(others, 'other error')}.", others, 0))
    if not log.errors and (errors := log.values.get("num_errors")):
        where = (
            "The detail log lacks them"
            if log.has_detail
            else "Only mlperf_log_detail.txt says what they were"
        )
        reason = f"The summary counts errors: {errors:,}. {where}."
        findings.append(Finding("error", reason, errors, 0))
    return findings


def invalid_findings(log: DetailLog) -> list[Finding]:
    """Why a performance test is not VALID. Logged errors are no part of LoadGen's verdict."""
    values = log.values
    if "result_validity" not in values:
        return [
            Finding("unfinished", "The logs hold no verdict: the test crashed, was killed or still runs.")
        ]
    if values["result_validity"] == "VALID":
        return []
    try:
        diagnose = {"Offline": _offline, "Server": _server}.get(values["effective_scenario"], _stream)
        findings = [*diagnose(log), *_ended_early(log)]
    except KeyError:  # the user gave only part of a summary, without the figures
        findings = []
    if compliance_test(log) in JUDGED_BY_ANSWERS:  # its audit.config fixes the count, and it may be INVALID
        findings = list(map(_without_advice, findings))
    return findings or _bare_findings(log)


def _without_advice(finding: Finding) -> Finding:
    advice = _setting(finding.changes, "Try" if finding.guess else "Set")
    return replace(finding, reason=finding.reason.removesuffix(advice).strip(), changes={}, guess=False)


def _bare_findings(log: DetailLog) -> list[Finding]:
    failed = [check for key, check in _CHECKS.items() if log.values.get(key) is False]
    advice = " ".join(log.values.get("result_invalid_reason", "").replace("*", "").split())
    return [
        Finding(
            check, f"LoadGen's check of {check} failed; the logs do not say by how much. {advice}".strip()
        )
        for check in failed
    ] or [Finding("unknown", "LoadGen calls the run INVALID, and the logs do not say why.")]


def _setting(changes: dict[str, float], verb: str = "Set") -> str:
    settings = " and ".join(f"{key} = {conf_value(value)}" for key, value in changes.items())
    return f"{verb} {settings}." if changes else ""


def conf_value(value: float) -> str:
    return f"{value:.12f}".rstrip("0").rstrip(".") if value % 1 else str(int(value))


def _repeats(log: DetailLog) -> dict[str, float]:
    """Turns off performance_issue_unique, under which no count or rate can make a test longer."""
    return {"performance_issue_unique": 0} if log.values.get("effective_performance_issue_unique") else {}


def _too_short(log: DetailLog, cause: str, changes: dict[str, float]) -> Finding:
    seconds, least = rerun.seconds_counted(log), log.values["effective_min_duration_ms"] / 1000
    if seconds is not None and seconds >= least:  # a summary's rates have only two decimals
        seconds = None
    lasted = "was" if seconds is None else f"lasted {in_full(math.floor(1000 * seconds) / 1000)} s,"
    reason = f"The run {lasted} shorter than its minimum of {in_full(least)} s{cause}. {_setting(changes)}"
    return Finding("min_duration", reason.strip(), seconds, least, changes)


def _offline(log: DetailLog) -> Iterator[Finding]:
    if log.too_short:
        speed, target = log.values["result_samples_per_second"], log.values["effective_target_qps"]
        cause = f": it ran {figure(speed)} samples/s against a target of {figure(target)}"
        changes = {"target_qps": rounded(OFFLINE_MARGIN * speed)}
        yield _too_short(log, cause, changes | _repeats(log))


def _lifted_caps(log: DetailLog) -> dict[str, float]:
    """Turns off each key that can have ended the test early. max_async_queries applies to Server alone."""
    server = log.values["effective_scenario"] == "Server"
    caps = [key for key, (logged, _) in _CAPS.items() if log.values.get(logged)]
    return {key: 0 for key in caps if server or key != "max_async_queries"} | _repeats(log)


def _ended_early(log: DetailLog) -> Iterator[Finding]:
    if log.values.get("result_min_queries_met") is False:
        count, least = rerun.queries_issued(log), log.values["effective_min_query_count"]
        if log.values["effective_scenario"] == "Offline":
            least = log.values["effective_min_sample_count"]
        when = "before" if count is None else f"after {queries(count)}, short of"
        changes = _lifted_caps(log)
        reason = f"The run ended {when} its minimum of {queries(least)}. {_setting(changes)}"
        yield Finding("min_queries", reason.strip(), count, least, changes)


def _too_few(log: DetailLog, count: int, needed: int, remark: str = "") -> Finding:
    changes = _lifted_caps(log)
    if log.values["effective_min_query_count"] < needed:
        changes = {"min_query_count": needed} | changes
    reason = f"Early stopping needs at least {queries(needed)}, and the run had {count:,}.{remark}"
    return Finding("early_stopping", f"{reason} {_setting(changes)}".strip(), count, needed, changes)


def _stream(log: DetailLog) -> Iterator[Finding]:
    if log.too_short:
        took, expected = 1000 * rerun.query_seconds(log), 1000 / log.values["effective_target_qps"]
        cause, changes = "", _lifted_caps(log)
        if expected > 0.8 * STREAM_SLACK * took:  # LoadGen prepares too few queries, or barely enough
            cause = f": a query took {figure(took)} ms against an expected {figure(expected)}"
            changes = {"target_latency": rounded(took)} | changes
        yield _too_short(log, cause, changes)
    if few := re.search(r"Only processed (\d+) .*?at least (\d+)", rerun.early_stopping_text(log)):
        yield _too_few(log, int(few[1]), int(few[2]))


def _server(log: DetailLog) -> Iterator[Finding]:
    percentile = log.values.get("effective_target_latency_percentile", 0.99)
    missed = _missed_limits(log, percentile)
    rate = None if all(_hopeless(log, name) for name in missed) else _lower_rate(log, missed, percentile)
    for name in missed:
        yield _missed_limit(log, name, percentile, rate)
    if log.too_short:
        yield _too_short(log, "", _lifted_caps(log))
    if log.values.get("early_stopping_met") is False:
        yield from _early_stopping(log, percentile, missed)


def limits_ms(log: DetailLog) -> dict[str, float]:
    """The limits that LoadGen held the test to."""
    if log.values.get("effective_scenario") != "Server":
        return {}
    names = ("ttft", "tpot") if LATENCIES["ttft"][2] in log.values else ("latency",)
    return {name: log.values[key] / 1e6 for name in names if (key := LATENCIES[name][1]) in log.values}


def _missed_limits(log: DetailLog, percentile: float) -> list[str]:
    if log.values.get("result_perf_constraints_met") is not False:
        return []
    named = [name for name in ("ttft", "tpot") if name.upper() in log.values.get("result_invalid_reason", "")]
    limits = limits_ms(log)
    return named or [name for name in limits if _excess(log, name, percentile) > 1] or ["latency"]


def _excess(log: DetailLog, name: str, percentile: float) -> float:
    """The measured percentile over its limit; 0 if LoadGen does not log that percentile."""
    measured = log.percentile_ms(name, 100 * percentile) or 0
    return measured / max(limits_ms(log)[name], 1e-6)


def _hopeless(log: DetailLog, name: str) -> bool:
    """Whether the fastest query was late without any load, so that no lower rate would help.

    For TTFT that needs no check, since the first query meets an idle SUT.
    """
    overlap = log.values["effective_target_qps"] * rerun.query_seconds(log)
    return log.values[LATENCIES[name][2]] / 1e6 > limits_ms(log)[name] and (name == "ttft" or overlap < 1)


def _kept_up(log: DetailLog, missed: list[str]) -> float | None:
    """A SUT that is late on TPOT may have started more queries than it can carry."""
    return log.samples_per_second if "tpot" in missed else rerun.served_rate(log)


def _lower_rate(log: DetailLog, missed: list[str], percentile: float) -> float:
    """A first guess. How latency falls with load is not in the logs."""
    sustained = min(log.values["effective_target_qps"], _kept_up(log, missed) or math.inf)
    excess = max(_excess(log, name, percentile) for name in missed)
    return rounded(sustained / min(max(excess, 1.05), 2))


def _missed_limit(log: DetailLog, name: str, percentile: float, rate: float | None) -> Finding:
    title, _, fastest, _ = LATENCIES[name]
    limit, excess = limits_ms(log)[name], _excess(log, name, percentile)
    measured = log.percentile_ms(name, 100 * percentile) if excess > 1 else None
    if measured is None:
        reason = f"{title} is over its limit of {figure(limit)} ms at a percentile that the logs omit."
    else:
        by = f"{figure(excess)} times" if excess >= 2 else f"{figure(100 * (excess - 1))}% over"
        by = by if limit else "over"
        reason = (
            f"{title} p{100 * percentile:g} is {figure(measured)} ms, {by} its limit of {figure(limit)} ms."
        )
    if rate is None or _hopeless(log, name):
        reason += (
            f" Even the fastest query took {figure(log.values[fastest] / 1e6)} ms, "
            "so a lower rate is unlikely to help: the SUT must get faster, or be warmed up first."
        )
        return Finding(name, reason, measured, limit)
    if served := rerun.overloaded_rate(log):
        scheduled = log.values["result_scheduled_samples_per_sec"]
        reason += f" Queries came at {figure(scheduled)} a second and were served at {figure(served)}."
    changes = _slower(log, rate, percentile)
    return Finding(name, f"{reason} {_setting(changes, 'Try')}", measured, limit, changes, guess=True)


def _slower(log: DetailLog, rate: float, percentile: float) -> dict[str, float]:
    """A lower rate puts fewer queries into the minimum duration, and early stopping must still get enough."""
    changes, fewest = {"target_qps": rate}, early_stopping.fewest_queries(0, percentile)
    by_the_clock = rate * log.values["effective_min_duration_ms"] / 1000
    # Arrivals are random, so the expected count needs a wide margin.
    if log.values["effective_min_query_count"] < fewest and by_the_clock < 2 * fewest:
        changes["min_query_count"] = fewest
    return changes | _lifted_caps(log)


def _early_stopping(log: DetailLog, percentile: float, missed: list[str]) -> Iterator[Finding]:
    """LoadGen tests TPOT first. If that fails, even just for too few queries, it never tests TTFT."""
    for name, key in (("tpot", "tpot_"), ("ttft", "ttft_"), ("latency", "")):
        text = log.values.get(f"early_stopping_{key}result", "")
        if counts := re.search(r"Processed (\d+) .*?at least (\d+) more", text):
            count, needed = int(counts[1]), int(counts[1]) + int(counts[2])
            late = {name: early_stopping.most_late(needed, percentile)}
            break
    else:
        raise KeyError("early_stopping_result")
    fewest = early_stopping.fewest_queries(0, percentile)
    blameless = name == "tpot" and late["tpot"] == 0
    remark = " LoadGen prints this under TPOT, but no query was late on TPOT." if blameless else ""
    if name == "tpot":
        late["ttft"] = _late_at_least(log, "ttft", count)
    worst = max(late, key=late.__getitem__)
    if missed or late[worst] <= 0:  # a missed limit already accounts for the late queries
        if count < fewest:
            yield _too_few(log, count, fewest, remark)
        return
    bound = "" if worst == name else "at least "
    allowed = early_stopping.most_late(count, percentile)
    needed = early_stopping.fewest_queries(late[worst], percentile)
    room = f"that many queries allow {allowed:,}" if allowed >= 0 else f"that takes {queries(needed)}"
    reason = (
        f"Early stopping failed: {bound}{late[worst]:,} of {queries(count)} were late on "
        f"{LATENCIES[worst][0]}, and {room}."
    )
    changes = _outlast(log, count, late[worst], percentile)
    yield Finding(
        "early_stopping", f"{reason} {_setting(changes, 'Try')}", count, needed, changes, guess=True
    )


def _late_at_least(log: DetailLog, name: str, count: int) -> int:
    limit = limits_ms(log)[name]
    beyond = [
        count - int(count * percent / 100)
        for percent in (50, 90, 95, 97, 99, 99.9)
        if (log.percentile_ms(name, percent) or 0) > limit
    ]
    return max([*beyond, int(log.values[LATENCIES[name][3]] / 1e6 > limit)])


def _outlast(log: DetailLog, count: int, late: int, percentile: float) -> dict[str, float]:
    """The changes that let early stopping pass if the same share of queries stays late.

    LoadGen's own advice assumes that no further query is late.
    """
    fewest = early_stopping.fewest_queries(0, percentile)
    for expected in range(late, math.floor(LONGEST_EXTENSION * max(count, fewest) * late / count) + 1):
        if (needed := early_stopping.fewest_queries(expected, percentile)) * late / count <= expected:
            return {"min_query_count": needed} | _lifted_caps(log)
    return _slower(log, rounded(0.95 * log.values["effective_target_qps"]), percentile)
