"""The pages' charts. Each shows every run or curve that has the data for it, in a colour of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from operator import attrgetter

import numpy as np

from accuracy.stats import percentile
from sut.comparison.load import Requests, Run
from sut.records.endpoints import CurvePoint
from sut.records.sweep import Point, Sweep
from sut.records.tune import outcome_of
from sut.report.plot import Axis, Chart, Dot, Rule, Series
from sut.wording import figure, in_full

LATENCY_BINS = 60
TIME_BINS = 100
_TITLES = {"ttft": "Time to first token", "tpot": "Time per output token"}
# Throughput is drawn against these fields of a point. Each has its chart's title and its axis's.
_TRADE_OFFS = {
    "tokens_per_second_per_user": ("Throughput and speed per user", "tokens/s per user"),
    "ttft_p90_ms": ("Throughput and TTFT", "p90 TTFT in ms"),
}
_LOAD_KEY = (
    "The line joins the probes that ran to their end. Large dots are full runs. "
    "Hollow ones were abandoned early, so their latency understates that load's."
)


def latency_charts(runs: Sequence[Run]) -> list[Chart]:
    return [chart for name in _TITLES if (chart := _distribution(runs, name))]


def _distribution(runs: Sequence[Run], name: str) -> Chart | None:
    columns = {
        colour: column
        for colour, run in enumerate(runs)
        if run.requests and len(column := getattr(run.requests, f"{name}_ms"))
    }
    if not columns:
        return None
    limits = {colour: limit for colour in columns if (limit := runs[colour].limit_ms(name))}
    # The axis leaves out the fastest 1% of samples, which would stretch it. They count in its first bin.
    ends = [end for column in columns.values() for end in (percentile(column, 1), column.max())]
    x = Axis.spanning("ms", [*ends, *limits.values()])
    edges, series, captions = x.edges(LATENCY_BINS), [], []
    for colour, column in columns.items():
        counts, _ = np.histogram(column.clip(edges[0], edges[-1]), edges)
        series.append(Series.steps(colour, edges, 100 * counts / len(column)))
        if colour in limits:
            late = np.count_nonzero(column > limits[colour])
            verdict = f"{late:,} of {len(column):,} over the limit"
        else:
            verdict = "no limit applies"
        whose = f"{runs[colour].name}: " if len(runs) > 1 else ""
        captions.append(f"{whose}slowest {figure(column.max())} ms, {verdict}")
    rules = [Rule("x", limit, "limit", f"limit {figure(limit)}") for limit in sorted(set(limits.values()))]
    if len(runs) == 1 and (p99 := runs[0].result.latency_ms.get(f"{name}_p99")):
        rules.append(Rule("x", p99, "mark", f"p99 {figure(p99)}"))
    return Chart(_TITLES[name], x, _height("% of samples", series), series, rules, captions)


def _height(title: str, series: Sequence[Series]) -> Axis:
    """At least 1, so that a queue of a hundredth of a sample looks as empty as it is."""
    return Axis.from_zero(title, max(1, *(y for one in series for _, y in one.points)))


def mean_count(start: np.ndarray, end: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """For each bin, how many of the intervals are open, on average."""
    return np.diff([(np.clip(edge, start, end) - start).sum() for edge in edges]) / np.diff(edges)


def token_rate(requests: Requests, edges: np.ndarray) -> np.ndarray:
    """Tokens per second in each bin, with an answer's later tokens spread evenly over its time."""
    first, later = requests.first_token, requests.tokens - 1
    span = np.maximum(requests.finished - first, 1e-9)
    totals = [((edge >= first) + later * np.clip((edge - first) / span, 0, 1)).sum() for edge in edges[1:-1]]
    return np.diff([0, *totals, requests.tokens.sum()]) / np.diff(edges)


def _waiting(requests: Requests, edges: np.ndarray) -> np.ndarray:
    return mean_count(requests.issued, requests.taken, edges)


def _in_backend(requests: Requests, edges: np.ndarray) -> np.ndarray:
    return mean_count(requests.taken, requests.finished, edges)


def time_charts(runs: Sequence[Run]) -> list[Chart]:
    timed = {colour: run.requests for colour, run in enumerate(runs) if run.requests}
    if not timed:
        return []
    ends = {colour: max(float(requests.finished.max()), 1e-6) for colour, requests in timed.items()}
    x = Axis.from_zero("seconds", max(ends.values())).cut_at(max(ends.values()))

    def chart(title: str, unit: str, heights: Callable[[Requests, np.ndarray], np.ndarray]) -> Chart:
        series = []
        for colour, requests in timed.items():
            edges = np.linspace(0, ends[colour], TIME_BINS + 1)
            series.append(Series.steps(colour, edges, heights(requests, edges)))
        return Chart(title, x, _height(unit, series), series, wide=heights is token_rate)

    return [
        chart("Throughput", "output tokens/s", token_rate),
        chart("Waiting in the queue", "samples", _waiting),
        chart("In the backend", "samples", _in_backend),
    ]


def load_charts(runs: Sequence[Run]) -> list[Chart]:
    return [chart for name in _TITLES if (chart := _against_load(runs, name))]


def _against_load(runs: Sequence[Run], name: str) -> Chart | None:
    series, rules = [], []
    for colour, run in enumerate(runs):
        if not (tuning := run.tuning):
            continue
        dots, line = [], []
        for probe in sorted(tuning.probes, key=lambda probe: probe["target_qps"]):
            rate, p99 = probe["target_qps"], probe["ttft_p99_ms"] if name == "ttft" else probe["tpot_p99_ms"]
            if p99 is None:
                continue
            full = probe["confirmation"]
            text = f"{figure(rate)} QPS{', full run' if full else ''}: {figure(p99)} ms"
            dots.append(Dot(rate, p99, outcome_of(probe), text, large=full))
            # A queue grows with time, so only loads of a like length can be compared.
            if not (full or probe["abandoned"]):
                line.append((rate, p99))
        if dots:
            series.append(Series(colour, line, filled=False, dots=dots))
            if limit := getattr(tuning, f"{name}_ms"):
                rules.append(Rule("y", limit, "limit", f"limit {figure(limit)}"))
            if tuning.target_qps:
                rules.append(Rule("x", tuning.target_qps, "mark", f"{in_full(tuning.target_qps)} QPS"))
    if not series:
        return None
    x, y = (
        Axis.spanning(
            title,
            [getattr(dot, axis) for one in series for dot in one.dots]
            + [rule.value for rule in rules if rule.axis == axis],
            wide=8,  # the probes that matter lie close together, far from the first
        )
        for axis, title in (("x", "target QPS"), ("y", "p99 in ms"))
    )
    return Chart(_TITLES[name], x, y, series, list(dict.fromkeys(rules)), [_LOAD_KEY])


def _trade_off(title: str, x_title: str, series: list[Series], limit: float | None = None) -> list[Chart]:
    """Throughput against another figure. Empty without dots."""
    if not (dots := [dot for each in series for dot in each.dots]):
        return []
    rules = [Rule("x", limit, "limit", f"limit {in_full(limit)}")] if limit else []
    x = Axis.spanning(x_title, [*(dot.x for dot in dots), *(rule.value for rule in rules)])
    return [Chart(title, x, Axis.from_zero("tokens/s", 1.1 * max(dot.y for dot in dots)), series, rules)]


def _dot(point: Point | CurvePoint, x: float, x_title: str, load: str) -> Dot:
    speed = point.tokens_per_second
    text = f"{load}: {figure(speed)} tokens/s; {x_title}: {figure(x)}"
    return Dot(x, speed, "measured", text, label=f"{point.concurrency:,}")


def sweep_charts(sweep: Sweep) -> list[Chart]:
    charts = []
    for field, (title, x_title) in _TRADE_OFFS.items():
        charts += _trade_off(title, x_title, _sweep_series(sweep, field, x_title))
    for name, limit in sweep.limits_ms.items():
        title, x_title = f"Throughput and the {name.upper()} limit", f"p99 {name.upper()} in ms"
        charts += _trade_off(title, x_title, _sweep_series(sweep, f"{name}_p99_ms", x_title), limit)
    return charts


def _sweep_series(sweep: Sweep, field: str, x_title: str) -> list[Series]:
    series = []
    for colour, curve in enumerate(sweep.curves):
        points = [point for point in sweep.points_of(curve.configuration) if getattr(point, field)]
        dots = [
            replace(
                _dot(point, getattr(point, field), x_title, f"{curve.configuration}, {point.load}"),
                label=f"{figure(point.rate)}/s" if point.rate else f"{point.concurrency:,}",
                kind="missed" if point.missed else "measured",
                large=point == sweep.answer.point,
                span=tuple(end or 0 for end in point.intervals["tokens_per_second"]),
            )
            for point in points
        ]
        line = [(dot.x, dot.y) for dot, point in zip(dots, points, strict=True) if not point.rate]
        # A saturated backend's later dots fall on the answer's, which is therefore drawn last.
        series.append(Series(colour, line, filled=False, dots=sorted(dots, key=attrgetter("large"))))
    return series


def curve_charts(points: Sequence[CurvePoint]) -> list[Chart]:
    charts = []
    for field, (title, x_title) in _TRADE_OFFS.items():
        dots = [
            replace(
                _dot(point, getattr(point, field), x_title, f"Concurrency {point.concurrency:,}"),
                large=bool(point.scores),
            )
            for point in points
        ]
        # Steps, as MLCommons draws them: nothing is claimed between two points.
        corners = [(dots[0].x, dots[0].y)]
        for lower, higher in pairwise(dots):
            corners += [(higher.x, lower.y), (higher.x, higher.y)]
        charts += _trade_off(title, x_title, [Series(0, corners, filled=False, dots=dots)])
    return charts
