from json import dumps
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import sut
from qsl import InputError
from sut.cli import flags
from sut.report.progress import ProgressDisplay


def report(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="The --out of each run.")],
    out: Annotated[
        Path | None,
        Option(metavar="FILE", help="Default: DIR/report.html, or for several ./comparison.html."),
    ] = None,
    json: flags.Json = False,
) -> None:
    """Write one HTML page for a run, or for several side by side."""
    out = out or (folders[0] / "report.html" if len(folders) == 1 else Path("comparison.html"))
    if out.suffix.lower() not in (".html", ".htm"):  # a slip must not replace a log or a dataset
        raise InputError(f"--out must name an .html file, not {out}.")
    with ProgressDisplay() as display:
        display.progress("Writing the report")
        sut.write_report(folders, out)
    print(dumps({"out": str(out)}) if json else out)
