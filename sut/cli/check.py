from typer import Exit

import sut
from sut.cli import flags
from sut.records.storage import json_text


@flags.with_flags(flags.offered(sut.RunOptions))
def check(given: flags.Given, json: flags.Json = False) -> None:
    """Say what `sut run` would do with these flags, and what is wrong, without loading weights."""
    from sut.cli.summaries import check_summary
    from sut.report.progress import ProgressDisplay

    options = sut.RunOptions(**given)
    with ProgressDisplay() as display:
        found = sut.check(options, display)
    print(json_text(found) if json else check_summary(found))
    raise Exit(found.exit_code)
