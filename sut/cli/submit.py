import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import sut
from sut.cli import flags
from sut.records.storage import json_text


def submit(
    file: Annotated[Path, Argument(help="The submission's YAML file.")],
    out: Annotated[Path | None, Option(help="The tree's root. Default: submission/ or rehearsal/.")] = None,
    rehearsal: Annotated[
        bool, Option("--rehearsal", help="Allow unofficial data and short runs, and mark the tree.")
    ] = False,
    min_duration: Annotated[float | None, Option(metavar="SECONDS", help="Overrides the file's.")] = None,
    checker: Annotated[
        Path | None,
        Option(help="Your clone of mlcommons/inference; for Endpoints, its checker's environment."),
    ] = None,
    json: flags.Json = False,
) -> None:
    """Make every run of a submission, and its tree. Run it again to resume."""
    from sut.cli.summaries import submit_summary
    from sut.report.progress import ProgressDisplay

    with ProgressDisplay() as display:
        outcome = sut.submit(
            file,
            out,
            rehearsal=rehearsal,
            checker=checker,
            min_duration=min_duration,
            ask=display.ask if sys.stdin.isatty() else None,
            watcher=display,
        )
    print(json_text(outcome) if json else submit_summary(outcome))
    raise Exit(outcome.exit_code)
