"""Everything that can be known about a run without loading weights."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from qsl import InputError
from qsl.wording import counted
from sut.backends import SUT, Setup
from sut.backends.replicas.clusters import check_cluster
from sut.backends.replicas.machine import Machine
from sut.backends.replicas.placement import ResourceRequest, place_replicas
from sut.harness.scorability import check_references, scoring_needs
from sut.loadgen.settings.effective import Settings
from sut.loadgen.settings.schedule import Schedule
from sut.options import BenchOptions, GenerateOptions, RunOptions
from sut.options.run import DEMO
from sut.options.serve import ServeOptions
from sut.options.sweep import SweepOptions
from sut.progress import Watcher
from sut.records.claim import RESERVED
from sut.workloads.bench_prompts import load_windows
from sut.workloads.benchmark import Benchmark, load_benchmark
from sut.workloads.conversations import load_traffic
from sut.workloads.prompts import load_prompts
from sut.workloads.recognition import missing_benchmark
from sut.workloads.served import load_served
from sut.workloads.workload import Workload, load_workload

logger = logging.getLogger(__name__)


def _workload(benchmark: Benchmark, options: RunOptions) -> Workload:
    if isinstance(options, GenerateOptions):
        return load_prompts(benchmark, options)
    if isinstance(options, BenchOptions):
        return load_windows(benchmark, options)
    if isinstance(options, ServeOptions):
        return load_served(benchmark, options)
    if isinstance(options, SweepOptions):
        return load_traffic(benchmark, options)
    return load_workload(benchmark, options)


@dataclass(frozen=True)
class Inputs:
    benchmark: Benchmark
    workload: Workload
    loadgen: Settings | None  # None for a command that sends its own load

    @classmethod
    def load(cls, options: RunOptions, watcher: Watcher) -> Inputs:
        benchmark = load_benchmark(options.benchmark)
        if options.uses_loadgen:
            benchmark.refuse_if_agentic()
        settings = Settings(benchmark, options, watcher) if options.uses_loadgen else None
        benchmark = benchmark.for_mode(accuracy := bool(settings and settings.accuracy))
        # Without --benchmark, the user's own model or dataset runs with the demo's settings.
        unnamed = settings and options.benchmark == DEMO and not options.random_weights
        try:
            workload = _workload(benchmark, options)
        except InputError as error:
            if unnamed and (hint := missing_benchmark(options.dataset, None, None)):
                raise InputError(f"{error} {hint}") from error
            raise
        if unnamed and (options.dataset or options.model):
            hint = missing_benchmark(options.dataset, len(workload.dataset), workload.model)
            if hint:
                watcher.notice(hint)
        if settings:
            settings.fit(len(workload.dataset))
        if accuracy:
            official = benchmark.official and not workload.size_violation
            references, kinds = workload.dataset.require_references(), workload.dataset.kinds
            if unreadable := check_references(benchmark, options.benchmark, references, kinds, official):
                watcher.notice(unreadable)
            workload.model.tokenizer  # noqa: B018  One that fails should do so before the run, not after it.
        for note in workload.dataset.notes:
            watcher.notice(note)
        if workload.size_violation:
            watcher.notice(workload.size_violation)
        dataset = workload.dataset
        logger.debug("Benchmark: %s. Model: %s", benchmark.name, workload.model.folder)
        logger.debug("Dataset: %s, with %d rows. Rules: %s", dataset.path, len(dataset), workload.rules)
        return cls(benchmark, workload, settings)

    @property
    def settings(self) -> Settings:
        if not self.loadgen:
            raise InputError("A LoadGen test takes RunOptions, and these options are another command's.")
        return self.loadgen

    def setup(self, options: RunOptions, watcher: Watcher, out: Path | None) -> Setup:
        settings, workload = self.loadgen, self.workload
        limits = settings.limits if settings else {name: ms / 1000 for name, ms in options.limits_ms.items()}
        if settings and (ruled := self.benchmark.draft_defaults(options.scenario, vars(options))):
            options = replace(options, **ruled)
        return Setup(
            options=options,
            model=workload.model,
            rules=workload.rules,
            prompt_lengths=workload.prompt_lengths,
            tpot=limits.get("tpot") or None,
            watcher=watcher,
            ttft=limits.get("ttft") or None,
            out=out,
            logs_answers=bool(settings and settings.logs_answers),
        )

    def check_against(self, sut_class: type[SUT], setup: Setup) -> None:
        """Refuses all that this hardware and this folder would, before any weights are fetched."""
        dataset = self.workload.dataset.path
        if setup.out and dataset.resolve() in [(setup.out / name).resolve() for name in RESERVED]:
            raise InputError(f"The run would write over its own dataset, {dataset}. Choose another --out.")
        sut_class.check_setup(setup)
        if sut_class.needs_weights and not setup.options.random_weights:
            setup.model.check_weights()

    def scoring_needs(self, options: RunOptions, watcher: Watcher, download: bool = True) -> list[str]:
        if not self.settings.accuracy:
            return []
        return scoring_needs(self.benchmark, self.workload.dataset, options, watcher, download)

    @property
    def schedule(self) -> Schedule:
        """Under the settings as they are now."""
        return Schedule.of(self.settings, len(self.workload.dataset))


def probe_hardware(sut_class: type[SUT], setup: Setup, resources: ResourceRequest | None) -> None:
    """The slow checks, which loading makes anyway. They are worth their time only before a download."""
    watcher, ray_address = setup.watcher, setup.options.ray_address
    if ray_address:  # this node may have none of the hardware
        check_cluster(ray_address)
        watcher.inform("The cluster's nodes and cards are checked when the run joins it.")
        return
    if resources:
        machines = [(Machine.survey(resources.accelerator), resources.replicas)]
        for placement in place_replicas(resources, machines, watcher):
            watcher.inform(f"{placement}: {counted(placement.threads, 'thread')}.")
    sut_class.probe_setup(setup)
