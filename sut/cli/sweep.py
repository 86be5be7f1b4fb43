from __future__ import annotations

from dataclasses import replace
from typing import Annotated

from typer import Exit, Option

import sut
from sut.cli import flags
from sut.cli.comma_lists import as_comma_list, listed_values, take_lists
from sut.options import Flag
from sut.report import sweep_rows as rows
from sut.report.progress import ProgressDisplay
from sut.report.terminal import columns, headline_row, table
from sut.system.streams import inert

_MORE_LISTS = {"prefix_cache": "Alone, it is on.", "draft": "none is without one."}
_FLAGS = [
    replace(flag, sweeps=True, help=f"{flag.help} {_MORE_LISTS[flag.name]}")
    if flag.name in _MORE_LISTS
    else flag
    for flag in flags.offered(sut.SweepOptions, without=("samples",))
]
Concurrency = Annotated[
    str | None,
    Option(
        metavar="N,...",
        help="The requests in flight at each point. Default: 1, 2, 4 and so on, while that gains.",
        rich_help_panel="Sizing",
    ),
]
Rate = Annotated[
    str | None,
    Option(
        metavar="QPS,...", help="Points at random arrivals, in requests a second.", rich_help_panel="Sizing"
    ),
]


@flags.with_flags(list(map(as_comma_list, _FLAGS)))
def sweep(
    given: flags.Given,
    concurrency: Concurrency = None,
    rate: Rate = None,
    json: flags.Json = False,
    csv: flags.Csv = False,
) -> None:
    """Find the best configuration within your limits, and the machines that your service needs."""
    flags.require_one_format(json, csv)
    lists = take_lists(given, _FLAGS)
    for name, kind, listed in (("concurrency", int, concurrency), ("rate", float, rate)):
        given[name] = () if listed is None else listed_values(Flag("", name=name, type=kind), listed)
    options, outcomes = sut.SweepOptions(**given), list[sut.Sweep]()
    try:
        with ProgressDisplay() as display:
            outcomes.append(sut.sweep(options, lists, display, on_stop=outcomes.append))
    finally:
        for outcome in outcomes:
            if csv:
                print(outcome.to_csv(), end="")
            else:
                print(outcome.to_json() if json else sweep_summary(outcome))
    raise Exit(outcomes[0].exit_code)


def sweep_summary(sweep: sut.Sweep) -> str:
    from sut.records.sweep import SWEEP_PAGE  # here, since it loads NumPy

    answer = [*map(headline_row, rows.headlines(sweep)), *rows.commands(sweep).items()]
    answer += [("Note", note) for note in sweep.answer.notes]
    lines = [table(f"{rows.verdict(sweep)}: {sweep.answer.text}", answer)]
    for title, grid in rows.comparisons(sweep).items():
        lines += ["", title, *columns(grid)]
    lines += ["", rows.title(sweep)]
    if sweep.points:
        lines += [*columns(rows.points_grid(sweep)), rows.LEGEND]
    return inert("\n".join([*lines, f"Files: {sweep.out}, with the charts in {SWEEP_PAGE}"]))
