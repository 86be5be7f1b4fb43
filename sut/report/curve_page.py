"""The page of an MLPerf Endpoints curve."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise

from sut.records.endpoints import CurvePoint
from sut.report.html import template
from sut.report.plot import Axis, Chart, Dot, Series
from sut.wording import figure


def _chart(
    points: Sequence[CurvePoint], title: str, x_title: str, place: Callable[[CurvePoint], float]
) -> Chart:
    dots = [
        Dot(
            place(point),
            point.tokens_per_second,
            "measured",
            f"Concurrency {point.concurrency:,}: {figure(point.tokens_per_second)} tokens/s; "
            f"{x_title}: {figure(place(point))}",
            large=bool(point.scores),
            label=f"{point.concurrency:,}",
        )
        for point in points
    ]
    # Steps, as MLCommons draws them: nothing is claimed between two points.
    corners = [(dots[0].x, dots[0].y)]
    for lower, higher in pairwise(dots):
        corners += [(higher.x, lower.y), (higher.x, higher.y)]
    y_axis = Axis.from_zero("tokens/s", 1.1 * max(dot.y for dot in dots))
    x_axis = Axis.spanning(x_title, [dot.x for dot in dots])
    return Chart(title, x_axis, y_axis, [Series(0, corners, filled=False, dots=dots)])


def curve_page(title: str, points: Sequence[CurvePoint], rehearsal: bool, shortfalls: Sequence[str]) -> str:
    charts = [
        _chart(
            points,
            "Throughput and speed per user",
            "tokens/s per user",
            lambda each: each.tokens_per_second_per_user,
        ),
        _chart(points, "Throughput and TTFT", "p90 TTFT in ms", lambda each: each.ttft_p90_ms),
    ]
    return template("curve.html").render(
        title=title, points=points, rehearsal=rehearsal, shortfalls=shortfalls, charts=charts
    )
