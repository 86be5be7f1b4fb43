"""The job of `sut sweep` in the supervised process: one configuration, at each concurrency in turn."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast

from qsl.wording import counted
from sut.commands.sweep.estimates import FEWEST_FOR_A_PROOF, TOLERANCE
from sut.commands.sweep.point import PointMeter, endless_prompts
from sut.harness.session import Session
from sut.harness.supervisor.messages import Phase
from sut.options.sweep import SweepOptions
from sut.records.result import POINTS_FILE
from sut.records.storage import json_line, write_whole
from sut.records.sweep import Point
from sut.wording import duration, figure

HIGHEST_CHOSEN = 4096
SMALL_GAIN = 0.15  # of doubling the users; not worth a point that takes long
AS_FAST = 0.98  # of the highest throughput. Among such points the fewest users wait least
MOST_UNDECIDED = 2  # points that may use up the time for a proof
HALVINGS = 3  # of the gap between the last concurrency within the limits and the next
WHOLE_ANSWERS = "The backend gives each answer in one piece, so its TTFT is the whole answer's time."


def measure_curve(session: Session) -> None:
    options, result, reporter = cast(SweepOptions, session.options), session.result, session.reporter
    session.claim_folder()
    prompts, points, start = endless_prompts(session), list[Point](), time.perf_counter()

    def hold(count: int, proving: bool) -> None:
        reporter.enter(Phase.RUNNING, f"{'Proving' if proving else 'Holding'} concurrency {count:,}")
        session.dispatcher.empty_cache()  # or each point would gain from those before it
        point = (meter := PointMeter(session, prompts, count, options, proving)).hold()
        points[:] = [*(each for each in points if each.concurrency != count), point]
        write_whole(Path(result.out, POINTS_FILE), "".join(map(json_line, points)))  # a failure loses none
        reporter.inform(
            f"Concurrency {count:,}: {figure(point.tokens_per_second)} tokens/s, with a median TTFT of "
            f"{figure(point.ttft_p50_ms)} ms, in {counted(point.requests, 'request')}."
        )
        for answer in meter.answers:
            result.add_sample(answer.input_tokens, answer.output_tokens)

    for count in options.concurrency or chosen_concurrencies(points, options):
        hold(count, proving=False)
    for count in concurrencies_to_prove(points, options.proof_seconds):
        reporter.inform(
            f"Measuring on at concurrency {count:,}, for up to {duration(options.proof_seconds)}."
        )
        hold(count, proving=True)
    if not all(point.tokens_per_second_per_user for point in points):
        reporter.notice(WHOLE_ANSWERS)
    session.conclude_trial(time.perf_counter() - start)
    result.tokens_per_second = result.samples_per_second = None  # a mean over all the loads says nothing
    room = result.backend.get("batch_size")
    if options.device == "endpoint" and room and max(point.concurrency for point in points) > room:
        reporter.notice(
            f"The servers got at most {room:,} requests at once, by their slots or by --batch-size. "
            "The others waited here, which counts in their TTFT."
        )


def chosen_concurrencies(points: list[Point], options: SweepOptions) -> Iterator[int]:
    """Doubles, and then closes in on the limits. The caller adds each one's point to `points`."""
    yield 1
    while _worth_doubling(points, options):
        yield 2 * points[-1].concurrency
    for _ in range(HALVINGS):
        ordered = sorted(points, key=lambda point: point.concurrency)
        last = max((place for place, point in enumerate(ordered) if not point.missed), default=None)
        if last is None or last == len(ordered) - 1:
            return
        within, beyond = ordered[last : last + 2]
        if beyond.concurrency == within.concurrency + 1 or gain(within, beyond) < TOLERANCE:
            return
        yield (within.concurrency + beyond.concurrency) // 2


def concurrencies_to_prove(points: list[Point], seconds: float) -> Iterator[int]:
    """The best point's, until one is proven. The caller replaces each one's point in `points`."""
    tried: set[int] = set()
    while best := best_point([each for each in points if each.proven or each.concurrency not in tried]):
        undecided = sum(each.concurrency in tried and not each.missed for each in points)
        needed = FEWEST_FOR_A_PROOF / best.requests_per_second if best.unproven else 0
        unobserved = "tpot" in best.unproven and best.tpot_p99_ms is None
        if best.proven or unobserved or max(needed, best.seconds) >= seconds or undecided == MOST_UNDECIDED:
            return
        tried.add(best.concurrency)
        yield best.concurrency


def best_point(points: Sequence[Point]) -> Point | None:
    within = [point for point in points if not point.missed]
    highest = max((point.tokens_per_second for point in within), default=0)
    fastest = [point for point in within if point.tokens_per_second >= AS_FAST * highest]
    return min(fastest, key=lambda point: (point.concurrency, -point.tokens_per_second), default=None)


def gain(lower: Point, higher: Point) -> float:
    return higher.tokens_per_second / lower.tokens_per_second - 1


def _worth_doubling(points: list[Point], options: SweepOptions) -> bool:
    if len(points) < 2:
        return True
    before, last = points[-2:]
    if last.concurrency >= HIGHEST_CHOSEN or (before.missed and last.missed):  # one miss may be a hiccup
        return False
    next_round = 2 * last.concurrency / last.requests_per_second
    return gain(before, last) >= (SMALL_GAIN if next_round > options.durations[1] / 2 else TOLERANCE)
