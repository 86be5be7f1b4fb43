"""A sweep's answer and table, for the terminal and for sweep.html, and that page's charts."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from pathlib import Path

from sut.records.folder import write_page
from sut.records.sweep import Point, Sweep
from sut.report.html import template
from sut.report.plot import Axis, Chart, Dot, Rule, Series
from sut.wording import figure, in_full

LEGEND = (
    "Tokens/s counts output tokens, with a 95% interval. Per user is 1,000 over the p90 TPOT. "
    "Latencies are in ms. One in brackets is of too few requests to stand for that percentile."
)


def sweep_verdict(sweep: Sweep) -> str:
    if sweep.answer.point or sweep.answer.candidate:
        return "ANSWER" if sweep.answer.point else "UNPROVEN"
    return "OVER THE LIMITS" if sweep.points else "FAILED"


def sweep_title(sweep: Sweep) -> str:
    result = sweep.curves[0].result
    model = f"{result.model or result.benchmark}{' with RANDOM WEIGHTS' * result.random_weights}"
    traffic = f"made-up traffic ({result.traffic})" if result.traffic else result.title
    return f"{model}, {traffic}, on {result.device}"


def _margin(point: Point) -> str:
    high = point.intervals["tokens_per_second"][1] or point.tokens_per_second
    return f"+-{high / point.tokens_per_second - 1:.1%}"


def _is_bounded(point: Point, percentile: str) -> bool:
    return point.intervals.get(f"{percentile}_ms", (None, None))[1] is not None


def _cell(point: Point, value: float | None, percentile: str) -> str:
    return "-" if value is None else figure(value) if _is_bounded(point, percentile) else f"({figure(value)})"


def answer_figures(sweep: Sweep) -> list[tuple[str, str, str]]:
    """Each figure's name, its value, and the words that follow it."""
    if not (best := sweep.answer.point):
        return []
    rate = f"{_margin(best)}, in {figure(best.requests_per_second)} requests/s"
    figures = [("Tokens/s", figure(best.tokens_per_second), rate)]
    if best.tokens_per_second_per_user and _is_bounded(best, "tpot_p90"):
        figures.append(("Per user", figure(best.tokens_per_second_per_user), "tokens/s"))
    for name in ("ttft", "tpot"):
        ranks = [rank for rank in (99, 90) if _is_bounded(best, f"{name}_p{rank}")] or [50]
        if all(values := [getattr(best, f"{name}_p{rank}_ms") for rank in ranks]):
            second = f", {figure(values[1])} at p90" if values[1:] else ""
            figures.append((name.upper(), figure(values[0]), f"ms at p{ranks[0]}{second}"))
    if best.cost_per_million_tokens and sweep.price_per_hour:
        basis = f"for a million output tokens, at {in_full(sweep.price_per_hour)} an hour"
        figures.append(("Cost", figure(best.cost_per_million_tokens), basis))
    if best.machines and sweep.target_qps:
        figures.append(
            ("Machines", f"{best.machines:,}", f"at full load, for {in_full(sweep.target_qps)} requests/s")
        )
    return figures


def answer_commands(sweep: Sweep) -> dict[str, str]:
    answer = sweep.answer
    commands = {"To confirm it": answer.tune_command, "Accuracy lost": "\n".join(answer.accuracy_commands)}
    return {purpose: lines for purpose, lines in commands.items() if lines}


def _cells(point: Point, sweep: Sweep) -> dict[str, str]:
    cells = {"": point.configuration} if len(sweep.curves) > 1 else {}
    cells |= {
        "Users": f"{point.concurrency:,}",
        "Tokens/s": f"{figure(point.tokens_per_second)} {_margin(point)}",
        "Per user": _cell(point, point.tokens_per_second_per_user, "tpot_p90"),
        "TTFT p90": _cell(point, point.ttft_p90_ms, "ttft_p90"),
        "TTFT p99": _cell(point, point.ttft_p99_ms, "ttft_p99"),
        "TPOT p90": _cell(point, point.tpot_p90_ms, "tpot_p90"),
        "TPOT p99": _cell(point, point.tpot_p99_ms, "tpot_p99"),
        "Requests": f"{point.requests:,}",
    }
    if point.cost_per_million_tokens:
        cells["Cost"] = figure(point.cost_per_million_tokens)
    if point.machines:
        cells["Machines"] = f"{point.machines:,}"
    remarks = ["best"] * (point == sweep.answer.point) + [f"over {name.upper()}" for name in point.missed]
    remarks += ["unproven"] * bool(point.unproven and not point.missed)
    return cells | {"Remarks": ", ".join(remarks + ["not steady"] * (not point.steady))}


def sweep_table(sweep: Sweep) -> list[list[str]]:
    """The header, and a row for each point. Empty if there are none."""
    rows = [_cells(point, sweep) for point in sweep.points]
    return [list(rows[0]), *(list(row.values()) for row in rows)] if rows else []


def _chart(
    sweep: Sweep, title: str, x_title: str, place: Callable[[Point], float | None], limit: float | None = None
) -> Chart | None:
    """Throughput against another figure."""
    series = []
    for colour, curve in enumerate(sweep.curves):
        dots = [
            Dot(
                x,
                point.tokens_per_second,
                "missed" if point.missed else "measured",
                f"{curve.configuration}, concurrency {point.concurrency:,}: "
                f"{figure(point.tokens_per_second)} tokens/s; {x_title}: {figure(x)}",
                large=point == sweep.answer.point,
                label=f"{point.concurrency:,}",
                span=tuple(end or 0 for end in point.intervals["tokens_per_second"]),
            )
            for point in sweep.points
            if point.configuration == curve.configuration and (x := place(point))
        ]
        line = [(dot.x, dot.y) for dot in dots]
        # A saturated backend's later dots fall on the answer's, which is therefore drawn last.
        series.append(Series(colour, line, filled=False, dots=sorted(dots, key=attrgetter("large"))))
    if not (dots := [dot for each in series for dot in each.dots]):
        return None
    rules = [Rule("x", limit, "limit", f"limit {in_full(limit)}")] if limit else []
    x_axis = Axis.spanning(x_title, [*(dot.x for dot in dots), *(rule.value for rule in rules)])
    return Chart(title, x_axis, Axis.from_zero("tokens/s", 1.1 * max(dot.y for dot in dots)), series, rules)


def _charts(sweep: Sweep) -> list[Chart]:
    per_user, ttft = attrgetter("tokens_per_second_per_user"), attrgetter("ttft_p90_ms")
    charts = [
        _chart(sweep, "Throughput and speed per user", "tokens/s per user", per_user),
        _chart(sweep, "Throughput and TTFT", "p90 TTFT in ms", ttft),
    ]
    for name, limit in sweep.limits_ms.items():
        title, axis = f"Throughput and the {name.upper()} limit", f"p99 {name.upper()} in ms"
        charts.append(_chart(sweep, title, axis, attrgetter(f"{name}_p99_ms"), limit))
    return [chart for chart in charts if chart]


def write_sweep_page(sweep: Sweep, out: Path) -> None:
    page = template("sweep.html").render(
        sweep=sweep,
        title=sweep_title(sweep),
        verdict=sweep_verdict(sweep),
        figures=answer_figures(sweep),
        commands=answer_commands(sweep),
        charts=_charts(sweep),
        table=sweep_table(sweep),
        legend=LEGEND,
    )
    write_page(out, page)
