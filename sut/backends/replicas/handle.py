"""One replica as the driver sees it."""

from __future__ import annotations

import logging
import time
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

from qsl import InputError
from sut.backends.occupancy import Occupancy
from sut.backends.replicas.messages import Closed, Loaded
from sut.backends.replicas.placement import ReplicaPlacement
from sut.request import Request
from sut.system.failure import RunFailure
from sut.system.messages import Failed
from sut.system.parent import receive, send
from sut.system.streams import print_error


class ReplicaFailure(RunFailure):
    """It names the replica, its samples and the cause."""


@dataclass(eq=False)
class ReplicaHandle:
    placement: ReplicaPlacement
    connection: Connection | None = None  # None until it has connected
    loaded: Loaded | None = None
    closed: Closed | None = None
    open: dict[int, Request] = field(default_factory=dict)  # in flight, by id, oldest first
    occupancy: Occupancy | None = None  # if its SUT tells
    open_tokens: int = 0  # received so far for the requests in flight
    notified: bool = False  # it was told that requests wait, and will ask when it has room
    given: int = 0  # requests, over the whole run
    tokens: int = 0
    heard_at: float = field(default_factory=time.monotonic)
    finished_at: float = 0

    def send(self, message: object) -> None:
        assert self.connection
        send(self.connection, message)

    def receive(self) -> Any:
        """The next message, or None if the connection has closed. The replica's own error is raised."""
        assert self.connection
        try:
            message = receive(self.connection)
        except EOFError:
            return None
        if isinstance(message, Failed):
            if message.refusal and not self.open:
                raise InputError(f"{self.placement}: {message.cause}")
            print_error(message.trace)
            raise self.failure("failed", message.cause)
        if not isinstance(message, logging.LogRecord):  # a stuck replica may go on logging
            self.heard_at = time.monotonic()
        return message

    def failure(self, event: str, cause: str) -> ReplicaFailure:
        place = "with no sample in flight" if self.loaded else "while loading"
        if oldest := next(iter(self.open.values()), None):
            others = len(self.open) - 1
            place = f"on sample {oldest.index}" + (f" (and {others} more in flight)" if others else "")
        return ReplicaFailure(f"{self.placement} {event} {place}: {cause}")
