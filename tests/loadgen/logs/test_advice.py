"""`sut explain`'s advice fits the kind of run, and the files that it has read."""

import pytest

from sut import explain
from sut.cli.explain import explanation_summary
from sut.loadgen.logs.detail import DetailLog
from sut.loadgen.logs.findings import invalid_findings
from sut.loadgen.logs.rerun import forecast
from tests.conftest import SHARED_DATA
from tests.loadgen.logs.test_explain import ACCURACY, DETAIL, SUMMARY, alone, checks
from tests.sleeping_sut import run_test


def sampling(target, **more):
    return {"accuracy_log_rng_seed": 720381539243781796, "accuracy_log_sampling_target": target, **more}


def short_server_run(out, audit, **conf):
    return run_test(out, "Server", target_qps=2000, min_query_count=20, audit=audit, **conf)


@pytest.mark.parametrize(("test", "target"), [("TEST06", 100), ("TEST07", 990), ("TEST09", 10_000)])
def test_a_test_of_answers_is_named_and_needs_no_rerun_for_being_invalid(tmp_path, test, target):
    out = short_server_run(tmp_path / "out", sampling(target, min_duration=0))
    for path in (out, alone(out / SUMMARY), alone(out / DETAIL)):
        told = explain(path)
        text = explanation_summary(told)
        assert (told.compliance_test, checks(told)) == (test, ["early_stopping"])
        assert (told.rerun.user_conf, told.rerun.samples, told.rerun.seconds) == ([], None, None)
        assert text.startswith(f"INVALID: Server, performance, {test}")
        assert f"`sut compliance {test} --logs" in told.notes[0]
        assert [word for word in ("600 s", "user.conf", "min_query_count", "sut tune") if word in text] == []


def test_an_error_in_a_test_of_answers_still_calls_for_a_rerun(tmp_path):
    told = explain(short_server_run(tmp_path, sampling(990), max_query_count=20))
    assert (told.rerun.user_conf, told.rerun.samples) == (["*.Server.max_query_count = 0"], 20)
    assert "An audit.config overrides user.conf, so look for these keys in it too." in told.notes


@pytest.mark.parametrize(
    ("test", "audit"),
    [
        ("TEST01", sampling(4096)),
        ("TEST04", {"performance_issue_same": 1, "performance_issue_same_index": 3}),
    ],
)
def test_a_test_of_speed_must_be_valid(tmp_path, test, audit):
    out = short_server_run(tmp_path / "out", audit, min_duration=1)
    for told in (explain(out), explain(alone(out / SUMMARY))):
        assert (told.compliance_test, told.rerun.user_conf) == (test, ["*.Server.min_query_count = 459"])
        assert f"{test}, which must be VALID" in told.notes[0]
        assert "The minimum duration was 0.001 s. A submission needs 600 s." in told.notes


def test_another_audit_config_is_taken_for_no_test(tmp_path):
    told = explain(short_server_run(tmp_path, {"min_duration": 0}))
    assert told.compliance_test is None
    assert "An audit.config applied. If that was not meant, run again without it." in told.notes
    assert "TEST" not in explanation_summary(told)


def test_only_a_compliance_test_needs_a_performance_runs_accuracy_log(tmp_path):
    for name, audit, valid in [("plain", None, True), ("TEST06", sampling(100), False)]:
        out = run_test(tmp_path / name, "Offline", audit=audit)
        assert explain(out).valid
        (out / ACCURACY).write_text('[\n{ "seq_id" : 0,\n\n...\n\n"token_count" : 2 }\n]\n')
        told = explain(out)
        assert (told.valid, told.accuracy_log) == (True, "truncated")
        assert "score" not in " ".join(told.notes).lower()
        (out / ACCURACY).write_text("[\n]\n")
        assert explain(out).valid is valid


def test_scoring_is_advised_only_for_a_log_that_can_be_scored(tmp_path):
    out = run_test(tmp_path, "Offline", accuracy=True)
    assert explain(out).notes[0].endswith("`sut score` holds its log to the bounds.")
    (out / ACCURACY).write_text("[\n]\n")
    assert "sut score" not in explanation_summary(explain(out))
    (out / ACCURACY).unlink()
    assert explain(out).notes[0].endswith("which is not beside these logs.")


def test_the_reader_is_not_sent_to_a_detail_log_that_was_read(tmp_path):
    out = run_test(tmp_path / "out", "Offline", tokens=1)
    assert "Only mlperf_log_detail.txt says" in explain(alone(out / SUMMARY)).reasons[0]
    lines = (out / DETAIL).read_text().splitlines(keepends=True)
    (out / DETAIL).write_text("".join(line for line in lines if '"is_error": true' not in line))
    assert explain(out).reasons == ["The summary counts errors: 1. The detail log lacks them."]


def server_log(rate, *, mean, slowest, longest_wait, **more):
    """101 queries, of which the last waited longest for its first token. Times are in seconds."""
    values = {
        "effective_scenario": "Server",
        "effective_target_qps": rate,
        "effective_min_duration_ms": 0,
        "effective_min_query_count": 101,
        "result_query_count": 101,
        "result_scheduled_samples_per_sec": rate,
        "result_completed_samples_per_sec": 100 / (100 / rate + max(mean, longest_wait)),
        "result_mean_latency_ns": mean * 1e9,
        "result_max_latency_ns": slowest * 1e9,
        "result_first_token_max_latency_ns": longest_wait * 1e9,
    }
    return DetailLog(values | more, {})


@pytest.mark.parametrize(
    ("times", "seconds"),
    [
        ({"mean": 0.01, "slowest": 0.02, "longest_wait": 0.01}, 50),  # the arrivals
        ({"mean": 8, "slowest": 9, "longest_wait": 0.1}, 49.9 + 8),  # the last query's answer
        ({"mean": 8, "slowest": 60, "longest_wait": 0.1}, 25 + 60),  # the slowest answer
        ({"mean": 5, "slowest": 10, "longest_wait": 10}, 100),  # a queue that is served at half the rate
    ],
)
def test_a_server_rerun_lasts_until_its_last_answer(times, seconds):
    assert forecast(server_log(10, **times), {"min_query_count": 500}) == (500, pytest.approx(seconds))


def test_long_answers_in_a_short_run_are_not_taken_for_a_queue():
    late = {
        "result_validity": "INVALID",
        "result_perf_constraints_met": False,
        "requested_server_ttft_latency": 0.4e9,
        "result_first_token_min_latency_ns": 0.1e9,
        "result_first_token_99.00_percentile_latency_ns": 0.5e9,
    }
    [finding] = invalid_findings(server_log(10, mean=90, slowest=99, longest_wait=0.5, **late))
    assert finding.changes["target_qps"] == 7.62  # 100 first tokens in 10.5 s, and 25% over the limit
    assert "Queries came at" not in finding.reason


def test_a_published_runs_own_length_is_forecast():
    folder = SHARED_DATA / "published" / "unofficial-jshim0978-llama3.1-8b-server-invalid"
    if not folder.exists():
        pytest.skip(f"{folder} is absent")
    log = DetailLog.read(folder)
    assert forecast(log, {}) == (100, pytest.approx(99 / log.samples_per_second, rel=0.03))
