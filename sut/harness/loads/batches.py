"""A batch: all its prompts are sent at once."""

import time
from collections.abc import Iterator, Mapping
from queue import SimpleQueue

import numpy as np

from sut.harness.dispatcher import Dispatcher, Query
from sut.harness.loads.warm_up import as_warm_up


def answer_batch(
    dispatcher: Dispatcher, prompts: Mapping[int, np.ndarray], is_warm_up: bool = False
) -> Iterator[Query]:
    """The prompts are keyed by row. Gives each query as it finishes."""
    answered, now = SimpleQueue[Query](), time.perf_counter()
    queries = [dispatcher.query(row, now, prompt) for row, prompt in prompts.items()]
    dispatcher.submit(map(as_warm_up, queries) if is_warm_up else queries, answered.put)
    return (answered.get() for _ in prompts)
