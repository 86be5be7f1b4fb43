"""A batch: all its prompts are sent at once."""

import time
from collections.abc import Iterator, Mapping
from queue import SimpleQueue

import numpy as np

from sut.harness.dispatcher import Dispatcher, Query


def answer_batch(dispatcher: Dispatcher, prompts: Mapping[int, np.ndarray]) -> Iterator[Query]:
    """The prompts are keyed by row. Gives each query as it finishes."""
    answered, now = SimpleQueue[Query](), time.perf_counter()
    dispatcher.submit([dispatcher.query(row, now, prompt) for row, prompt in prompts.items()], answered.put)
    return (answered.get() for _ in prompts)
