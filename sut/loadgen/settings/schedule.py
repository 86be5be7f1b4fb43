"""What LoadGen will issue under given settings, worked out as it does it, and whether that can be VALID."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import timedelta

import numpy as np

from qsl import InputError
from qsl.wording import counted
from sut.loadgen.settings.counts import STREAM_SLACK, arrivals, query_count
from sut.loadgen.settings.early_stopping import fewest_queries, most_late
from sut.loadgen.settings.effective import Settings
from sut.wording import figure, in_full, queries

MOST_QUERIES = 20_000_000  # LoadGen builds them all in memory before it starts


@dataclass(frozen=True)
class Schedule:
    samples: int
    exact: bool  # false where the system's speed, or a rate still to be measured, may add to `samples`
    seconds: float | None  # if the system keeps the target rate
    violations: list[str]  # why no system can make it VALID
    condition: str  # what the system must do to make it VALID

    @property
    def plan(self) -> str:
        count = counted(self.samples, "sample") + ("" if self.exact else ", or more to fill the duration")
        if self.seconds is None:
            return count
        return f"{count}, for {timedelta(seconds=round(self.seconds))} at the target rate"

    @classmethod
    def of(cls, settings: Settings, rows: int) -> Schedule:
        samples, exact = _count(settings, rows)
        test, rate = settings.test, settings.rate
        violations = []
        if not settings.accuracy and settings.scenario != "Offline" and 0 < test.max_query_count <= samples:
            if settings.scenario == "Server" or test.max_query_count < samples:
                violations.append("max_query_count ends the test, which LoadGen logs as an error. Remove it.")
            samples = test.max_query_count
        seconds = rate and samples / rate
        if rate and settings.scenario == "Server":
            times = arrivals(test.schedule_rng_seed, rate, samples) / 1e6
            if not settings.accuracy and 0 < test.max_duration_ms < times[-1]:
                samples, exact = int(np.searchsorted(times, test.max_duration_ms, "right")) + 1, False
                violations.append("max_duration ends the test, which LoadGen logs as an error. Remove it.")
            seconds = float(times[samples - 1]) / 1000
        if settings.accuracy:
            return cls(samples, exact, seconds, [], "")
        violations += _violations(settings, samples, exact, seconds)
        return cls(samples, exact, seconds, violations, _condition(settings, samples))


def _count(settings: Settings, rows: int) -> tuple[int, bool]:
    test, loaded, rate = settings.test, settings.loaded_rows(rows), settings.rate or 0
    if settings.accuracy:
        return min(rows, test.accuracy_sample_count_override or rows), True
    duration, count = test.min_duration_ms / 1000, test.min_query_count
    if test.performance_issue_unique:
        if settings.scenario != "SingleStream" or test.sample_concatenate_permutation:
            return loaded, True
        return min(count, loaded), not duration or count >= loaded
    if (asked := max(count, duration * rate)) > MOST_QUERIES:
        raise InputError(
            f"These settings ask for {asked:,.0f} samples, and the limit is {MOST_QUERIES:,}. "
            "Lower the target QPS, the minimum duration or min_query_count."
        )
    one_at_a_time = settings.scenario == "SingleStream"
    pass_rows = (rows if one_at_a_time else loaded) if test.sample_concatenate_permutation else None
    exact = not duration or bool(rate and (pass_rows or not one_at_a_time))
    return query_count(settings.scenario, count, duration, rate, pass_rows, test.schedule_rng_seed), exact


def _violations(settings: Settings, samples: int, exact: bool, seconds: float | None) -> list[str]:
    test, found = settings.test, []
    if test.performance_issue_unique and test.performance_issue_same:
        found.append("performance_issue_unique and performance_issue_same exclude each other. Remove one.")
    unique, one_at_a_time = test.performance_issue_unique, settings.scenario == "SingleStream"
    if settings.scenario == "Offline":
        return found
    # SingleStream's estimate discards one query, so one must be allowed to be late.
    fewest = fewest_queries(1 if one_at_a_time else 0, settings.percentile)
    if exact and samples < fewest:
        found.append(
            f"LoadGen's early-stopping test needs {queries(fewest)}, and this run has {samples:,}. "
            f"Set `{settings.model}.{settings.scenario}.min_query_count = {fewest}`."
        )
    if unique and samples < test.min_query_count:
        found.append(f"performance_issue_unique allows {queries(samples)}, fewer than min_query_count.")
    if one_at_a_time and unique and test.sample_concatenate_permutation:
        found.append("performance_issue_unique runs out of rows in equal-issue mode. Turn one off.")
    if one_at_a_time and 0 < test.max_duration_ms < test.min_duration_ms:
        found.append("max_duration ends the test before min_duration. Remove it.")
    if settings.scenario == "Server" and seconds is not None and 1000 * seconds < test.min_duration_ms:
        found.append(f"The last query is due after {seconds:,.1f} s, before the minimum duration.")
    return found


def _condition(settings: Settings, samples: int) -> str:
    duration = settings.test.min_duration_ms / 1000
    if settings.needs_rate:
        return ""
    if settings.scenario == "Server":
        limits = " and ".join(f"{name.upper()} {in_full(1000 * s)} ms" for name, s in settings.limits.items())
        late = max(most_late(samples, settings.percentile), 0)
        allowed = f"each limit is missed by at most {queries(late)}" if late else "no query misses a limit"
        return f"{allowed}: {limits}"
    if not duration:
        return ""
    if settings.scenario == "SingleStream" and settings.timed:
        samples = max(samples, int(STREAM_SLACK * duration * (settings.rate or 0)))
    return f"the system runs at most {figure(samples / duration, 4)} samples/s"
