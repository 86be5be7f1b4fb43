"""`sut bench`, and its job in the supervised process: batches of one shape, one after the other."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from sut.commands.configurations import combinations, common_folder, run_each
from sut.harness.loads.batches import answer_batch
from sut.harness.session import Session
from sut.harness.supervisor.messages import Phase
from sut.options.generation import BenchOptions
from sut.progress import Watcher
from sut.records.claim import Claim
from sut.records.generation import BENCH_PAGE, Bench, Iteration, Spread, Timing
from sut.records.result import ITERATIONS_FILE
from sut.records.storage import json_line
from sut.report.html import write_bench_page

SPLIT = (
    "Some answers ended before others began, or came in one piece. "
    "Such an iteration has no prefill or per-token time."
)


def bench(
    options: BenchOptions, sweep: Mapping[str, Sequence[Any]] | None = None, watcher: Watcher | None = None
) -> Bench:
    """Times every combination of the values in `sweep`, such as {"batch_size": [1, 4]}, in turn."""
    points = _points(options, sweep or {})
    with common_folder(options, points) as claim:
        return _time_points(points, claim, watcher or Watcher())


def _time_points(points: Mapping[str, BenchOptions], claim: Claim, watcher: Watcher) -> Bench:
    outcome, lines = Bench(out=str(claim.path)), (ITERATIONS_FILE, Iteration)
    plain_ms: dict[str, float] = {}  # the time per token at block size 1, keyed by all the other options
    for label, result, iterations in run_each(time_batches, points, claim, watcher, lines):
        point = points[label]
        prefill = Spread.of([each.prefill_ms for each in iterations])
        per_token, speed_up = Spread.of([each.per_token_ms for each in iterations]), None
        if point.draft and per_token:
            others = repr(replace(point, block_size=None, out=None))
            if point.block_size == 1:
                plain_ms[others] = per_token.mean
            if others in plain_ms:
                speed_up = plain_ms[others] / per_token.mean
        outcome.timings.append(Timing(label, prefill, per_token, result, speed_up))
        outcome.save()
        write_bench_page(outcome, claim.path / BENCH_PAGE)
    return outcome


def _points(options: BenchOptions, sweep: Mapping[str, Sequence[Any]]) -> dict[str, BenchOptions]:
    """Each point's options, by its label. With a draft, block size 1 comes first, as the baseline."""
    if options.draft:
        sizes = dict.fromkeys([1, *sweep.get("block_size", [options.block_size])])
        sweep = {**sweep, "block_size": list(sizes)}
    return combinations(options, sweep, "batch_size")


def time_batches(session: Session) -> None:
    options, dataset, result = cast(BenchOptions, session.options), session.workload.dataset, session.result
    rows = itertools.cycle(range(len(dataset)))

    def iterate(counts: bool) -> Iteration:
        prompts = {row: dataset.prompt(row) for row in itertools.islice(rows, options.batch_size)}
        batch = list(answer_batch(session.dispatcher, prompts, is_warm_up=not counts))
        if short := [query for query in batch if not query.rules.ends(query.output)]:
            raise RuntimeError(
                f"an answer ended after {len(short[0].output)} tokens, so the shape is another"
            )
        # A token is reported only once it is on the host, so these times include the device's work.
        last = max(batch, key=lambda query: query.first_token_at)  # only its steps all follow the prefill
        prefilled, steps = last.first_token_at, len(last.output) - 1
        start, end = batch[0].issued_at, max(query.finished_at for query in batch)
        streamed = not any(query.in_one_piece for query in batch)
        together = not steps or (streamed and min(query.finished_at for query in batch) >= prefilled)
        if not together and SPLIT not in result.notes:
            session.reporter.notice(SPLIT)
        for query in batch if counts else ():
            result.add_sample(len(query.prompt), len(query.output))
        return Iteration(
            prefill_ms=1000 * (prefilled - start) if together else None,
            per_token_ms=1000 * last.latencies()["tpot"] if steps and together else None,
            total_ms=1000 * (end - start),
        )

    session.claim_folder()
    session.reporter.enter(Phase.RUNNING, "Warming up at this shape", options.warmup * options.batch_size)
    for _ in range(options.warmup):
        iterate(counts=False)
    session.dispatcher.end_warm_up()
    session.reporter.enter(Phase.RUNNING, "Timing", options.iterations * options.batch_size)
    iterations = []
    with Path(result.out, ITERATIONS_FILE).open("w", buffering=1) as lines:  # a failure loses no line
        for _ in range(options.iterations):
            iterations.append(iteration := iterate(counts=True))
            lines.write(json_line(iteration))
    session.conclude_trial(sum(each.total_ms for each in iterations) / 1000)
