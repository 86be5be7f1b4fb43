"""`sut compare`: two runs, each of them ours or another harness's."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path

from accuracy import Score
from qsl import InputError
from qsl.files import user_path
from sut.commands.score import benchmark_of, score
from sut.comparison.any_harness import read_any
from sut.comparison.load import Run, by_row, names_of
from sut.comparison.outcome import Comparison, Tolerances
from sut.comparison.verdict import judge
from sut.progress import Watcher
from sut.records.result import RunResult
from sut.records.samples import AnswerRecord
from sut.workloads.benchmark import load_benchmark


def compare(
    old: Path | str,
    new: Path | str,
    *,
    max_slowdown: float | None = None,
    max_latency_rise: float | None = None,
    max_score_drop: float | None = None,
    benchmark: str | None = None,
    model: str | None = None,
    dataset: Path | str | None = None,
    trust_pickle: bool = False,
    trust_remote_code: bool = False,
    watcher: Watcher | None = None,
    revision: str | None = None,
) -> Comparison:
    """Each run is a folder, or a log in it. Tolerances are in percent. Different work raises InputError.

    `benchmark`, `model`, `revision` and `dataset` are for scoring another harness's log, as in `sut.score`.
    """
    tolerances, watcher = Tolerances(max_slowdown, max_latency_rise, max_score_drop), watcher or Watcher()
    paths = [user_path(old), user_path(new)]
    watcher.progress("Reading the runs")
    runs = [read_any(path, name) for path, name in zip(paths, names_of(paths), strict=True)]
    scorer = partial(score, trust_pickle=trust_pickle, trust_remote_code=trust_remote_code, watcher=watcher)
    for run, other in (runs, runs[::-1]):
        if run.ours or not run.log:
            continue
        name = model or (load_benchmark(benchmark).model if benchmark else other.result.model)
        meant = revision or (other.result.revision if name == other.result.model else None)
        scoring = partial(scorer, revision=meant)
        if benchmark or model or dataset:
            _add_score(run, scoring(run.log, benchmark=benchmark, model=model, dataset=dataset))
        elif other.ours and other.answers:
            try:
                _add_score(run, _scorer_of(other.result, scoring)(run.log))
            except InputError as error:
                run.notes.append(f"{run.name} was not scored as {other.name} was: {error}")
    return judge(runs[0], runs[1], tolerances)


def _scorer_of(ours: RunResult, scorer: Callable[..., Score]) -> Callable[[Path], Score]:
    benchmark, dataset = benchmark_of(ours), ours.dataset.get("path")
    if load_benchmark(benchmark).for_mode(accuracy=True).scoring.runs_programs:
        raise InputError("that runs the programs in its answers. To do so, give --benchmark and --dataset.")
    return partial(scorer, benchmark=benchmark, dataset=dataset, model=ours.model)


def _add_score(run: Run, scored: Score) -> None:
    result = run.result
    result.scores, result.approximate_scores = (result.scores or {}) | scored.scores, []
    run.answers = by_row(AnswerRecord(**asdict(answer), prompt=None) for answer in scored.answers)
