"""`sut tune` as its caller sees it."""

from __future__ import annotations

from dataclasses import replace

from qsl import InputError
from sut.harness.runs.running import run_in_session
from sut.harness.supervision.supervisor import output_folder
from sut.harness.tuning.tuner import find_rate
from sut.options import RunOptions
from sut.progress import Watcher
from sut.records.result import RunResult
from sut.records.tuning import CONF_FILE, Tuning


def tune(options: RunOptions | None = None, watcher: Watcher | None = None) -> tuple[Tuning, RunResult]:
    """The rate that was found, and the run that confirmed it. Its folder gets the user.conf."""
    options = options or RunOptions()
    if options.accuracy or options.samples or options.audit_conf:
        raise InputError("Tuning needs a full performance run: drop --accuracy, --samples and --audit-conf.")
    out = output_folder(options, "tune")
    conf = out / CONF_FILE
    if conf.exists() and options.user_conf and conf.resolve() == options.user_conf.resolve():
        raise InputError(f"Tuning would write over its own --user-conf, {conf}. Choose another --out.")
    if conf.exists() and not options.overwrite:
        raise InputError(f"{out} already holds {CONF_FILE}. Choose another --out, or add --overwrite.")
    with run_in_session(find_rate, replace(options, out=out), watcher or Watcher()) as result:
        if result.status == "failed":
            return Tuning(benchmark=result.benchmark, scenario=result.scenario, out=result.out), result
        return Tuning.load(out), result
