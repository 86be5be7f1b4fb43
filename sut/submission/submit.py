"""`sut submit`: read the YAML file, and hand it to the job of its suite."""

from __future__ import annotations

from pathlib import Path

from qsl import InputError
from qsl.files import user_path
from sut.progress import Watcher
from sut.records.folder import sole_use
from sut.submission.definition import BaseDefinition, Suite
from sut.submission.edge import EdgeDefinition, EdgeJob
from sut.submission.endpoints.definition import CurveDefinition
from sut.submission.endpoints.job import CurveJob
from sut.submission.inference.definition import Definition
from sut.submission.inference.job import InferenceJob
from sut.submission.job import RUNS_FOLDER
from sut.submission.outcome import Stopped, Submission
from sut.submission.questions import Ask
from sut.workloads.benchmark import load_benchmark
from sut.yaml_files import Section, read_yaml

_DEFINITIONS: dict[str, type[BaseDefinition]] = {"inference": Definition, "endpoints": CurveDefinition}
_JOBS = {Definition: InferenceJob, EdgeDefinition: EdgeJob, CurveDefinition: CurveJob}


class _AnySuite(Section, extra="allow"):
    suite: Suite = "inference"
    benchmark: str


def submit(
    path: Path | str,
    out: Path | str | None = None,
    *,
    rehearsal: bool = False,
    dry_run: bool = False,
    checker: Path | str | None = None,
    min_duration: float | None = None,
    ask: Ask | None = None,
    watcher: Watcher | None = None,
) -> Submission:
    """Call it again to resume. `ask` answers for the facts that the machine cannot tell."""
    definition = _read(path := user_path(path))
    if min_duration is not None:
        definition.min_duration = min_duration
    root = user_path(out or ("rehearsal" if rehearsal else "submission")).absolute()
    outcome = Submission(rehearsal=rehearsal, out=str(root), suite=definition.suite, dry_run=dry_run)
    checker = user_path(checker) if checker else None
    try:
        with sole_use(root / RUNS_FOLDER):
            _JOBS[type(definition)](definition, path, checker, outcome, ask, watcher or Watcher()).carry_out()
    except Stopped as stop:
        outcome.status, outcome.reasons = stop.status, stop.reasons
    except OSError as error:
        raise InputError(f"The submission in {root} stopped: {error}. Finished runs are kept.") from error
    return outcome


def _read(path: Path) -> BaseDefinition:
    """The suite and the benchmark decide which keys the rest of the file may have."""
    heading = read_yaml(path, _AnySuite, "submission")
    own, benchmark = _DEFINITIONS[heading.suite], load_benchmark(heading.benchmark)
    if benchmark.conversations:
        if heading.suite != (needed := "inference" if benchmark.rounds else "endpoints"):
            raise InputError(f"{path} is no valid submission. {benchmark.name} needs `suite: {needed}`.")
        own = EdgeDefinition if benchmark.rounds else own
    for suite, other in _DEFINITIONS.items():
        if foreign := sorted(other.model_fields.keys() & heading.model_fields_set - own.model_fields.keys()):
            raise InputError(
                f"{path} is no valid submission. {foreign[0]} is a key of `suite: {suite}` only."
            )
    return own.read(path)
