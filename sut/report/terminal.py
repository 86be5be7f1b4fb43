"""Rows as a terminal should get them, and the summary of a run, which several commands print."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from sut.report.rows import (
    Headline,
    ScoreRow,
    device_text,
    model_text,
    samples_headline,
    score_rows,
    speed_headlines,
)
from sut.system.streams import inert
from sut.wording import in_full

if TYPE_CHECKING:
    from sut.records.result import RunResult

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


def headline_row(each: Headline) -> tuple[str, str]:
    if not each.rank:
        return each.name, f"{each.text} {each.remark}".rstrip()
    median = "" if each.median is None else f"median {each.median:,.1f} ms, "
    limit = f" (limit {in_full(each.limit)})" if each.limit else ""
    return each.name, f"{median}{each.rank} {each.text} ms{limit}"


def score_row(each: ScoreRow) -> tuple[str, str]:
    text = each.text
    if each.bound:
        verdict = "met" if each.met else "NOT MET" if each.value is None else "MISSED"
        text = f"{text:<11} {verdict}: {each.demand}"
    elif each.why:  # with a bound, this is among the reasons for the verdict
        text += f": {each.why}"
    return each.name, f"{text:<11} ({each.interval})" if each.interval else text


def _speculation_rows(facts: Mapping[str, Any]) -> list[tuple[str, str]]:
    rows = []
    if accepted := facts.get("acceptance_length"):
        counts = ", ".join(f"{n}: {count:,}" for n, count in facts["acceptance_histogram"].items())
        rows.append(("Speculation", f"{accepted:.2f} tokens a step. Steps by their tokens: {counts}"))
    if speed_up := facts.get("speed_up"):
        rows.append(("Speed-up", f"{speed_up:.2f}x the tokens/s of block size 1"))
    return rows


def run_rows(result: RunResult) -> list[tuple[str, str]]:
    rows = [("Why", reason) for reason in result.reasons]
    limits_ms = {name: result.settings.get(f"{name}_ms") for name in ("ttft", "tpot")}
    rows += map(headline_row, speed_headlines(result, limits_ms))
    rows += map(score_row, score_rows(result))
    if result.status != "failed":
        rows.append(headline_row(samples_headline(result)))
    with suppress(LookupError, AttributeError, TypeError, ValueError):  # a user's SUT may reuse these keys
        rows += _speculation_rows(result.backend)
    if result.engine:
        rows.append(("Model", model_text(result)))
        rows += [("Traffic", f"SYNTHETIC: {result.traffic}")] if result.traffic else []
        rows.append(("Engine", f"{result.engine}, {result.precision}, on {device_text(result)}"))
    rows += [("Not closed" if result.division else "Not official", why) for why in result.division_reasons]
    return [*rows, ("Files", result.out)]


def run_summary(result: RunResult) -> str:
    remark = f" ({result.standing})" if result.standing else ""
    title = f"{result.status.upper()}: {result.title}, {result.scenario}, {result.mode}{remark}"
    return table(title, run_rows(result))
