"""Scoring a run's accuracy log, and holding any later scoring to the same answers, data and tokenizer."""

from __future__ import annotations

import functools
import shlex
from dataclasses import asdict
from itertools import chain
from pathlib import Path

import platformdirs

from accuracy import Score, score_log
from accuracy.log import LOG_NAME
from accuracy.reasoning import opens_reasoning
from qsl import InputError
from qsl.files import sha256_of
from sut.backends.loaded_code import digest_of
from sut.harness.fingerprint import text_digest
from sut.harness.inputs import Inputs
from sut.harness.scorability import row_ids
from sut.model_files import ModelFiles
from sut.options import RunOptions
from sut.progress import Watcher
from sut.records.result import ANSWERS_FILE, SCORES_FILE, RunResult
from sut.records.samples import AnswerRecord
from sut.records.storage import json_line
from sut.workloads.benchmark import Benchmark, TokenSequences
from sut.workloads.workload import Workload

PROMPT_CHARACTERS = 500  # of a prompt's end, in answers.jsonl
PROMPT_END_TOKENS = 32  # hold any mark that opens reasoning


def wrote(run: RunResult, log: Path) -> bool:
    """Whether the log, or the one in that folder, is still the run's."""
    recorded = run.scored_from.get("log")
    return not recorded or recorded == digest_of(_log_file(log))


def require_inputs_of(run: RunResult, dataset: Path, sha256: str, model: ModelFiles) -> None:
    if run.dataset.get("sha256") not in (None, sha256):
        raise InputError(
            f"The log is of another dataset: the content of {dataset} is not what its run read. Give "
            "--dataset with the file as it was then, or repeat the run."
        )
    if run.scored_from.get("tokenizer") not in (None, _vocabulary_digest(model)):
        raise InputError(
            f"The log is of another tokenizer: {model.name} does not have the vocabulary that its run had "
            f"from {run.model}. Give --model with that one, or repeat the run."
        )


@functools.lru_cache(1)
def _vocabulary_digest(model: ModelFiles) -> str:
    vocabulary = model.tokenizer.get_vocab()
    return text_digest("\0".join(sorted(vocabulary, key=vocabulary.get)))


def record_answers(result: RunResult, workload: Workload) -> None:
    """What any later scoring of the run's log must know, and be held to."""
    log = _log_file(Path(result.out))
    result.scored_from = {"log": digest_of(log), "tokenizer": _vocabulary_digest(workload.model)}
    end = workload.dataset.prompt(0)[-PROMPT_END_TOKENS:].tolist()  # one template makes every prompt
    result.reasoning_opened = opens_reasoning(workload.model.tokenizer.decode(end))


def score_workload(result: RunResult, inputs: Inputs, options: RunOptions, watcher: Watcher) -> Score:
    """Scores the log of one of our own runs. A trial has no bounds."""
    benchmark, workload = inputs.benchmark, inputs.workload
    folder, dataset, model = Path(result.out), workload.dataset, workload.model
    require_inputs_of(result, dataset.path, dataset.sha256, model)
    return score_log(
        folder,
        dataset.require_references(),
        model.tokenizer,
        scheme=benchmark.scoring,
        kinds=dataset.kinds,
        token_dtype="int32",
        vocab_size=model.vocab_size,
        expected_samples=inputs.schedule.samples,
        bounds=None if options.samples else benchmark.bounds,
        remedy=scoring_advice(benchmark, folder, dataset.path, model),
        progress=functools.partial(watcher.progress, "Scoring"),
        ids=row_ids(benchmark, dataset.path, options.trust_pickle),
        livecodebench=options.livecodebench,
        journal=journal_of(benchmark, folder),
        max_new_tokens=workload.rules.max_new_tokens,
        eos=workload.rules.eos,
        reasoning_opened=result.reasoning_opened,
        proven=True,
        stop_sequences=stop_sequences_of(benchmark),
        from_text=result.declarations.text_only,
    )


def stop_sequences_of(benchmark: Benchmark) -> TokenSequences:
    generation = benchmark.generation
    return [*generation.stop_sequences, *chain(*generation.stop_sequences_by_kind.values())]


def score_run(result: RunResult, inputs: Inputs, options: RunOptions, watcher: Watcher) -> list[str]:
    """Writes accuracy.txt and answers.jsonl, and returns why it did not pass."""
    folder = Path(result.out)
    scored = score_workload(result, inputs, options, watcher)
    (folder / SCORES_FILE).write_text(scored.accuracy_txt(), encoding="utf-8")
    write_answers(folder / ANSWERS_FILE, scored, inputs.workload, watcher)
    result.scores = scored.scores
    result.bounds = {metric: asdict(bound) for metric, bound in scored.bounds.items()}
    result.unscored, result.intervals = scored.unscored, scored.intervals
    result.at_token_limit = scored.at_token_limit
    for warning in scored.warnings:
        watcher.notice(warning)
    return scored.failures


def _log_file(log: Path) -> Path:
    return (log / LOG_NAME if log.is_dir() else log).absolute()


def journal_of(benchmark: Benchmark, log: Path) -> Path | None:
    """In the cache, since a log's folder may be another's, and a verdict that came with it proves nothing."""
    if not (benchmark.scoring.runs_programs and _log_file(log).is_file()):
        return None
    return platformdirs.user_cache_path("llm-sut") / "verdicts" / f"{sha256_of(_log_file(log))[:16]}.jsonl"


def scoring_advice(benchmark: Benchmark, log: Path, dataset: Path, model: ModelFiles) -> str:
    scorer = benchmark.official_scorer
    if scorer is None:
        return ""
    log = _log_file(log)
    arguments = scorer.arguments_for(log=log, dataset=dataset, model=model.folder, folder=log.parent)
    command = shlex.join(["python", scorer.script, *arguments])
    return f"Then run `sut score` on the log. Or, in a clone of mlcommons/inference, run: {command}"


def write_answers(path: Path, scored: Score, workload: Workload | None, watcher: Watcher) -> None:
    answers = sorted(scored.answers, key=lambda answer: answer.qsl_idx)
    try:
        with path.open("w") as file:
            for done, answer in enumerate(answers):
                if done % 256 == 0:
                    watcher.progress("Writing the answers", done, len(answers))
                prompt = _prompt_end(workload, answer.qsl_idx) if workload else None
                file.write(json_line(AnswerRecord(**asdict(answer), prompt=prompt)))
    except OSError as error:  # the largest file, and the result stands without it
        path.unlink(missing_ok=True)
        watcher.notice(f"{path} could not be written: {error.strerror}.")


def _prompt_end(workload: Workload, row: int) -> str:
    tail = workload.dataset.prompt(row)[-4 * PROMPT_CHARACTERS :]  # a token may be a byte
    return workload.model.tokenizer.decode(tail.tolist(), skip_special_tokens=True)[-PROMPT_CHARACTERS:]
