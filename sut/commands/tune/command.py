"""`sut tune` as its caller sees it."""

from __future__ import annotations

from dataclasses import replace

from qsl import InputError
from sut.commands.tune.tuner import find_rate
from sut.harness.job import run_in_session
from sut.options import RunOptions
from sut.progress import Watcher
from sut.records.claim import RESERVED, Claim
from sut.records.result import RunResult
from sut.records.tune import CONF_FILE, Tuning
from sut.report.html import add_report


def tune(options: RunOptions | None = None, watcher: Watcher | None = None) -> tuple[Tuning, RunResult]:
    """The rate that was found, and the run that confirmed it. Its folder gets the user.conf."""
    options, watcher = options or RunOptions(), watcher or Watcher()
    if options.accuracy or options.samples or options.audit_conf:
        raise InputError("Tuning needs a full performance run: drop --accuracy, --samples and --audit-conf.")
    claim = replace(Claim.of(options, "tune"), reserved=(*RESERVED, CONF_FILE))
    with run_in_session(find_rate, replace(options, out=claim.path), watcher, claim=claim) as result:
        add_report(result, watcher)
        if result.status == "failed":
            return Tuning(benchmark=result.benchmark, scenario=result.scenario, out=result.out), result
        return Tuning.load(result.out), result
