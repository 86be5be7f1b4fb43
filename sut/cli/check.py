from __future__ import annotations

from typer import Exit

import sut
from qsl.wording import counted
from sut.cli import flags
from sut.records.storage import json_text
from sut.report.progress import ProgressDisplay
from sut.report.terminal import columns, table


@flags.with_flags(flags.offered(sut.RunOptions))
def check(given: flags.Given, json: flags.Json = False) -> None:
    """Say what `sut run` would do with these flags, and what is wrong, without loading weights."""
    options = sut.RunOptions(**given)
    with ProgressDisplay() as display:
        found = sut.check(options, display)
    print(json_text(found) if json else check_summary(found))
    raise Exit(found.exit_code)


def check_summary(check: sut.Check) -> str:
    if check.obstacles:
        verdict = "CANNOT BE VALID"
    elif check.ignored_lines:
        verdict = "LINES ARE IGNORED"
    else:
        verdict = "READY" if check.can_be_valid else "READY FOR A TRIAL"
    rows = [("Why", obstacle) for obstacle in check.obstacles]
    rows += [("Ignored", line) for line in check.ignored_lines]
    rows += [("Model", f"{check.model}, on {check.device}"), ("Dataset", counted(check.rows, "row"))]
    rows.append(("LoadGen issues", check.plan))
    if check.condition and not check.obstacles:
        rows.append(("VALID if", check.condition))
    settings = check.settings | {"target_qps": check.settings["target_qps"] or "unset: warm-up measures it"}
    lines = columns([(name, str(value)) for name, value in settings.items()])
    title = f"{verdict}: {check.title or check.benchmark}, {check.scenario}, {check.mode}"
    return "\n".join([table(title, rows), "Effective settings", *lines])
