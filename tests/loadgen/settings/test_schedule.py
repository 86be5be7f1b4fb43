"""What `sut check` foretells, held against what the real LoadGen then does."""

import random

import mlperf_loadgen as loadgen
import pytest

import sut
from sut.loadgen.logs.detail import DetailLog
from sut.loadgen.logs.findings import invalid_reasons
from sut.loadgen.settings.effective import Settings
from sut.loadgen.settings.schedule import Schedule
from sut.workloads.benchmark import load_benchmark


@pytest.fixture
def settle(tmp_path):
    def settle(rows, conf, **options):
        (tmp_path / "user.conf").write_text("".join(f"*.*.{key} = {value}\n" for key, value in conf.items()))
        options = sut.RunOptions(user_conf=tmp_path / "user.conf", **options)
        settings = Settings(load_benchmark("demo"), options, sut.Watcher())
        settings.fit(rows)
        return settings

    return settle


def issued_by_loadgen(settings, rows, folder):
    issued = []

    def issue(samples):
        issued.extend(samples)
        responses = [loadgen.QuerySampleResponse(sample.id, 0, 0, 2) for sample in samples]
        if settings.scenario != "Offline":
            loadgen.FirstTokenComplete(responses)
        loadgen.QuerySamplesComplete(responses)

    logs = loadgen.LogSettings()
    logs.enable_trace, logs.log_output.outdir = False, str(folder)
    system, library = loadgen.ConstructSUT(issue, lambda: None), loadgen.ConstructQSL(rows, rows, len, len)
    loadgen.StartTestWithLogSettings(system, library, settings.test, logs, "")
    loadgen.DestroyQSL(library)
    loadgen.DestroySUT(system)
    return len(issued)


@pytest.mark.parametrize("scenario", ["Offline", "Server", "SingleStream"])
@pytest.mark.parametrize("equal_issue", [0, 1])
def test_the_count_is_loadgens(settle, tmp_path, scenario, equal_issue):
    generator = random.Random(f"{scenario}{equal_issue}")
    for _ in range(12):
        rows = generator.randint(1, 90)
        conf = {
            "sample_concatenate_permutation": equal_issue,
            "min_query_count": generator.randint(1, 150),
            "min_duration": 0 if scenario == "SingleStream" else generator.choice([0, 13, 40]),
            "performance_sample_count_override": generator.choice([0, 0, 17, 200]),
            "accuracy_sample_count_override": generator.choice([0, 30]),
            "performance_issue_unique": int(generator.random() < 0.15),
        }
        options = {"accuracy": generator.random() < 0.2, "round": generator.choice(["v6.0", "v6.1"])}
        settings = settle(rows, conf, scenario=scenario, target_qps=generator.uniform(3e3, 9e3), **options)
        schedule = Schedule.of(settings, rows)
        assert schedule.exact
        assert schedule.samples == issued_by_loadgen(settings, rows, tmp_path), (rows, conf, options)


def test_single_stream_with_equal_issue_is_sized_from_the_expected_latency(settle):
    conf = {"sample_concatenate_permutation": 1, "min_query_count": 200}
    counts = [
        Schedule.of(
            settle(200, conf, scenario="SingleStream", target_qps=rate, min_duration=100), 200
        ).samples
        for rate in (0.1, 2.5)
    ]
    assert counts == [400, 600]


@pytest.mark.parametrize(
    ("scenario", "conf", "obstacle"),
    [
        ("Server", {"min_query_count": 459}, None),
        ("Server", {"min_query_count": 458}, "min_query_count = 459"),
        ("SingleStream", {"min_query_count": 64}, None),
        ("SingleStream", {"min_query_count": 63}, "min_query_count = 64"),
        ("SingleStream", {"max_query_count": 64}, None),
        ("Server", {"min_query_count": 600, "max_query_count": 600}, "max_query_count"),
        ("Server", {"max_duration": 5}, "max_duration"),
        ("Server", {"performance_issue_unique": 1, "min_query_count": 501}, "fewer than min_query_count"),
        ("Server", {"performance_issue_unique": 1, "min_duration": 5000}, "before the minimum duration"),
    ],
)
def test_an_obstacle_is_named_exactly_when_loadgen_fails_the_run(settle, tmp_path, scenario, conf, obstacle):
    settings = settle(500, {"min_duration": 0} | conf, scenario=scenario, target_qps=2e4, ttft=1e5, tpot=1e5)
    obstacles = Schedule.of(settings, 500).violations
    issued_by_loadgen(settings, 500, tmp_path)
    log = DetailLog.read(tmp_path)
    assert bool(log.errors or invalid_reasons(log)) == bool(obstacles) == bool(obstacle)
    assert not obstacle or obstacle in obstacles[0]


def test_a_plan_of_one_sample():
    assert Schedule(1, True, None, [], "").plan == "1 sample"
    assert Schedule(1, False, None, [], "").plan == "1 sample, or more to fill the duration"
    assert Schedule(1000, True, 61, [], "").plan == "1,000 samples, for 0:01:01 at the target rate"


def test_check_needs_no_weights_and_lists_every_ignored_line(tiny_llama, tiny_dataset, tmp_path, monkeypatch):
    conf = tmp_path / "user.conf"
    conf.write_text(
        "*.server.target_qps = 2\nllama3.1-8b.*.min_duration = 5\nresnet50.*.x=1\n*.*.target_qps=3"
    )
    monkeypatch.setattr("sut.backends.CpuSUT.load", None)
    inputs = {"benchmark": "llama3.1-8b", "model": tiny_llama, "dataset": tiny_dataset, "user_conf": conf}
    found = sut.check(sut.RunOptions(**inputs, target_qps=2))
    assert [line.split(": ")[1][:6] for line in found.ignored_lines] == ["line 1", "line 2", "line 4"]
    assert (found.samples, found.seconds, found.can_be_valid, found.exit_code) == (13_368, 6684, True, 1)
    assert found.condition == "the system runs at most 22.28 samples/s"
