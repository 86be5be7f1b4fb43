"""Reading mlperf_log_summary.txt, from v4.0 on, into the keys that the detail log has for the same facts."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from qsl import InputError
from qsl.files import MAX_PRINTOUT_BYTES, read_text
from sut.loadgen.logs.detail import PERCENTILE_KEYS, DetailLog

_WORDS = {"Scenario": "effective_scenario", "Mode": "effective_test_mode", "Result is": "result_validity"}
_CHECKS = {
    "Performance constraints satisfied": "result_perf_constraints_met",
    "Min duration satisfied": "result_min_duration_met",
    "Min queries satisfied": "result_min_queries_met",
    "Early stopping satisfied": "early_stopping_met",
}
_NUMBERS = {
    "Samples per second": "result_samples_per_second",
    "Completed samples per second": "result_completed_samples_per_sec",
    "Scheduled samples per second": "result_scheduled_samples_per_sec",
    "QPS w/ loadgen overhead": "result_qps_with_loadgen_overhead",
    "QPS w/o loadgen overhead": "result_qps_without_loadgen_overhead",
    "Tokens per second": "result_tokens_per_second",
    "Completed tokens per second": "result_completed_tokens_per_second",
    "TPS w/o loadgen overhead": "summary_token_throughput",
    "Tokens per second (inferred)": "result_inferred_tokens_per_second",
    "Completed tokens per second (inferred)": "result_inferred_completed_tokens_per_second",
    "Min latency (ns)": "result_min_latency_ns",
    "Max latency (ns)": "result_max_latency_ns",
    "Mean latency (ns)": "result_mean_latency_ns",
    "Min First Token latency (ns)": "result_first_token_min_latency_ns",
    "Max First Token latency (ns)": "result_first_token_max_latency_ns",
    "Min Time to Output Token (ns)": "result_time_to_output_token_min",
    "Min Time per Output Token (ns)": "result_time_to_output_token_min",
    "Max Time to Output Token (ns)": "result_time_to_output_token_max",
    "Max Time per Output Token (ns)": "result_time_to_output_token_max",
    "target_latency (ns)": "effective_target_latency_ns",
    "ttft_latency (ns)": "requested_server_ttft_latency",
    "tpot_latency (ns)": "requested_server_tpot_latency",
    "min_duration (ms)": "effective_min_duration_ms",
    "max_duration (ms)": "effective_max_duration_ms",
} | {
    name: f"effective_{name}"
    for name in (
        "target_qps",
        "max_async_queries",
        "min_query_count",
        "max_query_count",
        "accuracy_log_rng_seed",
        "accuracy_log_sampling_target",
        "performance_issue_same",
        "performance_issue_same_index",
        "performance_issue_unique",
        "performance_sample_count",
    )
}
_PERCENTILE = re.compile(r"(\d+\.\d\d) percentile (latency|first token latency|time \w+ output token) \(ns\)")
_NUMBER = re.compile(r"-?\d+(\.\d+)?(e[-+]\d+)?")
# Each heading is followed by lines of prose that start with a space.
_BLOCKS = {
    "Recommendations:": "result_invalid_reason",
    "Early Stopping Result:": "early_stopping_result",
    "TTFT Early Stopping Result:": "early_stopping_ttft_result",
    "TPOT Early Stopping Result:": "early_stopping_tpot_result",
}
LAST_LINE = re.compile(r"(No|\d+) errors? encountered", re.IGNORECASE)


def read_summary(path: Path) -> DetailLog:
    """The summary counts errors, as `num_errors`, and does not say what they were."""
    values: dict[str, Any] = {}
    block = None
    lines = list(map(str.strip, read_text(path, MAX_PRINTOUT_BYTES).split("\n")))
    if later := [number for number, line in enumerate(lines, 1) if line == "MLPerf Results Summary"][1:]:
        raise InputError(f"{path}: line {later[0]} begins the summary of a second test. Keep one in a file.")
    for line in lines:
        label, _, text = map(str.strip, line.partition(":"))
        if line in _BLOCKS or line.startswith("====="):
            block = _BLOCKS.get(line)
        elif block:
            values[block] = f"{values.get(block, '')} {line}".strip()
        elif label in _WORDS:
            values[_WORDS[label]] = text.replace(" ", "")  # releases differ on "Single Stream"
        elif label in _CHECKS:
            values[_CHECKS[label]] = text.lower() == "yes"
        elif _NUMBER.fullmatch(text) and (key := _NUMBERS.get(label) or _percentile_key(label)):
            values[key] = float(text)
        elif "sample_concatenate_permutation was set to true" in line:
            values["effective_sample_concatenate_permutation"] = True
        elif count := LAST_LINE.match(line):
            values["num_errors"] = int(count[1]) if count[1].isdigit() else 0
    return DetailLog(values, {})


def _percentile_key(label: str) -> str | None:
    if not (match := _PERCENTILE.fullmatch(label)):
        return None
    latency = {"latency": "latency", "first token latency": "ttft"}.get(match[2], "tpot")
    return PERCENTILE_KEYS[latency].format(float(match[1]))
