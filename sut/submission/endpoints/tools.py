"""Running the submitter's own copies of MLCommons' client and checker, each in its own environment."""

from __future__ import annotations

import json
import os
import re
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

from qsl import InputError
from sut.backends.loaded_code import digest_of
from sut.harness.fingerprint import text_digest
from sut.progress import Watcher
from sut.records.storage import write_whole
from sut.redaction import redact_output
from sut.submission.endpoints.config import ClientConfig
from sut.system.programs import KeptProgram

LOOK_SECONDS = 0.5
REPORT_FOLDER = "client"
_FIND = "import importlib.util, sys; print(importlib.util.find_spec(sys.argv[1]).origin)"
# Its command line looks online for updates, which its class does not.
_CHECK = """
import json, pathlib, sys, submission_checker
report = submission_checker.SubmissionChecker(pathlib.Path(sys.argv[1])).run()
print(json.dumps([[[each.rule, each.message] for each in kind] for kind in (report.errors, report.warnings)]))
"""


def _environment(path: Path, package: str, label: str) -> tuple[Path, Path]:
    """The Python of the environment that `path` is, or is a program of, and the package's folder there."""
    python = path.absolute() / "bin/python" if path.is_dir() else path.absolute().with_name("python")
    if python.is_file():
        found = subprocess.run(
            [python, "-c", _FIND, package], capture_output=True, text=True, cwd=python.parent
        )
        if not found.returncode:
            return python, Path(found.stdout.strip()).parent
    raise InputError(f"{label} {path} is no Python environment in which {package} is installed.")


@dataclass(frozen=True)
class ClientRun:
    config: ClientConfig
    concurrency: int
    samples: int
    scored: bool
    folder: Path

    @property
    def title(self) -> str:
        return f"Concurrency {self.concurrency}"

    @property
    def log(self) -> Path:
        return self.folder / "client.log"


class Client:
    def __init__(self, path: Path, working_folder: Path, timeout: float) -> None:
        self._python, self._source = _environment(path, "inference_endpoint", "`client:`")
        self.working_folder, self._timeout = working_folder, timeout

    @property
    def knows_its_commit(self) -> bool:
        """Only when it runs from its clone."""
        return (self._source.parents[1] / ".git").exists()

    def digest(self) -> str:
        files = sorted(
            path for path in self._source.rglob("*.py") if ".venv" not in path.relative_to(self._source).parts
        )
        return text_digest(" ".join(map(digest_of, files)))

    def run(
        self,
        run: ClientRun,
        urls: Sequence[str],
        model: str,
        watcher: Watcher,
        server_is_up: Callable[[], bool] = lambda: True,
    ) -> str | None:
        """Why it did not finish, if it did not."""
        fixed = run.config.fixed(run.concurrency, run.samples, urls, model, run.folder / REPORT_FOLDER)
        write_whole(config := run.folder / "client.yaml", yaml.safe_dump(run.config.whole(fixed, run.scored)))
        command = [str(self._python), "-m", "inference_endpoint.main", "benchmark", "from-config"]
        command += ["--config", str(config), "--mode", "both" if run.scored else "perf"]
        program = KeptProgram(command, os.environ, log := run.log, self.working_folder)
        size, heard_at = 0, time.monotonic()
        try:
            while (code := program.exit_code(LOOK_SECONDS)) is None:
                if not server_is_up():
                    return "The server has ended."
                if size != (size := log.stat().st_size):
                    heard_at = time.monotonic()
                if time.monotonic() - heard_at > self._timeout:
                    return f"The client finished no request for {self._timeout:g} s (`client_timeout:`)."
                counts = re.findall(r"\| (\d+)/(\d+) \[", _tail(log))  # of its own progress bar
                done, total = map(int, counts[-1] if counts else (0, 0))
                watcher.progress(run.title, done, total or None)
        finally:
            program.end()
        last_words = " ".join(" ".join(redact_output(_tail(log)).splitlines()[-6:]).split())[-600:]
        return None if code == 0 else f"The client ended with exit code {code}. {log} ends: {last_words}"


def _tail(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - 4096, 0))
        return file.read().decode(errors="replace")


class Checker:
    def __init__(self, path: Path) -> None:
        self._python, _ = _environment(path, "submission_checker", "--checker")

    def errors(self, tree: Path, log: Path) -> list[tuple[str, str]]:
        """Each one's rule and message. The log gets the warnings too."""
        done = subprocess.run(
            [self._python, "-c", _CHECK, tree], capture_output=True, text=True, cwd=self._python.parent
        )
        if done.returncode:
            write_whole(log, redact_output(done.stderr))
            return [("crash", f"It ended with exit code {done.returncode}.")]
        errors, warnings = json.loads(done.stdout.splitlines()[-1])
        kinds = {"ERROR": errors, "WARNING": warnings}
        write_whole(log, "".join(f"{kind} {rule}: {text}\n" for kind in kinds for rule, text in kinds[kind]))
        return [(rule, text) for rule, text in errors]
