"""A sweep of `sut bench` in the terminal."""

from sut.records.generation import Bench
from sut.report.bench_page import LEGEND, bench_failures, bench_table, bench_title
from sut.report.layout import columns
from sut.system.streams import inert


def bench_summary(bench: Bench) -> str:
    lines = [bench_title(bench), *columns(bench_table(bench)), LEGEND, *bench_failures(bench)]
    return inert("\n".join([*lines, f"Files: {bench.out}"]))
