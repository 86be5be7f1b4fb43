"""Runs parts within a time budget, each in a process of its own, and keeps what they find."""

from __future__ import annotations

import hashlib
import io
import json
import os
import platform
import shutil
import sys
import tarfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from qsl.files import read_end
from sut import InputError
from sut.records.folder import Folder
from sut.system.host import cause_of_death
from sut.system.programs import KeptProgram

from .plan import (
    FAILED,
    PARTS,
    PASSED,
    ROOT,
    SKIPPED,
    STATE_FILE,
    UNFINISHED,
    UNUSABLE,
    CheckSettings,
    Findings,
    Part,
    save,
)

LEAST_SHARE = 0.5  # of its limit. With less of the budget left, a part would probably be cut off
LOG_BYTES, SHOWN_LINES = 200_000, 12
ARCHIVED = ("findings.json", "log.txt", "scaling.json", "run/result.json", "run/mlperf_log_summary.txt")


class GpuCheck:
    def __init__(
        self, out: Path, settings: CheckSettings, archive: Path, parts: Mapping[str, Part] = PARTS
    ) -> None:
        self._out, self._archive, self._parts = out, archive, parts
        self._folder = Folder(out)
        self._state: dict[str, Any] = {
            "settings": asdict(settings),
            "host": platform.node(),
            "code": _digest(),
        }
        earlier = json.loads((out / STATE_FILE).read_text()) if (out / STATE_FILE).exists() else {}
        self._outcomes: dict[str, dict[str, Any]] = earlier.get("parts", {})
        if earlier:  # only `server` reads it, and names it in its findings
            earlier["settings"]["target_qps"] = settings.target_qps
        if self._outcomes and (changed := [key for key in self._state if earlier[key] != self._state[key]]):
            raise InputError(
                f"{out} holds a check that differs in its {' and '.join(changed)}. Give another --out."
            )
        if archive.exists() and not earlier:
            raise InputError(f"{archive} exists. Move it away, or give another --archive.")
        for folder in (out, archive.parent):
            folder.mkdir(parents=True, exist_ok=True)

    def run(self, named: Sequence[str], deadline: float, patience: float = 1) -> int:
        """Without names: the parts that have yet to run, and then those that did not pass."""
        for name in named:
            self._outcomes.pop(name, None)
        wanted = list(dict.fromkeys(named or self._parts))
        waiting = [name for name in wanted if self._status(name) != "passed"]
        self._save()
        for place, name in enumerate(sorted(waiting, key=lambda name: self._status(name) != "left")):
            limit, left = patience * self._parts[name].limit, deadline - time.monotonic()
            if left >= LEAST_SHARE * limit or (place == 0 and left > 0):
                with self._folder.writing(name):
                    self._attempt(name, min(limit, left), out_of_budget=left < limit)
                self._save()

        statuses = {name: self._status(name) for name in wanted}
        for status in ("passed", "skipped", "failed", "left"):
            if names := [name for name in wanted if statuses[name] == status]:
                print(f"{status.capitalize()}: {' '.join(names)}")
        print(f"The figures and logs are in {self._archive}.")
        if "left" in statuses.values():
            print("Time ran out. Run this again to go on, or name the parts that are left.")
        return FAILED if "failed" in statuses.values() else UNFINISHED * ("left" in statuses.values())

    def _status(self, name: str) -> str:
        return self._outcomes.get(name, {}).get("status", "left")

    def _attempt(self, name: str, seconds: float, out_of_budget: bool) -> None:
        folder, started = self._out / name, time.monotonic()
        self._folder.delete(self._folder.find([name]))
        folder.mkdir(exist_ok=True)
        print(f"{name} has up to {seconds:.0f} s ...", file=sys.stderr, flush=True)
        command = [sys.executable, "-m", f"{__package__}.worker", self._parts[name].function, str(folder)]
        environment = {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "PYTHONUNBUFFERED": "1",
            "HF_HUB_OFFLINE": "1",
        }
        program = KeptProgram(command, os.environ | environment)
        try:
            code = program.exit_code(seconds)
        finally:
            program.end()
            shutil.move(program.log, folder / "log.txt")

        if code == UNUSABLE:
            raise InputError("\n".join(Findings(folder).lines))
        status, cause = "failed", ""
        if code is None:
            status, cause = ("left", "the budget ran out") if out_of_budget else (status, "it took too long")
        elif code in (PASSED, SKIPPED):
            status = "passed" if code == PASSED else "skipped"
        elif code != FAILED:
            cause = cause_of_death(code)
        self._outcomes[name] = {
            "status": status,
            "cause": cause,
            "seconds": round(time.monotonic() - started),
        }
        print(self._summary(name), flush=True)

    def _summary(self, name: str) -> str:
        outcome, lines = self._outcomes[name], Findings(self._out / name).lines
        if outcome["status"] == "failed":
            log = read_end(self._out / name / "log.txt", LOG_BYTES).splitlines()
            lines += [f"| {line[:200]}" for line in log if line not in lines][-SHOWN_LINES:]
        cause = outcome["cause"] and f": {outcome['cause']}"
        return "\n  ".join([f"{name} {outcome['status']} after {outcome['seconds']} s{cause}", *lines])

    def _save(self) -> None:
        save(self._out / STATE_FILE, self._state | {"parts": self._outcomes})
        if not (names := [name for name in self._parts if name in self._outcomes]):
            return
        self._folder.write("summary.txt", "".join(f"{self._summary(name)}\n" for name in names))
        files = ["summary.txt", STATE_FILE, *(f"{name}/{file}" for name in names for file in ARCHIVED)]
        with tarfile.open(self._archive, "w:gz") as archive:
            for path in filter(Path.exists, map(self._out.joinpath, files)):
                content = read_end(path, LOG_BYTES).encode() if path.name == "log.txt" else path.read_bytes()
                entry = archive.gettarinfo(path, str(path.relative_to(self._out.parent)))
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))


def _digest() -> str:
    """Of the engine's source, so that no archive mixes the figures of two versions."""
    sources = [
        path for path in (ROOT / "sut/engine").rglob("*") if path.suffix in (".py", ".cpp", ".h", ".inl")
    ]
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(sources)))).hexdigest()[:12]
