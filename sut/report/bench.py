"""A sweep of `sut bench` in the terminal."""

from sut.pages.bench import LEGEND, bench_failures, bench_table, bench_title
from sut.records.generation import Bench
from sut.report.layout import columns


def bench_summary(bench: Bench) -> str:
    lines = columns(bench_table(bench))
    return "\n".join([bench_title(bench), *lines, LEGEND, *bench_failures(bench), f"Files: {bench.out}"])
