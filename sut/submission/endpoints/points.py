"""A curve's runs, each taken from the store or made now."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from qsl import InputError
from qsl.files import sha256_of
from sut.harness import fingerprint
from sut.harness.named_files import named_in
from sut.progress import Watcher
from sut.records.declarations import Declarations
from sut.records.endpoints import CurvePoint
from sut.records.fingerprint import Fingerprint
from sut.records.result import RunResult
from sut.submission.endpoints.config import ClientConfig
from sut.submission.endpoints.definition import ClientDefinition
from sut.submission.endpoints.plan import official_seconds, passes_for
from sut.submission.endpoints.report import ClientReport
from sut.submission.endpoints.steady_state import SteadyState
from sut.submission.endpoints.targets import serve_client
from sut.submission.endpoints.tools import REPORT_FOLDER, Client, ClientRun
from sut.submission.outcome import Stopped
from sut.submission.store import RunStore
from sut.system import host
from sut.system.failure import RunFailure
from sut.wording import duration
from sut.workloads.benchmark import Benchmark
from sut.workloads.workload import model_of

MODE, CLIENT = "endpoints", "MLCommons' client"
MOST_TRIES = 4  # of one point, each with more passes
RESUMES = "The same command resumes with this run."


@dataclass(frozen=True)
class PointRun:
    concurrency: int
    result: RunResult  # what ran
    report: ClientReport  # every figure comes from here

    @property
    def steady(self) -> SteadyState | None:
        return SteadyState.of(self.report.summary, official_seconds(self.concurrency, self.report.agentic))

    def declarations(self, benchmark: Benchmark) -> Declarations:
        """Without what the benchmark allows. The client counts tokens by the text, so it needs no ids."""
        used = self.result.declarations
        return replace(used, kv_reuse=used.kv_reuse and not benchmark.kv_reuse, text_only=False)

    @property
    def point(self) -> CurvePoint:
        whole = CurvePoint.of(self.concurrency, self.report.summary, self.report.scores)
        return steady.narrow(whole) if (steady := self.steady) else whole


@dataclass
class Points:
    _definition: ClientDefinition
    _benchmark: Benchmark
    _config: ClientConfig
    _client: Client
    _store: RunStore
    _watcher: Watcher
    _before_a_run: Callable[[], None]
    _rates: dict[int, float] = field(default_factory=dict)  # requests/s, by concurrency

    def samples(self, concurrency: int, seconds: float = 0) -> int:
        """The requests of a run that lasts `seconds`, as far as earlier runs tell."""
        rows, recorded = self._config.rows, self._config.conversations
        passes = passes_for(
            concurrency, seconds, rows, self._rates, len(recorded.recorded) if recorded else 0
        )
        return max(passes, self._definition.min_passes) * rows

    def measure(self, concurrency: int, seconds: float, scored: bool) -> PointRun:
        """A run that lasts `seconds`, from earlier or made now."""
        title, expect = f"Concurrency {concurrency}", partial(self._expected, concurrency, scored)
        name = f"{self._benchmark.name}-endpoints-r{concurrency}"

        def read(result: RunResult) -> PointRun:
            return PointRun(concurrency, result, self._report(Path(result.out), scored))

        def serves(result: RunResult) -> bool:
            """It is judged from the client's files again."""
            if (result.mode, result.status) != (MODE, "valid"):
                return False
            try:
                run = read(result)
                violations = list(self._violations(run.report, result.settings.get("samples", 0)))
            except (InputError, OSError):
                return False
            return not violations and self._suffices(run, seconds)

        if result := self._store.find(title, name, expect, serves):
            return read(result)
        self._before_a_run()
        for _ in range(MOST_TRIES):
            samples = self.samples(concurrency, seconds)
            self._watcher.inform(f"== {title}: {samples:,} requests" + ", then accuracy" * scored)
            folder = self._store.new_folder(name)
            run = self._run(ClientRun(self._config, concurrency, samples, scored, folder, title))
            self._store.add(title, run.result, expect)
            if self._suffices(run, seconds):
                return run
            self._watcher.inform(
                f"It lasted {duration(run.report.summary.seconds)}, and must last {duration(seconds)}."
            )
        raise Stopped("refused", [f"{title} ended too early {MOST_TRIES} times. Raise `min_passes:`."])

    def one_request(self) -> PointRun:
        """It shows whether the client and the server understand each other."""
        title = "The first turns" if self._config.conversations else "One request"
        run = ClientRun(self._config, 1, 1, False, self._store.new_folder("trial"), title)
        self._watcher.inform(f"== {run.title}")
        result, report, violations = self._start(run, ClientReport.failures)
        _stop_at(run, violations)
        return PointRun(1, result, report)

    def _report(self, folder: Path, scored: bool) -> ClientReport:
        return ClientReport(folder / REPORT_FOLDER, scored, agentic=bool(self._config.conversations))

    def _suffices(self, run: PointRun, seconds: float) -> bool:
        summary = run.report.summary
        self._rates[run.concurrency] = summary.n_samples_completed / summary.seconds
        fewest = self._definition.min_passes * self._config.rows
        return summary.seconds >= seconds and run.report.requests >= fewest

    def _expected(self, concurrency: int, scored: bool) -> Fingerprint:
        options, config = self._definition.serve_options(), self._config
        model = model_of(self._benchmark, options)
        data = sha256_of(config.file) if config.file else config.listing.dataset
        ours = fingerprint.before_loading(options, self._benchmark, model, data, host.identity())
        settings = config.fingerprinted(concurrency, scored)
        return replace(
            ours,
            settings=ours.settings | {"the client's config": fingerprint.text_digest(settings)},
            libraries=ours.libraries | {CLIENT: self._client.digest()},
            files=ours.files | named_in([settings], self._client.working_folder),
        )

    def _violations(self, report: ClientReport, samples: int) -> Iterator[str]:
        rows = self._config.rows
        return report.violations(rows * max(math.ceil(samples / rows), 1), rows, self._config.accuracy_rows)

    def _start(
        self, run: ClientRun, judge: Callable[[ClientReport], Iterator[str]]
    ) -> tuple[RunResult, ClientReport, list[str]]:
        """With the run's violations."""
        folder, title = run.folder, run.title
        try:
            result = serve_client(self._definition.serve_options(), self._client, run, self._watcher)
        except RunFailure as error:
            raise Stopped("failed", [f"{title}: {error}", RESUMES]) from None
        try:
            report = self._report(folder, run.scored)
            violations = list(judge(report))
        except (InputError, OSError) as error:
            raise Stopped(
                "failed", [f"{title}: the client's report cannot be read. {error}", RESUMES]
            ) from None
        # The client takes some broken answers for whole ones, so the server's own counts are asked too.
        ends = result.backend.get("requests", {})
        # A scorer's own agent may outgrow the context or hang up, which only costs it that task.
        harmless = ("completed", *("refused", "cancelled") * (report.agentic and run.scored))
        for end, count in ends.items():
            if count and end not in harmless:
                violations.append(f"The server counts {count:,} requests as {end}.")
        return result, report, violations

    def _run(self, run: ClientRun) -> PointRun:
        concurrency, samples = run.concurrency, run.samples
        expected = self._expected(concurrency, run.scored)
        result, report, violations = self._start(run, partial(self._violations, samples=samples))
        ran = result.fingerprint or expected
        libraries = ran.libraries | {CLIENT: expected.libraries[CLIENT]}
        result.fingerprint = replace(
            ran, settings=expected.settings, data=expected.data, files=expected.files, libraries=libraries
        )
        result.mode, result.status, result.reasons = MODE, "invalid" if violations else "valid", violations
        result.settings = {"concurrency": concurrency, "samples": samples}
        result.save()
        _stop_at(run, violations)
        return PointRun(concurrency, result, report)


def _stop_at(run: ClientRun, violations: list[str]) -> None:
    if violations:
        reasons = (f"{run.title}: {each}" for each in violations)
        raise Stopped("refused", [*reasons, f"See {run.folder}. {RESUMES}"])
