"""A scenario's runs, each taken from the store or made now."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from qsl import InputError
from qsl.files import sha256_of
from sut.commands.run import run
from sut.commands.tune.command import tune
from sut.harness import fingerprint
from sut.harness.inputs import Inputs
from sut.harness.job import one_test, run_in_session
from sut.harness.scores import wrote
from sut.loadgen.logs.detail import DETAIL_LOG, DetailLog
from sut.options import RunOptions
from sut.progress import Watcher
from sut.records.fingerprint import Fingerprint
from sut.records.folder import Folder
from sut.records.result import REPORT_FILE, RunResult
from sut.records.tune import CONF_FILE
from sut.report.html import write_report
from sut.submission.inference.compliance import TESTS, Compliance, audited, run_compliance
from sut.submission.store import RunStore
from sut.system import host
from sut.workloads.benchmark import load_benchmark
from sut.workloads.workload import find_dataset

_LOGGED_LIMITS = {"ttft_ms": "requested_server_ttft_latency", "tpot_ms": "requested_server_tpot_latency"}


@dataclass
class Measured:
    """All that the tree holds of one scenario. Every figure in it comes from LoadGen's logs."""

    performance: RunResult
    accuracy: RunResult
    user_conf: Path
    accuracy_txt: str
    scores: dict[str, float]
    compliance: list[Compliance] = field(default_factory=list)

    def summary(self) -> dict[str, Any]:
        return {
            "scenario": self.performance.scenario,
            "target_qps": self.performance.settings["target_qps"],
            "tokens_per_second": self.performance.tokens_per_second,
            "scores": self.scores,
            "compliance": [test.test for test in self.compliance],
        }


class Runs:
    def __init__(self, store: RunStore, inputs: Inputs, watcher: Watcher) -> None:
        """`inputs` are those of the performance run."""
        self.store, self._inputs, self._watcher = store, inputs, watcher

    def performance(self, options: RunOptions) -> RunResult:
        """The run that confirms the tuned rate is the performance run. Its folder gets the user.conf."""
        if not options.target_qps:
            return self._once("performance", options, lambda options: tune(options, self._watcher)[1])
        result = self._once("performance", options, partial(run, watcher=self._watcher))
        if result.status != "failed":  # only now, since a run refuses a folder that holds files of ours
            Folder(result.out, self._watcher).write(CONF_FILE, self._inputs.settings.user_conf())
        return result

    def accuracy(self, options: RunOptions, user_conf: Path) -> RunResult:
        def answered(options: RunOptions) -> RunResult:
            # `run` would insist on scoring the bounds, which a `scorer:` may do, and a rehearsal need not.
            with run_in_session(one_test, options, self._watcher) as result:
                return result

        return self._once("accuracy", replace(options, user_conf=user_conf, min_duration=None), answered)

    def compliance(self, test: str, options: RunOptions, user_conf: Path) -> RunResult:
        options = replace(options, user_conf=user_conf, min_duration=None, target_qps=None)
        return self._once(test, options, lambda options: run_compliance(test, options, self._watcher))

    def _once(self, step: str, options: RunOptions, start: Callable[[RunOptions], RunResult]) -> RunResult:
        title, expect = f"{options.scenario} {step}", partial(self._expected, step, options)
        name = f"{self._inputs.benchmark.name}-{options.scenario}-{step}".lower()
        if result := self.store.find(title, name, expect, self._has_its_answers):
            return _as_logged(self._as_found(result, options))
        self._watcher.inform(f"== {title}")
        result = start(replace(options, out=self.store.new_folder(name)))
        if result.status == "failed":
            return result
        self.store.add(title, result, expect)
        return _as_logged(result)

    def _has_its_answers(self, result: RunResult) -> bool:
        if not (whole := wrote(result, Path(result.out))):
            self._watcher.inform(f"The accuracy log in {result.out} is not the one that its run wrote.")
        return whole

    def _expected(self, step: str, options: RunOptions) -> Fingerprint:
        benchmark, model = load_benchmark(options.benchmark), self._inputs.workload.model
        data = sha256_of(self._dataset(options))
        with audited(step, options) if step in TESTS else contextlib.nullcontext(options) as effective:
            return fingerprint.before_loading(effective, benchmark, model, data, host.identity())

    def _dataset(self, options: RunOptions) -> Path:
        benchmark = load_benchmark(options.benchmark).for_mode(options.accuracy)
        return find_dataset(benchmark, options.dataset, self._inputs.workload.model)

    def _as_found(self, result: RunResult, options: RunOptions) -> RunResult:
        """A kept run, with its inputs where they are today."""
        if not (out := Path(result.out)).joinpath(REPORT_FILE).exists():  # the command ended before it
            with contextlib.suppress(InputError):  # the result stands without it
                write_report([out], out / REPORT_FILE)
        assert result.fingerprint
        dataset = self._dataset(options)
        ran = result.fingerprint.backend  # result.json's own keys may have been edited
        return replace(
            result,
            engine=ran["engine"],
            dtype=ran["dtype"],
            device=ran["device"],
            benchmark=self._inputs.benchmark.name,
            scenario=options.scenario,
            mode=options.mode,
            model=self._inputs.workload.model.name,
            dataset=result.dataset | {"path": str(dataset), "sha256": sha256_of(dataset)},
        )


def _as_logged(result: RunResult) -> RunResult:
    """With LoadGen's own figures, whatever result.json says."""
    folder = Path(result.out)
    log = DetailLog.read(folder) if (folder / DETAIL_LOG).exists() else DetailLog({}, {})
    settings = {name: value for name, value in result.settings.items() if name not in _LOGGED_LIMITS}
    settings["target_qps"] = log.values.get("effective_target_qps")
    if log.values.get("effective_scenario") == "Server" and log.values.get("requested_use_token_latencies"):
        settings |= {name: log.values[key] / 1e6 for name, key in _LOGGED_LIMITS.items() if key in log.values}
    return replace(
        result,
        tokens_per_second=log.tokens_per_second,
        samples_per_second=log.samples_per_second,
        latency_ms=log.latency_ms,
        settings=settings,
    )
