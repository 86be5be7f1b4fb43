"""A sweep of `sut bench` in the terminal."""

from sut.pages.bench import LEGEND, bench_failures, bench_table, bench_title
from sut.records.generation import Bench


def bench_summary(bench: Bench) -> str:
    table = bench_table(bench)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    return "\n".join([bench_title(bench), *lines, LEGEND, *bench_failures(bench), f"Files: {bench.out}"])
