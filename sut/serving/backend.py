"""The supervised SUT, as the HTTP side sees it."""

from __future__ import annotations

import asyncio
import itertools
import pickle
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import cast

from sut.backends.occupancy import Occupancy
from sut.backends.relay import Cancel, RequestFailed, Tokens
from sut.serving.choices import Choice
from sut.serving.errors import ApiError
from sut.serving.messages import NewRequests, ServerLimits

LENGTH = struct.Struct("!i")  # precedes each pickle, as the worker's multiprocessing Connection has it


class Backend(asyncio.Protocol):
    """Not a Connection itself, which would block every client while a stuck SUT neither reads nor writes."""

    def __init__(self) -> None:
        self.limits: asyncio.Future[ServerLimits] = asyncio.get_running_loop().create_future()
        self.failure: ApiError | None = None
        self.occupancy = Occupancy(0)  # as last reported
        self._open: dict[int, tuple[Choice, asyncio.Event]] = {}
        self._ids = itertools.count()
        self._unread = bytearray()

    def __len__(self) -> int:
        """The answers that run or wait."""
        return len(self._open)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        unread = self._unread
        unread += data
        while len(unread) >= LENGTH.size:
            if len(unread) < (end := LENGTH.size + LENGTH.unpack_from(unread)[0]):
                return
            self._hear(pickle.loads(unread[LENGTH.size : end]))
            del unread[:end]

    def _hear(self, message: Tokens | RequestFailed | Occupancy | ServerLimits) -> None:
        if isinstance(message, Tokens):
            for update in message.updates():
                if entry := (self._open.pop if update.ended else self._open.get)(update.request_id, None):
                    update.apply(entry[0])
                    entry[1].set()
        elif isinstance(message, RequestFailed):
            request_id, error = message
            verb, status = ("refused this", 400) if error.refusal else ("failed", 500)
            self._fail(request_id, ApiError(f"The backend {verb}: {error.cause}", status=status))
        elif isinstance(message, Occupancy):
            self.occupancy = message
        else:
            self.limits.set_result(message)

    @contextmanager
    def answering(self, choices: Sequence[Choice]) -> Iterator[asyncio.Event]:
        """Gives an event that is set whenever a choice has news. Leaving cancels the unfinished."""
        if self.failure:
            raise self.failure
        news, requests = asyncio.Event(), []
        for choice in choices:
            choice.id = next(self._ids)
            self._open[choice.id] = choice, news
            requests.append((choice.id, choice.index, choice.prompt, choice.rules))
        self._send(NewRequests(requests))
        try:
            yield news
        finally:
            for choice in choices:
                self.cancel(choice)

    def cancel(self, choice: Choice) -> None:
        if self._open.pop(choice.id, None):
            self._send(Cancel(choice.id))

    def fail(self, cause: str) -> None:
        """Fails every open request, and all later ones."""
        self.failure = ApiError(cause, status=503)
        for request_id in list(self._open):
            self._send(Cancel(request_id))
            self._fail(request_id, self.failure)

    def close(self) -> None:
        """No request is open, and none will come."""
        self._send(None)

    def _fail(self, request_id: int, error: ApiError) -> None:
        if entry := self._open.pop(request_id, None):
            entry[0].error = error
            entry[1].set()

    def _send(self, message: object) -> None:
        if not self._transport.is_closing():  # the supervisor tells of the death, and of its cause
            data = pickle.dumps(message)
            self._transport.write(LENGTH.pack(len(data)) + data)
