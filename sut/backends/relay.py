"""A replica's end of the connection. To its SUT it is an inbox like any other."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import NoReturn

from sut.backends.replicas.messages import Ask, Cancel, Command, Grant, RequestFailed, Tokens
from sut.request import Inbox, Listener, Request
from sut.system.messages import Failed

FLUSH_SECONDS = 0.1


class Relay(Listener):
    """Sends tokens to the driver: at once if LoadGen times them (the first and the last), or else in bulk."""

    def __init__(self, send: Callable[[object], None], streams: bool = False) -> None:
        """With `streams`, clients are reading, so each step's tokens go as soon as it ends."""
        self._send, self._streams = send, streams
        self._by_id: dict[int, Request] = {}
        self._open: dict[Request, tuple[int, int]] = {}  # each one's id, and how many tokens were sent
        self._lock = threading.Lock()
        self._ended: list[tuple[int, list[int], bool]] = []  # finished answers that wait for a flush
        self._active = threading.Event()
        self.unhurried = False  # if true, first and last tokens are sent in bulk too

    def expect(self, request: Request, request_id: int) -> None:
        with self._lock:
            self._open[request] = request_id, 0
            self._by_id[request_id] = request

    def find(self, request_id: int) -> Request | None:
        """None once it has ended."""
        return self._by_id.get(request_id)

    def _unsent(self, request: Request) -> tuple[int, list[int]]:
        request_id, sent = self._open[request]
        tokens = request.output[sent:]
        self._open[request] = request_id, sent + len(tokens)
        return request_id, tokens

    def first_token(self, request: Request) -> None:
        if not self.unhurried:
            with self._lock:
                if request in self._open:  # another thread may have just cancelled it
                    self._send(Tokens([(*self._unsent(request), False)]))

    def finished(self, request: Request) -> None:
        with self._lock:
            answer = *self._unsent(request), True
            del self._open[request], self._by_id[answer[0]]
            if self.unhurried:
                self._ended.append(answer)
                self._active.set()
            else:
                self._send(Tokens([answer]))

    def failed(self, request: Request, error: BaseException) -> None:
        with self._lock:
            request_id, _ = self._open.pop(request)
            del self._by_id[request_id]
            self._send(RequestFailed(request_id, Failed.of(error)))

    def tokens(self, count: int) -> None:
        if not self._active.is_set():
            self._active.set()

    def alive(self) -> None:
        self.tokens(0)

    def flush(self) -> None:
        with self._lock:
            unsent = [
                (request_id, tokens, False) for request_id, tokens in map(self._unsent, self._open) if tokens
            ]
            self._send(Tokens(self._ended + unsent))
            self._ended = []

    def keep_flushing(self) -> NoReturn:
        """Runs on a thread of its own. It sends nothing for an idle or stuck SUT, so that a hang shows."""
        while True:
            self._active.wait()
            if not self._streams:
                time.sleep(FLUSH_SECONDS)
            self._active.clear()
            self.flush()


class RemoteInbox(Inbox):
    """Holds the requests granted to this replica, and asks the driver for more when the SUT wants more."""

    def __init__(self, relay: Relay, send: Callable[[object], None]) -> None:
        super().__init__(relay)
        self._relay, self._send = relay, send
        self._asking = threading.Lock()
        self._notified = False
        self._reply: Grant | None = None

    @property
    def closed(self) -> bool:
        return self._closed

    def hear(self, message: Command | Grant | Cancel) -> None:
        if isinstance(message, Cancel):
            if request := self._relay.find(message.request_id):
                self.withdraw(request)
                request.cancel()
            return
        with self._changed:
            if isinstance(message, Grant):
                for request_id, row, prompt, rules in message.requests:
                    self._waiting.append(Request(row, prompt, rules, self._relay))
                    self._relay.expect(self._waiting[-1], request_id)
                self._notified, self._reply = message.more, message
                self._relay.unhurried = message.unhurried
            else:
                self._notified, self._closed = message is Command.NOTIFY, message is Command.CLOSE
            self._changed.notify_all()

    def _ask(self, room: int) -> Grant | None:
        with self._asking:
            if not self._notified:
                return None
            self._reply = None
            self._send(Ask(room))
            with self._changed:
                return self._changed.wait_for(lambda: self._reply)

    def wait(self) -> bool:
        # A SUT expects `take` to give a request once this has returned True. So one is fetched now: left in
        # the driver's queue, it could go to another replica first.
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._notified or self._closed)
                if self._waiting or self._closed:
                    return bool(self._waiting)
            self._ask(1)

    def peek(self) -> Request | None:
        # The request stays in the driver's queue. The SUT may look at it and decide not to take it, and
        # another replica must then be able to.
        if held := super().peek():
            return held
        reply = self._ask(0)
        return Request(*reply.first) if reply and reply.first else None

    def take(self, limit: int) -> list[Request]:
        if (room := limit - len(self._waiting)) > 0:
            self._ask(room)
        return super().take(limit)
