"""A few counters in shared memory. The supervisor can read them even when the run is stuck or dead."""

import mmap
from enum import IntEnum


class Counter(IntEnum):
    PULSE = 0  # ticks while the run's interpreter gets time
    ACTIVITY = 1  # ticks when the backend says that it is at work
    ISSUED = 2
    FINISHED = 3
    TOKENS = 4
    IN_FLIGHT = 5  # taken by the backend and not finished
    OLDEST_ROW = 6  # of the samples in flight, or else of those waiting


SIZE = 8 * len(Counter)


def open_board(descriptor: int) -> memoryview:
    return memoryview(mmap.mmap(descriptor, SIZE)).cast("q")


def outstanding_work(board: memoryview) -> str:
    """Names the samples at stake, as the end of a sentence."""
    if board[Counter.ISSUED] == board[Counter.FINISHED]:
        return "with no sample outstanding"
    row, others = board[Counter.OLDEST_ROW], board[Counter.IN_FLIGHT] - 1
    if others < 0:
        return f"with sample {row} waiting"
    return f"on sample {row}" + (f" (and {others} more in flight)" if others else "")
