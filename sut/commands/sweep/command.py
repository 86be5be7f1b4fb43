"""`sut sweep` as its caller sees it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

from qsl import InputError
from qsl.wording import counted
from sut.commands.configurations import Lists, combinations, common_folder, part_name, run_each
from sut.commands.sweep.choice import best_point, fewest_machines
from sut.commands.sweep.curve import measure_curve, search_rate
from sut.commands.sweep.machines import Search, likely_machines
from sut.commands.sweep.next_steps import with_commands
from sut.commands.sweep.precisions import measure_losses, wants_losses
from sut.commands.sweep.recommendation import answer_of, priced
from sut.harness.job import Work
from sut.options.launch import SERVER_ENGINES
from sut.options.sweep import TRIAL_SHARE, SweepOptions
from sut.progress import Watcher
from sut.records.claim import Claim
from sut.records.folder import Folder
from sut.records.result import POINTS_FILE, RESULT_FILE, RunResult
from sut.records.storage import read_json_lines
from sut.records.sweep import SWEEP_PAGE, Curve, Point, Sizing, Sweep
from sut.report.html import write_sweep_page
from sut.wording import duration, rounded
from sut.workloads.benchmark import load_benchmark

ARRIVALS = ", random arrivals"  # ends the label of a configuration's second run, which counts its machines
UNNAMED = "dtype auto"
# For the estimate of the time. A point also has an opening burst, and answers to wait for at its end.
USUAL_POINTS, USUAL_SIZING_POINTS, POINT_TIMES, LOAD_SECONDS, LOSS_SECONDS = 8, 4, 2.5, 5, 20


def sweep(
    options: SweepOptions | None = None,
    lists: Lists | None = None,
    watcher: Watcher | None = None,
    on_stop: Callable[[Sweep], object] | None = None,
) -> Sweep:
    """A curve for every combination of the values in `lists`, such as {"dtype": ["bf16", "int8"]}.

    If it is interrupted, it stores what it has and hands that to `on_stop` before it raises.
    """
    options, lists, watcher = options or SweepOptions(), lists or {}, watcher or Watcher()
    if not load_benchmark(options.benchmark).token_latencies:
        raise InputError("This benchmark has no token latencies, which are what a sweep measures.")
    only_recorded = options.device == "endpoint" and options.engine not in SERVER_ENGINES
    if only_recorded and len(lists.get("dtype", ())) > 1:
        raise InputError("This server sets its own precision, so --dtype cannot be a list here.")
    configurations = combinations(options, lists, "dtype")
    searches = {label + ARRIVALS: each for label, each in configurations.items() if options.counts_machines}
    with common_folder(options, configurations | searches) as claim:
        watcher.inform(_plan(options, configurations))
        stages = _Stages(options, configurations, claim, watcher)
        try:
            return stages.measure()
        except (KeyboardInterrupt, SystemExit):
            if not (outcome := stages.stop()):
                watcher.inform("Stopped before anything was measured.")
            elif on_stop:
                on_stop(outcome)
            raise


def _plan(options: SweepOptions, configurations: Mapping[str, SweepOptions]) -> str:
    usual = USUAL_SIZING_POINTS if options.counts_machines else USUAL_POINTS
    points, count = len(options.concurrency) + len(options.rate) or usual, len(configurations)
    steps = {counted(count, "curve"): count * (LOAD_SECONDS + points * POINT_TIMES * options.durations[0])}
    is_ours = options.device.partition(":")[0] in ("auto", "cpu", "cuda")
    if wants_losses(configurations) and is_ours and not options.random_weights:
        dtypes = {(each.engine, each.dtype) for each in configurations.values()}
        steps = {"the precisions' losses": LOSS_SECONDS * (len(dtypes) + 1)} | steps
    longer = ", or longer with slow answers"
    if options.counts_machines:
        steps["random arrivals"] = TRIAL_SHARE * options.first_trial
        longer = (
            " if one machine is enough. More take longer, and slow ones can take hours. "
            "It says how long once the curves are measured"
        )
    elif options.limits_ms:
        steps["the proofs"] = count * options.proof_seconds / 5
    parts = ", ".join(f"{duration(rounded(seconds, 2))} for {step}" for step, seconds in steps.items())
    return (
        f"This should take about {duration(rounded(sum(steps.values()), 2))} ({parts}){longer}. "
        "Ctrl-C prints what it has so far."
    )


class _Stages:
    """The losses, a curve for each configuration, and random arrivals for those that may be the answer."""

    def __init__(
        self,
        options: SweepOptions,
        configurations: Mapping[str, SweepOptions],
        claim: Claim,
        watcher: Watcher,
    ) -> None:
        self._options, self._configurations, self._claim, self._watcher = (
            options,
            configurations,
            claim,
            watcher,
        )
        self._notes: list[str] = []
        self._finished: set[str] = set()
        self._measured = Sweep(
            answer=Sizing(text=""),
            limits_ms=options.limits_ms,
            target_qps=options.target_qps,
            price_per_hour=options.price_per_hour,
            min_agreement=options.min_agreement,
            out=str(claim.path),
        )

    def measure(self) -> Sweep:
        outcome = self._measured
        if wants_losses(self._configurations):
            try:
                outcome.losses += measure_losses(self._configurations, self._watcher)
            except InputError as error:
                if self._options.min_agreement:
                    raise InputError(f"--min-agreement needs `sut fidelity`. {error}") from error
                which = "some" if outcome.losses else "the"
                self._notes.append(f"What {which} precisions lose was not measured. {error}")
        allowed = {label: each for label, each in self._configurations.items() if outcome.allows(label)}
        self._run(measure_curve, allowed)
        for label, search in self._searches():
            self._run(partial(search_rate, search), {label + ARRIVALS: allowed[label]})
        return self._conclude(is_final=True)

    def _searches(self) -> Iterator[tuple[str, Search]]:
        """The likeliest first. Each of the others is tried only at rates that would beat the best so far."""
        outcome, options = self._measured, self._options
        if not (options.counts_machines and (target := options.target_qps)):
            return
        labels = (curve.configuration for curve in outcome.without_failures().curves)
        curves = {label: outcome.points_of(label) for label in labels}
        bests = [best for points in curves.values() if (best := best_point(points))]
        agreement = outcome.agreement
        bests.sort(key=lambda best: -best.tokens_per_second)
        bests.sort(key=lambda best: (likely_machines(best, target), -agreement(best.configuration)))
        for label in (best.configuration for best in bests):
            to_beat, wins_ties = math.inf, False
            if (leader := fewest_machines(outcome.without_failures())) and leader.machines:
                to_beat, wins_ties = leader.machines, agreement(label) > agreement(leader.configuration)
            if search := Search.after(curves[label], options, to_beat, wins_ties):
                yield label, search

    def _run(self, work: Work, parts: Mapping[str, SweepOptions]) -> None:
        for part, result, points in run_each(work, parts, self._claim, self._watcher, (POINTS_FILE, Point)):
            self._add(part, result, points)
            self._conclude()

    def _add(self, part: str, result: RunResult, points: list[Point]) -> None:
        outcome, label = self._measured, part.removesuffix(ARRIVALS)
        self._finished.add(part)
        if part == label:
            outcome.curves.append(Curve(label, result))
        labels = [curve.configuration for curve in outcome.curves]
        if part != label:
            place = labels.index(label)
            outcome.curves[place] = replace(outcome.curves[place], arrivals=result)
        outcome.points += [priced(replace(point, configuration=label), self._options) for point in points]
        outcome.points.sort(key=lambda point: (labels.index(point.configuration), point.order))

    def stop(self) -> Sweep | None:
        """Adds the points that the interrupted run had finished. None if there is nothing to show."""
        outcome, claim = self._measured, self._claim
        record = Folder(claim.path).record
        for part in (label + end for end in ("", ARRIVALS) for label in self._configurations):
            folder = claim.path / part_name(part)
            is_ours = record.command == claim.id and folder.name in record.parts
            if is_ours and part not in self._finished and (folder / RESULT_FILE).exists():
                self._add(part, RunResult.load(folder), list(read_json_lines(folder / POINTS_FILE, Point)))
        if not (outcome.points or outcome.losses):
            return None
        outcome.stopped = True
        return self._conclude()

    def _conclude(self, is_final: bool = False) -> Sweep:
        """Stores what has been measured, with its answer."""
        outcome, configurations = _by_precision(self._measured, self._configurations)
        outcome.answer = answer_of(outcome, configurations, self._notes)
        if is_final:
            outcome.answer = with_commands(outcome, configurations)
        self._claim.begin(self._watcher)  # if no run has done so
        outcome.save()
        write_sweep_page(outcome, self._claim.path / SWEEP_PAGE)
        return outcome


def _by_precision(
    sweep: Sweep, configurations: Mapping[str, SweepOptions]
) -> tuple[Sweep, Mapping[str, SweepOptions]]:
    """A lone curve takes the name of the precision that ran, which is known only once it has loaded."""
    dtype = sweep.curves[0].result.dtype if sweep.curves else None
    if list(configurations) != [UNNAMED] or dtype in (None, "unknown"):
        return sweep, configurations
    label = f"dtype {dtype}"
    return replace(
        sweep,
        losses=[replace(each, configuration=label) for each in sweep.losses],
        points=[replace(each, configuration=label) for each in sweep.points],
        curves=[replace(each, configuration=label) for each in sweep.curves],
    ), {label: configurations[UNNAMED]}
