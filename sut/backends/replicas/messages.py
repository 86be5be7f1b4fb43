"""What passes between a replica and the driver, beside a relay's messages and those of any child."""

from __future__ import annotations

from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from sut.backends.loaded_code import LoadedCode
from sut.request import StopRules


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


class Assign(NamedTuple):
    """A request that the replica did not ask for, but whose beginning it has in its prefix cache."""

    requests: list[tuple[int, int, np.ndarray, StopRules]]


class Loaded(NamedTuple):
    engine: str
    dtype: str
    sorts_by_length: bool
    decodings: tuple[str, ...]
    state: Closed | None = None  # so far, if the command needs early facts


class Closed(NamedTuple):
    facts: dict[str, Any]
    peak_memory: int
    code: LoadedCode
