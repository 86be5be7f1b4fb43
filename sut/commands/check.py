"""`sut check`: what a run would do, or why it would be refused."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from sut.backends import choose_sut
from sut.backends.replicas.placement import ResourceRequest
from sut.harness.inputs import Inputs, probe_hardware
from sut.harness.scorability import require_sentence_data
from sut.options import RunOptions
from sut.progress import Watcher
from sut.records.claim import Claim
from sut.records.result import title_of


@dataclass(frozen=True)
class Check:
    """What `sut check` found. docs/tuning.md describes each key."""

    benchmark: str
    scenario: str
    mode: str
    model: str
    device: str
    rows: int
    settings: dict[str, Any]
    samples: int
    exact: bool
    seconds: float | None
    plan: str
    can_be_valid: bool
    condition: str
    obstacles: list[str]
    ignored_lines: list[str]
    title: str = ""

    @property
    def exit_code(self) -> int:
        return 1 if self.obstacles or self.ignored_lines else 0


def check(options: RunOptions | None = None, watcher: Watcher | None = None) -> Check:
    """What `run` would do with these options. Whatever it would refuse raises InputError here too."""
    options, watcher = options or RunOptions(), watcher or Watcher()
    Claim.of(options).check()
    watcher.progress("Reading the model's settings and the dataset")
    require_sentence_data(options)
    device, sut_class = choose_sut(options)
    resources = ResourceRequest.of(options, device, sut_class)
    if resources:
        options = replace(options, replicas=resources.replicas)
    inputs = Inputs.load(options, watcher)
    model, schedule = inputs.workload.model, inputs.schedule
    inputs.check_against(sut_class, setup := inputs.setup(options, watcher, options.out))
    probe_hardware(sut_class, setup, resources)
    obstacles = [] if options.samples else schedule.violations  # a trial has no verdict
    obstacles = [*obstacles, *inputs.scoring_needs(options, watcher, download=False)]
    return Check(
        benchmark=inputs.benchmark.name,
        scenario=options.scenario,
        mode=inputs.settings.mode,
        model=model.name,
        device=device,
        rows=len(inputs.workload.dataset),
        settings=inputs.settings.describe(),
        samples=schedule.samples,
        exact=schedule.exact,
        seconds=schedule.seconds,
        plan=schedule.plan,
        can_be_valid=not (obstacles or options.samples),
        condition="" if options.samples else schedule.condition,
        obstacles=obstacles,
        ignored_lines=inputs.settings.ignored_lines,
        title=title_of(inputs.benchmark.name, options.benchmark, options.dataset),
    )
