"""A closed loop: each user sends its next request the moment that it has its answer."""

import threading
import time

from sut.harness.dispatcher import Callback, Dispatcher, Query
from sut.harness.loads.traffic import Traffic


class ClosedLoop:
    def __init__(self, dispatcher: Dispatcher, traffic: Traffic, on_answer: Callback) -> None:
        """`on_answer` hears of one answer at a time, once its user has sent the next request."""
        self._dispatcher, self._traffic, self._on_answer = dispatcher, traffic, on_answer
        self._answering = threading.Lock()
        self.sending = True

    def start(self, users: int, at: float) -> None:
        with self._answering:
            self._traffic.send(at, self._answered, users)

    def stop(self) -> None:
        self.sending = False
        self._dispatcher.drain()

    def _answered(self, query: Query) -> None:
        """On the backend's thread, so that the next request waits before the backend looks for one."""
        with self._answering:
            if self.sending:
                self._traffic.send(time.perf_counter(), self._answered)
            self._on_answer(query)
