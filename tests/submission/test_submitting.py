"""Whole submissions, with short durations."""

import hashlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import sut
from sut.submission.inference.tree import truncate

REPLAY = {"device": "tests.suts:Replay"}
LOGS = ("mlperf_log_detail.txt", "mlperf_log_summary.txt")
RESULT_FILES = {
    "README.md",
    "measurements.json",
    "user.conf",
    *(f"performance/run_1/{name}" for name in LOGS),
    *(f"accuracy/{name}" for name in (*LOGS, "accuracy.txt", "mlperf_log_accuracy.json")),
    "TEST06/verify_accuracy.txt",
    "TEST06/accuracy/mlperf_log_accuracy.json",
}


def files_in(folder):
    return {str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file()}


def finished_runs(out):
    results = (sut.RunResult.load(path.parent) for path in out.glob("runs/*/result.json"))
    return {result.out: result.started for result in results if result.status != "failed"}


def test_a_dry_run_plans_and_runs_nothing(definition, tmp_path, monkeypatch):
    path, out = definition(min_duration=600, target_qps={"Offline": 0.2}), tmp_path / "out"
    outcome = sut.submit(path, out, rehearsal=True, dry_run=True)
    assert outcome.plan[0] == "Offline: a performance run of at least 10 min, accuracy on 24 rows, TEST06"
    assert "at least 12 min" in outcome.plan[1]
    assert not finished_runs(out)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(sut.InputError, match="Make room"):
        sut.submit(path, out, rehearsal=True)


@pytest.mark.parametrize("size", [4095, 4096, 20_000])
def test_truncation_keeps_both_ends(tmp_path, size):
    content = bytes(index % 251 for index in range(size))
    (tmp_path / "log").write_bytes(content)
    truncate(tmp_path / "log", tmp_path / "copy")
    expected = content if size < 4096 else content[:4096] + b"\n\n...\n\n" + content[-4096:]
    assert (tmp_path / "copy").read_bytes() == expected


@pytest.mark.slow
def test_a_killed_rehearsal_resumes_and_leaves_a_marked_tree(definition, tmp_path):
    path, out = definition(min_duration=0.5), tmp_path / "out"
    command = [sys.executable, "-m", "sut", "submit", path, "--rehearsal", "--out", out]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as first:
        next(line for line in first.stderr if "== Offline accuracy" in line)
        first.send_signal(signal.SIGSTOP)  # it must not get further while the second waits for the folder
        try:
            with pytest.raises(sut.InputError, match="Another `sut` command"):
                sut.submit(path, out, rehearsal=True)
        finally:
            first.kill()
    before = finished_runs(out)
    assert len(before) == 1

    outcome = sut.submit(path, out, rehearsal=True)
    runs = finished_runs(out)
    assert (outcome.status, len(runs)) == ("done", 3)
    assert before.items() <= runs.items()
    (result,) = outcome.results
    folder, tree = Path(result["folder"]), out / "open/Example"
    assert (files_in(folder), result["scores"]["rouge1"]) == (RESULT_FILES, 100)
    assert json.loads((tree / "model_mapping.json").read_text()) == {folder.parent.name: "llama3.1-8b"}
    assert "24 rows" in (tree / "NOT-A-SUBMISSION.md").read_text()
    whole = next(out.glob("runs/*-accuracy-*/mlperf_log_accuracy.json")).read_bytes()
    assert len(json.loads(whole)) == 24
    assert (
        (folder / "accuracy/accuracy.txt")
        .read_text()
        .endswith(f"\nhash={hashlib.sha256(whole).hexdigest()}\n")
    )

    (tmp_path / "scorer.py").write_text(
        "import json, sys\n"
        "count = len(json.load(open(sys.argv[sys.argv.index('--mlperf-accuracy-file') + 1])))\n"
        "metrics = 'rouge1 rouge2 rougeL rougeLsum gen_len'.split()\n"
        "print('\\nResults\\n\\n', dict.fromkeys(metrics, count))"
    )
    rescored = sut.submit(definition(min_duration=0.5, scorer="scorer.py"), out, rehearsal=True)
    assert (rescored.results[0]["scores"]["rouge1"], finished_runs(out)) == (24, runs)
    with pytest.raises(sut.InputError, match="holds a rehearsal"):
        sut.submit(path, out)


@pytest.mark.slow
def test_a_kill_at_any_stage_costs_no_finished_run(definition, tiny_llama, tmp_path):
    out, reached = tmp_path / "out", tmp_path / "reached"
    command = [sys.executable, "-m", "tests.submission.killing", tiny_llama, definition(), out, reached]
    shown = subprocess.check_output(
        command, cwd=Path(__file__).parents[2], stderr=subprocess.STDOUT, text=True
    )
    (folder,) = out.glob("open/Example/results/*/*/Offline")
    assert str(folder) in reached.read_text().split("\n")
    assert files_in(folder) == RESULT_FILES
    assert not list((out / "open").rglob("*.part"))
    assert [Path(run, "report.html").exists() for run in finished_runs(out)] == [True] * 3
    for step in ("performance", "accuracy", "TEST06"):  # each was killed once, just before its result
        assert shown.splitlines().count(f"== Offline {step}") == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "status", "reason"),
    [
        ({"target_qps": {"Offline": 1}, "min_duration": 60}, "refused", "Change or remove its `target_qps:`"),
        ({"division": "closed"}, "refused", "gen_len is 14376, below the minimum"),
        (
            {"division": "closed", "hardware": {"device": "tests.suts:Speculates"}},
            "refused",
            "uses ngram",
        ),
        ({"hardware": {"device": "tests.suts:CutsShort"}}, "failed", "cut short"),
        ({"hardware": {"device": "tests.suts:Raises"}}, "failed", "fell off the bus"),
    ],
)
def test_a_run_that_may_not_be_submitted_leaves_no_tree(definition, tmp_path, changes, status, reason):
    outcome = sut.submit(definition(scenarios=None, **changes), tmp_path / "out", rehearsal=True)
    assert outcome.status == status
    assert reason in outcome.reasons[0]
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["runs"]


@pytest.mark.slow
def test_each_scenario_is_run_and_described_with_its_own_hardware(definition, tmp_path):
    own = {"dtype": "int4", "draft": "ngram", "block_size": 3}
    path = definition(
        rows=4,
        scenarios=["Offline", "SingleStream"],
        hardware={"device": "cpu", "dtype": "float32", "threads": 1},
        per_scenario={"Offline": {"hardware": own}, "SingleStream": {"hardware": REPLAY | {"dtype": "auto"}}},
        user_conf="user.conf",
        bandwidth={"data_path": "PCIe <Gen5>"},
    )
    (tmp_path / "user.conf").write_text("*.*.sample_concatenate_permutation = 0\n*.*.min_query_count = 64")
    outcome = sut.submit(path, tmp_path / "out", rehearsal=True)
    assert (outcome.status, outcome.reasons) == ("done", [])
    folders = [Path(result["folder"]) for result in outcome.results]
    dtypes = [json.loads((each / "measurements.json").read_text())["weight_data_types"] for each in folders]
    assert dtypes == ["int4", "not stated"]
    readmes = [(each / "README.md").read_text() for each in folders]
    assert ["--draft ngram --block-size 3" in each for each in readmes] == [True, False]
    documentation = tmp_path / "out/open/Example/documentation"
    _, offline, single = (documentation / "calibration.md").read_text().split("\n## ")
    assert "quantised to int4" in offline and "own SUT, tests.suts:Replay" in single
    bandwidth = (documentation / "bandwidth.md").read_text()
    assert bandwidth.count("Data path: PCIe \\<Gen5>") == 2
    assert ": 0 samples/s" not in bandwidth


@pytest.mark.slow
def test_the_official_checker_accepts_an_open_tree(definition, short_checker, tmp_path):
    (tmp_path / "user.conf").write_text("*.Server.min_query_count = 480")
    path = definition(
        scenarios=["Offline", "Server"],
        hardware={"device": "cpu", "dtype": "int8", "threads": 1},
        target_qps={"Server": 20},
        user_conf="user.conf",
        min_duration=2,
        system={"filesystem": "ext4", "is_network": False},
    )
    outcome = sut.submit(path, tmp_path / "out", rehearsal=True, checker=short_checker)
    assert (outcome.reasons, outcome.checked, len(outcome.results)) == ([], True, 2)


@pytest.mark.slow
def test_a_closed_tree_at_the_official_count(definition, tmp_path, request):
    checker = request.getfixturevalue("short_checker") if "MLPERF_INFERENCE" in os.environ else None
    path = definition(rows=13_368, division="closed", scenarios=None, min_duration=2)
    outcome = sut.submit(path, tmp_path / "out", rehearsal=True, checker=checker)
    assert (outcome.status, outcome.reasons, outcome.checked) == ("done", [], checker and True)
    assert [result["scenario"] for result in outcome.results] == ["Offline", "Server"]
    for result in outcome.results:
        assert files_in(result["folder"]) == RESULT_FILES
        assert Path(result["folder"]).parent.name == "llama3.1-8b"
        assert (result["scores"]["gen_num"], result["scores"]["gen_len"]) == (13_368, 599 * 13_368)
    assert (tmp_path / "out/closed/Example/documentation/calibration.md").exists()
    readme = Path(outcome.results[1]["folder"], "README.md").read_text()
    assert "| ttft limit (ms) | 2000.0 |\n| tpot limit (ms) | 100.0 |" in readme
    # Replay serves 2,000 a second, so with 2 s of backlog it can take 13,368 queries at about 2,850.
    probes = json.loads(next(tmp_path.glob("out/runs/*-server-performance-*/tune.json")).read_text())[
        "probes"
    ]
    assert max(probe["target_qps"] for probe in probes if probe["passed"]) < 3000
