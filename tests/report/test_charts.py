import random

import numpy as np
import pytest

from sut.pages.charts import mean_count, token_rate
from sut.pages.folder import read_run
from sut.pages.plot import MOST_TICKS, Axis
from sut.wording import duration, figure


def test_throughput_and_queue_over_time(folder):
    requests = [
        {"issued_s": 7, "queue_ms": 500, "ttft_ms": 500, "tpot_ms": 100, "output_tokens": 21},
        {"issued_s": 7, "queue_ms": 2500, "ttft_ms": 3000, "tpot_ms": 250, "output_tokens": 5},
    ]
    read, seconds = read_run(folder(requests=requests), "").requests, np.arange(5.0)
    assert token_rate(read, seconds) == pytest.approx([1 + 5, 10, 5 + 1, 4])
    assert mean_count(read.issued, read.taken, seconds) == pytest.approx([1.5, 1, 0.5, 0])
    assert mean_count(read.taken, read.finished, seconds) == pytest.approx([0.5, 1, 1, 1])


def test_an_axis_holds_its_values_with_few_distinct_ticks():
    draw = random.Random(0).uniform
    for _ in range(500):
        low = 10 ** draw(-4, 6)
        high = low * 10 ** draw(0, 4) ** draw(0, 1.5)
        axis = Axis.spanning("", [0, low, high])
        assert axis.ticks[0] <= low <= high <= axis.ticks[-1]
        assert 2 <= len(set(map(figure, axis.ticks))) == len(axis.ticks) <= MOST_TICKS


def test_places_on_an_axis():
    assert Axis.from_zero("", 38).place(10) == 25
    assert Axis.spanning("", [2, 900]).place(10) == 33.33


def test_numbers_in_words():
    assert list(map(figure, [0, 0.00012345, 2.5, 99.99, 123456.7])) == [
        "0",
        "0.000123",
        "2.5",
        "100",
        "123,457",
    ]
    assert list(map(duration, [0.25, 119, 660, 7199])) == ["0.25 s", "119 s", "11 min", "2 h 0 min"]
