"""What LoadGen's detail log says about a test."""

from __future__ import annotations

import io
import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qsl import InputError
from qsl.files import MIB, open_bytes

SUMMARY_LOG, DETAIL_LOG = "mlperf_log_summary.txt", "mlperf_log_detail.txt"
MAX_DETAIL_BYTES = 1024 * MIB
PREFIX = ":::MLLOG "
PERCENTILE_KEYS = {
    "ttft": "result_first_token_{:.2f}_percentile_latency_ns",
    "tpot": "result_time_per_output_token_{:.2f}_percentile_ns",
    "latency": "result_{:.2f}_percentile_latency_ns",
}
_REPORTED = (("ttft", 50), ("ttft", 99), ("tpot", 50), ("tpot", 99), ("latency", 90))
_ERROR, _WARNING = (re.compile(rf'"is_{level}":\s*true') for level in ("error", "warning"))
# Not always JSON: LoadGen escapes nothing in a message, and writes a figure that it cannot compute as nan.
_ENTRY = re.compile(PREFIX + r'\{"key": "[^"]*", "value": (?:"(.*)"|.*), "time_ms"')


@dataclass(frozen=True)
class DetailLog:
    values: dict[str, Any]
    errors: dict[str, int]  # each distinct message, and how often it was logged
    warnings: tuple[str, ...] = ()
    first_damaged_line: int | None = None

    @classmethod
    def read(cls, folder: Path) -> DetailLog:
        return cls.read_file(folder / DETAIL_LOG)

    @classmethod
    def read_file(cls, path: Path) -> DetailLog:
        values, errors, warnings = dict[str, Any](), dict[str, int](), dict[str, None]()
        damaged = None
        with open_bytes(path, MAX_DETAIL_BYTES) as stream:
            # LoadGen quotes paths and git messages as it finds them, in any encoding.
            file = io.TextIOWrapper(stream, encoding="utf-8-sig", errors="replace")
            for number, line in enumerate(map(str.strip, file), start=1):
                key, value = _entry(line)
                if key == "loadgen_version" and key in values:
                    raise InputError(f"{path}: line {number} begins a second test. Keep one in a file.")
                if _ERROR.search(line):
                    errors[str(value)] = errors.get(str(value), 0) + 1
                elif _WARNING.search(line):
                    warnings[str(value)] = None
                elif key and not (isinstance(value, float) and not math.isfinite(value)):
                    values[key] = value
                elif line and not (key or _ENTRY.match(line)):
                    damaged = damaged or number
                if key == "loaded_qsl_set":  # an accuracy test may load several, and logs the end of each
                    values.pop("power_end", None)
        return cls(values, errors, tuple(warnings), damaged)

    def first(self, *keys: str) -> Any:
        return next((self.values[key] for key in keys if key in self.values), None)

    def _rate(self, *keys: str) -> float | None:
        rate = self.first(*keys)
        return None if rate is None else float(rate)

    @property
    def tokens_per_second(self) -> float | None:
        return self._rate(
            "result_tokens_per_second",
            "result_completed_tokens_per_second",
            # A SingleStream summary has only this. The detail's result_token_throughput is per nanosecond.
            "summary_token_throughput",
            "result_inferred_tokens_per_second",
            "result_inferred_completed_tokens_per_second",
        )

    @property
    def samples_per_second(self) -> float | None:
        return self._rate(
            "result_samples_per_second",
            "result_completed_samples_per_sec",
            "result_qps_without_loadgen_overhead",
        )

    def percentile_ms(self, latency: str, percent: float) -> float | None:
        """`latency` is ttft, tpot or latency. LoadGen logs only a few percentiles."""
        nanoseconds = self.values.get(PERCENTILE_KEYS[latency].format(percent))
        return None if nanoseconds is None else nanoseconds / 1e6

    @property
    def latency_ms(self) -> dict[str, float]:
        if self.values.get("effective_scenario") == "Offline":
            return {}
        found = {f"{name}_p{percent}": self.percentile_ms(name, percent) for name, percent in _REPORTED}
        return {name: ms for name, ms in found.items() if ms is not None}

    @property
    def has_detail(self) -> bool:
        """False where the values come from a summary alone."""
        return "loadgen_version" in self.values

    @property
    def too_short(self) -> bool:
        return self.values.get("result_min_duration_met") is False


def _entry(line: str) -> tuple[str | None, Any]:
    try:
        entry = json.loads(line.removeprefix(PREFIX))
        return str(entry["key"]), entry["value"]
    except (ValueError, KeyError, TypeError):
        loose = _ENTRY.match(line)
        return None, (loose and loose[1]) or line
