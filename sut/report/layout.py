"""Text as a terminal should get it."""

import io
from collections.abc import Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from sut.system.streams import inert

LABEL_WIDTH = 17
_NEVER_WRAPS = 1 << 30  # the terminal wraps long lines itself, which keeps a path or a command whole


def table(title: str, rows: Sequence[tuple[str, str]]) -> str:
    """The title, and under it a line for each label and its text."""
    return "\n".join([inert(title), *columns(rows, LABEL_WIDTH)])


def columns(rows: Sequence[Sequence[str]], first_width: int = 0) -> list[str]:
    """The rows as indented lines with aligned cells. The first column is at least `first_width` wide."""
    grid = Table.grid(
        Column(min_width=first_width), padding=(0, 0, 0, 2), collapse_padding=False, pad_edge=True
    )
    for row in rows:
        grid.add_row(*map(_cell, row))
    text = io.StringIO()
    Console(
        file=text, width=_NEVER_WRAPS, color_system=None, force_terminal=False, force_jupyter=False
    ).print(grid)
    return [line.rstrip() for line in text.getvalue().splitlines()]


def _cell(text: str) -> Text:
    # rich measures a tab as nothing and a rare line break as a break, and would then wrap the cell.
    return Text("\n".join(inert(text).expandtabs().splitlines()))
