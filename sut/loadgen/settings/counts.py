"""How many queries LoadGen issues, and when."""

import math

import numpy as np

# LoadGen prepares this many times the queries that the target rate would fill.
OFFLINE_SLACK, STREAM_SLACK = 1.1, 2


def arrivals(seed: int, rate: float, count: int) -> np.ndarray:
    """The times, in nanoseconds, of Server's first queries: C++'s exponential distribution over mt19937."""
    words = np.random.RandomState(seed % 2**32).randint(0, 2**32, (count - 1, 2), dtype=np.uint32)
    uniform = (words[:, 0] + words[:, 1] * 2.0**32) / 2.0**64
    return np.concatenate([[0], np.cumsum((-np.log(1 - uniform) / rate * 1e9).astype(np.int64))])


def query_count(
    scenario: str, least: float, seconds: float, rate: float, pass_rows: int | None, seed: int | None = None
) -> int:
    """For min_query_count, the minimum duration and the target rate. In Offline, its one query's samples.

    Equal issue rounds up to whole passes of `pass_rows`. Without its `seed`, Server's count is the mean.
    """
    expected = seconds * rate
    if scenario == "Offline":
        count = max(least, int(OFFLINE_SLACK * seconds * rate))
    elif scenario == "SingleStream" and pass_rows:  # even a whole number of passes gets one more
        count = max(least, int(STREAM_SLACK * expected)) + 1
    elif scenario == "Server" and rate and seed is not None:
        times = arrivals(seed, rate, int(expected + 10 * math.sqrt(expected) + 100))
        count = max(least, int(np.searchsorted(times, round(seconds * 1000) * 1_000_000)) + 1)
    else:
        count = max(least, expected)
    return (pass_rows or 1) * math.ceil(count / (pass_rows or 1))
