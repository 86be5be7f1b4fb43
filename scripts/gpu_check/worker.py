"""Runs one part: `python -m gpu_check.worker MODULE:FUNCTION FOLDER`."""

import faulthandler
import json
import pkgutil
import signal
import sys
from importlib.util import resolve_name
from pathlib import Path

from .plan import FAILED, PASSED, SKIPPED, STATE_FILE, CheckSettings, Findings, Skipped


def main(function: str, folder: Path) -> int:
    # The log then shows where a part was when it crashed, or when its time ran out.
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    settings = CheckSettings(**json.loads((folder.parent / STATE_FILE).read_text())["settings"])
    findings = Findings(folder)
    try:
        pkgutil.resolve_name(resolve_name(function, __package__))(settings, findings)
    except Skipped as reason:
        findings.add(str(reason))
        return SKIPPED
    return FAILED if findings.failed else PASSED


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], Path(sys.argv[2])))
