"""LoadGen's settings. Later sources win: LoadGen's own, the benchmark, user.conf, flags, audit.config."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mlperf_loadgen as loadgen

from qsl import InputError
from sut.loadgen.settings.conf import Line, conf_text, ignored_lines, lines_for, read_conf
from sut.loadgen.settings.effects import Effects, Override
from sut.options import RunOptions
from sut.progress import Watcher
from sut.records.result import RESULT_FILE
from sut.workloads.benchmark import Benchmark
from sut.workloads.rounds import Seeds, load_round

MS = 1_000_000  # in nanoseconds
# With fewer queries than these, LoadGen's early-stopping test cannot pass.
FEWEST_VALID = {"Offline": 1, "Server": 459, "SingleStream": 64}
# The setting through which each scenario takes its expected rate.
_RATE_FIELDS = {
    "Offline": "offline_expected_qps",
    "Server": "server_target_qps",
    "SingleStream": "single_stream_expected_latency_ns",
}
# A submitter chooses the rate and may run longer. The rest is the benchmark's.
_FLOORS = ("min_duration_ms", "min_query_count")
_FIXED_BY_RULES = (
    "accuracy_sample_count_override",
    "performance_issue_same",
    "performance_issue_unique",
    "performance_sample_count_override",
    "sample_concatenate_permutation",
    "server_target_latency_ns",
    "server_target_latency_percentile",
    "single_stream_target_latency_percentile",
    "tpot_latency",
    "ttft_latency",
)
# LoadGen reads these in every scenario, and uses each in one.
_USED_IN = {
    "server_target_latency_ns": "Server",
    "server_target_latency_percentile": "Server",
    "single_stream_target_latency_percentile": "SingleStream",
    "tpot_latency": "Server",
    "ttft_latency": "Server",
}
_OFF_IN_A_TRIAL = (
    "min_duration",
    "max_duration",
    "max_query_count",
    "accuracy_sample_count_override",
    "sample_concatenate_permutation",
    "performance_issue_same",
)
_RECORDED = (*_FLOORS, "max_duration_ms", "max_query_count", *_FIXED_BY_RULES, *Seeds.model_fields)


@contextmanager
def conf_file(lines: list[Line]) -> Iterator[str]:
    """The lines as a clean file. LoadGen would take a byte-order mark for part of the first key."""
    with tempfile.NamedTemporaryFile("w", suffix=".conf", encoding="utf-8") as file:
        file.write(conf_text(lines))
        file.flush()
        yield file.name


def _flag_overrides(options: RunOptions) -> dict[str, Override]:
    """What the flags set, in a conf file's keys and units."""
    values: dict[str, dict[str, float]] = {}
    if rate := options.target_qps:
        one_at_a_time = options.scenario == "SingleStream"
        values["--target-qps"] = {"target_latency": 1000 / rate} if one_at_a_time else {"target_qps": rate}
    if options.min_duration is not None:
        values["--min-duration"] = {"min_duration": round(options.min_duration * 1000)}
    if options.ttft:
        values["--ttft"] = {"ttft_latency": options.ttft}
    if options.tpot:
        values["--tpot"] = {"tpot_latency": options.tpot}
    if options.samples:
        values["--samples"] = {  # each row exactly once, in any scenario
            "min_query_count": options.samples,
            "performance_sample_count_override": options.samples,
            "performance_issue_unique": 1,
            **dict.fromkeys(_OFF_IN_A_TRIAL, 0),
        }
    return {key: Override(flag, value) for flag, keys in values.items() for key, value in keys.items()}


class Settings:
    def __init__(self, benchmark: Benchmark, options: RunOptions, watcher: Watcher) -> None:
        self._watcher = watcher
        suffix = "-interactive" if options.scenario == "Interactive" else ""
        self.scenario = "Server" if suffix else options.scenario  # as LoadGen calls it
        self.model = (benchmark.loadgen_name or benchmark.name) + suffix
        self.mistaken_lines: list[str] = []  # which LoadGen takes in no run
        self.ignored_lines: list[str] = []  # those, and any others that fail to do what they say
        self.token_latencies = benchmark.token_latencies
        self.test = test = loadgen.TestSettings()
        test.scenario = getattr(loadgen.TestScenario, self.scenario)
        test.min_query_count = FEWEST_VALID[self.scenario]
        test.ttft_latency = test.tpot_latency = 0
        test.use_token_latencies = self.token_latencies
        # FromConfig's conf_type 1 (user.conf) works only once in a process, so this uses 0 and then 2.
        test.FromConfig("", self.model, self.scenario, 0)
        setattr(test, _RATE_FIELDS[self.scenario], math.nan)  # LoadGen's own value is only a placeholder
        self.round = load_round(options.round) if options.round else None
        for name, seed in self.round.seeds if self.round else ():
            setattr(test, name, seed)
        for scenario, limits in benchmark.latency.items():
            if scenario == options.scenario:
                test.ttft_latency, test.tpot_latency = round(limits.ttft_ms * MS), round(limits.tpot_ms * MS)
        own_lines = self._apply(benchmark.user_conf, self.model) if benchmark.user_conf else []
        self._prescribed = {name: getattr(test, name) for name in (*_FIXED_BY_RULES, *_FLOORS)}
        names = [name + suffix for name in (benchmark.name, benchmark.checker_name, *benchmark.variants)]
        self._user_lines = self._apply(options.user_conf, self.model, names) if options.user_conf else []
        self._apply_flags(options)
        self.audit = (
            self._apply(options.audit_conf, "*", [self.model, *names]) if options.audit_conf else None
        )
        if options.audit_conf and self.accuracy != options.accuracy:
            watcher.notice(f"{options.audit_conf} makes this a run in {self.mode} mode.")
        if not options.audit_conf and Path("audit.config").exists():
            watcher.notice("The audit.config in this folder is not used. To use it, give --audit-conf.")
        self._judge_effects(options, benchmark.user_conf, own_lines)
        self._check(options)

    def _apply(self, path: Path, model: str, other_names: Sequence[str] = ()) -> list[Line]:
        lines = read_conf(path)
        for problem in ignored_lines(lines, model, other_names):
            self.mistaken_lines.append(f"{path}: {problem}")
            self._report_ignored(self.mistaken_lines[-1])
        for line in lines_for(lines, model, self.scenario).get("mode", [])[:1]:
            if float(line.value) > 3:  # LoadGen would log an error in the next test
                raise InputError(f"{path}, line {line.number}: LoadGen has no mode {line.value}.")
        with conf_file(lines) as clean:
            if self.test.FromConfig(clean, model, self.scenario, 2) != 0:
                raise InputError(f"LoadGen refuses {path}.")
        return lines

    def _report_ignored(self, message: str) -> None:
        self.ignored_lines.append(message)
        self._watcher.notice(message)

    def _judge_effects(self, options: RunOptions, own_conf: Path | None, own_lines: list[Line]) -> None:
        effects, audit = Effects(self.test, self.scenario, self.accuracy), self.audit or []
        later = _flag_overrides(options) | {
            key: Override("the audit.config", float(lines[0].value))
            for key, lines in lines_for(audit, "*", self.scenario).items()
        }
        # Our own files, the benchmark's and that in a run's folder, are meant to serve several runs.
        from_a_run = bool(options.user_conf and options.user_conf.with_name(RESULT_FILE).exists())
        for path, is_ours, idle_lines in (
            (own_conf, True, effects.idle_lines(own_lines, self.model, {})),
            (options.user_conf, from_a_run, effects.idle_lines(self._user_lines, self.model, later)),
            (options.audit_conf, False, effects.idle_lines(audit, "*", {})),
        ):
            for idle in sorted(idle_lines, key=lambda idle: idle.line.number):
                if not idle.expected:
                    self._report_ignored(f"{path}: {idle}")
                elif not is_ours:
                    self._watcher.inform(f"{path}: {idle}")
        models = {line.model for line in self._user_lines}
        if models and not (models & {"*", self.model} or self.mistaken_lines):
            self._watcher.notice(f"{options.user_conf} has no line for {self.model}, so it has no effect.")

    def _apply_flags(self, options: RunOptions) -> None:
        test = self.test
        test.mode = loadgen.TestMode.AccuracyOnly if options.accuracy else loadgen.TestMode.PerformanceOnly
        for key, override in _flag_overrides(options).items():
            if override.source == "--target-qps":
                self.rate = options.target_qps or 0
            elif key.endswith("_latency"):
                setattr(test, key, round(override.value * MS))
            else:
                setattr(test, f"{key}_ms" if key.endswith("_duration") else key, override.value)

    def _check(self, options: RunOptions) -> None:
        test = self.test
        if test.mode not in (loadgen.TestMode.AccuracyOnly, loadgen.TestMode.PerformanceOnly):
            raise InputError(f"{options.audit_conf}: mode must be 1 (accuracy) or 2 (performance).")
        if self.token_latencies and not test.use_token_latencies:
            raise InputError("use_token_latencies must stay 1: without it LoadGen counts no tokens.")
        if not self.token_latencies and (
            test.use_token_latencies or options.ttft or options.tpot or options.scenario == "Interactive"
        ):
            raise InputError("This benchmark has no token latencies, so no TTFT, TPOT or Interactive limits.")
        if not all(self.limits.values()):
            raise InputError(
                f"The benchmark has no {options.scenario} latency limits. Give --ttft and --tpot."
            )
        value = getattr(test, _RATE_FIELDS[self.scenario])
        if value <= 0 or value == math.inf or test.min_query_count == 0:
            raise InputError("A conf file's target_qps, target_latency and min_query_count must be above 0.")
        if not 0 < self.percentile < 1:
            raise InputError("A conf file's target_latency_percentile must lie between 0 and 100.")

    def fit(self, rows: int) -> None:
        """Refuses or corrects the settings that would crash LoadGen on a dataset of this size."""
        test = self.test
        if test.performance_issue_unique:
            test.performance_sample_count_override = self.loaded_rows(rows)
            self.audit = self.audit and [
                line for line in self.audit if line.key != "performance_sample_count_override"
            ]
        if test.performance_issue_same and test.performance_issue_same_index >= self.loaded_rows(rows):
            raise InputError(
                f"performance_issue_same_index lies beyond the {self.loaded_rows(rows)} rows loaded."
            )

    @property
    def accuracy(self) -> bool:
        return bool(self.test.mode == loadgen.TestMode.AccuracyOnly)

    @property
    def logs_answers(self) -> bool:
        return self.accuracy or bool(self.test.accuracy_log_sampling_target)

    @property
    def mode(self) -> str:
        return "accuracy" if self.accuracy else "performance"

    @property
    def rate(self) -> float | None:
        """The target, in samples per second, if anything has set one."""
        value = getattr(self.test, _RATE_FIELDS[self.scenario])
        if math.isnan(value):
            return None
        return 1e9 / value if self.scenario == "SingleStream" else value

    @rate.setter
    def rate(self, rate: float) -> None:
        setattr(
            self.test, _RATE_FIELDS[self.scenario], 1e9 / rate if self.scenario == "SingleStream" else rate
        )

    @property
    def timed(self) -> bool:
        """Whether the rate and the minimum duration decide how many samples are issued."""
        return not (self.accuracy or self.test.performance_issue_unique) and self.test.min_duration_ms > 0

    @property
    def needs_rate(self) -> bool:
        return self.rate is None and (self.timed or self.scenario == "Server")

    @property
    def deviations(self) -> list[str]:
        """The settings that a conf file or a flag has changed from the benchmark's own values."""
        used = [name for name in _FIXED_BY_RULES if _USED_IN.get(name, self.scenario) == self.scenario]
        changed = [name for name in used if getattr(self.test, name) != self._prescribed[name]]
        shortened = [name for name in _FLOORS if getattr(self.test, name) < self._prescribed[name]]
        return shortened + changed

    @property
    def limits(self) -> dict[str, float]:
        """Server's latency limits, in seconds."""
        if self.scenario != "Server":
            return {}
        if not self.token_latencies:
            return {"latency": self.test.server_target_latency_ns / 1e9}
        return {"ttft": self.test.ttft_latency / 1e9, "tpot": self.test.tpot_latency / 1e9}

    @property
    def percentile(self) -> float:
        """The share of queries that the scenario's latency figure covers."""
        if self.scenario == "SingleStream":
            return self.test.single_stream_target_latency_percentile
        return self.test.server_target_latency_percentile

    def loaded_rows(self, rows: int) -> int:
        return min(rows, self.test.performance_sample_count_override or rows)

    def describe(self) -> dict[str, Any]:
        facts = {"loadgen_model": self.model, "target_qps": self.rate}
        facts |= {f"{name}_ms": round(1000 * seconds, 6) for name, seconds in self.limits.items()}
        return facts | {name: getattr(self.test, name) for name in _RECORDED}

    def user_conf(self) -> str:
        """The user's lines, then this scenario's rate, duration and limits as they really were."""
        values: dict[str, object] = {"min_duration": self.test.min_duration_ms}
        if self.token_latencies:  # a conf file takes whole milliseconds
            values |= {f"{name}_latency": math.ceil(round(1000 * s, 6)) for name, s in self.limits.items()}
        if self.rate and self.scenario == "SingleStream":
            values["target_latency"] = f"{1000 / self.rate:.10g}"
        elif self.rate:
            values["target_qps"] = f"{self.rate:.10g}"
        ours = [Line(self.model, self.scenario, key, str(value)) for key, value in values.items()]
        replaced = {line.name for line in ours}
        return conf_text([line for line in self._user_lines if line.name not in replaced] + ours)
