from typer import Exit

import sut
from sut.cli import flags
from sut.report.progress import ProgressDisplay
from sut.report.terminal import run_summary


@flags.with_flags(flags.offered(sut.RunOptions))
def run(given: flags.Given, json: flags.Json = False) -> None:
    """Run one LoadGen test: performance, or accuracy with scoring."""
    options = sut.RunOptions(**given)
    with ProgressDisplay() as display:
        result = sut.run(options, display)
    print(result.to_json() if json else run_summary(result))
    raise Exit(result.exit_code)
