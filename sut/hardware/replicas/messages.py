"""What passes between a replica and the process where LoadGen runs."""

from __future__ import annotations

from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from sut.request import StopRules


class Call(Enum):
    """To a replica."""

    KNOCK = auto()  # work waits: ask for it when there is room
    CLOSE = auto()


class Grant(NamedTuple):
    """The reply to an Ask."""

    requests: list[tuple[int, int, np.ndarray, StopRules]]  # a ticket, the row, its prompt and rules
    more: bool  # whether to ask again without a knock
    unhurried: bool  # Offline's end is far off, so nothing depends on when an answer arrives
    first: tuple[int, np.ndarray, StopRules] | None  # in the queue, where it stays


class Ask(NamedTuple):
    room: int  # 0 only looks at the first in the queue


class Tokens(NamedTuple):
    """With no answers it is a sign of life."""

    answers: list[tuple[int, list[int], bool]]  # a ticket, its new tokens, and whether they are its last


class Loaded(NamedTuple):
    engine: str
    dtype: str
    sorts_by_length: bool


class Closed(NamedTuple):
    facts: dict[str, Any]
    peak_memory: int
