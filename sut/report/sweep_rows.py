"""The rows of a sweep's tables, which both the terminal and its page show."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sut.report.rows import Grid, Headline, grid_of, model_text
from sut.wording import figure, in_full

if TYPE_CHECKING:
    from sut.records.sweep import Curve, Gain, Loss, Point, Sweep

LEGEND = (
    "Tokens/s counts output tokens, with a 95% interval. Per user is 1,000 over the p90 TPOT. "
    "Latencies are in ms. One in brackets is of too few requests to stand for that percentile."
)


def verdict(sweep: Sweep) -> str:
    if sweep.stopped:
        return "STOPPED"
    if sweep.answer.point or sweep.answer.candidate:
        return "ANSWER" if sweep.answer.point else "UNPROVEN"
    return "FAILED" if sweep.curves and not sweep.without_failures().points else "OVER THE LIMITS"


def title(sweep: Sweep) -> str:
    if not sweep.curves:
        return ""
    result = sweep.curves[0].result
    traffic = f"synthetic traffic ({result.traffic})" if result.traffic else result.title
    return f"{model_text(result)}, {traffic}, on {result.device}"


def _margin(point: Point) -> str:
    high = point.intervals["tokens_per_second"][1] or point.tokens_per_second
    return f"+-{high / point.tokens_per_second - 1:.1%}"


def _is_bounded(point: Point, percentile: str) -> bool:
    return point.intervals.get(f"{percentile}_ms", (None, None))[1] is not None


def _cell(point: Point, value: float | None, percentile: str) -> str:
    return "-" if value is None else figure(value) if _is_bounded(point, percentile) else f"({figure(value)})"


def _interval(loss: Loss) -> str:
    low, high = loss.agreement_interval
    return "" if low is None or high is None else f" ({low:.1%} to {high:.1%})"


def headlines(sweep: Sweep) -> list[Headline]:
    if not (best := sweep.answer.point):
        return []
    figures = []
    if best.machines and sweep.target_qps:
        basis = f"at full load, for {sweep.service(best)}"
        proof = f"for {sweep.service(best)}, since one holds {best.load} at random"
        least = f"{sweep.answer.least_machines:,} to " if sweep.answer.least_machines else ""
        figures.append(Headline("Machines", f"{least}{best.machines:,}", proof if best.rate else basis))
    if best.cost_per_million_tokens and (price := sweep.price_per_hour):
        hourly = f"{in_full(price * best.machines)} an hour in all" if best.machines else None
        basis = f"for a million output tokens, at {hourly or f'{in_full(price)} an hour'}"
        figures.append(Headline("Cost", figure(best.cost_per_million_tokens), basis))
    if loss := sweep.loss(best.configuration):
        figures.append(
            Headline("Agreement", f"{loss.agreement:.1%}", f"with {loss.against}{_interval(loss)}")
        )
    rate = f"{_margin(best)}, in {figure(best.requests_per_second)} requests/s"
    figures.append(Headline("Tokens/s", figure(best.tokens_per_second), rate))
    if best.tokens_per_second_per_user and _is_bounded(best, "tpot_p90"):
        figures.append(Headline("Per user", figure(best.tokens_per_second_per_user), "tokens/s"))
    for name in ("ttft", "tpot"):
        ranks = [rank for rank in (99, 90) if _is_bounded(best, f"{name}_p{rank}")] or [50]
        if all(values := [getattr(best, f"{name}_p{rank}_ms") for rank in ranks]):
            second = f", {figure(values[1])} at p90" if values[1:] else ""
            figures.append(Headline(name.upper(), figure(values[0]), f"ms at p{ranks[0]}{second}"))
    return figures


def commands(sweep: Sweep) -> dict[str, str]:
    answer = sweep.answer
    found = {"Under LoadGen": answer.tune_command, "To score it": "\n".join(answer.accuracy_commands)}
    return {purpose: lines for purpose, lines in found.items() if lines}


def comparisons(sweep: Sweep) -> dict[str, Grid]:
    """The tables that set configurations side by side, by their titles."""
    grids = {}
    if len(sweep.curves) > 1 and sweep.limits_ms and any(point.rate for point in sweep.points):
        grids["Machines"] = grid_of(
            [_machine_cells(curve, sweep) for curve in sweep.curves if sweep.target_qps]
        )
    for loss in sweep.losses[:1]:
        name = f"What each precision loses against {loss.against}, on {loss.rows} rows of {_name(loss)}"
        grids[name] = grid_of([_loss_cells(loss, sweep) for loss in sweep.losses])
    grids["What each setting buys"] = grid_of(list(map(_gain_cells, sweep.answer.gains)))
    return {name: grid for name, grid in grids.items() if grid[1:]}


def _name(loss: Loss) -> str:
    return loss.dataset.rpartition("/")[2]


def _machine_cells(curve: Curve, sweep: Sweep) -> dict[str, str]:
    points = sweep.points_of(curve.configuration)
    counts = [point.machines for point in points if point.machines]
    is_beaten = bool(sweep.answer.point) and not sweep.stopped
    if curve.failure:
        proven = "none, since it failed"
    elif counts:
        proven = f"{min(counts):,}"
    elif curve.arrivals and is_beaten and any(point.rate and not point.missed for point in points):
        proven = "none, since it was too close to call"
    elif curve.arrivals:
        proven = "none" + " that would beat the answer" * is_beaten
    else:
        proven = "not tried" + ", since it could not beat the answer" * is_beaten
    return {"": curve.configuration, "Proven": proven}


def _loss_cells(loss: Loss, sweep: Sweep) -> dict[str, str]:
    cells = {
        "": loss.configuration,
        "Agreement": f"{loss.agreement:.1%}{_interval(loss)}",
        "KL divergence": figure(loss.kl, 2),
        "Perplexity ratio": f"{loss.perplexity_ratio:.3f}",
    }
    return cells if sweep.allows(loss.configuration) else cells | {"Remarks": "ruled out"}


def _gain_cells(gain: Gain) -> dict[str, str]:
    ratio, base = gain.tokens_per_second_ratio, gain.against.split(", ")
    cells = {
        "": gain.configuration,
        "Against": ", ".join(each for each in base if each not in gain.configuration.split(", ")),
        "At": gain.load,
        "Tokens/s": f"{ratio:.2f}x" if ratio else "no clear change",
    }
    for name, (old, new) in (("TTFT", gain.ttft_p50_ms), ("TPOT", gain.tpot_p50_ms)):
        cells[f"Median {name}, ms"] = f"{figure(old)} to {figure(new)}" if old and new else "-"
    return cells


def _point_cells(point: Point, sweep: Sweep) -> dict[str, str]:
    cells = {"": point.configuration} if len(sweep.curves) > 1 else {}
    cells |= {
        "Load": f"{figure(point.rate)}/s" if point.rate else f"{point.concurrency:,} at once",
        "Tokens/s": f"{figure(point.tokens_per_second)} {_margin(point)}",
        "Per user": _cell(point, point.tokens_per_second_per_user, "tpot_p90"),
        "TTFT p90": _cell(point, point.ttft_p90_ms, "ttft_p90"),
        "TTFT p99": _cell(point, point.ttft_p99_ms, "ttft_p99"),
        "TPOT p90": _cell(point, point.tpot_p90_ms, "tpot_p90"),
        "TPOT p99": _cell(point, point.tpot_p99_ms, "tpot_p99"),
        "Requests": f"{point.requests:,}",
    }
    if any(each.cached_share for each in sweep.points):
        cells["Cached"] = f"{point.cached_share:.0%}" if point.cached_share is not None else "-"
    if point.cost_per_million_tokens:
        cells["Cost/M tokens"] = figure(point.cost_per_million_tokens)
    if any(each.machines for each in sweep.points):
        cells["Machines"] = f"{point.machines:,}" if point.machines else "-"
    return cells | {"Remarks": ", ".join(["best"] * (point == sweep.answer.point) + point.doubts)}


def points_grid(sweep: Sweep) -> Grid:
    return grid_of([_point_cells(point, sweep) for point in sweep.points])
