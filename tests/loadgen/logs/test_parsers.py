"""Seeded properties of the readers of conf files and logs, with the real LoadGen as the witness."""

import json
import random
import re
from dataclasses import asdict

import mlperf_loadgen as loadgen
import pytest

from sut import InputError, explain
from sut.cli.explain import explanation_summary
from sut.loadgen.logs.detail import PREFIX, DetailLog
from sut.loadgen.logs.summary import read_summary
from sut.loadgen.settings.conf import ignored_lines, read_conf
from sut.loadgen.settings.effective import conf_file
from tests.sleeping_sut import run_test

SUMMARY, DETAIL = "mlperf_log_summary.txt", "mlperf_log_detail.txt"
FIELDS = {
    "min_duration": "min_duration_ms",
    "min_query_count": "min_query_count",
    "target_qps": "server_target_qps",
}


def test_a_conf_line_is_refused_or_announced_or_read_by_loadgen_as_it_stands(tmp_path):
    rng, path, outcomes = random.Random(0), tmp_path / "user.conf", set()
    for _ in range(300):
        number = "".join(rng.choices("0123456789" * 3 + ".e+-,_x", k=rng.choice([1, 2, 3, 5, 20])))
        model = rng.choice(["*", "my-1.b", "MY_1-b"])
        scenario = rng.choice(["*", "*", "Server", "Server", "server", "Sever"])
        key = rng.choice([*FIELDS, *FIELDS, "target_qsp", "Min_Duration"])
        sign = rng.choice([" = ", " = ", "\t=  ", "=", " =", ": "])
        path.write_text(
            f"# a note\n\n{model}.{scenario}.{key}{sign}{number}{rng.choice(['', ' ', ' # why'])}"
        )
        try:
            lines = read_conf(path)
        except InputError as error:
            assert "user.conf, line 3: " in str(error)
            outcomes.add("refused")
            continue
        test, untouched = loadgen.TestSettings(), loadgen.TestSettings()
        with conf_file(lines) as clean:
            assert test.FromConfig(clean, "my-1.b", "Server", 2) == 0
        expected = {field: getattr(untouched, field) for field in FIELDS.values()}
        if any(ignored_lines(lines, "my-1.b")):
            outcomes.add("announced")
        else:
            expected[FIELDS[key]] = float(number) if key == "target_qps" else int(number.partition(".")[0])
            outcomes.add("read")
        assert {field: getattr(test, field) for field in expected} == expected
    assert outcomes == {"refused", "announced", "read"}


@pytest.fixture(scope="module", params=["Offline", "Server", "SingleStream"])
def invalid(request, tmp_path_factory):
    conf = {
        "Offline": {"target_qps": 0.1, "min_duration": 60_000},
        "Server": {"target_qps": 2000, "min_query_count": 9},
        "SingleStream": {"min_query_count": 9},
    }
    return run_test(tmp_path_factory.mktemp("logs"), request.param, **conf[request.param])


def test_the_summary_and_the_detail_log_agree(invalid):
    summary, detail = read_summary(invalid / SUMMARY).values, DetailLog.read(invalid)
    shared = [key for key in summary if isinstance(detail.values.get(key), int | float)]
    assert len(shared) > 15
    assert [float(summary[key]) for key in shared] == pytest.approx(
        [float(detail.values[key]) for key in shared], 1e-4, 0.01
    )
    assert detail.first_damaged_line is None


@pytest.mark.parametrize("name", [SUMMARY, DETAIL])
def test_a_damaged_log_is_refused_or_stays_invalid(invalid, tmp_path, name):
    rng, path, explained = random.Random(0), tmp_path / name, 0
    whole = (invalid / name).read_text().splitlines()
    values = ["0", "-1", "nan", "1e+300", "9" * 30, "null", "true", '"text"', "[]", "{}", ""]
    for _ in range(50):
        lines = list(whole)
        for at in rng.sample(range(3, len(lines)), 6):
            changed = re.sub(r'(?<="value": ).*(?=, "time_ms")|(?<=: )[\d.]+$', rng.choice(values), lines[at])
            lines[at] = rng.choice([changed, changed, changed, "", lines[at][: rng.randrange(60)]])
        path.write_text("\n".join(lines))
        try:
            told = explain(path)
        except InputError as error:
            assert name in str(error)
            continue
        assert told.valid is not True
        assert explanation_summary(told).startswith(("INVALID", "NO VERDICT"))
        json.dumps(asdict(told), allow_nan=False)
        explained += 1
    assert explained > 25


def test_a_damaged_detail_line_is_named_and_a_respaced_error_still_counts(tmp_path):
    path = run_test(tmp_path, "Offline", tokens=1, min_query_count=3) / DETAIL
    errors = DetailLog.read_file(path).errors
    entries = [json.loads(line.removeprefix(PREFIX)) for line in path.read_text().splitlines()]
    lines = [PREFIX + json.dumps(entry, separators=(",", ":")) for entry in entries]
    lines[4] = lines[4][:30]
    path.write_text("\n".join(lines))
    assert list(errors.values()) == [3]
    assert DetailLog.read_file(path).errors == errors
    assert "first on line 5" in explain(path).notes[-1]


@pytest.mark.parametrize("name", [SUMMARY, DETAIL])
def test_two_tests_in_one_file_are_never_mixed(invalid, tmp_path, name):
    (tmp_path / name).write_text(2 * (invalid / name).read_text())
    with pytest.raises(InputError, match=r"line \d+ begins .*second test"):
        explain(tmp_path / name)


def test_a_tilde_without_its_slash_is_a_path_that_does_not_exist():
    with pytest.raises(InputError, match="~no-such-user"):
        explain("~no-such-user/logs")
