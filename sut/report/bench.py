"""A sweep of `sut bench` in the terminal."""

from sut.pages.bench import LEGEND, bench_failures, bench_table, bench_title
from sut.processes.streams import inert
from sut.records.generation import Bench
from sut.report.layout import columns


def bench_summary(bench: Bench) -> str:
    lines = [bench_title(bench), *columns(bench_table(bench)), LEGEND, *bench_failures(bench)]
    return inert("\n".join([*lines, f"Files: {bench.out}"]))
