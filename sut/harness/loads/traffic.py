"""Requests without end: rows lap after lap, and conversations turn after turn."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qsl import Dataset
from sut.harness.dispatcher import Callback, Dispatcher, Query
from sut.options.sweep import SweepOptions
from sut.workloads.prompts import Chats
from sut.workloads.synthetic import PROMPT_STEP, evenly_spread, words


class Turn(NamedTuple):
    row: int
    mark: int | None  # a token that sets this lap's prompts apart from every other lap's
    answers: tuple[str, ...] = ()  # to the turns before it
    output: list[int] | None = None  # the last of them, not yet as text


class Traffic:
    """A cache gains only what it would from real users: a shared beginning, and a conversation's history.

    So a row that comes again is changed. A new salt would do less, since some caches ignore it.
    """

    def __init__(self, dispatcher: Dispatcher, options: SweepOptions, at_random: bool) -> None:
        """Unless `at_random`, a short stretch of rows has about the mix of lengths of them all."""
        self._dispatcher, self._workload, self._options = dispatcher, dispatcher.workload, options
        # Unseeded, so that no server has these prompts from another curve or an earlier sweep.
        self._random = np.random.default_rng()
        self._shared = _shared_length(self._workload.dataset)
        self._longest = self._workload.prompt_lengths.max()
        self._openings = self._laps(at_random)
        self._waiting = deque[Turn]()
        self.outgrown = 0  # conversations that ended early, for want of context

    def _laps(self, at_random: bool) -> Iterator[Turn]:
        dataset, marks = self._workload.dataset, [None]
        if self._options.prefix_cache and not self._options.input_tokens:
            marks = self._random.permutation(words(self._workload.model)).tolist()
        even = np.arange(len(dataset))  # as made-up prompts are
        if not self._options.input_tokens:
            ranks = evenly_spread(len(dataset), PROMPT_STEP).argsort().argsort()
            even = dataset.lengths.argsort(kind="stable")[ranks]
        for mark in itertools.cycle(marks):
            rows = self._random.permutation(even) if at_random else even
            yield from (Turn(row, mark) for row in rows.tolist())

    def send(self, at: float, on_done: Callback, count: int = 1) -> list[Query]:
        """The next turns of the conversations that have waited longest, or else new ones."""
        turns: dict[Query, Turn] = {}
        for _ in range(count):
            turn, prompt = self._next()
            if turn.mark is not None:
                rest = prompt[self._shared + (len(prompt) == self._longest) :]  # the SUT has room for no more
                prompt = np.concatenate([prompt[: self._shared], [turn.mark], rest], dtype=np.int32)
            turns[self._dispatcher.query(turn.row, at, prompt)] = turn

        def answered(query: Query) -> None:
            workload, turn = self._workload, turns.pop(query)
            if isinstance(workload, Chats) and len(turn.answers) + 1 < len(workload.chats[turn.row].turns):
                self._waiting.append(turn._replace(output=query.output))
            on_done(query)

        self._dispatcher.submit(queries := list(turns), answered)
        return queries

    def _next(self) -> tuple[Turn, np.ndarray]:
        workload = self._workload
        while self._waiting and isinstance(workload, Chats):
            row, mark, answers, output = self._waiting.popleft()
            answers += (workload.model.tokenizer.decode(output, skip_special_tokens=True),)
            if len(prompt := workload.prompt_after(row, answers)) <= self._longest:
                return Turn(row, mark, answers), prompt
            self.outgrown += 1
        prompt = workload.dataset.prompt((turn := next(self._openings)).row)
        if self._options.input_tokens:
            shared, own = np.split(prompt, [self._options.shared_prefix])
            prompt = np.concatenate([shared, self._random.permutation(own)])
        return turn, prompt


def _shared_length(dataset: Dataset) -> int:
    """Of what all prompts begin with. 0 if they are all one, which real users' would not be."""
    starts = dataset.offsets[:-1]
    places = range(dataset.lengths.min())
    return next((place for place in places if np.ptp(dataset.tokens[starts + place])), 0)
