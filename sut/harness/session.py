"""One run from start to verdict. It happens in the supervised process."""

from __future__ import annotations

import logging
import math
import time
from dataclasses import replace
from pathlib import Path

from accuracy.stats import percentile
from qsl import InputError
from sut.backends import SUT, CpuSUT, CudaSUT, choose_sut
from sut.backends.coroutines import complete
from sut.backends.facts import facts_of
from sut.backends.loaded_code import ImportWatch
from sut.backends.replicas.placement import ResourceRequest
from sut.backends.replicas.replicated import ReplicatedSUT
from sut.harness import fingerprint
from sut.harness.dispatcher import Dispatcher
from sut.harness.division import judge_division
from sut.harness.inputs import Inputs, probe_hardware
from sut.harness.loads import warm_up
from sut.harness.loads.loadgen import UNPROVEN_TPOT, LoadGenTest, unobserved_tpots_ms
from sut.harness.scores import record_answers, score_run
from sut.harness.supervisor.counters import TEST_TOTALS, Counter
from sut.harness.supervisor.messages import Fail, Phase, Reporter
from sut.loadgen.logs.detail import DetailLog
from sut.loadgen.logs.findings import error_reasons, invalid_reasons
from sut.loadgen.settings.effective import Settings
from sut.options import RunOptions
from sut.options.run import DTYPES, SHORT_DTYPES
from sut.progress import Watcher
from sut.records.result import RunResult
from sut.system import host
from sut.system.failure import RunFailure
from sut.wording import figure, in_full, rounded
from sut.workloads import synthetic

RETRIES = 3

logger = logging.getLogger(__name__)


class Session:
    """A backend, loaded and warm. It fills in `result` as it goes, so any failure leaves a true record."""

    def __init__(self, options: RunOptions, result: RunResult, reporter: Reporter, fail: Fail) -> None:
        self.options, self.result, self.reporter = options, result, reporter
        reporter.enter(Phase.LOADING, "Starting")  # importing a vendor's module can hang on its driver
        self._imports = ImportWatch(options.device)
        result.device, sut_class = choose_sut(options)
        resources = ResourceRequest.of(options, result.device, sut_class)
        self._replicas = resources.replicas if resources else 1
        if resources:
            options = replace(options, replicas=resources.replicas)
        # Our engines bound only the sum of a prompt and its answer. Another SUT may have sized for each.
        self.shares_context = sut_class in (CpuSUT, CudaSUT)
        reporter.enter(Phase.PREPARING, "Reading the model's settings and the dataset")
        self.inputs = Inputs.load(options, reporter)
        self.workload = self.inputs.workload
        setup = self.inputs.setup(options, reporter, Path(result.out))
        reporter.enter(Phase.LOADING, "Checking the hardware")  # which can hang on its driver too
        silent = replace(setup, watcher=Watcher())  # `load` gives the same notices
        self.inputs.check_against(sut_class, silent)
        fetches = sut_class.needs_weights and not (options.random_weights or setup.model.is_local)
        if fetches:
            probe_hardware(sut_class, silent, resources)
        if self.inputs.loadgen:
            self._foresee_verdict()
        if fetches:
            reporter.enter(Phase.PREPARING, "Fetching the weights")
            setup.model.weight_files  # noqa: B018  A download may take longer than loading is allowed to.
        self._describe_inputs()
        logger.debug("Options: %s", options)

        reporter.enter(Phase.LOADING, "Loading the model")
        self.sut: SUT = (
            ReplicatedSUT(setup, result.device, resources, self._waiting) if resources else sut_class(setup)
        )
        start = time.perf_counter()
        complete(self.sut.load)
        result.load_seconds = round(time.perf_counter() - start, 3)
        result.engine, result.dtype = str(self.sut.engine), str(self.sut.dtype)
        logger.debug("Loaded %s in %s, in %g s.", result.engine, result.dtype, result.load_seconds)
        self._require_dtype()
        if options.needs.early_facts:
            self._describe_backend(Watcher())  # a SUT that can say nothing yet is not at fault
        host.favour_latency()
        self.dispatcher = Dispatcher(self.sut, self.workload, reporter.counters, fail, options.prefix_cache)
        reporter.enter(Phase.RUNNING, "Warming up")
        warm_up.warm_up(self.dispatcher, self._replicas)

    @property
    def settings(self) -> Settings:
        return self.inputs.settings

    def _foresee_verdict(self) -> None:
        options, reporter, schedule = self.options, self.reporter, self.inputs.schedule
        for violation in () if options.samples or options.audit_conf else schedule.violations:
            reporter.notice(f"This run cannot be VALID. {violation}")
        if self.settings.accuracy:
            reporter.enter(Phase.PREPARING, "Preparing to score")  # which may download tests
            for need in self.inputs.scoring_needs(options, reporter):
                reporter.notice(f"{need} The run goes on, and `sut score` can score its log later.")

    def _require_dtype(self) -> None:
        """A vendor's own name for a precision, such as w8a8, gainsays nothing."""
        asked, device = self.options.dtype, self.result.device
        ran = str(self.result.dtype).lower().removeprefix("torch.")
        if asked in ("auto", ran := SHORT_DTYPES.get(ran, ran)):
            return
        if ran in DTYPES:
            raise InputError(f"{device} runs in {ran}, not {asked}. Give --dtype {ran}, or leave it out.")
        if ran == SUT.dtype:
            raise InputError(
                f"{device} does not say its precision, so nothing shows that it follows --dtype {asked}. "
                "Leave that out, or have the class set `self.dtype` to what it runs."
            )

    def _waiting(self) -> int:
        counters = self.reporter.counters
        return max(counters[Counter.ISSUED] - counters[Counter.FINISHED] - counters[Counter.IN_FLIGHT], 0)

    def _describe_inputs(self) -> None:
        result, dataset = self.result, self.workload.dataset
        result.benchmark, result.model = self.inputs.benchmark.name, self.workload.model.name
        result.revision = self.workload.model.revision
        result.traffic = synthetic.description(self.options)
        result.mode = self.settings.mode if self.inputs.loadgen else self.options.mode
        result.dataset = {"path": str(dataset.path), "sha256": dataset.sha256, "rows": len(dataset)}
        result.hardware, result.versions = host.describe(), host.versions()
        machine = result.fingerprint.hardware if result.fingerprint else host.identity()
        result.fingerprint = fingerprint.before_loading(
            self.options, self.inputs.benchmark, self.workload.model, dataset.sha256, machine
        )

    def measure_rate(self) -> float:
        """Samples per second with all the work at hand, or in SingleStream with one sample at a time."""
        self.reporter.enter(Phase.RUNNING, "Measuring speed to size the run")
        scenario = self.settings.scenario
        seconds = min(max(self.settings.test.min_duration_ms / 4000, 4 if scenario == "Server" else 0.2), 30)
        return warm_up.measure_rate(self.dispatcher, scenario == "SingleStream", seconds, self._replicas)

    def claim_folder(self) -> None:
        if self.inputs.loadgen:  # a rate that asks for too much is refused before a result is replaced
            self.inputs.schedule  # noqa: B018
        self.reporter.claim_folder()

    def sized_test(self) -> DetailLog:
        """A test at a rate measured here, repeated if it ends before its minimum duration."""
        settings, measured = self.settings, self.measure_rate()
        settings.rate = rate = rounded(measured * warm_up.TARGET_SHARE[self.options.scenario])
        self.reporter.notice(
            f"Warm-up ran {figure(measured)} samples/s, so the target QPS is set to {in_full(rate)}."
        )
        self.claim_folder()
        log = self.test()
        for _ in range(RETRIES):
            if not (log.too_short and log.samples_per_second) or log.errors:
                break
            settings.rate = rate = rounded(1.1 * max(log.samples_per_second, rate), 4)
            self.reporter.notice(f"The test ended early, so it was repeated at {in_full(rate)} samples/s.")
            log = self.test()
        return log

    def test(self) -> DetailLog:
        result, settings, schedule = self.result, self.settings, self.inputs.schedule
        result.settings = settings.describe()
        logger.debug("LoadGen's settings: %s", result.settings)
        if settings.rate is None:
            settings.rate = 1  # LoadGen needs a number even where it has no effect
        title = f"{result.scenario} {settings.mode}"
        judged = schedule.condition and not (self.options.samples or schedule.violations)
        self.reporter.inform(
            f"{title}: {schedule.plan}." + (f" VALID if {schedule.condition}." if judged else "")
        )
        self.reporter.enter(Phase.RUNNING, title, schedule.samples)
        start = time.perf_counter()
        LoadGenTest(self.dispatcher, settings).run(Path(result.out))
        result.seconds = round(time.perf_counter() - start, 3)
        result.samples, result.input_tokens, result.output_tokens = self.reporter.counters[TEST_TOTALS]
        return DetailLog.read(Path(result.out))

    def close(self) -> None:
        """Ends the serving, and records what the SUT says of itself."""
        self.reporter.enter(Phase.CLOSING, "Closing the backend")
        self.dispatcher.close()
        self._describe_backend(self.reporter)
        if self.options.prefix_cache:
            self._declare_reuse()
        self.result.peak_memory_bytes = host.peak_memory()
        if isinstance(self.sut, ReplicatedSUT):
            self.result.peak_memory_bytes += self.sut.peak_memory()
        self.record_code()

    def _describe_backend(self, watcher: Watcher) -> None:
        self.result.backend = facts_of(self.sut, watcher)
        if self.options.forbids_kv_reuse and self.result.declarations.kv_reuse:
            raise RunFailure(
                "The backend reused KV between requests. Switch that off, or add --prefix-cache."
            )

    def record_code(self) -> None:
        """What has been loaded so far, by which a resumed command knows that it has not changed."""
        replicas = self.sut.loaded_code() if isinstance(self.sut, ReplicatedSUT) else []
        elsewhere = bool(self.options.ray_address)
        fingerprint.add_backend(self.result, self._imports.loaded(), replicas, elsewhere)

    def _declare_reuse(self) -> None:
        result, cached = self.result, self.dispatcher.cached_tokens
        result.backend["kv_reuse"] = True
        if cached is not None:
            result.backend["cached_prompt_tokens"] = cached
        if cached and result.input_tokens:
            self.reporter.notice(
                f"{cached:,} of the {result.input_tokens:,} prompt tokens came from the prefix cache. They "
                "were not computed, so prefill and the first token took less time than new prompts would."
            )

    def release(self) -> None:
        """It comes last, so that a driver that raises, hangs or crashes here costs no result."""
        self.reporter.enter(Phase.RELEASING, "Releasing the hardware")
        complete(self.sut.close)

    def conclude_trial(self, seconds: float) -> None:
        """Ends work that was done without LoadGen, and whose samples the result has counted."""
        self.close()
        result = self.result
        result.status, result.reasons, result.seconds = "trial", [], round(seconds, 3)
        if not result.backend.get("calibrating"):
            result.tokens_per_second = result.output_tokens / seconds
            result.samples_per_second = result.samples / seconds

    def conclude(self, log: DetailLog) -> None:
        self.close()
        self.reporter.enter(Phase.SCORING, "Reading the logs")
        result, options, settings = self.result, self.options, self.settings
        trial, reasons = bool(options.samples), error_reasons(log)
        if settings.accuracy:
            record_answers(result, self.workload)
            if self.inputs.benchmark.scoring.runs_programs:
                self._keep_unscored(reasons)
            reasons += score_run(result, self.inputs, options, self.reporter)
        elif not trial:
            reasons += invalid_reasons(log)
        if options.draft and not self.inputs.benchmark.allowed_draft(options.scenario):
            self.reporter.notice("With this speculation a result belongs to the open division.")
        # LoadGen's figures leave out the samples that it complains of, and a calibration compiles as it goes.
        if not (log.errors or result.backend.get("calibrating")):
            result.tokens_per_second = log.tokens_per_second
            result.samples_per_second, result.latency_ms = log.samples_per_second, log.latency_ms
        if "tpot_p50" in result.latency_ms and (bounds := unobserved_tpots_ms(Path(result.out))):
            result.latency_ms = {name: ms for name, ms in log.latency_ms.items() if "tpot" not in name}
            if not trial and percentile(bounds, 99) > 1000 * settings.limits.get("tpot", math.inf):
                reasons.append(UNPROVEN_TPOT)
        result.status = "invalid" if reasons else "trial" if trial else "valid"
        result.reasons = reasons
        judge_division(result, options, self.inputs)

    def _keep_unscored(self, reasons: list[str]) -> None:
        """Programs can run for an hour. Whatever ends that must not make the answers look lost."""
        result = self.result
        result.status = "invalid"
        result.reasons = [*reasons, "Scoring did not finish. `sut score` on this folder goes on with it."]
        judge_division(result, self.options, self.inputs)
        result.save()
        self.reporter.send_result()
