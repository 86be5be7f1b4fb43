from __future__ import annotations

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import sut
from sut.cli import flags
from sut.records.storage import json_text
from sut.report.progress import ProgressDisplay
from sut.report.terminal import run_summary, table


@flags.with_flags(flags.offered(sut.RunOptions, without=("accuracy", "samples", "audit_conf")))
def compliance(
    given: flags.Given,
    test: Annotated[str, Argument(help="TEST06, TEST07 or TEST09.")],
    logs: Annotated[Path | None, Option(help="Verify this run, from any SUT, and make none.")] = None,
    json: flags.Json = False,
) -> None:
    """Run a compliance test, verify it, and write the files that the checker reads."""
    from sut.submission.inference.compliance import compliance_run  # here, since --help needs none of it

    options = sut.RunOptions(**given)
    with (
        ProgressDisplay() as display,
        nullcontext() if logs else compliance_run(test, options, display) as result,
    ):
        if result and result.status == "failed":
            print(result.to_json() if json else run_summary(result))
            raise Exit(result.exit_code)
        verdict = sut.verify_compliance(test, result.out if result else str(logs), options, display)
    print(json_text(verdict) if json else compliance_summary(verdict))
    raise Exit(0 if verdict.passed else 1)


def compliance_summary(verdict: sut.Compliance) -> str:
    rows = [("Why", reason) for reason in verdict.reasons] + [("Found", line) for line in verdict.findings]
    return table(
        f"{'PASSED' if verdict.passed else 'FAILED'}: {verdict.test}", [*rows, ("Files", verdict.folder)]
    )
