"""`sut sweep` as its caller sees it."""

from __future__ import annotations

from dataclasses import replace

from qsl import InputError
from sut.commands.configurations import Lists, combinations, common_folder, run_each
from sut.commands.sweep.curve import measure_curve
from sut.commands.sweep.recommendation import answer_of, priced
from sut.options.launch import SERVER_ENGINES
from sut.options.sweep import SweepOptions
from sut.progress import Watcher
from sut.records.result import POINTS_FILE
from sut.records.sweep import SWEEP_PAGE, Curve, Point, Sizing, Sweep
from sut.report.html import write_sweep_page
from sut.workloads.benchmark import load_benchmark


def sweep(
    options: SweepOptions | None = None, lists: Lists | None = None, watcher: Watcher | None = None
) -> Sweep:
    """A curve for every combination of the values in `lists`, such as {"dtype": ["bf16", "int8"]}."""
    options, lists, watcher = options or SweepOptions(), lists or {}, watcher or Watcher()
    if not load_benchmark(options.benchmark).token_latencies:
        raise InputError("This benchmark has no token latencies, which are what a sweep measures.")
    only_recorded = options.device == "endpoint" and options.engine not in SERVER_ENGINES
    if only_recorded and len(lists.get("dtype", ())) > 1:
        raise InputError("This server sets its own precision, so --dtype cannot be a list here.")
    # The rate is that of all the machines together, and nothing that one of them should aim for.
    configurations = combinations(replace(options, target_qps=None), lists, "dtype")
    with common_folder(options, configurations) as claim:
        outcome = Sweep(
            answer=Sizing(text=""),
            limits_ms=options.limits_ms,
            target_qps=options.target_qps,
            price_per_hour=options.price_per_hour,
            out=str(claim.path),
        )
        for label, result, points in run_each(
            measure_curve, configurations, claim, watcher, (POINTS_FILE, Point)
        ):
            outcome.curves.append(Curve(label, result))
            for point in sorted(points, key=lambda point: point.concurrency):
                outcome.points.append(priced(replace(point, configuration=label), options))
            outcome.answer = answer_of(outcome, configurations)
            outcome.save()
            write_sweep_page(outcome, claim.path / SWEEP_PAGE)
        return outcome
