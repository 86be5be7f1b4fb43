"""`sut score`: an accuracy log from any SUT, with a benchmark's model and data or those of its own run."""

from __future__ import annotations

import contextlib
import functools
import shlex
from dataclasses import replace
from pathlib import Path

from accuracy import Score, score_log
from accuracy.graders import OWN
from qsl import InputError, load_answer_key
from qsl.files import sha256_of, user_path
from sut.harness.scorability import check_references, row_ids
from sut.harness.scores import (
    journal_of,
    require_inputs_of,
    scoring_advice,
    stop_sequences_of,
    write_answers,
    wrote,
)
from sut.progress import Watcher
from sut.records.result import RunResult
from sut.workloads.benchmark import load_benchmark
from sut.workloads.workload import find_dataset, find_model


def score(
    log: Path | str,
    *,
    dataset: Path | str | None = None,
    model: str | None = None,
    benchmark: str | None = None,
    token_dtype: str | None = None,
    samples: int | None = None,
    trust_pickle: bool = False,
    trust_remote_code: bool = False,
    watcher: Watcher | None = None,
    revision: str | None = None,
    livecodebench: Path | str | None = None,
    answers: Path | str | None = None,
    trust_log: bool = False,
) -> Score:
    """`log` is mlperf_log_accuracy.json or its folder. `samples` says that it covers only the first rows.

    `answers` is a new file, which gets what a run's answers.jsonl has, less the prompts.
    """
    log, watcher = user_path(log), watcher or Watcher()
    if not log.exists():
        raise InputError(f"The accuracy log {log} does not exist.")
    answers = user_path(answers) if answers else None
    if answers and (answers.exists() or not answers.parent.is_dir()):
        raise InputError(f"--answers must name a new file in a folder that exists, and {answers} is none.")
    watcher.progress("Reading the log and the dataset")
    own_run, limit = _run_of(log), None
    if not (own_run or dataset or benchmark):
        raise InputError(
            f"No result.json beside {log} is of the run that wrote it, so nothing tells its dataset and "
            "tokenizer. Give --benchmark, or --dataset and --model."
        )
    if own_run:
        benchmark = benchmark or benchmark_of(own_run, dataset)
        revision = revision or (own_run.revision if model in (None, own_run.model) else None)
        model, dataset = model or own_run.model, dataset or own_run.dataset.get("path")
        livecodebench = livecodebench or own_run.options.get("livecodebench")
        limit = own_run.options.get("max_new_tokens")
    definition = load_benchmark(benchmark or "demo").for_mode(accuracy=True)
    definition.refuse_if_agentic()
    if dataset and not (model or benchmark):
        raise InputError(
            "Give --model or --benchmark: the log's tokens mean nothing without their tokenizer."
        )
    files = find_model(definition, model, trust_remote_code, revision)
    path = find_dataset(definition, user_path(dataset) if dataset else None, files)
    if own_run:
        require_inputs_of(own_run, path, sha256_of(path), files)
    references, kinds = load_answer_key(path, definition.dataset.columns, trust_pickle=trust_pickle)
    if unreadable := check_references(
        definition, benchmark or "demo", references, kinds, definition.official
    ):
        watcher.notice(unreadable)
    vocab_size, eos = 0, frozenset[int]()
    with contextlib.suppress(InputError):  # a tokenizer alone will do
        vocab_size = files.vocab_size
        eos = files.eos
    scored = score_log(
        log,
        references,
        files.tokenizer,
        scheme=definition.scoring,
        kinds=kinds,
        token_dtype=token_dtype,
        vocab_size=vocab_size,
        expected_samples=samples,
        bounds=definition.bounds,
        remedy=scoring_advice(definition, log, path, files),
        progress=functools.partial(watcher.progress, "Scoring"),
        ids=row_ids(definition, path, trust_pickle),
        livecodebench=Path(livecodebench) if livecodebench else None,
        journal=journal_of(definition, log),
        max_new_tokens=limit or (definition.generation.max_new_tokens if benchmark else None),
        eos=eos,
        reasoning_opened=own_run.reasoning_opened if own_run else None,
        proven=trust_log or bool(own_run),
        stop_sequences=stop_sequences_of(definition),
        from_text=bool(own_run and own_run.declarations.text_only),
    )
    if answers:
        write_answers(answers, scored, None, watcher)
    if size_violation := definition.size_violation(len(references), accuracy=True):
        scored = replace(scored, warnings=[size_violation, *scored.warnings])
    return scored


def _run_of(log: Path) -> RunResult | None:
    with contextlib.suppress(InputError):  # another SUT's log has no result.json of ours beside it
        if wrote(run := RunResult.load(log if log.is_dir() else log.parent), log):
            return run
    return None


def benchmark_of(run: RunResult, dataset: Path | str | None = None) -> str:
    """The folder may be another's, so what its result.json names is used only if that runs no code."""
    name = run.options.get("benchmark") or run.benchmark
    definition = load_benchmark(name).for_mode(accuracy=True)
    if own := next(filter(OWN.fullmatch, definition.scoring.graders.values()), None):
        raise InputError(
            f"The run's benchmark has the grader {own}, which is Python code that would run as you. "
            f"If you trust it, add --benchmark {shlex.quote(name)}."
        )
    if not (dataset or run.dataset.get("path")):  # making the demo's would run the model's chat template
        raise InputError("The run's result.json names no dataset. Give --dataset.")
    return name
