"""Logs of every kind from the real LoadGen. Where the advice can be known to work, it is followed."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from sut import InputError, RunResult, explain
from sut.cli import main
from sut.loadgen.logs.detail import DetailLog
from sut.loadgen.logs.findings import error_reasons, invalid_reasons
from sut.loadgen.settings import early_stopping
from tests import sleeping_sut
from tests.conftest import SHARED_DATA
from tests.sleeping_sut import run_test

SUMMARY, DETAIL, ACCURACY = "mlperf_log_summary.txt", "mlperf_log_detail.txt", "mlperf_log_accuracy.json"
FAST = {"target_qps": 2000, "min_query_count": 459}


def alone(path):
    (folder := path.parent.parent / f"only-{path.parent.name}-{path.stem}").mkdir()
    return Path(shutil.copy(path, folder))


def checks(explanation):
    return [finding.check for finding in explanation.findings]


def late(numbers, seconds):
    return lambda number: seconds if number in numbers else 0


@pytest.fixture
def follow(tmp_path):
    """Runs a test, and again with the advised lines. Returns the explanations of both."""

    def follow(scenario, **test):
        first = explain(run_test(tmp_path / "first", scenario, **test))
        assert first.valid is False
        for name in (SUMMARY, DETAIL):
            lone = explain(alone(tmp_path / "first" / name))
            assert set(checks(lone)) == set(checks(first))
            assert [line.split()[0] for line in lone.rerun.user_conf] == [
                line.split()[0] for line in first.rerun.user_conf
            ]
        log = DetailLog.read(tmp_path / "first")
        assert error_reasons(log) + invalid_reasons(log) == first.reasons
        return first, explain(run_test(tmp_path / "second", scenario, first.rerun.user_conf, **test))

    return follow


def issued(folder):
    values = DetailLog.read(folder).values
    return values["result_query_count"] * values["generated_samples_per_query"]


@pytest.mark.parametrize(
    "conf", [{}, {"sample_concatenate_permutation": 1}, {"performance_issue_unique": 1}], ids=str
)
def test_offline_too_short(follow, tmp_path, conf):
    paces = [0.005]

    def wait(_):
        """The rerun is no faster than the first run was measured to be, however busy the machine was then."""
        if len(paces) == 1 and (tmp_path / "second").exists():
            paces.append(1 / DetailLog.read(tmp_path / "first").samples_per_second)
        return paces[-1]

    first, second = follow("Offline", target_qps=15, min_duration=1200, workers=1, first=wait, **conf)
    [finding] = first.findings
    assert (finding.check, finding.required) == ("min_duration", 1.2)
    assert 0.09 < finding.measured < 1.2
    assert second.valid
    assert first.rerun.samples == issued(tmp_path / "second")
    assert first.rerun.seconds == pytest.approx(paces[1] * first.rerun.samples, rel=0.01)


def test_server_with_too_few_queries(follow, tmp_path):
    first, second = follow("Server", target_qps=2000, min_query_count=100)
    assert [(f.check, f.measured, f.required) for f in first.findings] == [("early_stopping", 100, 459)]
    assert first.rerun.user_conf == ["*.Server.min_query_count = 459"]
    assert first.rerun.samples == issued(tmp_path / "second")
    assert first.rerun.seconds >= 459 / 2000
    assert second.valid


@pytest.mark.parametrize(
    ("cap", "expected"),
    [
        ({"max_query_count": 100}, {"error", "early_stopping", "min_queries"}),
        (
            {"max_duration": 50, "min_duration": 200},
            {"error", "early_stopping", "min_queries", "min_duration"},
        ),
        ({"max_async_queries": 1, "first": late({0, 1}, 0.1)}, {"error", "early_stopping", "min_queries"}),
        ({"performance_issue_unique": 1}, {"early_stopping", "min_queries"}),
    ],
    ids=lambda case: min(case),
)
def test_server_ended_early(follow, cap, expected):
    first, second = follow("Server", **FAST | cap)
    assert set(checks(first)) == expected
    assert first.rerun.user_conf == [f"*.Server.{next(iter(cap))} = 0"]
    assert second.valid


@pytest.mark.parametrize(("name", "stage"), [("ttft", "first"), ("tpot", "rest")])
def test_a_few_late_queries_fail_early_stopping_and_more_queries_mend_it(follow, name, stage):
    first, second = follow("Server", **FAST, **{f"{name}_latency": 500, stage: late({7}, 0.6)})
    assert [(f.check, f.measured, f.required) for f in first.findings] == [("early_stopping", 459, 662)]
    assert f"1 of 459 queries were late on {name.upper()}" in first.reasons[0]
    assert first.rerun.user_conf == ["*.Server.min_query_count = 838"]  # enough for the two to be expected
    assert second.valid


def test_a_late_first_token_is_found_although_loadgen_never_tested_for_it(follow):
    first, second = follow(
        "Server", target_qps=2000, min_query_count=400, ttft_latency=500, first=late({7}, 0.6)
    )
    assert "at least 1 of 400 queries were late on TTFT" in first.reasons[0]
    assert second.valid


def test_an_overloaded_server_gets_a_rate_that_it_can_sustain(follow, tmp_path):
    test = {"target_qps": 5000, "min_query_count": 400, "workers": 4, "rest": lambda _: 0.008}
    first, second = follow("Server", ttft_latency=350, **test)
    assert checks(first) == ["ttft", "early_stopping"]
    assert first.findings[0].measured == first.latency_ms["ttft_p99"] > first.findings[0].required == 350
    assert "no query was late on TPOT" in first.reasons[1]
    assert first.findings[0].changes["target_qps"] < 500
    assert second.valid
    assert first.rerun.samples == issued(tmp_path / "second") == 459


def test_tpot_over_its_limit(tmp_path):
    told = explain(run_test(tmp_path, "Server", **FAST, tpot_latency=100, rest=late(range(8), 0.15)))
    assert checks(told) == ["tpot"]
    assert re.match(r"TPOT p99 is \d+ ms, .* its limit of 100 ms\..* Try target_qps", told.reasons[0])


def test_a_lower_rate_keeps_enough_queries_for_early_stopping(tmp_path):
    test = {"target_qps": 2000, "min_duration": 300, "ttft_latency": 50, "first": late(range(300, 308), 0.15)}
    told = explain(run_test(tmp_path, "Server", **test))
    assert (checks(told), told.rerun.samples) == (["ttft"], 459)
    assert told.rerun.user_conf[1] == "*.Server.min_query_count = 459"


def test_no_rate_is_advised_when_even_the_fastest_query_is_late(tmp_path):
    told = explain(run_test(tmp_path, "Server", **FAST, ttft_latency=1, first=lambda _: 0.002))
    assert "a lower rate is unlikely to help" in told.reasons[0]
    assert told.rerun.user_conf == []


def test_server_without_token_latencies_as_for_gptj(tmp_path):
    gptj = {"use_token_latencies": 0, "infer_token_latencies": 1, "token_latency_scaling_factor": 69}
    out = run_test(tmp_path / "out", "Server", **FAST, **gptj, target_latency=100, rest=late(range(8), 0.15))
    for told in (explain(out), explain(alone(out / SUMMARY))):
        assert (checks(told), told.limits_ms) == (["latency"], {"latency": 100})
        assert told.tokens_per_second == pytest.approx(69 * told.samples_per_second, rel=1e-3)


@pytest.mark.parametrize("equal_issue", [0, 1])
def test_single_stream_too_short_and_too_few(follow, tmp_path, equal_issue):
    test = {"target_latency": 100, "min_duration": 1000, "first": lambda _: 0.01}
    first, second = follow("SingleStream", sample_concatenate_permutation=equal_issue, **test)
    assert checks(first) == ["error", "min_duration", "early_stopping"]
    assert first.rerun.user_conf[1] == "*.SingleStream.min_query_count = 64"
    if equal_issue:
        assert first.rerun.samples == issued(tmp_path / "second")
    assert second.valid


def test_an_error_makes_a_valid_summary_no_pass(tmp_path):
    out = run_test(tmp_path / "out", "Offline", tokens=1, min_query_count=3)
    assert "Result is : VALID" in (out / SUMMARY).read_text()
    for path in (out, out / SUMMARY, out / ACCURACY, alone(out / DETAIL), alone(out / SUMMARY)):
        told = explain(path)
        assert (told.valid, told.tokens_per_second, checks(told)) == (False, None, ["error"])
        assert told.findings[0].measured == 3
    assert "two tokens or more" in explain(out).reasons[0]


@pytest.mark.parametrize("mode", ["performance", "accuracy"])
def test_a_killed_run(tmp_path, mode):
    assert subprocess.run([sys.executable, sleeping_sut.__file__, tmp_path, mode]).returncode == 9
    for path in (tmp_path, tmp_path / SUMMARY):
        told = explain(path)
        assert (told.valid, told.tokens_per_second, checks(told)[0]) == (False, None, "unfinished")


def test_accuracy_runs(tmp_path):
    out = run_test(tmp_path / "out", "Offline", accuracy=True, rows=200)
    for path in (out, alone(out / SUMMARY), alone(out / DETAIL)):
        told = explain(path)
        assert (told.valid, told.mode, told.exit_code) == (None, "accuracy", 0)
    assert explain(alone(out / ACCURACY)).accuracy_log == "complete"
    whole = (out / ACCURACY).read_text()
    for text, state, valid in [
        (f"{whole[:4096]}\n\n...\n\n{whole[-4096:]}", "truncated", None),
        (whole[:5000], "broken", False),
        ("[\n]\n", "empty", False),
        (json.dumps(json.loads(whole)[:150]), "complete", False),
    ]:
        (out / ACCURACY).write_text(text)
        told = explain(out / ACCURACY)
        assert (told.accuracy_log, told.valid) == (state, valid)
    assert told.reasons == ["The accuracy log answers 150 of 200 samples."]
    assert checks(explain(run_test(tmp_path / "short", "Offline", accuracy=True, tokens=1))) == ["error"]


def test_our_own_runs_have_the_same_reasons_and_name_their_model(run):
    result = run("Echo", min_duration=60, target_qps=1)
    told = explain(result.out)
    assert told.reasons == result.reasons
    assert told.rerun.user_conf[0].startswith("demo.Offline.target_qps = ")
    assert any("--target-qps" in note for note in told.notes)
    result.status, result.reasons = "failed", ["The backend died while closing."]
    result.save()
    told = explain(Path(result.out, SUMMARY))
    assert (told.valid, told.reasons, told.tokens_per_second) == (False, result.reasons, None)


@pytest.mark.parametrize(
    ("accuracy", "status", "valid"),
    [(True, "valid", True), (True, "invalid", False), (True, "trial", None), (False, "invalid", False)],
)
def test_our_own_verdict_adds_to_clean_logs(tmp_path, accuracy, status, valid):
    reasons = ["rouge1 is too low."] if status == "invalid" else []
    what = {"benchmark": "demo", "scenario": "Offline", "mode": "accuracy" if accuracy else "performance"}
    RunResult(status=status, reasons=reasons, device="cpu", out=str(tmp_path), started="", **what).save()
    told = explain(run_test(tmp_path, "Offline", accuracy=accuracy))
    assert (told.valid, told.reasons) == (valid, reasons)


@pytest.mark.parametrize("count", [0, 1, 2, 5, 40, 300])
def test_early_stopping_agrees_with_loadgen(tmp_path, count):
    """Every query is late, or none, and LoadGen says how many it would take."""
    limit = {"ttft_latency": 1, "first": lambda _: 0.002} if count else {}
    plain = {"use_token_latencies": 0, "target_latency": 1 if count else 20_000}
    run_test(tmp_path, "Server", target_qps=5000, min_query_count=count or 9, **plain, **limit)
    done, more = map(int, re.findall(r"\d+", DetailLog.read(tmp_path).values["early_stopping_result"]))
    assert early_stopping.fewest_queries(count, 0.99) == done + more
    assert early_stopping.most_late(done + more, 0.99) == count
    assert early_stopping.most_late(done + more - 1, 0.99) == count - 1


@pytest.fixture
def too_few(tmp_path):
    return run_test(
        tmp_path / "Server" / "performance" / "run_1", "Server", target_qps=2000, min_query_count=9
    )


def test_logs_as_people_save_them(too_few):
    for name in (SUMMARY, DETAIL):
        path = alone(too_few / name)
        clean = explain(path)
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b" \r\n\r\n").rstrip())
        assert explain(path) == clean
        assert explain(path.rename(path.with_name("pasted.log"))).reasons == clean.reasons


def test_a_log_cut_at_any_line_is_never_valid(too_few):
    for name in (SUMMARY, DETAIL):
        path = alone(too_few / name)
        lines = path.read_text().splitlines(keepends=True)
        for count in range(2, len(lines)):
            path.write_text("".join(lines[:count]))
            assert explain(path).valid is False


def test_finding_the_logs(too_few, tmp_path):
    assert explain(tmp_path / "Server") == explain(too_few)
    other = run_test(tmp_path / "Server" / "accuracy", "Offline")
    (tmp_path / "notes.txt").write_text("[a] b")
    (tmp_path / "nothing").mkdir()
    (tmp_path / "empty.txt").touch()
    shutil.copy(other / DETAIL, too_few)
    for path, message in [
        ("Server", "several tests"),
        ("notes.txt", "is no summary"),
        ("nothing", "holds no logs"),
        ("empty.txt", "is empty"),
        ("absent", "does not exist"),
        (too_few, "different tests"),
    ]:
        with pytest.raises(InputError, match=message):
            explain(tmp_path / path)


def test_the_command(too_few, tmp_path, capfd):
    def command(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(["explain", *map(str, arguments)])
        return ended.value.code, capfd.readouterr().out

    code, text = command(too_few)
    assert code == 1
    assert re.search(
        r"^INVALID: Server.*\*\.Server\.min_query_count = 459.*about [\d.]+ s, for 459", text, re.S
    )
    code, text = command(run_test(tmp_path / "valid", "Offline"), "--json")
    told = json.loads(text)
    assert (code, told["valid"], told["scenario"], told["reasons"]) == (0, True, "Offline", [])
    assert told["tokens_per_second"] == DetailLog.read(tmp_path / "valid").values["result_tokens_per_second"]
    assert command(tmp_path / "absent") == (2, "")


@pytest.fixture
def published():
    if not (folder := SHARED_DATA / "published").exists():
        pytest.skip(f"{folder} is absent")
    return folder


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("v4.0-habana-llama2-70b-server", (True, "Server", 6287.47, "truncated")),
        ("v5.1-redhat-llama3.1-8b-offline", (True, "Offline", 5777.08, None)),
        ("v5.1-intel-llama3.1-8b-edge-singlestream", (True, "SingleStream", 37.73, None)),
        ("unofficial-jshim0978-llama3.1-8b-offline-accuracy10", (None, "Offline", None, "complete")),
        ("unofficial-jshim0978-llama3.1-8b-server-invalid", (False, "Server", 42.8395, "empty")),
    ],
)
def test_published_logs(published, name, expected):
    told = explain(published / name)
    assert (told.valid, told.scenario, told.tokens_per_second, told.accuracy_log) == expected


def test_a_published_summary_whose_advice_stands_under_the_wrong_latency(published, tmp_path):
    told = explain(
        shutil.copy(published / "unofficial-jshim0978-llama3.1-8b-server-invalid" / SUMMARY, tmp_path)
    )
    assert checks(told) == ["ttft", "early_stopping"]
    assert told.reasons[0].startswith("TTFT p99 is 109,184 ms, 54.6 times its limit of 2,000 ms.")
    assert told.rerun.user_conf == ["*.Server.target_qps = 0.167", "*.Server.min_query_count = 459"]
    assert told.rerun.samples == 459
