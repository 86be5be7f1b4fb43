"""How busy a SUT is, for a server's metrics."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import NamedTuple, NoReturn

LOOK_SECONDS = 0.1


class Occupancy(NamedTuple):
    running: int  # answers in the batch. Those that were preempted wait
    kv_share: float | None = None  # that these hold. Pages that only the prefix cache keeps count as free


class KnowsOccupancy:
    def occupancy(self) -> Occupancy | None:
        """None if all that it has taken runs. It is called from another thread than the one that serves."""
        raise NotImplementedError


def keep_reporting(
    sut: object, taken: Callable[[], Occupancy | None], send: Callable[[object], None]
) -> NoReturn:
    """Runs on a thread of its own. It sends only changes, so that a stuck SUT stays silent."""
    told = None
    while True:
        if (now := (isinstance(sut, KnowsOccupancy) and sut.occupancy()) or taken()) != told:
            send(told := now)
        time.sleep(LOOK_SECONDS)
