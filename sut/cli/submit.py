from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import sut
from sut.cli import flags
from sut.records.storage import json_text
from sut.report.progress import ProgressDisplay
from sut.report.terminal import table
from sut.system.streams import inert


def submit(
    file: Annotated[Path, Argument(help="The submission's YAML file.")],
    out: Annotated[Path | None, Option(help="The tree's root. Default: submission/ or rehearsal/.")] = None,
    rehearsal: Annotated[
        bool, Option("--rehearsal", help="Allow unofficial data and short runs, and mark the tree.")
    ] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check all that needs no long run, print the plan, and stop.")
    ] = False,
    min_duration: Annotated[float | None, Option(metavar="SECONDS", help="Overrides the file's.")] = None,
    checker: Annotated[
        Path | None,
        Option(help="Your clone of mlcommons/inference; for Endpoints, its checker's environment."),
    ] = None,
    json: flags.Json = False,
) -> None:
    """Make every run of a submission, and its tree. Run it again to resume."""
    with ProgressDisplay() as display:
        outcome = sut.submit(
            file,
            out,
            rehearsal=rehearsal,
            dry_run=dry_run,
            checker=checker,
            min_duration=min_duration,
            ask=display.ask if sys.stdin.isatty() else None,
            watcher=display,
        )
    print(json_text(outcome) if json else submit_summary(outcome))
    raise Exit(outcome.exit_code)


def submit_summary(outcome: sut.Submission) -> str:
    rows = [("Why", reason) for reason in outcome.reasons] + [("Note", note) for note in outcome.notes]
    for result in outcome.results:
        scores = ", ".join(f"{name} {value}" for name, value in result["scores"].items())
        if outcome.suite == "endpoints":
            figures = (
                "{tokens_per_second:,.1f} tokens/s, {tokens_per_second_per_user:,.1f} per user, "
                "p90 TTFT {ttft_p90_ms:,.0f} ms"
            ).format(**result) + " (steady window)" * result["steady"]
            rows.append((f"Concurrency {result['concurrency']}", "; ".join(filter(None, [figures, scores]))))
            continue
        tests = "".join(f"; {test} passed" for test in result["compliance"])
        turn = f"{result['mean_turn_ms']:,.0f} ms a turn, " if "mean_turn_ms" in result else ""
        rows.append(
            (result["scenario"], f"{turn}{result['tokens_per_second'] or 0:,.1f} tokens/s; {scores}{tests}")
        )
    if outcome.dry_run:
        rows += [("" if number else "Plan", step) for number, step in enumerate(outcome.plan)]
    elif outcome.status == "done":
        verdicts = {True: "accepts it", False: "see the note", None: "not run: give --checker"}
        rows.append(("Official checker", verdicts[outcome.checked]))
    remark = " (a rehearsal, and no submission)" if outcome.rehearsal else ""
    status = "ready" if outcome.dry_run and outcome.status == "done" else outcome.status
    summary = table(f"{status.upper()}{remark}", [*rows, ("Files", outcome.out)])
    if not outcome.commands:
        return summary
    # Outside the table, which would break their lines.
    heading = "To upload it, run these. The second takes the IDs that the first prints."
    return "\n".join([summary, "", heading, *map(inert, outcome.commands)])
