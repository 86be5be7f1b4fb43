from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit

import sut
from sut.cli import flags
from sut.records.storage import json_text


def explain(
    path: Annotated[Path, Argument(help="A run's folder, or its summary, detail log or accuracy log.")],
    json: flags.Json = False,
) -> None:
    """Say why a LoadGen run, anyone's, is VALID or not, and what to change."""
    from sut.report.terminal import explanation_summary

    explanation = sut.explain(path)
    if json:
        print(json_text(asdict(explanation) | {"reasons": explanation.reasons}))
    else:
        print(explanation_summary(explanation))
    raise Exit(explanation.exit_code)
