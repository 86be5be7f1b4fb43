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

from accuracy.sentences import nltk_environment
from qsl import InputError
from qsl.files import read_end
from sut.backends.loaded_code import digest_of
from sut.harness.fingerprint import text_digest
from sut.progress import Watcher
from sut.records.storage import write_whole
from sut.redaction import redact_output
from sut.submission.endpoints.config import ClientConfig, Json
from sut.submission.endpoints.published import Published, SeedSet
from sut.system.programs import KeptProgram

LOOK_SECONDS, TAIL_BYTES = 0.5, 4096
REPORT_FOLDER = "client"
# Each with its mark in the source of a client that has it.
_SETTINGS = {
    # It would give up on long answers. `client_timeout:` still ends a run that stalls.
    "drain": ("drain: DrainConfig", {"performance_timeout_s": 10**7}),
    "steady_state": ("    steady_state: ", {"enabled": True}),
}
# The client goes on for hours after it has lost a turn, although the run is void.
_LOST_TURN = re.compile(r"[Tt]urn (?:timed out for|error on) conv.*")
_FIND = "import importlib.util, sys; print(importlib.util.find_spec(sys.argv[1]).origin)"
# The steps of `runs create` and `submissions create` that need no network.
_CHECK = """
import json, sys, tempfile
from pathlib import Path
from endpoints_submission_cli.runs.parser import build_archive, parse_run_folder
from endpoints_submission_cli.submissions.builder import build_submission_folder
from submission_checker import SubmissionChecker
tree, division, availability, *runs = sys.argv[1:]
with tempfile.TemporaryDirectory() as scratch:
    archives = []
    for run in map(Path, runs):
        parse_run_folder(run)
        archives.append((run.name, build_archive(run, Path(scratch, run.name + ".tar.gz"))))
    shared = {"shared_src_dirs": [Path(tree, "src")], "shared_docs_dirs": [Path(tree, "docs")]}
    built = build_submission_folder(archives, division, availability, Path(scratch, "built"), **shared)
    report = SubmissionChecker(built).run()
print(json.dumps([[[each.rule, each.message] for each in kind] for kind in (report.errors, report.warnings)]))
"""
_PUBLISHED = """
import json, sys
from submission_checker.drafters import load_approved_drafters
from submission_checker.seed_sets import load_seed_sets
model, stated = json.loads(sys.argv[1])
sets = {name: [each.seeds, each.cohorts] for name, each in load_seed_sets().items()}
drafters = [each for each in load_approved_drafters().get(model, []) if each.matches(stated)]
print(json.dumps([sets, next((str(each.earliest_target_cohort() or "") for each in drafters), None)]))
"""


def _script(python: Path, script: str, *arguments: str, folder: Path) -> subprocess.CompletedProcess[str]:
    command, environment = [str(python), "-c", script, *arguments], os.environ | nltk_environment()
    return subprocess.run(command, capture_output=True, text=True, cwd=folder, env=environment)


def _cause(done: subprocess.CompletedProcess[str]) -> str:
    """A traceback's exception, or the last words."""
    lines = redact_output(done.stderr).strip().splitlines() or [f"exit code {done.returncode}"]
    return next((line for line in reversed(lines) if re.match(r"[\w.]+Error\b", line)), lines[-1]).rstrip(
        ".: "
    )


def _environment(path: Path, package: str, label: str) -> tuple[Path, Path]:
    """The Python of the environment that `path` is, or is a program of, and the package's folder there."""
    python = path.absolute() / "bin/python" if path.is_dir() else path.absolute().with_name("python")
    if python.is_file():
        found = _script(python, _FIND, package, folder=python.parent)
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
    title: str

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

    @property
    def own_settings(self) -> Json:
        """Those that only some versions have. A client refuses one that it does not know."""
        schema = "".join(path.read_text("utf-8") for path in self._source.glob("config/*.py"))
        return {key: value for key, (mark, value) in _SETTINGS.items() if mark in schema}

    def failure_of(self, script: str, argument: object) -> str | None:
        """Runs a script where the client runs."""
        done = _script(self._python, script, json.dumps(argument), folder=self.working_folder)
        return _cause(done) if done.returncode else None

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
        program = KeptProgram(command, os.environ | nltk_environment(), log := run.log, self.working_folder)
        size, heard_at = 0, time.monotonic()
        try:
            while (code := program.exit_code(LOOK_SECONDS)) is None:
                if not server_is_up():
                    return "The server has ended."
                if added := log.stat().st_size - size:
                    size, heard_at = size + added, time.monotonic()
                if lost := _LOST_TURN.search(latest := read_end(log, added + TAIL_BYTES)):
                    return f"The client lost a turn, which voids the run: {lost[0].strip()}. See {log}."
                if time.monotonic() - heard_at > self._timeout:
                    return f"The client finished no request for {self._timeout:g} s (`client_timeout:`)."
                counts = re.findall(r"\| (\d+)/(\d+) \[", latest)  # of its own progress bar
                done, total = map(int, counts[-1] if counts else (0, 0))
                watcher.progress(run.title, done, total or None)
        finally:
            program.end()
        last_lines = redact_output(read_end(log, TAIL_BYTES)).splitlines()[-6:]
        last_words = " ".join(" ".join(last_lines).split())[-600:]
        return None if code == 0 else f"The client ended with exit code {code}. {log} ends: {last_words}"


class Checker:
    def __init__(self, path: Path) -> None:
        self._python, _ = _environment(path, "submission_checker", "--checker")

    def published(self, model: str, speculation: object) -> Published:
        """`speculation` is as point.yaml states it."""
        stated = json.dumps([model, speculation if isinstance(speculation, dict) else {}])
        if (done := _script(self._python, _PUBLISHED, stated, folder=Path.cwd())).returncode:
            raise InputError(f"The checker cannot read its seed sets and drafters: {_cause(done)}.")
        sets, drafter_from = json.loads(done.stdout.splitlines()[-1])
        return Published({name: SeedSet(*each) for name, each in sets.items()}, drafter_from)

    def errors(
        self, tree: Path, points: Sequence[Path], division: str, availability: str, log: Path
    ) -> list[tuple[str, str]]:
        """Each one's rule and message, in what an upload would build. The log gets the warnings too."""
        arguments = tree, division.lower(), availability, *points
        done = _script(self._python, _CHECK, *map(str, arguments), folder=Path.cwd())
        if done.returncode:
            write_whole(log, redact_output(done.stderr))
            return [("crash", f"{_cause(done)}.")]
        errors, warnings = json.loads(done.stdout.splitlines()[-1])
        kinds = {"ERROR": errors, "WARNING": warnings}
        write_whole(log, "".join(f"{kind} {rule}: {text}\n" for kind in kinds for rule, text in kinds[kind]))
        return [(rule, text) for rule, text in errors]
