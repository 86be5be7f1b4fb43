import random
import re
from pathlib import Path

import numpy as np
import pytest

import sut
from sut.comparison.load import read_run
from sut.report.charts import load_charts, mean_count, time_charts, token_rate
from sut.report.plot import MOST_TICKS, Axis, Chart, Dot, Series
from sut.wording import duration, figure, in_full


def test_throughput_and_queue_over_time(folder):
    requests = [
        {"issued_s": 7, "queue_ms": 500, "ttft_ms": 500, "tpot_ms": 100, "output_tokens": 21},
        {"issued_s": 7, "queue_ms": 2500, "ttft_ms": 3000, "tpot_ms": 250, "output_tokens": 5},
    ]
    read, seconds = read_run(folder(requests=requests), "").requests, np.arange(5.0)
    assert token_rate(read, seconds) == pytest.approx([1 + 5, 10, 5 + 1, 4])
    assert mean_count(read.issued, read.taken, seconds) == pytest.approx([1.5, 1, 0.5, 0])
    assert mean_count(read.taken, read.finished, seconds) == pytest.approx([0.5, 1, 1, 1])


@pytest.mark.parametrize(
    ("places", "sides"),
    [
        ({"4": (50, 40), "8": (50, 80), "16": (51, 81), "32": (50, 81)}, {"16": 1, "4": 1, "8": -1}),
        ({"4": (50, 40), "8": (54, 45)}, {"4": -1, "8": 1}),
        ({"154/s": (98, 40)}, {"154/s": -1}),
    ],
    ids=["other labels", "a dot", "the edge"],
)
def test_labels_avoid(places, sides):
    dots = [Dot(x, y, "measured", "", large=label == "16", label=label) for label, (x, y) in places.items()]
    axis = Axis.from_zero("", 100)
    chart = Chart("", axis, axis, [Series(0, [], dots=dots)])
    assert {label.text: label.side for label in chart.labels()} == sides


def test_an_almost_empty_queue_is_drawn_low(folder):
    _, waiting, _ = time_charts([read_run(folder(requests=[{"queue_ms": 0.01}]), "")])
    assert waiting.y.end == 1


def test_only_probes_that_ran_to_their_end_are_joined(folder):
    usual = {"samples": 9, "seconds": 9, "tokens_per_second": 9, "passed": False, "tpot_p99_ms": None}
    tried = [(9, 200, True, False), (4, 300, False, False), (2, 100, False, False), (3, 900, False, True)]
    keys = ("target_qps", "ttft_p99_ms", "abandoned", "confirmation")
    probes = [usual | dict(zip(keys, values, strict=True)) for values in tried]
    [chart] = load_charts([read_run(folder(tuning={"format": 1, "probes": probes}), "")])
    [series] = chart.series
    assert series.points == [(2, 100), (4, 300)]
    assert [(dot.x, dot.large) for dot in series.dots] == [(2, False), (3, True), (4, False), (9, False)]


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
    assert [figure(8970.4), figure(12345.6, 4), figure(22.283, 4)] == ["8,970", "12,346", "22.28"]
    assert list(map(in_full, [0, 1e-6, 519.2, 1e7, 1e300])) == [
        "0",
        "0.000001",
        "519.2",
        "10,000,000",
        "1e+300",
    ]
    assert list(map(duration, [0.25, 119, 660, 7199])) == ["0.25 s", "119 s", "11 min", "2 h 0 min"]


def test_no_message_has_a_format_that_gives_an_ordinary_number_an_exponent():
    """`{8970:.3g}` is 8.97e+03. Such a format may only round a float, or place a point in an SVG."""
    short = re.compile(r'(?<!float\(f")\{[^{}]*:,?\.[1-5]g\}(?!"\))')
    files = [path for path in Path(sut.__file__).parent.rglob("*.py") if path.name != "plot.py"]
    assert [found for path in files for found in short.findall(path.read_text())] == []
