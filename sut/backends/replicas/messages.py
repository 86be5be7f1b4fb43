"""What passes between a replica and the driver, beside the progress and errors that any child sends."""

from __future__ import annotations

from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from sut.backends.loaded_code import LoadedCode
from sut.request import StopRules
from sut.system.messages import Failed


class Command(Enum):
    """To a replica."""

    NOTIFY = auto()  # requests are waiting: send an Ask when there is room for some
    CLOSE = auto()


class Ask(NamedTuple):
    """From a replica, for requests."""

    room: int  # how many it can take. With 0 it only wants to see the first in the queue


class Grant(NamedTuple):
    """The reply to an Ask."""

    requests: list[tuple[int, int, np.ndarray, StopRules]]  # each one's id, dataset row, prompt and rules
    more: bool  # whether to ask again without waiting to be notified
    unhurried: bool  # Offline's end is far off, so nothing depends on when an answer arrives
    first: tuple[int, np.ndarray, StopRules] | None  # for a room of 0: the first request, which stays queued


class Cancel(NamedTuple):
    """To a replica: nobody waits for this answer any more."""

    request_id: int


class Tokens(NamedTuple):
    """From a replica. With no answers in it, it only shows that the replica is at work."""

    answers: list[tuple[int, list[int], bool]]  # a request's id, its new tokens, and whether it has ended


class RequestFailed(NamedTuple):
    """From a replica, whose SUT called `request.fail`."""

    request_id: int
    error: Failed


class Loaded(NamedTuple):
    engine: str
    dtype: str
    sorts_by_length: bool
    decodings: tuple[str, ...]


class Closed(NamedTuple):
    facts: dict[str, Any]
    peak_memory: int
    code: LoadedCode
