from __future__ import annotations

from typing import Annotated

from typer import Exit, Option

import sut
from sut.cli import flags
from sut.cli.comma_lists import as_comma_list, listed_values, take_lists
from sut.options import Flag
from sut.report import rows
from sut.report.progress import ProgressDisplay
from sut.report.terminal import columns, headline_row, table
from sut.system.streams import inert

_FLAGS = flags.offered(sut.SweepOptions, without=("samples",))
Concurrency = Annotated[
    str | None,
    Option(
        metavar="N,...",
        help="The requests in flight at each point. Default: 1, 2, 4 and so on, while that gains.",
        rich_help_panel="Sizing",
    ),
]


@flags.with_flags(list(map(as_comma_list, _FLAGS)))
def sweep(
    given: flags.Given, concurrency: Concurrency = None, json: flags.Json = False, csv: flags.Csv = False
) -> None:
    """Measure throughput against latency, and name the best configuration within your limits."""
    flags.require_one_format(json, csv)
    lists = take_lists(given, _FLAGS)
    users = () if concurrency is None else listed_values(Flag("", name="concurrency", type=int), concurrency)
    options = sut.SweepOptions(**given, concurrency=users)
    with ProgressDisplay() as display:
        outcome = sut.sweep(options, lists, display)
    if csv:
        print(outcome.to_csv(), end="")
    else:
        print(outcome.to_json() if json else sweep_summary(outcome))
    raise Exit(outcome.exit_code)


def sweep_summary(sweep: sut.Sweep) -> str:
    from sut.records.sweep import SWEEP_PAGE  # here, since it loads NumPy

    answer = [*map(headline_row, rows.answer_headlines(sweep)), *rows.answer_commands(sweep).items()]
    answer += [("Note", note) for note in sweep.answer.notes]
    lines = [table(f"{rows.sweep_verdict(sweep)}: {sweep.answer.text}", answer), "", rows.sweep_title(sweep)]
    if sweep.points:
        lines += [*columns(rows.sweep_grid(sweep)), rows.SWEEP_LEGEND]
    return inert("\n".join([*lines, f"Files: {sweep.out}, with the charts in {SWEEP_PAGE}"]))
