"""Well-formed conf lines that do not do what they say. The real LoadGen decides which those are."""

import itertools
import re

import pytest

from qsl import InputError
from sut import RunOptions, Watcher
from sut.loadgen.logs.detail import DetailLog
from sut.loadgen.settings.effective import Settings
from sut.workloads.benchmark import Benchmark, load_benchmark
from tests.sleeping_sut import run_test

DEMO, GPTJ = load_benchmark("demo"), load_benchmark("gptj")


class Told(Watcher):
    def __init__(self):
        self.notices, self.remarks = [], []

    def notice(self, message):
        self.notices.append(message)

    def inform(self, message):
        self.remarks.append(message)


@pytest.fixture
def judge(tmp_path):
    def judge(conf, audit=None, benchmark=DEMO, **options):
        (tmp_path / "user.conf").write_text(conf)
        if audit:
            options["audit_conf"] = tmp_path / "audit.config"
            options["audit_conf"].write_text(audit)
        told = Told()
        return Settings(benchmark, RunOptions(user_conf=tmp_path / "user.conf", **options), told), told

    return judge


def test_the_conf_in_a_runs_folder_serves_its_other_runs_without_remark(judge, tmp_path):
    (tmp_path / "result.json").touch()
    told = judge("demo.Offline.min_duration = 4\ndemo.Offline.max_duration = 5", accuracy=True)[1]
    assert told.remarks == []
    assert ["line 2 is ignored" in notice for notice in told.notices] == [True]


def test_of_rival_lines_all_are_reported_but_the_one_that_loadgen_took(judge):
    names = ["demo.Offline", "*.Offline", "demo.*", "*.*"]
    for rivals in [*itertools.product(names, repeat=2), *itertools.permutations(names, 3)]:
        settings, told = judge("\n".join(f"{name}.min_duration = {n}" for n, name in enumerate(rivals, 1)))
        reported = [int(re.search(r": line (\d)", text)[1]) for text in told.notices + told.remarks]
        assert sorted([*reported, settings.test.min_duration_ms]) == list(range(1, len(rivals) + 1))


@pytest.mark.parametrize(
    ("conf", "options", "cause"),
    [
        ("demo.*.min_duration = 5\n*.Offline.min_duration = 6", {}, "Write `demo.Offline.min_duration = 5`"),
        ("*.Offline.target_latency_percentile = 95", {}, "Offline has no use"),
        ("*.Offline.max_query_count = 5", {}, "Offline has no use"),
        ("*.Server.samples_per_query = 5", {"scenario": "Server"}, "Server has no use"),
        ("*.Server.target_latency = 5", {"scenario": "Server"}, "limits are ttft_latency"),
        ("*.Server.target_latency = 2e4", {"scenario": "Server", "benchmark": GPTJ}, "reads this as 2."),
        ("gptj.Server.ttft_latency = 5", {"scenario": "Server", "benchmark": GPTJ}, "use_token_latencies"),
        ("*.*.mode = 1", {}, "only --accuracy"),
        ("*.*.mode = 2", {"accuracy": True}, "only --accuracy"),
        ("demo.*.performance_issue_same_index = 3", {}, "where performance_issue_same is on"),
        ("*.*.sample_concatenate_permutation = 2", {}, "reads this as 0"),
    ],
)
def test_a_line_that_fails_to_do_what_it_says_is_ignored(judge, conf, options, cause):
    settings, told = judge(conf, **options)
    [message] = settings.ignored_lines
    assert "line 1 is ignored" in message
    assert cause in message
    assert (told.notices, told.remarks, settings.mistaken_lines) == ([message], [], [])


def test_loadgen_misreads_values_as_we_say(judge):
    settings, _ = judge(
        "*.*.target_latency = 2e4\n*.*.sample_concatenate_permutation = 2", benchmark=GPTJ, scenario="Server"
    )
    assert (settings.limits, settings.test.sample_concatenate_permutation) == ({"latency": 0.002}, False)


@pytest.mark.parametrize(
    ("scenario", "conf", "samples"),
    [
        ("Offline", {"max_query_count": 1, "max_duration": 1, "samples_per_query": 2}, 9),
        ("Offline", {"target_qps": 5000}, 9),
        ("Offline", {"performance_issue_unique": 1}, 20),
        ("Server", {"accuracy": True, "max_query_count": 1, "max_duration": 1, "target_qps": 5000}, 20),
    ],
)
def test_loadgen_has_no_use_for_the_keys_that_we_call_unused(tmp_path, scenario, conf, samples):
    answered = []
    run_test(tmp_path, scenario, min_query_count=9, first=lambda n: answered.append(n) or 0.002, **conf)
    assert (len(answered), DetailLog.read(tmp_path).errors) == (samples, {})


@pytest.mark.parametrize(
    ("conf", "options", "cause"),
    [
        ("*.*.target_qps = 4", {"target_qps": 5}, "--target-qps overrides"),
        ("*.*.target_latency = 4", {"target_qps": 5, "scenario": "SingleStream"}, "--target-qps overrides"),
        ("*.*.min_duration = 4", {"min_duration": 4}, "--min-duration overrides"),
        ("*.*.tpot_latency = 4", {"tpot": 5, "scenario": "Server"}, "--tpot overrides"),
        ("*.*.min_query_count = 4", {"samples": 5}, "--samples overrides"),
        ("*.*.min_duration = 4", {"audit": "*.*.min_duration = 0"}, "the audit.config overrides"),
        ("*.*.min_duration = 4\ndemo.*.min_duration = 5", {}, "line 2 wins"),
        ("*.*.target_qps = 4", {"scenario": "SingleStream"}, "SingleStream has no use"),
        ("*.*.min_query_count = 4", {"accuracy": True}, "an accuracy run has no use"),
        ("*.*.accuracy_sample_count_override = 4", {}, "a performance run has no use"),
        ("*.*.target_qps = 4", {"min_duration": 0}, "has a minimum duration"),
        ("*.*.min_query_count = 4\n*.*.performance_issue_unique = 1", {}, "each row once"),
        ("demo.*.target_qps = 4\n*.*.min_duration = 5", {"scenario": "Interactive"}, "demo-interactive"),
    ],
)
def test_a_line_that_serves_other_runs_is_remarked_on_and_is_no_fault(judge, conf, options, cause):
    settings, told = judge(conf, **options)
    [message] = told.remarks
    assert "line 1 has no effect on this run" in message
    assert cause in message
    assert settings.ignored_lines == told.notices == []


@pytest.mark.parametrize(
    ("conf", "options"),
    [
        ("*.*.mode = 2\n*.Offline.max_duration = 0\n*.Server.target_qps = 3\nother.*.mode = 1", {}),
        ("*.Server.target_latency = 0\n*.*.target_qps = 4", {"scenario": "Server", "target_qps": 4}),
        ("demo.*.min_duration = 5\n*.Offline.min_duration = 5", {}),
        ("", {"audit": "*.*.mode = 2\n*.*.test07_accuracy_threshold = 60\nother.*.min_query_count = 5"}),
    ],
)
def test_a_line_that_holds_or_is_for_another_run_passes_in_silence(judge, conf, options):
    _, told = judge(conf, **options)
    assert told.notices + told.remarks == []


@pytest.mark.parametrize(
    ("conf", "options", "meant"),
    [
        ("", {"audit": "demo.*.min_query_count = 5"}, "`*.*.min_query_count = 5`"),
        ("demo.Interactive.target_qps = 4", {"scenario": "Interactive"}, "`demo-interactive.Server."),
        ("*.*.test05_qsl_rng_seed = 4", {}, "no key test05_qsl_rng_seed"),
    ],
)
def test_mistakes_that_depend_on_the_file_or_the_scenario(judge, conf, options, meant):
    [message] = judge(conf, **options)[0].mistaken_lines
    assert meant in message


def test_a_file_with_nothing_for_this_model_gets_a_note(judge):
    [notice] = judge("deno.Offline.target_qps = 4")[1].notices
    assert notice.endswith("user.conf has no line for demo, so it has no effect.")


def test_a_mode_that_loadgen_would_log_as_an_error_is_refused(judge):
    with pytest.raises(InputError, match="line 1: LoadGen has no mode 4"):
        judge("*.*.mode = 4")


def test_another_scenarios_line_is_no_deviation(judge):
    conf = "*.Server.ttft_latency = 9\n*.SingleStream.target_latency_percentile = 50"
    found = {
        scenario: judge(conf, benchmark=Benchmark(name="llama2-70b"), scenario=scenario)[0].deviations
        for scenario in ("Offline", "Server")
    }
    assert found == {"Offline": [], "Server": ["ttft_latency"]}
