"""Real runs from the rate that the probes found, down to the highest that is VALID."""

from __future__ import annotations

import copy
import shutil
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from sut.commands.tune.search import highest_passing
from sut.harness.session import Session
from sut.loadgen.logs.detail import DetailLog
from sut.loadgen.logs.findings import invalid_reasons
from sut.records.result import REQUESTS_FILE
from sut.records.tune import Probe

# The probes' rate is seldom far too high, so the first steps down from it are small.
BACK_OFFS = (1.03, 1.05, 1.1, 1.22)
# Of the probes' rate. A failure that lasts down to here is not one of load, and lower rates take ever longer.
LEAST_SHARE = 0.25


class _LoggedError(Exception):
    """LoadGen logged an error, which another rate would not mend."""


class _KeptRun:
    """A VALID run's files and result, which the next run writes over."""

    def __init__(self, session: Session, rate: float, cleanup: ExitStack) -> None:
        self._session, self._rate, self._result = session, rate, copy.deepcopy(session.result)
        out = Path(session.result.out)
        # Files without names, so that a killed tuning leaves none behind.
        self._copies = {
            path: cleanup.enter_context(tempfile.TemporaryFile(dir=out))  # noqa: SIM115
            for path in (out / REQUESTS_FILE, *out.glob("mlperf_log_*"))
        }
        for path, kept in self._copies.items():
            with path.open("rb") as file:
                shutil.copyfileobj(file, kept)

    def restore(self) -> None:
        for path, kept in self._copies.items():
            kept.seek(0)
            with path.open("wb") as file:
                shutil.copyfileobj(kept, file)
        self._session.settings.rate = self._rate
        vars(self._session.result).update(vars(self._result))


def confirm(session: Session, start: float, least: float, record: Callable[[Probe], bool]) -> DetailLog:
    """Leaves the fastest VALID run in the session and its folder, or the last run if none was VALID."""
    best: _KeptRun | None = None
    cleanup = ExitStack()

    def passes(rate: float) -> bool:
        nonlocal best
        session.settings.rate = rate
        log = session.test()
        if log.errors:
            raise _LoggedError
        passed = record(_outcome(session, rate, log))
        if passed and rate < start:  # a higher rate may be tried next
            best = _KeptRun(session, rate, cleanup)
        return passed

    with cleanup, suppress(_LoggedError):
        rate = highest_passing(passes, start, min(max(least, LEAST_SHARE * start), start), start, BACK_OFFS)
        if best and rate != session.settings.rate:
            best.restore()
    return DetailLog.read(Path(session.result.out))


def _outcome(session: Session, rate: float, log: DetailLog) -> Probe:
    limits = session.settings.limits
    p99_ms = {name: log.percentile_ms(name, 99) or 0 for name in limits}
    nearest = max(limits, key=lambda name: p99_ms[name] / limits[name])
    passed = not invalid_reasons(log)
    return Probe(
        target_qps=rate,
        samples=session.result.samples,
        seconds=session.result.seconds or 0,
        tokens_per_second=log.tokens_per_second,
        missed=None if passed else nearest,
        abandoned=False,
        confirmation=True,
        passed=passed,
        ttft_p99_ms=p99_ms.get("ttft"),
        tpot_p99_ms=p99_ms.get("tpot"),
        latency_p99_ms=p99_ms.get("latency"),
    )
