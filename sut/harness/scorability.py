"""Whether a dataset's answers can be scored, which is best known before they are made."""

from __future__ import annotations

import sys
from pathlib import Path

from accuracy.graders import OWN
from accuracy.readiness import program_needs, sentence_need, unreadable_references
from qsl import Dataset, InputError
from qsl.files import user_path
from qsl.loader import load_row_ids
from sut.options import RunOptions
from sut.progress import Watcher
from sut.workloads.benchmark import Benchmark, load_benchmark


def check_references(
    benchmark: Benchmark, file: str, references: list[str], kinds: list[str] | None, official: bool
) -> str | None:
    """Refuses those that their grader cannot read. `official` data cannot be mended, so it gets a warning.

    `file` is the benchmark's. A user's own graders are from now on found beside it.
    """
    if any(map(OWN.fullmatch, benchmark.scoring.graders.values())):
        folders = (user_path(file).absolute().parent, Path.cwd())
        sys.path += [str(each) for each in folders if str(each) not in sys.path]  # last, to shadow no library
    problem = unreadable_references(benchmark.scoring, references, kinds)
    if problem and not official:
        raise InputError(f"{problem} Mend them, or choose another column or grader.")
    return problem and f"{problem} They are scored as the official script scores them."


def require_sentence_data(options: RunOptions) -> None:
    """Refuses a run whose bounds could not be judged. A trial has none."""
    if options.accuracy and not options.samples:
        benchmark = load_benchmark(options.benchmark)
        if need := sentence_need(benchmark.scoring, benchmark.bounds):
            raise InputError(f"The bounds of {benchmark.name} cannot be judged: {need}")


def row_ids(benchmark: Benchmark, dataset: Path, trust_pickle: bool) -> list[str] | None:
    wanted = "mbxp" in benchmark.scoring.graders.values()
    return load_row_ids(dataset, trust_pickle=trust_pickle) if wanted else None


def scoring_needs(
    benchmark: Benchmark, dataset: Dataset, options: RunOptions, watcher: Watcher, download: bool = True
) -> list[str]:
    """What this machine lacks to run the answers of an accuracy run, each with its remedy."""
    if not benchmark.scoring.runs_programs:
        return []
    watcher.progress("Trying the sandbox and the tests")
    ids = row_ids(benchmark, dataset.path, options.trust_pickle)
    needs, warnings = program_needs(
        benchmark.scoring, dataset.require_references(), dataset.kinds, ids, options.livecodebench, download
    )
    for warning in warnings:
        watcher.notice(warning)
    return [f"To be scored, {need}." for need in needs]
