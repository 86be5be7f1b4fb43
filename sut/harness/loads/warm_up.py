"""Warm-up, and choosing a target rate from it when the user has set none."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import replace

from sut.backends.base import WARM_UP_SAMPLES
from sut.harness.dispatcher import Dispatcher
from sut.workloads.workload import Workload

WARM_UP_TOKENS = 16
# Of the measured rate. Offline must overshoot to last long enough; a queue must stay well short of full.
TARGET_SHARE = {"Offline": 1.15, "Server": 0.5, "Interactive": 0.2, "SingleStream": 1.0}
MOST_SAMPLES = 4096  # for each replica


def shuffled_rows(workload: Workload) -> Iterator[int]:
    rows = list(range(len(workload.dataset)))
    random.Random(0).shuffle(rows)
    return itertools.cycle(rows)


def warm_up(dispatcher: Dispatcher, workload: Workload, replicas: int) -> None:
    rules = replace(workload.rules, max_new_tokens=min(workload.rules.max_new_tokens, WARM_UP_TOKENS))
    dispatcher.rehearse(list(itertools.islice(shuffled_rows(workload), WARM_UP_SAMPLES * replicas)), rules)


def measure_rate(
    dispatcher: Dispatcher, workload: Workload, one_at_a_time: bool, seconds: float, replicas: int
) -> float:
    """Samples per second, from ever larger rounds until one lasts about `seconds`."""
    rows, count, most = shuffled_rows(workload), 1 if one_at_a_time else replicas, MOST_SAMPLES * replicas
    while True:
        batch = list(itertools.islice(rows, count))
        groups = [[row] for row in batch] if one_at_a_time else [batch]
        took = sum(dispatcher.rehearse(group) for group in groups)
        if took >= 0.6 * seconds or count >= most:
            return count / took
        count = min(round(count * min(max(2, seconds / took), 8)), most)
