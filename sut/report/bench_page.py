"""A sweep of `sut bench` as one table, for the terminal and for bench.html."""

from __future__ import annotations

from dataclasses import astuple
from pathlib import Path

from sut.options.lengths import Lengths
from sut.records.folder import write_page
from sut.records.generation import Bench, Spread, Timing
from sut.report.html import template
from sut.wording import figure

LEGEND = (
    "Times are the mean / median / standard deviation / 99th percentile over the iterations. "
    "Of fewer than 100, the last is the slowest."
)


def _spread(spread: Spread | None) -> str:
    return " / ".join(map(figure, astuple(spread))) if spread else "-"


def _cells(timing: Timing) -> dict[str, str]:
    result = timing.result
    cells = {
        "": timing.label,
        "Ran as": f"{result.engine}, {result.dtype}",
        "Tokens/s": figure(result.tokens_per_second) if result.tokens_per_second else "FAILED",
        "Prefill, ms": _spread(timing.prefill_ms),
        "Per token, ms": _spread(timing.per_token_ms),
    }
    sizes = {
        "Peak memory": result.peak_memory_bytes,
        "On the device": result.backend.get("device_peak_bytes"),
    }
    cells |= {name: f"{size / 1e9:.2f} GB" for name, size in sizes.items() if size}
    if accepted := result.backend.get("acceptance_length"):
        cells["Tokens a step"] = figure(accepted)
    if timing.speed_up:
        cells["Speed-up"] = f"{timing.speed_up:.2f}x"
    return cells


def bench_table(bench: Bench) -> list[list[str]]:
    rows = [_cells(timing) for timing in bench.timings]
    header = list(dict.fromkeys(name for row in rows for name in row))
    return [header, *([row.get(name, "-") for name in header] for row in rows)]


def bench_title(bench: Bench) -> str:
    result = bench.timings[0].result
    options = result.options
    answers = options.get("output_tokens") or options["max_new_tokens"]
    shape = f"{Lengths.parse(options['input_tokens'])} tokens in, {Lengths.parse(answers)} out"
    return f"{result.model}{' with RANDOM WEIGHTS' * result.random_weights}, {shape}, on {result.device}"


def bench_failures(bench: Bench) -> list[str]:
    return [f"{timing.label}: {reason}" for timing in bench.timings for reason in timing.result.reasons]


def write_bench_page(bench: Bench, out: Path) -> None:
    timings = bench.timings
    charts = {
        "Output tokens/s": {each.label: each.result.tokens_per_second for each in timings},
        "Prefill, median ms": {each.label: each.prefill_ms and each.prefill_ms.median for each in timings},
        "Per token, median ms": {
            each.label: each.per_token_ms and each.per_token_ms.median for each in timings
        },
    }
    notes = [LEGEND, *bench_failures(bench)]
    write_page(
        out,
        template("bench.html").render(
            title=bench_title(bench), table=bench_table(bench), charts=charts, notes=notes
        ),
    )
