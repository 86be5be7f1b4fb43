"""The pages, drawn from stored results alone. Each needs no other file and runs no script."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from qsl import InputError
from qsl.files import user_path
from sut.comparison.load import names_of, read_run
from sut.progress import Watcher
from sut.records.endpoints import CurvePoint
from sut.records.folder import PAGE_STAMP, is_our_page, write_page
from sut.records.generation import Bench
from sut.records.result import REPORT_FILE, RunResult
from sut.records.sweep import Sweep
from sut.records.tune import outcome_of
from sut.report import charts, rows, run_tables, sweep_rows
from sut.wording import figure, in_full

if TYPE_CHECKING:
    from jinja2 import Template

LONGEST_TEXT = 1600  # characters of a prompt, an answer or a reference
COLOURS = (
    *("#2f74e0", "#e07b1a", "#9a5cd6", "#14a098", "#d6559b", "#7c8794"),
    *("#6aab1e", "#d92f2f", "#c9b200", "#8c5a3c", "#3cc3ee", "#1c6b45"),
)
GOLDEN_ANGLE = 137.508  # hues so many degrees apart never repeat


def add_report(result: RunResult, watcher: Watcher) -> None:
    """A run's own page. Its command calls this while it still holds the folder."""
    out = Path(result.out)
    if not result.is_saved:  # a run that failed before it began has left an earlier result in place
        return
    watcher.progress("Writing the report")
    try:
        write_report([out], out / REPORT_FILE, watcher)
    except InputError as error:  # the result itself stands
        watcher.notice(str(error))


def write_report(folders: Sequence[Path], out: Path, watcher: Watcher | None = None) -> None:
    """Each folder is the `--out` of a run. At `out`, only an unedited page of ours is replaced."""
    folders, out = [user_path(folder) for folder in folders], user_path(out)
    if not folders:
        raise InputError("Name the folder of at least one run.")
    runs = [read_run(folder, name) for folder, name in zip(folders, names_of(folders), strict=True)]
    side_by_side, headlines = run_tables.side_by_side, map(run_tables.headlines, runs)
    facts = side_by_side([run_tables.facts(run) for run in runs])
    page = _template("run.html").render(
        runs=runs,
        headlines=side_by_side([{f"{one.name} {one.rank}": one for one in own} for own in headlines]),
        comparisons=run_tables.comparisons(runs),
        scores=side_by_side([{row.name: row for row in rows.score_rows(run.result)} for run in runs]),
        facts={title: side_by_side(groups) for title, groups in facts.items()},
        latency_charts=charts.latency_charts(runs),
        time_charts=charts.time_charts(runs),
        load_charts=charts.load_charts(runs),
        outcome_of=outcome_of,
        extremes_of=run_tables.extremes_of,
    )
    try:
        if os.path.lexists(out) and not (is_our_page(out) or _predates_stamps(out)):
            raise InputError(
                f"{out} is no page of llm-sut's, or was edited. Move it away, or choose another --out."
            )
        write_page(out, page, watcher)
    except OSError as error:
        raise InputError(f"Cannot write the report to {out}: {error.strerror}.") from error


def write_bench_page(bench: Bench, out: Path) -> None:
    timings = {each.label: each for each in bench.timings}
    bars = {"Output tokens/s": {label: each.result.tokens_per_second for label, each in timings.items()}}
    for title, phase in (("Prefill", "prefill_ms"), ("Per token", "per_token_ms")):
        spreads = {label: getattr(each, phase) for label, each in timings.items()}
        bars[f"{title}, median ms"] = {label: spread and spread.median for label, spread in spreads.items()}
    write_page(out, _template("bench.html").render(bench=bench, charts=bars))


def write_sweep_page(sweep: Sweep, out: Path) -> None:
    page = _template("sweep.html").render(sweep=sweep, own=sweep_rows, charts=charts.sweep_charts(sweep))
    write_page(out, page)


def curve_page(title: str, points: Sequence[CurvePoint], rehearsal: bool, notes: Sequence[str]) -> str:
    """Of an MLPerf Endpoints curve."""
    return _template("curve.html").render(
        title=title, points=points, rehearsal=rehearsal, notes=notes, charts=charts.curve_charts(points)
    )


def _predates_stamps(path: Path) -> bool:
    page = path.read_bytes()
    return b"Made by llm-sut." in page and PAGE_STAMP.encode() not in page


def _abridged(text: str) -> str:
    """Keeps both ends: a prompt ends with its question, and an answer with its conclusion."""
    if len(text) <= LONGEST_TEXT:
        return text
    half = LONGEST_TEXT // 2
    return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters left out …]\n{text[-half:]}"


def _colour(index: int) -> str:
    """The style of a series."""
    colour = COLOURS[index] if index < len(COLOURS) else f"hsl({index * GOLDEN_ANGLE % 360:.1f} 45% 65%)"
    return f"--colour: {colour}"


@functools.cache
def _template(name: str) -> Template:
    import jinja2  # here, since a worker imports its command, and draws no page

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("sut.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": figure, "in_full": in_full, "abridged": _abridged, "colour": _colour}
    return environment.get_template(name, globals={"rows": rows})
