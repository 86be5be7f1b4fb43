"""Carries a SUT's tokens to the process that waits for them: the replicas' driver, or the HTTP server."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn, Protocol

from sut.request import Listener, Logprobs, Request, StopRules
from sut.system.messages import Failed

FLUSH_SECONDS = 0.1


class Answer(Protocol):
    """What stands for a SUT's request in the process that waits."""

    rules: StopRules
    logprobs: list[Logprobs]
    cached_tokens: int | None
    counted: int | None
    in_one_piece: bool

    def extend(self, tokens: list[int]) -> None: ...


class Update(NamedTuple):
    """What is new about a request. Every receiver calls `apply`, so a new field is read there alone."""

    request_id: int
    ended: bool
    tokens: list[int]
    logprobs: list[Logprobs]
    cached_tokens: int | None
    in_one_piece: bool
    max_new_tokens: int  # which a server of text may have moved
    counted: int | None = None

    def apply(self, answer: Answer) -> None:
        if self.max_new_tokens != answer.rules.max_new_tokens:
            answer.rules = replace(answer.rules, max_new_tokens=self.max_new_tokens)
        answer.logprobs += self.logprobs
        answer.cached_tokens, answer.in_one_piece = self.cached_tokens, self.in_one_piece
        answer.counted = self.counted
        answer.extend(self.tokens)  # last, since it may end the answer


class Tokens(NamedTuple):
    """With no answers in it, it only shows that the SUT is at work."""

    answers: list[tuple[Any, ...]]  # Updates as plain tuples, which pickle without a call into Python

    def updates(self) -> Iterator[Update]:
        return map(Update._make, self.answers)


class RequestFailed(NamedTuple):
    """The SUT called `request.fail`."""

    request_id: int
    error: Failed


class Cancel(NamedTuple):
    """To the SUT's process: nobody waits for this answer any more."""

    request_id: int


class Relay(Listener):
    """Sends tokens at once if LoadGen times them (the first and the last), or else in bulk."""

    def __init__(self, send: Callable[[object], None], streams: bool = False) -> None:
        """With `streams`, clients are reading, so each step's tokens go as soon as it ends."""
        self._send, self._streams = send, streams
        self._by_id: dict[int, Request] = {}
        self._open: dict[Request, tuple[int, int, int]] = {}  # its id, and the tokens and logprobs sent
        self._lock = threading.Lock()
        self._ended: list[Update] = []  # finished answers that wait for a flush
        self._active = threading.Event()
        self.unhurried = False  # if true, first and last tokens are sent in bulk too

    def expect(self, request: Request, request_id: int) -> None:
        with self._lock:
            self._open[request] = request_id, 0, 0
            self._by_id[request_id] = request

    def find(self, request_id: int) -> Request | None:
        """None once it has ended."""
        return self._by_id.get(request_id)

    def _send_tokens(self, updates: list[Update]) -> None:
        self._send(Tokens(list(map(tuple, updates))))

    def _unsent(self, request: Request, ended: bool = False) -> Update:
        request_id, sent, scored = self._open[request]
        tokens, logprobs = request.output[sent:], request.logprobs[scored:]
        self._open[request] = request_id, sent + len(tokens), scored + len(logprobs)
        whole, most = ended and request.in_one_piece, request.rules.max_new_tokens
        return Update(
            request_id, ended, tokens, logprobs, request.cached_tokens, whole, most, request.counted
        )

    def first_token(self, request: Request) -> None:
        if not self.unhurried:
            with self._lock:
                if request in self._open:  # another thread may have just cancelled it
                    self._send_tokens([self._unsent(request)])

    def finished(self, request: Request) -> None:
        with self._lock:
            answer = self._unsent(request, ended=True)
            del self._open[request], self._by_id[answer.request_id]
            if self.unhurried:
                self._ended.append(answer)
                self._active.set()
            else:
                self._send_tokens([answer])

    def failed(self, request: Request, error: BaseException) -> None:
        with self._lock:
            request_id, *_ = self._open.pop(request)
            del self._by_id[request_id]
            self._send(RequestFailed(request_id, Failed.of(error)))

    def tokens(self, count: int) -> None:
        if not self._active.is_set():
            self._active.set()

    def alive(self) -> None:
        self.tokens(0)

    def tell(self, message: object) -> None:
        with self._lock:
            self._send(message)

    def flush(self) -> None:
        with self._lock:
            grown = [request for request, (_, sent, _) in self._open.items() if len(request.output) > sent]
            self._send_tokens([*self._ended, *map(self._unsent, grown)])
            self._ended = []

    def keep_flushing(self) -> NoReturn:
        """Runs on a thread of its own. It sends nothing for an idle or stuck SUT, so that a hang shows."""
        while True:
            self._active.wait()
            if not self._streams:
                time.sleep(FLUSH_SECONDS)
            self._active.clear()
            self.flush()
