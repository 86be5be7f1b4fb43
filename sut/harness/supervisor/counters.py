"""A few counters in shared memory. The supervisor can read them even when the run is stuck or dead."""

import mmap
from enum import IntEnum


class Counter(IntEnum):
    HEARTBEAT = 0  # ticks unless the worker is stopped, or native code holds its GIL
    ACTIVITY = 1  # ticks when the backend says that it is at work
    ISSUED = 2
    FINISHED = 3
    TOKENS = 4
    IN_FLIGHT = 5  # taken by the backend and not finished
    OLDEST_ROW = 6  # the dataset row of the oldest sample in flight, or else of the oldest waiting
    # The totals of requests.jsonl, which holds the latest LoadGen test.
    TEST_SAMPLES = 7
    TEST_INPUT_TOKENS = 8
    TEST_OUTPUT_TOKENS = 9


SIZE = 8 * len(Counter)
TEST_TOTALS = slice(Counter.TEST_SAMPLES, Counter.TEST_OUTPUT_TOKENS + 1)


def open_counters(descriptor: int) -> memoryview:
    return memoryview(mmap.mmap(descriptor, SIZE)).cast("q")


def outstanding_work(counters: memoryview) -> str:
    """Names the samples at stake, as the end of a sentence."""
    if counters[Counter.ISSUED] == counters[Counter.FINISHED]:
        return "with no sample outstanding"
    row, others = counters[Counter.OLDEST_ROW], counters[Counter.IN_FLIGHT] - 1
    if others < 0:
        return f"with sample {row} waiting"
    return f"on sample {row}" + (f" (and {others} more in flight)" if others else "")
