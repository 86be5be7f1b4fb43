"""Grading every answer, with the reference scorers' text processing, on all cores if there is much."""

from __future__ import annotations

import multiprocessing
import signal
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from accuracy.graders import grader_named
from accuracy.sentences import NEED, Splitter
from qsl.cpus import usable_cpus
from qsl.errors import InputError

_CHUNK_TASKS = 256
# For less text than this, starting a process and importing NLTK costs more than it saves.
_CHARACTERS_PER_WORKER = 2_000_000


class GradingTask(NamedTuple):
    grader: str
    reference: str
    answer: str
    row: int
    as_official: bool = False


class Grade(NamedTuple):
    figures: dict[str, float]  # without those that cannot be had here
    characters: int | None  # the answer's share of gen_len, if that can be had
    why: str = ""  # a program failed
    needs: str = ""  # what the missing figures lack


def grade_all(
    tasks: list[GradingTask], splitter: Splitter | None, progress: Callable[[int], None]
) -> list[Grade]:
    grades: list[Grade] = []
    for chunk in _graded_chunks(tasks, splitter):
        grades += chunk
        progress(len(grades))
    return grades


def _graded_chunks(tasks: list[GradingTask], splitter: Splitter | None) -> Iterator[list[Grade]]:
    chunks = [tasks[start : start + _CHUNK_TASKS] for start in range(0, len(tasks), _CHUNK_TASKS)]
    score = partial(_grade_chunk, splitter)
    characters = sum(len(task.reference) + len(task.answer) for task in tasks)
    workers = min(usable_cpus(), len(chunks), characters // _CHARACTERS_PER_WORKER)
    if workers < 2 or multiprocessing.current_process().daemon:  # a daemon may not have children
        yield from map(score, chunks)
        return
    # loky starts fresh interpreters: fork is unsafe beside threads, and spawn runs the caller's __main__.
    from joblib.externals import loky

    # Ctrl-C is the parent's to handle; it then kills the workers.
    pool = loky.ProcessPoolExecutor(
        workers, initializer=signal.signal, initargs=(signal.SIGINT, signal.SIG_IGN)
    )
    try:
        for future in [pool.submit(score, chunk) for chunk in chunks]:
            yield future.result()
    finally:
        pool.shutdown(kill_workers=True)


def _grade_chunk(splitter: Splitter | None, tasks: list[GradingTask]) -> list[Grade]:
    grades = []
    for name, reference, answer, row, as_official in tasks:
        grader = grader_named(name)
        grade = grader.official if as_official and grader.official else grader.grade
        assert grade
        if grader.by_sentence and splitter:
            reference, answer = ("\n".join(splitter.tokenize(text.strip())) for text in (reference, answer))
        try:
            figures = grade(reference, answer)
        except InputError as error:
            raise InputError(f"On row {row}, {error}.") from error
        named = dict(zip(grader.metrics, figures if isinstance(figures, tuple) else [figures], strict=True))
        if grader.by_sentence and not splitter:
            exact = {
                metric: figure for metric, figure in named.items() if metric not in grader.sentence_metrics
            }
            grades.append(Grade(exact, None, needs=NEED))
        else:
            grades.append(Grade(named, len(answer) if grader.by_sentence else 0))
    return grades
