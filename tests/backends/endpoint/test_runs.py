"""Whole runs against the mocks, through the command line and LoadGen."""

import json

import pytest

import sut
from tests import tiny
from tests.backends.endpoint.mocks import Sglang, Vllm, expected

KEY = "sk-0f8e2b7d"
slow = pytest.mark.slow


def cases(*quick):
    """Each server in each scenario. A run takes seconds, so only those named are among the default tests."""
    every = [(mock, scenario) for mock in (Vllm, Sglang) for scenario in ("Offline", "Server")]
    return [pytest.param(*case, marks=() if case in quick else slow) for case in every]


@pytest.fixture
def run(command, tiny_llama, tiny_dataset):
    return lambda *words: command(*words, "--model", tiny_llama, "--dataset", tiny_dataset)


def shown(done, folder):
    return done.stdout + done.stderr + "".join(path.read_text() for path in folder.rglob("*.*"))


@pytest.mark.parametrize(("mock", "scenario"), cases())
def test_a_performance_run_is_valid_with_exact_counts(start, run, tmp_path, mock, scenario):
    urls = [word for _ in range(2) for word in ("--endpoint", start(mock()).url)]
    limits = ["--target-qps", 200, "--min-duration", 0, "--ttft", 60_000, "--tpot", 60_000]
    done = run("run", *urls, "--scenario", scenario, *limits)
    result, prompts = json.loads(done.stdout), tiny.prompts(24)
    assert (done.returncode, result["status"], result["device"]) == (0, "valid", "endpoint")
    rows = [json.loads(line) for line in (tmp_path / "out/requests.jsonl").read_text().splitlines()]
    assert result["output_tokens"] == sum(len(expected(prompts[row["qsl_idx"]])) for row in rows)
    assert result["tokens_per_second"] > 0
    assert {row["ttft_ms"] is None for row in rows} == {scenario == "Offline"}


@pytest.mark.parametrize(("mock", "scenario"), cases((Sglang, "Server")))
def test_an_accuracy_run_scores_the_servers_ids(start, run, tmp_path, monkeypatch, mock, scenario):
    monkeypatch.setenv("SUT_API_KEY", KEY)
    server = start(mock(key=f"Bearer {KEY}"))
    done = run("run", "--api-server", server.url, "--scenario", scenario, "--accuracy", "--target-qps", 200)
    result = json.loads(done.stdout)
    assert (done.returncode, result["engine"], result["scores"]["rouge1"]) == (0, mock.name, 100)
    assert KEY not in shown(done, tmp_path / "out")


@pytest.mark.parametrize(("mock", "scenario"), cases())
def test_test06_passes(start, run, mock, scenario):
    done = run(
        "compliance", "TEST06", "--endpoint", start(mock()).url, "--scenario", scenario, "--target-qps", 200
    )
    assert (done.returncode, json.loads(done.stdout)["findings"][-1]) == (0, "TEST06 verification complete")


@pytest.mark.parametrize(
    ("fault", "scenario", "cause"),
    [
        (503, "Server", "answered HTTP 503"),
        pytest.param(503, "Offline", "answered HTTP 503", marks=slow),
        pytest.param("silence", "Server", "was silent for 3 s", marks=slow),
        pytest.param("only eos", "Server", "the minimum is 1", marks=slow),
        pytest.param("nothing", "Offline", "short, after 0 tokens", marks=slow),
    ],
)
def test_one_bad_answer_in_ten_gives_no_figure(start, run, tmp_path, monkeypatch, fault, scenario, cause):
    monkeypatch.setenv("SUT_API_KEY", KEY)
    server = start(Vllm(fault=fault, fault_every=10))
    flags = ["--scenario", scenario, "--samples", 24, "--target-qps", 200]
    done = run("run", "--endpoint", server.url, *flags, "--timeout", 3 if fault == "silence" else 60)
    result = json.loads((tmp_path / "out/result.json").read_text())
    assert (done.returncode, result["status"], result["tokens_per_second"]) == (3, "failed", None)
    assert cause in result["reasons"][0]
    assert "Traceback" not in done.stderr
    assert KEY not in shown(done, tmp_path / "out")


def test_offline_has_no_time_for_a_first_token_that_was_not_seen(start, run, tmp_path):
    assert run("run", "--endpoint", start(Vllm()).url, "--samples", 4).returncode == 0
    rows = [json.loads(line) for line in (tmp_path / "out/requests.jsonl").read_text().splitlines()]
    assert [(row["ttft_ms"], row["tpot_ms"], row["latency_ms"] > 0) for row in rows] == [
        (None, None, True)
    ] * 4
    page = (tmp_path / "out/report.html").read_text()
    assert "Throughput" in page and "Time to first token" not in page


@slow
def test_a_url_with_a_password_leaves_no_trace(start, run, tmp_path):
    done = run("run", "--endpoint", start(Vllm()).url.replace("//", f"//me:{KEY}@"))
    assert (done.returncode, (tmp_path / "out").exists()) == (2, False)
    assert KEY not in done.stdout + done.stderr


def test_check_asks_a_server_that_is_up_and_notes_one_that_is_down(tiny_llama, tiny_dataset):
    def check(server, **options):
        given = sut.RunOptions(model=tiny_llama, dataset=tiny_dataset, endpoint=server.url, **options)
        return sut.check(given, notices := tiny.Notices()).device, notices.messages

    with Vllm() as server:
        assert check(server) == ("endpoint", [])
        with pytest.raises(sut.InputError, match="has no model other"):
            check(server, api_model_name="other")
    assert "The servers were not checked" in check(server)[1][0]
