"""A short Server load on LoadGen's own schedule. Unlike a LoadGen test, it can be given up at once."""

from __future__ import annotations

import time

import numpy as np

from accuracy.stats import percentile
from sut.harness.loads.batches import answer_batch
from sut.harness.loads.open_loop import Tally, send_on_schedule
from sut.harness.loads.warm_up import shuffled_rows
from sut.harness.session import Session
from sut.harness.supervisor.messages import Phase
from sut.loadgen.settings.counts import arrivals
from sut.loadgen.settings.early_stopping import most_late
from sut.loadgen.settings.effective import FEWEST_VALID
from sut.records.tune import Probe
from sut.wording import in_full

SHARE = 0.1  # a probe lasts at least this share of the real run's duration
LIMITS = 30  # a probe lasts at least this many latency limits, so that a rate 3% over capacity fails it


def probe(session: Session, rate: float) -> Probe:
    """Passes if no larger share of its queries is late than the real run at this rate would allow."""
    settings = session.settings
    settings.rate = rate
    full = session.inputs.schedule.samples
    duration = max(SHARE * settings.test.min_duration_ms / 1000, LIMITS * max(settings.limits.values()))
    count = min(full, max(FEWEST_VALID["Server"], round(rate * duration)))
    allowed = max(most_late(full, settings.percentile), 0) * count // full
    times = (arrivals(settings.test.schedule_rng_seed, rate, count) / 1e9).tolist()
    rows, dispatcher = shuffled_rows(session.workload), session.dispatcher
    session.reporter.enter(Phase.RUNNING, f"Probing {in_full(rate)} queries/s", count)
    tally, start = Tally(settings.limits), time.perf_counter()

    def send(at: float) -> None:
        dispatcher.submit([query := dispatcher.query(next(rows), at)])
        tally.add(query)

    send_on_schedule(dispatcher, times, send, lambda: max(tally.late().values()) > allowed)
    seconds, late, sent = time.perf_counter() - start, tally.late(), tally.sent
    worst = max(late, key=late.__getitem__)
    passed = sent == count and late[worst] <= allowed
    p99_ms = {name: 1000 * percentile(values, 99) for name, values in tally.latencies.items()}
    return Probe(
        target_qps=rate,
        samples=sent,
        seconds=round(seconds, 3),
        tokens_per_second=tally.tokens / seconds if sent == count else None,
        missed=None if passed else worst,
        abandoned=sent < count,
        confirmation=False,
        passed=passed,
        ttft_p99_ms=p99_ms.get("ttft"),
        tpot_p99_ms=p99_ms.get("tpot"),
        latency_p99_ms=p99_ms.get("latency"),
    )


def alone(session: Session) -> dict[str, float]:
    """The latencies, on an idle system, of the prompt whose length is at the limits' percentile."""
    session.reporter.enter(Phase.RUNNING, "Timing one query alone")
    lengths = session.workload.dataset.lengths
    row = int(np.argsort(lengths)[int(session.settings.percentile * (len(lengths) - 1))])
    prompts = {row: session.workload.dataset.prompt(row)}
    tries = [next(answer_batch(session.dispatcher, prompts)).latencies() for _ in range(2)]
    return {name: min(each[name] for each in tries) for name in tries[0]}
