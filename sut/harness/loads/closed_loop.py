"""A closed loop: each user sends its next request the moment that it has its answer."""

import itertools
import threading
import time
from collections.abc import Iterator

import numpy as np

from sut.harness.dispatcher import Callback, Dispatcher, Query

Prompts = Iterator[tuple[int, np.ndarray]]  # each with its row


class ClosedLoop:
    def __init__(self, dispatcher: Dispatcher, prompts: Prompts, on_answer: Callback) -> None:
        """`on_answer` hears of one answer at a time, once its user has sent the next request."""
        self._dispatcher, self._prompts, self._on_answer = dispatcher, prompts, on_answer
        self._answering = threading.Lock()
        self.sending = True

    def start(self, users: int, at: float) -> None:
        for row, prompt in list(itertools.islice(self._prompts, users)):
            self._send(row, prompt, at)

    def stop(self) -> None:
        self.sending = False
        self._dispatcher.drain()

    def _send(self, row: int, prompt: np.ndarray, at: float) -> None:
        self._dispatcher.submit([self._dispatcher.query(row, at, prompt)], self._answered)

    def _answered(self, query: Query) -> None:
        """On the backend's thread, so that the next request waits before the backend looks for one."""
        with self._answering:
            if self.sending:
                self._send(*next(self._prompts), time.perf_counter())
            self._on_answer(query)
