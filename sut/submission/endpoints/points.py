"""A curve's runs, each taken from the store or made now."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import yaml

from qsl import InputError
from qsl.files import sha256_of
from sut.harness import fingerprint
from sut.harness.named_files import named_in
from sut.options.serve import ServeOptions
from sut.progress import Watcher
from sut.records.endpoints import CurvePoint
from sut.records.fingerprint import Fingerprint
from sut.records.result import RunResult
from sut.records.storage import write_whole
from sut.submission.endpoints.config import ClientConfig
from sut.submission.endpoints.plan import passes_for
from sut.submission.endpoints.report import ClientReport
from sut.submission.endpoints.targets import given_server, own_server
from sut.submission.endpoints.tools import Client
from sut.submission.outcome import Stopped
from sut.submission.store import RunStore
from sut.system import host
from sut.system.failure import RunFailure
from sut.wording import duration
from sut.workloads.benchmark import Benchmark
from sut.workloads.workload import find_model

MODE, CLIENT = "endpoints", "MLCommons' client"
REPORT_FOLDER = "client"
MOST_TRIES = 4  # of one point, each with more passes
RESUMES = "The same command resumes with this run."


@dataclass(frozen=True)
class PointRun:
    concurrency: int
    result: RunResult  # what ran
    report: ClientReport  # every figure comes from here

    @property
    def point(self) -> CurvePoint:
        return CurvePoint.of(self.concurrency, self.report.summary, self.report.scores)


class Points:
    def __init__(
        self,
        options: ServeOptions,
        benchmark: Benchmark,
        config: ClientConfig,
        client: Client,
        min_passes: int,
        shares_cores: bool,
        beside: Path,
        store: RunStore,
        watcher: Watcher,
    ) -> None:
        """The client runs in the folder `beside`."""
        self._options, self._benchmark, self._config, self._client = options, benchmark, config, client
        self._min_passes, self._shares_cores = min_passes, shares_cores
        self._beside, self._store, self._watcher = beside, store, watcher
        self._rates: dict[int, float] = {}  # requests/s, by concurrency

    def measure(self, concurrency: int, seconds: float, scored: bool) -> PointRun:
        """A run that lasts `seconds`, from earlier or made now."""
        title, expect = f"Concurrency {concurrency}", partial(self._expected, concurrency, scored)
        name = f"{self._benchmark.name}-endpoints-r{concurrency}"

        def read(result: RunResult) -> PointRun:
            return PointRun(concurrency, result, ClientReport(Path(result.out, REPORT_FOLDER), scored))

        def serves(result: RunResult) -> bool:
            """It is judged from the client's files again."""
            if (result.mode, result.status) != (MODE, "valid"):
                return False
            try:
                run = read(result)
                faults = list(self._faults(run.report, result.settings.get("samples", 0)))
            except (InputError, OSError):
                return False
            return not faults and self._suffices(run, seconds)

        if result := self._store.find(title, name, expect, serves):
            return read(result)
        for _ in range(MOST_TRIES):
            passes = max(passes_for(concurrency, seconds, self._config.rows, self._rates), self._min_passes)
            self._watcher.inform(
                f"== {title}: {passes * self._config.rows:,} requests" + ", then accuracy" * scored
            )
            run = self._run(concurrency, passes, scored, expect(), self._store.new_folder(name))
            self._store.add(title, run.result, expect)
            if self._suffices(run, seconds):
                return run
            self._watcher.inform(
                f"It lasted {duration(run.report.summary.seconds)}, and must last {duration(seconds)}."
            )
        raise Stopped("refused", [f"{title} ended too early {MOST_TRIES} times. Raise `min_passes:`."])

    def _suffices(self, run: PointRun, seconds: float) -> bool:
        summary = run.report.summary
        self._rates[run.concurrency] = summary.n_samples_completed / summary.seconds
        return (
            summary.seconds >= seconds and summary.n_samples_completed >= self._min_passes * self._config.rows
        )

    def _expected(self, concurrency: int, scored: bool) -> Fingerprint:
        options, config = self._options, self._config
        model = find_model(self._benchmark, options.model, options.trust_remote_code, options.revision)
        data = sha256_of(config.file) if config.file else config.listing.dataset
        ours = fingerprint.before_loading(options, self._benchmark, model, data, host.identity())
        settings = config.fingerprinted(concurrency, scored, self._shares_cores)
        return replace(
            ours,
            settings=ours.settings | {"the client's config": fingerprint.text_digest(settings)},
            libraries=ours.libraries | {CLIENT: self._client.digest()},
            files=ours.files | named_in([settings], self._beside),
        )

    def _faults(self, report: ClientReport, samples: int) -> Iterator[str]:
        rows = self._config.rows
        return report.faults(rows * max(math.ceil(samples / rows), 1), rows, self._config.accuracy_rows)

    def _run(
        self, concurrency: int, passes: int, scored: bool, expected: Fingerprint, folder: Path
    ) -> PointRun:
        title, samples = f"Concurrency {concurrency}", passes * self._config.rows
        try:
            result, failure = self._serve_and_run(concurrency, samples, scored, expected, folder)
            if result.status == "failed" or failure:
                raise RunFailure(" ".join(result.reasons) or failure)
        except RunFailure as error:
            raise Stopped("failed", [f"{title}: {error}", RESUMES]) from None
        try:
            report = ClientReport(folder / REPORT_FOLDER, scored)
            faults = list(self._faults(report, samples))
        except (InputError, OSError) as error:
            raise Stopped(
                "failed", [f"{title}: the client's report cannot be read. {error}", RESUMES]
            ) from None
        # The client takes some broken answers for whole ones, so the server's own counts are asked too.
        ends = result.backend.get("requests", {})
        faults += [
            f"The server counts {n:,} requests as {end}."
            for end, n in ends.items()
            if n and end != "completed"
        ]
        ran = result.fingerprint or expected
        libraries = ran.libraries | {CLIENT: expected.libraries[CLIENT]}
        result.fingerprint = replace(
            ran, settings=expected.settings, data=expected.data, files=expected.files, libraries=libraries
        )
        result.mode, result.status, result.reasons = MODE, "invalid" if faults else "valid", faults
        result.settings = {"concurrency": concurrency, "samples": samples}
        result.save()
        if faults:
            raise Stopped("refused", [*(f"{title}: {fault}" for fault in faults), f"See {folder}. {RESUMES}"])
        return PointRun(concurrency, result, report)

    def _serve_and_run(
        self, concurrency: int, samples: int, scored: bool, expected: Fingerprint, folder: Path
    ) -> tuple[RunResult, str | None]:
        """Each run has a server to itself, so that its counts and its fingerprint are that run's."""
        options = replace(
            self._options,
            out=folder,
            allow_chat_template=self._config.listing.sends_template,
            max_requests=max(self._options.max_requests, 2 * concurrency),
        )
        is_given, watcher, failure = options.device == "endpoint", self._watcher, None
        with given_server(options, watcher, expected) if is_given else own_server(options, watcher) as target:
            if target.is_up():
                fixed = self._config.fixed(
                    concurrency, samples, target.urls, target.model_name, folder / REPORT_FOLDER
                )
                write_whole(
                    path := folder / "client.yaml",
                    yaml.safe_dump(self._config.whole(fixed, scored, self._shares_cores)),
                )
                failure = self._client.run(path, scored, f"Concurrency {concurrency}", watcher, target.is_up)
        assert target.result
        return target.result, failure
