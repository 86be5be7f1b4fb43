from __future__ import annotations

from dataclasses import asdict
from pathlib import Path

from typer import Exit

import sut
from sut.cli import flags
from sut.records.storage import json_text
from sut.report.progress import ProgressDisplay
from sut.report.terminal import run_summary, table
from sut.wording import in_full


@flags.with_flags(flags.offered(sut.RunOptions, without=("accuracy", "samples", "audit_conf")))
def tune(given: flags.Given, json: flags.Json = False) -> None:
    """Find the highest VALID target QPS, confirm it with a real run, and write the user.conf."""
    options = sut.RunOptions(**given)
    with ProgressDisplay() as display:
        tuning, result = sut.tune(options, display)
    facts = asdict(tuning) | {"status": result.status, "reasons": result.reasons}
    print(json_text(facts) if json else tune_summary(tuning, result))
    raise Exit(result.exit_code)


def tune_summary(tuning: sut.Tuning, result: sut.RunResult) -> str:
    if result.status == "failed":
        return run_summary(result)
    if tuning.target_qps is None:
        rows = [("Why", reason) for reason in result.reasons]
        return table(f"NO RATE PASSES: {result.title}, {tuning.scenario}", [*rows, ("Files", tuning.out)])
    rows = [("Target QPS", in_full(tuning.target_qps)), ("Bound by", tuning.binding)]
    if probes := sum(not probe["confirmation"] for probe in tuning.probes):
        rows.append(("Probes", str(probes)))
    rows.append(("To use it", f"--user-conf {Path(tuning.out, 'user.conf')}"))
    return f"{run_summary(result)}\n{table('TUNED', rows)}"
