"""Warm-up, and choosing a target rate from it when the user has set none."""

import itertools
import random
import time
from collections.abc import Iterator
from dataclasses import replace

from sut.backends.base import WARM_UP_SAMPLES
from sut.harness.dispatcher import Dispatcher, Query
from sut.request import StopRules
from sut.workloads.workload import Workload

WARM_UP_TOKENS = 16
# Of the measured rate. Offline must overshoot to last long enough; a queue must stay well short of full.
TARGET_SHARE = {"Offline": 1.15, "Server": 0.5, "Interactive": 0.2, "SingleStream": 1.0}
MOST_SAMPLES = 4096  # for each replica


def shuffled_rows(workload: Workload) -> Iterator[int]:
    rows = list(range(len(workload.dataset)))
    random.Random(0).shuffle(rows)
    return itertools.cycle(rows)


def as_warm_up(query: Query) -> Query:
    query.rules = replace(query.rules, is_warm_up=True)
    return query


def warm_up(dispatcher: Dispatcher, replicas: int) -> None:
    rows, rules = shuffled_rows(dispatcher.workload), dispatcher.workload.rules
    short = replace(rules, max_new_tokens=min(rules.max_new_tokens, WARM_UP_TOKENS))
    _seconds_for(dispatcher, list(itertools.islice(rows, WARM_UP_SAMPLES * replicas)), short)
    dispatcher.end_warm_up()


def measure_rate(dispatcher: Dispatcher, one_at_a_time: bool, seconds: float, replicas: int) -> float:
    """Samples per second, from ever larger rounds until one lasts about `seconds`."""
    rows = shuffled_rows(dispatcher.workload)
    count, most = 1 if one_at_a_time else replicas, MOST_SAMPLES * replicas
    while True:
        batch = list(itertools.islice(rows, count))
        groups = [[row] for row in batch] if one_at_a_time else [batch]
        took = sum(_seconds_for(dispatcher, group) for group in groups)
        if took >= 0.6 * seconds or count >= most:
            return count / took
        count = min(round(count * min(max(2, seconds / took), 8)), most)


def _seconds_for(dispatcher: Dispatcher, rows: list[int], rules: StopRules | None = None) -> float:
    dispatcher.empty_cache()
    start = time.perf_counter()
    queries = (as_warm_up(dispatcher.query(row, start, rules=rules)) for row in rows)
    dispatcher.submit(queries, pass_rows=len(dispatcher.workload.dataset))
    dispatcher.drain()
    return time.perf_counter() - start
