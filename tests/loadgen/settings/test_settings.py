import pytest

from qsl import InputError
from sut import RunOptions
from sut.loadgen.settings.effective import Settings
from sut.loadgen.settings.schedule import Schedule
from sut.workloads.benchmark import Benchmark, load_benchmark
from tests.tiny import Notices


@pytest.fixture
def settings(tmp_path):
    def make(conf="", benchmark=None, **options):
        (tmp_path / "user.conf").write_bytes(conf.encode())
        notices = Notices()
        made = Settings(
            benchmark or load_benchmark("demo"),
            RunOptions(user_conf=tmp_path / "user.conf", **options),
            notices,
        )
        return made, notices.messages

    return make


def test_later_sources_win(settings, tmp_path):
    def limits(*conf, **options):
        facts = settings(*conf, scenario="Server", **options)[0].describe()
        return facts["min_duration_ms"], facts["target_qps"], facts["ttft_ms"]

    conf = "*.*.min_duration = 7000\ndemo.Server.target_qps = 2.5\ndemo.Server.ttft_latency = 900"
    (tmp_path / "audit.config").write_text("*.*.min_duration = 0\n")
    assert limits() == (30_000, None, 2000)
    assert limits(conf) == (7000, 2.5, 900)
    assert limits(conf, min_duration=1.5, target_qps=4, ttft=80) == (1500, 4, 80)
    assert limits(conf, min_duration=1.5, audit_conf=tmp_path / "audit.config") == (0, 2.5, 900)


def test_interactive_is_server_under_another_name_with_its_own_limits(settings):
    made, notices = settings(
        "demo-interactive.Server.target_qps = 3\ndemo.Server.target_qps = 9", scenario="Interactive"
    )
    assert (made.scenario, made.rate, made.limits["tpot"], notices) == ("Server", 3, 0.03, [])


def test_an_official_name_gets_loadgens_own_settings(settings):
    made, _ = settings(
        benchmark=Benchmark(name="mine", loadgen_name="llama2-70b"), scenario="Server", target_qps=1
    )
    assert (made.limits, made.test.min_duration_ms) == ({"ttft": 2, "tpot": 0.2}, 600_000)
    assert Schedule.of(made, 24_576).samples == 24_576


@pytest.mark.parametrize(
    "conf",
    [
        "\ufeff*.Offline.target_qps = 4.5",
        "#note\r\n\r\n  *.Offline.target_qps\t=  45e-1 \r\n",
        "demo.*.target_qps = 4.5",
    ],
)
def test_a_conf_as_people_save_it(settings, conf):
    made, notices = settings(conf)
    assert (made.rate, notices) == (4.5, [])


@pytest.mark.parametrize(
    "line",
    [
        "*.*.target_qps= 4",
        "*.*.target_qps = 4 # tuned",
        "*.*.target_qps = 4,5",
        "*.*.min_duration = 6e5",
        "*.*.min_duration = 010",
        f"*.*.min_duration = {2**64}",
        "\ufeff*.*.target_qps = 4",
    ],
)
def test_a_line_that_loadgen_would_misread_is_refused(settings, line):
    with pytest.raises(InputError, match=r"user\.conf, line 2"):
        settings(f"# first\n{line}\n")


@pytest.mark.parametrize(
    ("line", "meaning"),
    [
        ("*.Offline.target_qsp = 4", "`*.Offline.target_qps = 4`"),
        ("*.offline.target_qps = 4", "`*.Offline.target_qps = 4`"),
        ("Demo.*.target_qps = 4", "`demo.*.target_qps = 4`"),
        ("demo.*.target_qps=4", "`demo.*.target_qps = 4`"),
        ("DEMO.server.target_qsp=4", "`demo.Server.target_qps = 4`"),
        ("demo.Interactive.target_qps = 4", "`demo-interactive.Server.target_qps = 4`"),
        ("*.SingleStream.target_qps = 4", "counts only in Offline and Server"),
        ("*.*.qsl_rng_seed = 4", "no key qsl_rng_seed"),
        ("*.*.min_duration = 1\n*.*.min_duration = 2", "line 3 sets the same key"),
    ],
)
def test_a_line_that_loadgen_would_ignore_is_announced(settings, line, meaning):
    made, notices = settings(f"llama3.1-8b.Server.target_qsp=1\n{line}\n")
    assert made.rate is None
    assert len(notices) == 1
    assert "line 2 is ignored" in notices[0]
    assert f" {meaning}" in notices[0]


@pytest.mark.parametrize(
    ("conf", "message"),
    [
        ("*.*.target_qps = 0", "above 0"),
        ("*.*.target_qps = 9e9", "the limit is"),
        ("*.*.use_token_latencies = 0", "counts no tokens"),
        ("*.*.performance_issue_same = 1\n*.*.performance_issue_same_index = 10", "beyond the 10 rows"),
    ],
)
def test_settings_that_would_hang_or_crash_loadgen_are_refused(settings, conf, message):
    with pytest.raises(InputError, match=message):
        made, _ = settings(conf)
        made.fit(10)
        Schedule.of(made, 10)


def test_server_needs_limits(settings):
    with pytest.raises(InputError, match="--ttft and --tpot"):
        settings(benchmark=Benchmark(name="mine"), scenario="Server")


@pytest.mark.parametrize(
    ("line", "relaxed"),
    [
        ("target_qps = 7", False),
        ("min_duration = 900000", False),
        ("min_duration = 599999", True),
        ("accuracy_sample_count_override = 4", True),
        ("target_latency_percentile = 90", True),
        ("ttft_latency = 2001", True),
    ],
)
def test_only_the_rate_and_a_longer_run_are_the_submitters_to_choose(settings, line, relaxed):
    made, _ = settings(f"*.*.{line}", Benchmark(name="llama2-70b"), scenario="Server")
    assert bool(made.deviations) == relaxed


@pytest.mark.parametrize("name", ["llama3.1-8b", "Llama3_1_8B"])
def test_the_checkers_spelling_in_a_conf_is_a_near_miss(settings, name):
    made, notices = settings(f"{name}.Offline.target_qps = 4", load_benchmark("llama3.1-8b"))
    assert made.rate is None
    assert "`llama3_1-8b.Offline.target_qps = 4`" in notices[0]


def test_each_round_has_its_seeds(settings):
    def seeds(**options):
        return [value for name, value in settings(**options)[0].describe().items() if name.endswith("seed")]

    assert seeds(round="v6.1") == seeds()  # those built into the pinned LoadGen
    assert seeds(round="6.0") == [2465351861681999779, 14276810075590677512, 3936089224930324775]


@pytest.mark.parametrize("scenario", ["Offline", "Server", "Interactive", "SingleStream"])
def test_the_written_conf_brings_back_the_flags_and_keeps_other_lines(settings, scenario):
    conf = "other.Server.target_qps = 1\n*.*.min_query_count = 700\ndemo.Offline.target_qps = 9"
    flagged, _ = settings(conf, scenario=scenario, target_qps=12.5, min_duration=7, ttft=90)
    again, notices = settings(flagged.user_conf(), scenario=scenario)
    assert "other.Server.target_qps = 1\n" in flagged.user_conf()
    assert (again.rate, again.limits, notices) == (12.5, flagged.limits, [])
    assert (again.test.min_duration_ms, again.test.min_query_count) == (7000, 700)


def test_answers_are_logged_in_accuracy_mode_and_when_a_conf_samples_them(settings):
    assert not settings()[0].logs_answers
    assert settings(accuracy=True)[0].logs_answers
    assert settings("*.*.accuracy_log_sampling_target = 10")[0].logs_answers
