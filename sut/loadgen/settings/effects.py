"""Which well-formed lines of a conf file have no effect on a run, and why."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from sut.loadgen.settings.conf import ONLY_IN, Line, is_whole, lines_for

# Keys that a scenario has no use for, beyond those that LoadGen does not look up under it.
_UNUSED = {
    "Offline": ("max_duration", "max_query_count", "samples_per_query", "target_latency_percentile"),
    "Server": ("samples_per_query",),
    "SingleStream": ("samples_per_query",),
}
_PERFORMANCE_ONLY = (
    "accuracy_log_rng_seed",
    "accuracy_log_sampling_target",
    "max_async_queries",
    "max_duration",
    "max_query_count",
    "min_duration",
    "min_query_count",
)
# Keys that count only while a switch is on.
_SWITCHES = {
    "accuracy_log_rng_seed": "accuracy_log_sampling_target",
    "performance_issue_same_index": "performance_issue_same",
    "token_latency_scaling_factor": "infer_token_latencies",
    "tpot_latency": "use_token_latencies",
    "ttft_latency": "use_token_latencies",
}
_ON_ONLY_AT_ONE = ("infer_token_latencies", "sample_concatenate_permutation", "use_token_latencies")


@dataclass(frozen=True)
class Override:
    """A key's value in a later source: a flag or an audit.config."""

    source: str
    value: float


@dataclass(frozen=True)
class IdleLine:
    line: Line
    cause: str
    expected: bool  # as for a line that serves other runs, or that the user overrode on purpose

    def __str__(self) -> str:
        verdict = "has no effect on this run" if self.expected else "is ignored"
        return f"line {self.line.number} {verdict}: {self.cause}."


@dataclass(frozen=True)
class Effects:
    """Judges lines by `test`, LoadGen's settings once every source has been applied."""

    test: Any
    scenario: str
    accuracy: bool

    def idle_lines(self, lines: list[Line], model: str, later: Mapping[str, Override]) -> Iterator[IdleLine]:
        """A line whose value holds anyway is not among them, since the run does what it says."""
        yield from self._renamed(lines, model)
        for key, (winner, *losers) in lines_for(lines, model, self.scenario).items():
            for line in losers:
                if float(line.value) != float(winner.value):
                    yield _outranked(line, winner, self.scenario)
            value = float(winner.value)
            if key == "mode":
                if value != (1 if self.accuracy else 2):
                    yield IdleLine(winner, "only --accuracy or an audit.config sets the mode", False)
            elif key in later:
                if value != later[key].value:
                    yield IdleLine(winner, f"{later[key].source} overrides it", True)
            elif value and (idle := self._unused(winner) or self._misread(winner)):
                yield idle

    def _renamed(self, lines: list[Line], model: str) -> Iterator[IdleLine]:
        """Lines that seem to cover every scenario, but miss Interactive, for which the model is renamed."""
        taken = lines_for(lines, model, self.scenario)
        for line in lines:
            if (f"{line.model}-interactive", line.scenario) == (model, "*") and line.key not in taken:
                yield IdleLine(line, f"in Interactive, LoadGen calls this model {model}", True)

    def _unused(self, line: Line) -> IdleLine | None:
        key, test, scenario = line.key, self.test, self.scenario
        serves_others = line.scenario == "*"
        if key in _UNUSED[scenario] or scenario not in ONLY_IN.get(key, [scenario]):
            return IdleLine(line, f"{scenario} has no use for {key}", serves_others)
        if (key, scenario) == ("target_latency", "Server") and test.use_token_latencies:
            return IdleLine(line, "this benchmark's limits are ttft_latency and tpot_latency", serves_others)
        if self.accuracy and key in _PERFORMANCE_ONLY:
            return IdleLine(line, f"an accuracy run has no use for {key}", True)
        if not self.accuracy and key == "accuracy_sample_count_override":
            return IdleLine(line, f"a performance run has no use for {key}", True)
        if key in _SWITCHES and not getattr(test, _SWITCHES[key]):
            return IdleLine(line, f"{key} counts only where {_SWITCHES[key]} is on", line.model == "*")
        # Outside Server, the rate does no more than turn the minimum duration into a count.
        sizes_run = key in ("target_qps", "target_latency") and scenario != "Server"
        if sizes_run and (self.accuracy or not test.min_duration_ms):
            return IdleLine(line, f"{key} only sizes a performance run that has a minimum duration", True)
        if (
            test.performance_issue_unique
            and scenario == "Offline"
            and (sizes_run or key == "min_query_count")
        ):
            return IdleLine(line, "performance_issue_unique issues each row once", True)
        return None

    def _misread(self, line: Line) -> IdleLine | None:
        if line.key in _ON_ONLY_AT_ONE and float(line.value) != 1:
            return IdleLine(line, f"only 1 turns {line.key} on, so LoadGen reads this as 0", False)
        if (line.key, self.scenario) == ("target_latency", "Server") and not is_whole(line.value):
            read = re.sub(r"\D.*", "", line.value) or 0
            return IdleLine(line, f"Server takes whole milliseconds, so LoadGen reads this as {read}", False)
        return None


def _outranked(line: Line, winner: Line, scenario: str) -> IdleLine:
    cause = f"line {winner.number} wins"
    if line.model == "*" or winner.model != "*":  # a default, and an exception to it
        return IdleLine(line, f"{cause}, being more specific", True)
    meant = Line(line.model, scenario, line.key, line.value)
    return IdleLine(line, f"{cause}, as LoadGen ranks the scenario above the model. Write `{meant}`", False)
