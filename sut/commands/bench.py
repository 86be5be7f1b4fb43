"""The job of `sut bench` in the supervised process: batches of one shape, one after the other."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import cast

from sut.harness.session import Session
from sut.harness.supervisor.messages import Phase
from sut.options.generation import BenchOptions
from sut.records.generation import Iteration
from sut.records.result import ITERATIONS_FILE
from sut.records.storage import json_line

SPLIT = (
    "Some answers ended before others began, or came in one piece. "
    "Such an iteration has no prefill or per-token time."
)


def time_batches(session: Session) -> None:
    options, dataset, result = cast(BenchOptions, session.options), session.workload.dataset, session.result
    rows = itertools.cycle(range(len(dataset)))

    def iterate(counts: bool) -> Iteration:
        prompts = {row: dataset.prompt(row) for row in itertools.islice(rows, options.batch_size)}
        batch = list(session.dispatcher.answer(prompts))
        if short := [query for query in batch if len(query.output) < query.rules.max_new_tokens]:
            raise RuntimeError(
                f"an answer ended after {len(short[0].output)} tokens, so the shape is another"
            )
        # A token is reported only once it is on the host, so these times include the device's work.
        prefilled = max(query.first_token_at for query in batch)
        start, end = batch[0].issued_at, max(query.finished_at for query in batch)
        steps = max(len(query.output) for query in batch) - 1
        streamed = not any(query.in_one_piece for query in batch)
        together = not steps or (streamed and min(query.finished_at for query in batch) >= prefilled)
        if not together and SPLIT not in result.notes:
            session.reporter.notice(SPLIT)
        for query in batch if counts else ():
            result.add_sample(len(query.prompt), len(query.output))
        return Iteration(
            prefill_ms=1000 * (prefilled - start) if together else None,
            per_token_ms=1000 * (end - prefilled) / steps if steps and together else None,
            total_ms=1000 * (end - start),
        )

    session.claim_folder()
    session.reporter.enter(Phase.RUNNING, "Warming up at this shape", options.warmup * options.batch_size)
    for _ in range(options.warmup):
        iterate(counts=False)
    session.reporter.enter(Phase.RUNNING, "Timing", options.iterations * options.batch_size)
    iterations = []
    with Path(result.out, ITERATIONS_FILE).open("w", buffering=1) as lines:  # a failure loses no line
        for _ in range(options.iterations):
            iterations.append(iteration := iterate(counts=True))
            lines.write(json_line(iteration))
    session.conclude_trial(sum(each.total_ms for each in iterations) / 1000)
