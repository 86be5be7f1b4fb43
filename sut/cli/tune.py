from dataclasses import asdict

from typer import Exit

import sut
from sut.cli import flags
from sut.records.storage import json_text


@flags.with_flags(flags.offered(sut.RunOptions, without=("accuracy", "samples", "audit_conf")))
def tune(given: flags.Given, json: flags.Json = False) -> None:
    """Find the highest VALID target QPS, confirm it with a real run, and write the user.conf."""
    from sut.cli.summaries import tune_summary
    from sut.report.progress import ProgressDisplay

    options = sut.RunOptions(**given)
    with ProgressDisplay() as display:
        tuning, result = sut.tune(options, display)
    facts = asdict(tuning) | {"status": result.status, "reasons": result.reasons}
    print(json_text(facts) if json else tune_summary(tuning, result))
    raise Exit(result.exit_code)
