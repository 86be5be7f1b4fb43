"""Which point is the best."""

from __future__ import annotations

from collections.abc import Sequence

from sut.records.sweep import Point, Sweep

SMALL_GAIN = 0.15  # of doubling the users; not worth a point that takes long
AS_FAST = 0.98  # of the highest throughput. Among such points the fewest users wait least


def best_point(points: Sequence[Point]) -> Point | None:
    within = [point for point in points if not point.missed]
    highest = max((point.tokens_per_second for point in within), default=0)
    fastest = [point for point in within if point.tokens_per_second >= AS_FAST * highest]
    return min(fastest, key=lambda point: (point.concurrency, -point.tokens_per_second), default=None)


def fewest_machines(sweep: Sweep) -> Point | None:
    """Of those that need as many, the one that loses least."""
    return min(
        (point for point in sweep.points if point.machines),
        key=lambda point: (point.machines, -sweep.agreement(point.configuration), -point.tokens_per_second),
        default=None,
    )


def gain(lower: Point, higher: Point) -> float:
    return higher.tokens_per_second / lower.tokens_per_second - 1
