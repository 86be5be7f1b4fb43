from __future__ import annotations

from typer import Exit

import sut
from sut.cli import flags
from sut.cli.comma_lists import as_comma_list, take_lists
from sut.report import rows
from sut.report.progress import ProgressDisplay
from sut.report.terminal import columns
from sut.system.streams import inert

_FLAGS = flags.offered(sut.BenchOptions, without=("dataset", "trust_pickle"))


@flags.with_flags(list(map(as_comma_list, _FLAGS)))
def bench(given: flags.Given, json: flags.Json = False) -> None:
    """Time prefill and decode at a fixed shape, without LoadGen."""
    lists = take_lists(given, _FLAGS)
    options = sut.BenchOptions(**given)
    with ProgressDisplay() as display:
        outcome = sut.bench(options, lists, display)
    print(outcome.to_json() if json else bench_summary(outcome))
    raise Exit(outcome.exit_code)


def bench_summary(bench: sut.Bench) -> str:
    lines = [rows.bench_title(bench), *columns(rows.bench_grid(bench)), *rows.bench_notes(bench)]
    return inert("\n".join([*lines, f"Files: {bench.out}"]))
