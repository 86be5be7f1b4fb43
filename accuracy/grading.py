"""Grading every answer, with the reference scorers' text processing, on all cores if there is much."""

from __future__ import annotations

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, Protocol

from accuracy.graders import GRADERS
from qsl.cpus import affinity, within_quota

_CHUNK_TASKS = 256
# For less text than this, starting a process and importing NLTK costs more than it saves.
_CHARACTERS_PER_WORKER = 2_000_000


class GradingTask(NamedTuple):
    grader: str
    reference: str
    answer: str


class Grade(NamedTuple):
    figures: dict[str, float]  # empty where the grader cannot run here
    characters: int  # the answer's share of gen_len


class Splitter(Protocol):
    def tokenize(self, text: str) -> list[str]: ...


def sentence_splitter() -> tuple[Splitter, bool]:
    """NLTK's English splitter and True or, where its data is not installed, an untrained one and False."""
    from nltk.tokenize.punkt import PunktSentenceTokenizer, PunktTokenizer

    try:
        return PunktTokenizer("english"), True
    except LookupError:
        return PunktSentenceTokenizer(), False


def grade_all(
    tasks: list[GradingTask], splitter: Splitter, progress: Callable[[int, int], None] | None
) -> list[Grade]:
    grades: list[Grade] = []
    for chunk in _graded_chunks(tasks, splitter):
        grades += chunk
        if progress:
            progress(len(grades), len(tasks))
    return grades


def _graded_chunks(tasks: list[GradingTask], splitter: Splitter) -> Iterator[list[Grade]]:
    chunks = [tasks[start : start + _CHUNK_TASKS] for start in range(0, len(tasks), _CHUNK_TASKS)]
    score = partial(_grade_chunk, splitter)
    characters = sum(len(task.reference) + len(task.answer) for task in tasks)
    cpus = within_quota(len(affinity()) or os.cpu_count() or 1)
    workers = min(cpus, len(chunks), characters // _CHARACTERS_PER_WORKER)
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


def _grade_chunk(splitter: Splitter, tasks: list[GradingTask]) -> list[Grade]:
    grades = []
    for name, reference, answer in tasks:
        grader = GRADERS[name]
        if grader.by_sentence:
            reference, answer = ("\n".join(splitter.tokenize(text.strip())) for text in (reference, answer))
        figures = grader.grade(reference, answer) if grader.grade else ()
        named = zip(grader.metrics, figures if isinstance(figures, tuple) else [figures], strict=False)
        grades.append(Grade(dict(named), len(answer) if grader.by_sentence else 0))
    return grades
