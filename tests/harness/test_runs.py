"""Whole runs through the real LoadGen."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import sut
from sut import RunResult, StopRules
from sut.loadgen.logs.detail import DetailLog
from sut.report.terminal import run_summary
from tests import tiny

PROMPTS = tiny.prompts(24)


def log_entries(result):
    return json.loads(Path(result.out, "mlperf_log_accuracy.json").read_text())


def tokens(data):
    return np.frombuffer(bytes.fromhex(data), np.int32).tolist()


def requests(result):
    return [json.loads(line) for line in Path(result.out, "requests.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def expected(tiny_llama):
    return tiny.oracle_answers(tiny_llama, PROMPTS, StopRules(20))


@pytest.mark.parametrize(
    "options",
    [
        {"scenario": "Offline"},
        {"scenario": "Server", "target_qps": 200, "threads": 3, "tpot": 1},
        {"scenario": "Interactive", "target_qps": 200, "engine": "transformers"},
        {"scenario": "SingleStream", "threads": 1},
    ],
    ids=lambda options: options["scenario"],
)
def test_accuracy_runs_log_the_tokens_of_transformers(run, expected, options):
    result = run(accuracy=True, **options)
    entries = sorted(log_entries(result), key=lambda entry: entry["qsl_idx"])
    assert [tokens(entry["data"]) for entry in entries] == expected
    assert [entry["token_count"] for entry in entries] == list(map(len, expected))
    if options["scenario"] != "Offline":
        assert [tokens(entry["token_data"]) for entry in entries] == [output[:1] for output in expected]
    assert (result.status, result.engine, result.dtype) == (
        "valid",
        options.get("engine", "native"),
        "float32",
    )
    assert (result.input_tokens, result.output_tokens) == (sum(map(len, PROMPTS)), sum(map(len, expected)))
    assert result.tokens_per_second is None
    assert result.scores["gen_num"] == 24
    assert RunResult.load(result.out) == result


def test_offline_sizes_itself_and_repeats_a_test_that_ends_early(run):
    result = run("FasterAfterWarmUp", min_duration=1)
    assert (result.status, result.exit_code, result.submittable) == ("valid", 0, False)
    assert any("ended early" in note for note in result.notes)
    values = DetailLog.read(Path(result.out)).values
    assert result.samples == len(requests(result)) == values["generated_samples_per_query"]
    assert result.tokens_per_second == pytest.approx(
        result.output_tokens / values["result_max_latency_ns"] * 1e9, 1e-4
    )


def test_offline_with_too_low_a_target_is_invalid(run):
    result = run("Echo", min_duration=60, target_qps=1)
    assert (result.status, result.exit_code, result.samples) == ("invalid", 1, 66)
    assert "shorter than its minimum of 60 s" in result.reasons[0]


@pytest.mark.parametrize(("scenario", "fewest"), [("Server", 459), ("SingleStream", 64)])
def test_latency_scenarios_are_valid_and_report_first_tokens_when_they_exist(run, scenario, fewest):
    rate = {"target_qps": 400, "tpot": 2000} if scenario == "Server" else {}
    result = run("Paced", scenario=scenario, min_duration=0.2, **rate)
    assert result.status == "valid"
    assert result.samples >= fewest
    assert result.output_tokens == 3 * result.samples
    # Sleeps give lower bounds that hold on any machine. A first token reported late would make TPOT vanish.
    assert result.latency_ms["ttft_p50"] >= 2
    assert result.latency_ms["tpot_p50"] >= 3


@pytest.mark.parametrize(("tpot", "status"), [(2, "invalid"), (2000, "valid")])
def test_answers_in_one_piece_have_no_tpot_and_must_still_meet_its_limit(run, tpot, status):
    result = run("HoldsBack", scenario="Server", min_duration=0.2, target_qps=400, ttft=60_000, tpot=tpot)
    assert (result.status, "tpot_p99" in result.latency_ms) == (status, False)
    assert all("came in one piece" in reason for reason in result.reasons)
    assert sut.explain(result.out).latency_ms == result.latency_ms


def test_a_missed_limit_makes_server_invalid(run):
    result = run("Paced", scenario="Server", min_duration=0.2, target_qps=400, ttft=1)
    assert result.status == "invalid"
    assert "TTFT" in result.reasons[0]


@pytest.mark.parametrize("scenario", ["Offline", "Server", "SingleStream"])
def test_a_trial_runs_the_first_rows_once_each_and_counts_no_padding(run, scenario):
    result = run("Echo", scenario=scenario, samples=9, target_qps=500)
    assert (result.status, result.exit_code) == ("trial", 0)
    counts = {request["qsl_idx"]: request["output_tokens"] for request in requests(result)}
    assert counts == {row: len(prompt[:6]) + 1 for row, prompt in enumerate(PROMPTS[:9])}
    assert result.samples == 9


def test_offline_sorts_each_pass_by_itself(run, tmp_path):
    conf = tmp_path / "user.conf"
    conf.write_text("demo.Offline.min_query_count = 50\ndemo.*.sample_concatenate_permutation = 1\n")
    lengths = [request["input_tokens"] for request in requests(run("Echo", user_conf=conf, min_duration=0))]
    assert lengths == 3 * sorted(map(len, PROMPTS), reverse=True)


def test_a_calibration_gives_no_speed(run):
    result = run("Calibrates", samples=2)
    assert (result.status, result.samples, result.tokens_per_second) == ("trial", 2, None)
    assert "Tokens/s" not in run_summary(result)


def test_an_error_in_the_detail_log_is_no_valid_run(run):
    result = run("OneToken", min_duration=0)
    assert "Result is : VALID" in Path(result.out, "mlperf_log_summary.txt").read_text()
    assert (result.status, result.tokens_per_second) == ("invalid", None)
    assert "Number of tokens" in result.reasons[0]
    assert result.backend == {"a vendor's own type": "<class 'tests.suts.Echo'>"}


def test_an_audit_config_applies_and_is_announced(run, tmp_path):
    audit = tmp_path / "audit.config"
    settings = {"mode": 2, "accuracy_log_sampling_target": 500, "min_query_count": 30, "min_duration": 0}
    audit.write_text("".join(f"*.*.{key} = {value}\n" for key, value in settings.items()))
    result = run("Echo", accuracy=True, audit_conf=audit)
    assert (result.mode, result.samples, result.scores) == ("performance", 30, None)
    assert max(Counter(entry["qsl_idx"] for entry in log_entries(result)).values()) == 2
    assert any("performance mode" in note for note in result.notes)


def test_a_stray_audit_config_and_an_accuracy_folder_change_nothing(run, tmp_path, monkeypatch):
    (tmp_path / "audit.config").write_text("*.*.mode = 2\n")
    (tmp_path / "accuracy").mkdir()
    monkeypatch.chdir(tmp_path)
    result = run("Echo", accuracy=True)
    assert result.scores["rouge1"] == 100
    assert any("audit.config in this folder is not used" in note for note in result.notes)


def test_a_users_benchmark_gives_stop_sequences_and_bounds(tiny_llama, tiny_dataset, tmp_path):
    definition = {
        "name": "mine",
        "model": str(tiny_llama),
        "dataset": {"path": str(tiny_dataset)},
        "generation": {"max_new_tokens": 9, "stop_sequences": [PROMPTS[3][1:3]]},
        "bounds": {"rouge1": {"minimum": 99.9}},
    }
    (tmp_path / "mine.yaml").write_text(json.dumps(definition))
    options = {"device": "tests.suts:Echo", "accuracy": True, "out": tmp_path / "out"}
    result = sut.run(sut.RunOptions(benchmark=tmp_path / "mine.yaml", **options))
    assert [tokens(entry["data"]) for entry in log_entries(result) if entry["qsl_idx"] == 3] == [
        PROMPTS[3][:3]
    ]
    assert (result.benchmark, result.status) == ("mine", "invalid")
    assert "rouge1" in result.reasons[0]
    scored = sut.score(result.out)
    assert (scored.scores, scored.passed) == (result.scores, False)
    assert scored.accuracy_txt() == Path(result.out, "accuracy.txt").read_text()


def test_random_weights_need_only_a_config_and_ignore_eos(run, tiny_llama, tmp_path):
    config = tmp_path / "shape.json"
    config.write_text(
        json.dumps(json.loads((tiny_llama / "config.json").read_text()) | {"eos_token_id": list(range(200))})
    )
    result = run(model=config, dataset=None, random_weights=True, input_tokens=33, samples=5, dtype="int8")
    assert (result.input_tokens, result.output_tokens) == (5 * 33, 5 * 20)
    assert (result.random_weights, result.submittable, result.dtype) == (True, False, "int8")


def test_the_demo_on_the_real_model(tmp_path):
    result = sut.run(sut.RunOptions(accuracy=True, samples=4, dtype="int8", max_new_tokens=48, out=tmp_path))
    assert (result.status, result.engine) == ("trial", "native")
    assert result.scores["rouge1"] > 10


@pytest.mark.slow
@pytest.mark.parametrize("scenario", ["Server", "Interactive", "SingleStream"])
def test_the_real_model_gives_the_same_tokens_in_every_scenario(tmp_path, scenario):
    def answers(**options):
        shared = {"accuracy": True, "samples": 8, "dtype": "int8", "out": tmp_path, "overwrite": True}
        return {
            entry["qsl_idx"]: entry["data"]
            for entry in log_entries(sut.run(sut.RunOptions(**shared, **options)))
        }

    assert answers(scenario=scenario, target_qps=3) == answers(threads=3, batch_size=5)
