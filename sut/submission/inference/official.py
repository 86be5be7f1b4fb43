"""Running the user's own copies of MLCommons' checker and scorers."""

from __future__ import annotations

import os
import re
import runpy
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from accuracy.log import LOG_NAME
from accuracy.sentences import nltk_environment
from qsl import InputError
from qsl.files import sha256_of
from sut.model_files import ModelFiles
from sut.progress import Watcher
from sut.records.folder import Folder
from sut.records.result import SCORES_FILE, RunResult
from sut.records.storage import write_whole
from sut.redaction import redact_file
from sut.submission.inference.definition import Definition
from sut.workloads.benchmark import Benchmark, OfficialScorer
from sut.workloads.rounds import load_round

CHECKER = Path("tools/submission/submission_checker/main.py")


def find_checker(path: Path) -> Path:
    """`path` is the script, or any folder on the way to it from the repository's root."""
    for skipped in range(len(CHECKER.parts) + 1):
        if (found := path.joinpath(*CHECKER.parts[skipped:])).is_file():
            return found.absolute()
    raise InputError(f"--checker {path} is neither {CHECKER} nor a clone of mlcommons/inference.")


def round_violations(checker: Path, definition: Definition, benchmark: Benchmark) -> Iterator[str]:
    """Where the round differs from the checker's own data. The checker would say so after the last run."""
    round, constants = load_round(definition.round), checker.with_name("constants.py")
    if not constants.is_file():
        return
    known = runpy.run_path(str(constants)).get("MODEL_CONFIG", {}).get(round.name)
    if not known:
        yield f"The checker does not know the round {round.name}. Update your clone of mlcommons/inference."
        return
    for name, seed in round.seeds:
        if seed != (theirs := known["seeds"][name]):
            yield f"The checker has {name} {theirs} for {round.name}, and not {seed}."
    if benchmark.checker_name not in known["models"]:
        yield f"The checker has no benchmark {benchmark.checker_name} in {round.name}."


def checker_errors(
    checker: Path, root: Path, definition: Definition, log: Path, skip_dataset_size: bool
) -> list[str]:
    """The checker accepts an empty tree, so the number of results that it found must also equal ours."""
    expected = len(list(root.glob(f"*/{definition.submitter}/results/*/*/*/")))
    command = [sys.executable, checker, "--input", root, "--version", load_round(definition.round).name]
    command += ["--submitter", definition.submitter, "--csv", log.with_suffix(".csv")]
    command += ["--skip-dataset-size-check"] if skip_dataset_size else []
    with log.open("wb") as file:
        code = subprocess.run(list(map(str, command)), stdout=file, stderr=file, cwd=log.parent).returncode
    redact_file(log)
    output = log.read_text(errors="replace")
    counted = re.search(r"\bResults=(\d+), NoResults", output)
    if code == 0 and counted and int(counted[1]) == expected:
        return []
    errors = re.findall(r"ERROR\] (.*)", output) or output.strip().splitlines()[-1:]
    verdict = f"accepts {counted[1]} of {expected} results" if counted else f"ended with exit code {code}"
    return [f"The official checker {verdict}. Its output is in {log}.", *errors[:10]]


def official_accuracy_txt(
    definition: Definition, scorer: OfficialScorer, result: RunResult, watcher: Watcher | None = None
) -> str:
    """What the user's scorer prints for an accuracy run.

    Scoring code can take hours, so that is kept, with checksums of it and of what made it.
    """
    assert definition.scorer and result.model
    folder = Path(result.out, f"scorer-{sha256_of(definition.scorer)[:8]}")
    printed, checksums = folder / SCORES_FILE, folder / "checksums.txt"

    python = str(definition.scorer_python or sys.executable)
    sources = [Path(result.out, LOG_NAME), printed, *sorted(definition.scorer.parent.glob("*.py"))]

    def sums() -> str:
        return "".join(f"{sha256_of(path)}  {path.name}\n" for path in sources) + f"{python}\n"

    if printed.exists() and checksums.exists() and checksums.read_bytes() == sums().encode():
        return printed.read_text(encoding="utf-8")
    arguments = scorer.arguments_for(
        log=Path(result.out, LOG_NAME),
        dataset=Path(result.dataset["path"]),
        model=ModelFiles(result.model, result.revision).folder,
        folder=folder,
    )
    command = [python, str(definition.scorer), *arguments]
    with Folder(result.out, watcher).writing(folder.name):
        folder.mkdir(exist_ok=True)
        # Its progress and errors go to our stderr.
        environment = os.environ | nltk_environment()
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, cwd=folder, env=environment
        )
        if done.returncode:
            raise InputError(
                f"The scorer {definition.scorer} ended with exit code {done.returncode}. If it needs an "
                "environment of its own, name that with `scorer_python:`. The runs are kept."
            )
        write_whole(printed, text := done.stdout.decode(errors="replace"))
        write_whole(checksums, sums())
    return text
