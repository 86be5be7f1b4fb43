from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit

import sut
from sut.cli import flags
from sut.records.storage import json_text
from sut.report.rows import speed_headlines
from sut.report.terminal import headline_row, table
from sut.wording import duration, figure


def explain(
    path: Annotated[Path, Argument(help="A run's folder, or its summary, detail log or accuracy log.")],
    json: flags.Json = False,
) -> None:
    """Say why a LoadGen run, anyone's, is VALID or not, and what to change."""
    explanation = sut.explain(path)
    if json:
        print(json_text(asdict(explanation) | {"reasons": explanation.reasons}))
    else:
        print(explanation_summary(explanation))
    raise Exit(explanation.exit_code)


def explanation_summary(explanation: sut.Explanation) -> str:
    rows = [("Why", reason) for reason in explanation.reasons]
    if rerun := explanation.rerun:
        rows += [("" if index else "In user.conf", line) for index, line in enumerate(rerun.user_conf)]
        if rerun.samples and rerun.seconds:
            rows.append(("Rerun", f"about {duration(rerun.seconds)}, for {figure(rerun.samples)} samples"))
    rows += map(headline_row, speed_headlines(explanation, explanation.limits_ms))
    rows += [("Note", note) for note in explanation.notes]
    verdict = {True: "VALID", False: "INVALID", None: "NO VERDICT"}[explanation.valid]
    what = ", ".join(filter(None, [explanation.scenario, explanation.mode, explanation.compliance_test]))
    return table(f"{verdict}: {what}" if what else verdict, rows)
