from typer import Exit

import sut.report
from sut.cli import flags
from sut.records.storage import json_text


@flags.with_flags(flags.offered(sut.RunOptions))
def check(given: flags.Given, json: flags.Json = False) -> None:
    """Say what `sut run` would do with these flags, and what is wrong, without loading weights."""
    options = sut.RunOptions(**given)
    with sut.report.ProgressDisplay() as display:
        found = sut.check(options, display)
    print(json_text(found) if json else sut.report.check_summary(found))
    raise Exit(found.exit_code)
