"""A scenario's runs. Each folder is named for all that went into it, so a finished run is found again."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from qsl import InputError
from qsl.files import sha256_of
from sut import host
from sut.harness.runs.checking import Inputs
from sut.harness.runs.running import run
from sut.harness.tuning import tune
from sut.options import RunOptions, flags_of
from sut.pages.page import write_report
from sut.progress import Watcher
from sut.records.result import REPORT_FILE, RunResult
from sut.records.storage import write_whole
from sut.records.tuning import CONF_FILE
from sut.submission.compliance import Compliance, run_compliance

# The dataset and the user.conf count by their content and not their path.
_LEFT_OUT = ("dataset", "user_conf", *(flag.name for flag in flags_of(RunOptions) if not flag.changes_result))


@dataclass
class Measured:
    """All that the tree holds of one scenario."""

    performance: RunResult
    accuracy: RunResult
    user_conf: Path
    accuracy_txt: Path
    scores: dict[str, float]
    compliance: list[Compliance] = field(default_factory=list)


class Runs:
    def __init__(self, folder: Path, inputs: Inputs, watcher: Watcher) -> None:
        """`inputs` are those of the performance run."""
        self._folder, self._inputs, self._watcher = folder, inputs, watcher
        model = inputs.workload.model
        files = sorted(path for path in model.folder.iterdir() if path.is_file()) if model.is_local else []
        self._shared = (
            model.folder.name,  # of a download, its revision
            [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files],
            inputs.benchmark.generation,
            host.describe()["processor"],
            host.versions().get("llm-sut"),
        )

    def performance(self, options: RunOptions) -> RunResult:
        """The run that confirms the tuned rate is the performance run. Its folder gets the user.conf."""

        def at_given_rate(options: RunOptions) -> RunResult:
            assert options.out
            options.out.mkdir(parents=True, exist_ok=True)
            write_whole(options.out / CONF_FILE, self._inputs.settings.user_conf())
            return run(options, self._watcher)

        def tuned(options: RunOptions) -> RunResult:
            return tune(options, self._watcher)[1]

        start, settings = at_given_rate if options.target_qps else tuned, self._inputs.settings
        return self._once("performance", options, start, settings.describe(), settings.user_conf())

    def accuracy(self, options: RunOptions, user_conf: Path) -> RunResult:
        options = replace(options, user_conf=user_conf, min_duration=None)
        return self._once("accuracy", options, lambda options: run(options, self._watcher))

    def compliance(self, test: str, options: RunOptions, user_conf: Path) -> RunResult:
        options = replace(options, user_conf=user_conf, min_duration=None, target_qps=None)
        return self._once(test, options, lambda options: run_compliance(test, options, self._watcher))

    def _once(
        self, step: str, options: RunOptions, start: Callable[[RunOptions], RunResult], *more_inputs: object
    ) -> RunResult:
        flags = {name: value for name, value in asdict(options).items() if name not in _LEFT_OUT and value}
        if options.quant_config:
            flags["quant_config"] = sha256_of(options.quant_config)
        key = repr((self._shared, flags, options.dataset and sha256_of(options.dataset), more_inputs))
        name = f"{self._inputs.benchmark.name}-{options.scenario}-{step}".lower()
        out = self._folder / f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:10]}"
        if finished := _finished_run(out):
            self._watcher.inform(f"== {options.scenario} {step}: finished earlier")
            return finished
        self._watcher.inform(f"== {options.scenario} {step}")
        return start(replace(options, out=out, overwrite=True))


def _finished_run(out: Path) -> RunResult | None:
    try:
        result = RunResult.load(out)
    except InputError:  # it has not begun
        return None
    if result.status == "failed":
        return None
    if not (out / REPORT_FILE).exists():  # the command ended between the two files
        with contextlib.suppress(InputError):  # the result stands without it
            write_report([out], out / REPORT_FILE)
    return replace(result, out=str(out))  # the whole folder may have been moved
