"""A test's size and length, as it ran and as it would run again under changed user.conf keys."""

from __future__ import annotations

import re
from collections.abc import Mapping

from sut.loadgen.logs.detail import DetailLog
from sut.loadgen.settings.counts import query_count


def queries_issued(log: DetailLog) -> int | None:
    """In Offline, the samples of its one query. A summary has no such key, so the count is inferred."""
    values = log.values
    if values.get("effective_scenario") == "Offline":
        if "result_samples_per_second" in values and "result_max_latency_ns" in values:
            return round(values["result_samples_per_second"] * values["result_max_latency_ns"] / 1e9)
        return values.get("generated_samples_per_query")
    if "result_query_count" in values:
        return values["result_query_count"]
    count = re.search(r"(?:[Pp]rocessed |queries \()(\d+)(?: queries|\))", early_stopping_text(log))
    return int(count[1]) if count else None


def early_stopping_text(log: DetailLog) -> str:
    return " ".join(log.values.get(f"early_stopping_{kind}result", "") for kind in ("", "tpot_", "ttft_"))


def seconds_counted(log: DetailLog) -> float | None:
    """What counts towards the minimum duration: outside Offline, when the last query was issued."""
    if log.values["effective_scenario"] == "Offline":
        return log.values["result_max_latency_ns"] / 1e9
    count = queries_issued(log)
    rate = log.first("result_scheduled_samples_per_sec", "result_qps_with_loadgen_overhead")
    return (count - 1) / rate if count and rate else None


def query_seconds(log: DetailLog) -> float:
    return (log.first("result_mean_query_latency_ns") or log.values["result_mean_latency_ns"]) / 1e9


def served_rate(log: DetailLog) -> float | None:
    """The queries a second that left Server's queue.

    LoadGen's completed rate also counts the time of the last answer, which in a short run is most of it.
    """
    completed, count, issuing = log.samples_per_second, queries_issued(log), seconds_counted(log)
    longest_wait = log.values.get("result_first_token_max_latency_ns")
    if not (completed and count and issuing and longest_wait):
        return completed
    return max(completed, (count - 1) / (issuing + longest_wait / 1e9))


def overloaded_rate(log: DetailLog) -> float | None:
    """The served rate, if it fell clearly behind the arrivals."""
    served = served_rate(log)
    return served if served and served < 0.9 * log.values.get("result_scheduled_samples_per_sec", 0) else None


def _server_seconds(log: DetailLog, samples: int, rate: float) -> float:
    """Until the last answer: that of the last query, or of the slowest, which on average comes half-way."""
    return max(
        samples / min(rate, overloaded_rate(log) or rate),
        (samples - 1) / rate + query_seconds(log),
        samples / rate / 2 + log.values["result_max_latency_ns"] / 1e9,
    )


def _pass_size(log: DetailLog) -> int:
    """Under equal issue, LoadGen rounds its count up to whole passes of this many samples. Otherwise 1."""
    values = log.values
    if not values.get("effective_sample_concatenate_permutation"):
        return 1
    if "loaded_qsl_set" in values:
        return len(values["loaded_qsl_set"])
    # A summary gives only the configured size, and the dataset may have been smaller. If the queries
    # issued are no multiple of that size, it was, and the real size is unknown.
    size = max(1, round(values["effective_performance_sample_count"]))
    cut_short = values.get("num_errors") or values.get("effective_performance_issue_unique")
    return size if cut_short or (queries_issued(log) or 0) % size == 0 else 1


def forecast(log: DetailLog, changes: Mapping[str, float]) -> tuple[int, float]:
    """The samples and the seconds of the rerun, if the SUT keeps its speed."""
    values, size = log.values, _pass_size(log)
    scenario, duration = values["effective_scenario"], values["effective_min_duration_ms"] / 1000
    rate = changes.get("target_qps", values["effective_target_qps"])
    least = changes.get("min_query_count") or log.first("requested_min_query_count")
    if scenario == "Offline":
        least, pace = least or 1, 1 / values["result_samples_per_second"]
    elif scenario == "Server":
        pace = 1 / rate
    elif scenario == "SingleStream" and size > 1:  # the expected latency decides the count
        least, pace = least or values["effective_min_query_count"] - 1, query_seconds(log)
        rate = 1000 / changes["target_latency"] if "target_latency" in changes else rate
    else:
        rate = 1 / (pace := query_seconds(log))
    least = least or values["effective_min_query_count"]
    samples = query_count(scenario, least, duration, rate, size if size > 1 else None)
    return samples, _server_seconds(log, samples, rate) if scenario == "Server" else samples * pace
