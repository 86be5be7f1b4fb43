"""A run never hangs and never reports a false number."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from sut import InputError, RunResult, write_report
from sut.records.samples import RequestRecord
from sut.records.storage import read_json_lines
from sut.submission.inference.rules import run_violations
from tests.suts import FATAL_ROW
from tests.waiting import wait_until, wait_until_ended


def records_of(result):
    return list(read_json_lines(Path(result.out, "requests.jsonl"), RequestRecord))


def rows_before_the_fatal_one(dataset):
    """Offline hands over the longest prompts first."""
    lengths = [len(row["tok_input"]) for row in json.loads(dataset.read_text())]
    return {row for row, length in enumerate(lengths) if length > lengths[FATAL_ROW]}


@pytest.mark.parametrize(
    ("backend", "scenario", "cause"),
    [
        ("Raises", "Offline", "OSError: the card fell off the bus"),
        ("RaisesInItsOwnThread", "SingleStream", "the card fell off the bus"),
        ("RaisesInACoroutine", "Server", "OSError: the card fell off the bus"),
        ("Segfaults", "Server", "Segmentation fault"),
        ("IsKilled", "Offline", "memory runs out"),
        ("Exits", "SingleStream", "exited with code 0"),
        ("HoldsTheGil", "Server", "silent for 1 s"),
        ("LosesOne", "Offline", "silent for 1 s"),
        ("AnswersOnlyEos", "SingleStream", "the minimum is 1"),
        ("CutsShort", "Server", "after 3 tokens of at most"),
        ("AnswersNothing", "Offline", "ended after 0 tokens"),
        ("AnswersOutsideTheVocabulary", "Server", "outside the vocabulary"),
    ],
)
def test_a_failing_backend_is_named_with_its_sample_and_gives_no_figure(run, backend, scenario, cause):
    result = run(
        backend, scenario=scenario, samples=24, target_qps=200, timeout=1 if "silent" in cause else 60
    )
    assert (result.status, result.exit_code, result.tokens_per_second) == ("failed", 3, None)
    assert cause in result.reasons[0]
    assert f"sample {FATAL_ROW}" in result.reasons[0]
    assert RunResult.load(result.out) == result
    if backend == "IsKilled":
        records = records_of(result)
        assert result.samples == len(records) > 0
        assert result.input_tokens == sum(record.input_tokens for record in records)
        assert result.output_tokens == sum(record.output_tokens for record in records)


@pytest.mark.parametrize(
    ("backend", "cause"),
    [
        ("CannotClose", "OSError: the driver is busy"),
        pytest.param("CrashesWhileClosing", "Segmentation fault", marks=pytest.mark.slow),
        pytest.param("HangsWhileClosing", "silent for 3 s", marks=pytest.mark.slow),
    ],
)
def test_a_backend_that_cannot_close_costs_no_result(run, backend, cause):
    result = run(backend, samples=2, timeout=3 if "silent" in cause else 60)
    assert (result.status, result.reasons, result.backend) == ("trial", [], {"batch_size": 1})
    assert result.tokens_per_second > 0
    assert cause in result.notes[-1]
    assert RunResult.load(result.out) == result


@pytest.mark.slow
def test_a_replica_that_cannot_close_or_describe_itself_costs_no_result(run):
    result = run("CannotClose", samples=2, replicas=2)
    assert (result.status, "the driver is busy" in result.notes[-1]) == ("trial", True)
    result = run("CannotDescribe", samples=2, replicas=2, overwrite=True)
    assert (result.status, result.declarations.unknown) == ("trial", True)


def test_a_result_without_declarations_stands_and_cannot_be_submitted(run):
    result = run("CannotDescribe", samples=2)
    assert (result.status, result.backend) == ("trial", {"describe_error": "OSError: the driver is busy"})
    faults = run_violations(SimpleNamespace(division="open"), None, result)
    assert any("describe() failed" in fault for fault in faults)


@pytest.mark.slow
def test_a_valid_run_without_declarations_is_not_submittable(run, tmp_path):
    (benchmark := tmp_path / "own.yaml").write_text(
        "name: own\nofficial: true\nuser_conf: user.conf\ngeneration: {max_new_tokens: 20}\n"
    )
    (tmp_path / "user.conf").write_text("*.*.min_duration = 0\n*.*.min_query_count = 24\n")
    flags = {"benchmark": benchmark, "max_new_tokens": None, "target_qps": 10, "overwrite": True}
    results = [run(backend, **flags) for backend in ("CannotClose", "CannotDescribe")]
    assert [(each.status, each.submittable) for each in results] == [("valid", True), ("valid", False)]


@pytest.mark.slow
def test_a_backend_that_never_loads_or_never_serves_fails(run):
    assert "--load-timeout" in run("HangsWhileLoading", load_timeout=0.5).reasons[0]
    assert "serve() returned" in run("StopsServing", overwrite=True).reasons[0]


def test_a_module_that_hangs_on_import_fails(run, tmp_path, monkeypatch):
    (tmp_path / "stuck.py").write_text("import time; time.sleep(600)")
    monkeypatch.chdir(tmp_path)
    assert "--load-timeout" in run(device="stuck:SUT", load_timeout=0.5).reasons[0]


@pytest.mark.slow
def test_looking_busy_does_not_hide_a_lost_sample(run):
    reason = run("LosesOneAndLooksBusy", samples=24, timeout=0.6).reasons[0]
    assert reason == f"The backend gave no token for 10 times --timeout on sample {FATAL_ROW}."


@pytest.mark.slow
def test_waiting_for_the_next_query_is_no_silence(run):
    assert run("Echo", scenario="Server", samples=3, target_qps=0.7, timeout=1).status == "trial"


@pytest.mark.parametrize(
    ("backend", "sent", "code"),
    [
        ("HangsWithTheGil", signal.SIGINT, 130),
        ("HangsWithTheGil", signal.SIGTERM, 143),
        pytest.param("HangsWithTheGil", signal.SIGHUP, 129, marks=pytest.mark.slow),
        ("HangsWithTheGil", signal.SIGKILL, -9),
    ],
)
def test_no_process_outlives_an_ended_command(tiny_llama, tiny_dataset, tmp_path, backend, sent, code):
    flags = ["--model", tiny_llama, "--dataset", tiny_dataset, "--samples", "24", "--out", tmp_path]
    command = subprocess.Popen(
        [sys.executable, "-m", "sut", "run", "--device", f"tests.suts:{backend}", *flags],
        cwd=Path(__file__).parents[2],
        # A shell that runs the tests in the background has them ignore Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        wait_until((tmp_path / "pids").exists)
        command.send_signal(sent)
        assert command.wait(10) == code
    finally:
        command.kill()
    pids = [int(pid) for pid in (tmp_path / "pids").read_text().split()]
    wait_until_ended(pids)
    result = RunResult.load(tmp_path)
    assert (result.status, result.tokens_per_second) == ("failed", None)
    records = records_of(result)
    assert {record.qsl_idx for record in records} == rows_before_the_fatal_one(tiny_dataset)
    if sent != signal.SIGKILL:
        assert (result.reasons, result.samples) == (["The run was interrupted."], len(records))
    write_report([tmp_path], tmp_path / "report.html")
    assert f">{len(records)}</b>" in (tmp_path / "report.html").read_text()


def test_missing_weights_are_refused_before_the_run_and_leave_no_folder(run, tiny_llama, tmp_path):
    model = shutil.copytree(tiny_llama, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(InputError, match="has no weights"):
        run(model=model)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_an_earlier_result_is_replaced_only_on_request_and_by_a_run_that_starts(run, tmp_path):
    first = run("Echo", accuracy=True, samples=2)
    with pytest.raises(InputError, match="--overwrite"):
        run("Echo", samples=3)
    (tmp_path / "rows.json").write_text(json.dumps([{"tok_input": [20]}]))
    with pytest.raises(InputError, match="output"):
        run("Echo", accuracy=True, dataset=tmp_path / "rows.json", overwrite=True)
    assert RunResult.load(first.out) == first
    with pytest.raises(InputError, match="its own dataset"):
        run(
            "Echo",
            dataset=shutil.copy(tmp_path / "rows.json", Path(first.out, "requests.jsonl")),
            overwrite=True,
        )
    Path(first.out, "mlperf_log_notes.md").write_text("mine")
    assert run("Echo", samples=3, overwrite=True).samples == 3
    assert Path(first.out, "mlperf_log_notes.md").read_text() == "mine"
    assert not Path(first.out, "accuracy.txt").exists()


@pytest.mark.slow
def test_overwrite_leaves_no_earlier_verdict_if_loading_fails(run):
    out = Path(run("Echo", accuracy=True, samples=2).out)
    run("HangsWhileLoading", load_timeout=0.5, overwrite=True)
    assert (RunResult.load(out).status, (out / "accuracy.txt").exists()) == ("failed", False)


def test_reuse_of_kv_fails_unless_it_was_asked_for(run):
    result = run("ReusesKv", samples=2)
    assert (result.status, result.tokens_per_second) == ("failed", None)
    assert "--prefix-cache" in result.reasons[0]
    result = run("Echo", samples=2, prefix_cache=True, overwrite=True)
    assert (result.status, result.declarations.kv_reuse) == ("trial", True)
