"""The job of `sut sweep` in the supervised process: one configuration, at each concurrency in turn."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import cast

from sut.generation.sweeping.estimates import TOLERANCE
from sut.generation.sweeping.users import Users, endless_prompts
from sut.harness.runs.session import Session
from sut.harness.supervision.messages import Phase
from sut.options.sweep import SweepOptions
from sut.records.result import POINTS_FILE
from sut.records.storage import json_line
from sut.records.sweep import Point
from sut.wording import figure

HIGHEST_CHOSEN = 4096
SMALL_GAIN = 0.15  # of doubling the users; not worth a point that takes long
HALVINGS = 3  # of the gap between the last concurrency within the limits and the next
WHOLE_ANSWERS = "The backend gives each answer in one piece, so its TTFT is the whole answer's time."


def measure_curve(session: Session) -> None:
    options, result, reporter = cast(SweepOptions, session.options), session.result, session.reporter
    session.claim_folder()
    prompts, points, start = endless_prompts(session), list[Point](), time.perf_counter()
    with Path(result.out, POINTS_FILE).open("w", buffering=1) as lines:  # a failure loses no line
        for count in options.concurrency or chosen_concurrencies(points, options):
            reporter.enter(Phase.RUNNING, f"Holding concurrency {count:,}")
            point = (users := Users(session, prompts, count, options.durations)).hold()
            missed = [name for name, limit in options.limits_ms.items() if point.p99_ms(name) > limit]
            points.append(point := replace(point, missed=missed))
            lines.write(json_line(point))
            reporter.inform(
                f"Concurrency {count:,}: {figure(point.tokens_per_second)} tokens/s, with p99 TTFT "
                f"{figure(point.ttft_p99_ms)} ms and TPOT {figure(point.tpot_p99_ms)} ms."
            )
            for answer in users.answers:
                result.add_sample(answer.input_tokens, answer.output_tokens)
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
