"""What `sut sweep` prints at its end."""

from sut.records.sweep import SWEEP_PAGE, Sweep
from sut.report.layout import columns, table
from sut.report.sweep_page import (
    LEGEND,
    answer_commands,
    answer_figures,
    sweep_table,
    sweep_title,
    sweep_verdict,
)
from sut.system.streams import inert


def sweep_summary(sweep: Sweep) -> str:
    rows = [(name, f"{value} {words}") for name, value, words in answer_figures(sweep)]
    rows += [*answer_commands(sweep).items(), *(("Note", note) for note in sweep.answer.notes)]
    lines = [table(f"{sweep_verdict(sweep)}: {sweep.answer.text}", rows), "", sweep_title(sweep)]
    if sweep.points:
        lines += [*columns(sweep_table(sweep)), LEGEND]
    return inert("\n".join([*lines, f"Files: {sweep.out}, with the charts in {SWEEP_PAGE}"]))
