"""From an accuracy log to a Score."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from accuracy.executor import Executor
from accuracy.graders import OWN, grader_named
from accuracy.grades import Grade, GradingTask, grade_all
from accuracy.log import LOG_NAME, Entry, read_entries
from accuracy.payload import find_token_dtype, reporting_warnings, token_ids
from accuracy.reasoning import conclusions
from accuracy.relevance import unrelatedness
from accuracy.result import Bound, Score, ScoredAnswer, missed_bounds
from accuracy.scheme import Scheme
from accuracy.sentences import sentence_splitter
from accuracy.totals import Row, totals
from qsl import InputError, Tokenizer
from qsl.files import user_path

_DECODE_BATCH = 1024
_UNENDED = "its reasoning never ended"


def score_log(
    log: Path,
    references: list[str],
    tokenizer: Tokenizer,
    *,
    scheme: Scheme | None = None,
    kinds: list[str] | None = None,
    token_dtype: str | None = None,
    vocab_size: int = 0,
    expected_samples: int | None = None,
    bounds: Mapping[str, Bound] | None = None,
    remedy: str = "",
    progress: Callable[[int, int], None] | None = None,
    ids: list[str] | None = None,
    livecodebench: Path | None = None,
    journal: Path | None = None,
    max_new_tokens: int | None = None,
    eos: Collection[int] = (),
    reasoning_opened: bool | None = None,
    proven: bool = False,
    stop_sequences: Collection[Sequence[int]] = (),
    from_text: bool = False,
) -> Score:
    """`log` is the file or its folder. One that is partial, or has answers left unscored, never passes.

    `vocab_size` is the model's, which may exceed the tokenizer's. `remedy` says how to score what we cannot.
    MBXP's rows need their `ids`. `livecodebench` is the file or folder of its tests, else the hub's are used.
    Programs' verdicts are kept in the file `journal`, and a later call runs only those that it lacks.
    `reasoning_opened`: whether the prompts end by opening the reasoning, if that is known.
    `proven`: the log is known to be of these references and this tokenizer, however poor its answers are.
    `from_text`: the ids are known to be those of a server's text, with an EOS unless that was cut off.
    """
    scheme, bounds = scheme or Scheme(), dict(bounds or {})
    expected = len(references) if expected_samples is None else expected_samples
    if not 1 <= expected <= len(references):
        raise InputError(f"{expected} samples are expected, but the dataset has {len(references)} rows")
    if unknown := [metric for metric in bounds if metric not in scheme.metrics]:
        raise InputError(
            f"there is a bound on {unknown[0]!r}, but the metrics are {', '.join(scheme.metrics)}"
        )
    keys = scheme.keys_for(kinds, len(references))

    path = user_path(log)
    if path.is_dir():
        path /= LOG_NAME
    logged = read_entries(path)
    dtype = find_token_dtype(logged, token_dtype, path)
    firsts = _first_for_each_row(logged, len(references), path)
    entries = logged if scheme.duplicates == "scored" else firsts
    outputs = [token_ids(entry, dtype, max(len(tokenizer), vocab_size), path) for entry in entries]
    texts = []
    for start in range(0, len(outputs), _DECODE_BATCH):
        batch = [ids.tolist() for ids in outputs[start : start + _DECODE_BATCH]]
        texts += tokenizer.batch_decode(batch, skip_special_tokens=not scheme.special_tokens)

    eos = eos or {getattr(tokenizer, "eos_token_id", -1)}
    parts: Sequence[str | None] = texts
    if not scheme.as_official:
        lists = [output.tolist() for output in outputs]
        parts = conclusions(lists, texts, tokenizer, eos, reasoning_opened, scheme.special_tokens)

    indices = [entry.qsl_idx for entry in entries]
    graders = [scheme.graders[keys[index]] for index in indices]
    tasks = [
        GradingTask(name, references[index], part, index, scheme.as_official)
        for name, index, part in zip(graders, indices, parts, strict=True)
        if part is not None
    ]
    prose = [(task.reference, task.answer) for task in tasks if "rougeL" in grader_named(task.grader).metrics]
    if (unrelated := unrelatedness(prose)) and not proven:
        raise InputError(
            f"{unrelated} So {path} seems to be of another dataset, row order or tokenizer. Give those of "
            "its run. If you did, the model ignores its prompts, and `sut score --trust-log` scores it."
        )
    programs = [task for task in tasks if grader_named(task.grader).runs]
    executor = Executor(
        programs, ids, livecodebench and user_path(livecodebench), scheme.livecodebench_release
    )
    grades = _grades(tasks, executor, journal, progress or (lambda *_: None))
    rows, graded = [], iter(grades)
    for index, grader, part, output in zip(indices, map(grader_named, graders), parts, outputs, strict=True):
        grade = Grade(dict.fromkeys(grader.metrics, 0.0), 0, _UNENDED) if part is None else next(graded)
        rows.append(Row(keys[index], kinds[index] if kinds else "", grader, grade, len(output)))
    scores, unscored, intervals = totals(rows, len(logged), scheme)
    if remedy:
        for metric in {
            metric for row in rows if row.grader.runs and row.grade.needs for metric in row.grader.metrics
        }:
            unscored[metric] += f". {remedy}"

    failures = missed_bounds(scores, {name: bound for name, bound in bounds.items() if name not in unscored})
    warnings = executor.warnings() + _scale_warnings(tasks, grades)
    if bounds:
        spared = set(scheme.sentence_metrics) - set(bounds)
        failures += [f"{name} is not scored: {why}" for name, why in unscored.items() if name not in spared]
    if len(firsts) < expected:
        coverage = f"it covers {len(firsts)} of {expected} samples"
        warnings.append(f"The log is partial: {coverage}, and the scores describe only those.")
        if bounds:
            failures.append(f"the log is partial: {coverage}")
    if repeats := len(logged) - len(firsts):
        which = "all are" if scheme.duplicates == "scored" else "each sample's first is"
        warnings.append(f"{repeats} of {len(logged)} entries repeat a sample; {which} scored.")
    if unended := len(entries) - len(tasks):
        warnings.append(
            f"The reasoning never ended in {unended:,} of {len(entries):,} answers, which score 0."
        )
    if unrelated:
        warnings.append(f"{unrelated} The model ignores its prompts, or the SUT mixes up its answers.")
    warnings += reporting_warnings(entries, dtype)
    ends = [*([token] for token in eos), *map(list, stop_sequences)]
    return Score(
        scores=scores,
        token_dtype=dtype,
        passed=not failures if bounds else None,
        failures=failures,
        warnings=warnings,
        bounds=bounds,
        unscored=unscored,
        answers=[
            _answer(index, text, references[index], row)
            for index, text, row in zip(indices, texts, rows, strict=True)
        ],
        form=scheme.form,
        intervals=intervals,
        at_token_limit=max_new_tokens and _cut_off(outputs, 0 if from_text else max_new_tokens, ends),
    )


def _cut_off(outputs: list[NDArray[np.integer]], least: int, ends: list[list[int]]) -> int | None:
    """None if an answer under `least` tokens has no ending. It may have lost its EOS, or be cut-off text."""
    unended = [ids for ids in outputs if ids.size and all(ids[-len(end) :].tolist() != end for end in ends)]
    return len(unended) if all(ids.size >= least for ids in unended) else None


def _grades(
    tasks: list[GradingTask],
    executor: Executor,
    journal: Path | None,
    progress: Callable[[int, int], None],
) -> list[Grade]:
    texts = [task for task in tasks if not grader_named(task.grader).runs]
    splitter = sentence_splitter() if any(grader_named(task.grader).by_sentence for task in texts) else None
    read = iter(grade_all(texts, splitter, lambda done: progress(done, len(tasks))))
    run = iter(executor.grades(journal, lambda done: progress(len(texts) + done, len(tasks))))
    return [next(run if grader_named(task.grader).runs else read) for task in tasks]


def _scale_warnings(tasks: list[GradingTask], grades: list[Grade]) -> list[str]:
    highest: dict[str, float] = {}
    for task, grade in zip(tasks, grades, strict=True):
        if OWN.fullmatch(task.grader):
            highest[task.grader] = max(highest.get(task.grader, 0), *grade.figures.values())
    return [
        f"The grader {name} gave no score above 1. Scores go up to 100, which True also stands for."
        for name, score in highest.items()
        if 0 < score <= 1
    ]


def _first_for_each_row(entries: list[Entry], rows: int, path: Path) -> list[Entry]:
    first: dict[int, Entry] = {}
    for entry in entries:
        if not 0 <= entry.qsl_idx < rows:
            raise InputError(
                f"{path}: {entry} is outside the dataset's {rows} rows. Is the log from another dataset?"
            )
        first.setdefault(entry.qsl_idx, entry)
    return list(first.values())


def _answer(index: int, text: str, reference: str, row: Row) -> ScoredAnswer:
    metric = row.grader.metrics[0]
    figure = row.grade.figures.get(metric)
    score = None if figure is None else round(figure * row.grader.scale, 4)
    why = f"it needs {row.grade.needs}" if figure is None else row.grade.why or None
    return ScoredAnswer(index, metric, score, text, reference, why)
