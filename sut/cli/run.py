from typer import Exit

import sut.report
from sut.cli import flags


@flags.with_flags(flags.offered(sut.RunOptions))
def run(given: flags.Given, json: flags.Json = False) -> None:
    """Run one LoadGen test: performance, or accuracy with scoring."""
    options = sut.RunOptions(**given)
    with sut.report.ProgressDisplay() as display:
        result = sut.run(options, display)
    print(result.to_json() if json else sut.report.run_summary(result))
    raise Exit(result.exit_code)
