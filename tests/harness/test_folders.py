"""A full disk or a shared folder gives a clear error, and costs no finished result."""

import fcntl
import json
import os
import resource
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

import sut
from qsl import load_dataset
from sut.cli import main
from sut.commands import bench, generate
from sut.commands import run as run_command
from sut.loadgen.logs.files import require_whole_logs
from sut.model_files import ModelFiles
from sut.records.claim import Claim
from sut.records.folder import FolderLock
from sut.submission.inference import compliance
from sut.system.failure import RunFailure
from sut.workloads import demo
from tests import tiny


@contextmanager
def full_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def claim_folder(result, overwrite):
    return Claim.of(sut.RunOptions(out=result.out, overwrite=overwrite)).take(result, sut.Watcher())


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def draft(tmp_path):
    return sut.RunResult(
        benchmark="demo", scenario="Offline", mode="performance", device="cpu", out=str(tmp_path), started=""
    )


def test_a_full_disk_leaves_a_new_folder_free(draft, tmp_path):
    with pytest.raises(sut.InputError, match=r"Cannot write results .* File too large"), full_disk():
        claim_folder(draft, overwrite=False)
    assert contents(tmp_path) == {}


def test_a_full_disk_leaves_an_earlier_result_and_its_report(draft, tmp_path):
    replace(draft, status="valid").save()
    sut.write_report([tmp_path], tmp_path / "report.html")
    before = contents(tmp_path)
    with pytest.raises(sut.InputError, match="Cannot write results"), full_disk():
        claim_folder(draft, overwrite=True)
    with pytest.raises(sut.InputError, match="Cannot write the report"), full_disk():
        sut.write_report([tmp_path], tmp_path / "report.html")
    assert contents(tmp_path) == before


def test_overwrite_spares_a_run_that_is_still_going(draft, tmp_path):
    log = tmp_path / "mlperf_log_detail.txt"
    with claim_folder(draft, overwrite=False):
        log.touch()
        with pytest.raises(sut.InputError, match="Another `sut` command is at work"):
            claim_folder(draft, overwrite=True)
        assert log.exists()
    with claim_folder(draft, overwrite=True):
        assert not log.exists()


def test_a_folder_is_taken_once_the_last_process_of_a_killed_run_lets_go(draft, tmp_path):
    dying = claim_folder(draft, overwrite=True)
    threading.Timer(0.1, dying.close).start()
    with claim_folder(replace(draft, device="restarted"), overwrite=True):
        assert json.loads((tmp_path / "result.json").read_text())["device"] == "restarted"


def is_locked(folder):
    with FolderLock(os.open(folder, os.O_RDONLY)) as lock:
        try:
            fcntl.flock(lock.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("command", "owner", "last_step"),
    [
        ("run --dataset DATA --samples 2", run_command, "add_report"),
        slow("run --dataset DATA --samples 2 --device tests.suts:StopsServing", run_command, "add_report"),
        slow("tune --dataset DATA --min-duration 0.1", sut.Tuning, "load"),
        slow("compliance TEST06 --dataset DATA --target-qps 100", compliance, "_write"),
        slow("generate --dataset DATA", generate, "records_of"),
        slow("bench --input-tokens 8 --max-new-tokens 4 --iterations 1", bench, "write_bench_page"),
    ],
)
def test_the_lock_lasts_through_a_commands_last_step(
    tiny_llama, tiny_dataset, tmp_path, monkeypatch, command, owner, last_step
):
    step, locked = getattr(owner, last_step), []
    monkeypatch.setattr(
        owner, last_step, lambda *given: (step(*given), locked.append(is_locked(tmp_path)))[0]
    )
    name, *flags = command.replace("DATA", str(tiny_dataset)).split()
    shared = ["--model", str(tiny_llama), "--device", "tests.suts:Echo", "--max-new-tokens", "20"]
    with pytest.raises(SystemExit):
        main([name, *shared, *flags, "--out", str(tmp_path)])
    assert set(locked) == {True}
    assert not is_locked(tmp_path)


def test_a_refused_sweep_leaves_no_folder(tmp_path):
    with pytest.raises(sut.InputError, match="no_such_module"):
        sut.bench(sut.BenchOptions(device="no_such_module:SUT", out=tmp_path / "out"))
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("room", "cause"), [(2000, "no room for the run's files"), (8000, "all of mlperf_log_detail.txt")]
)
def test_a_disk_that_fills_fails_the_run(run, monkeypatch, capfd, room, cause):
    monkeypatch.setenv("ROOM", str(room))
    result = run("FillsTheDisk", scenario="SingleStream", samples=24)
    assert (result.status, result.tokens_per_second) == ("failed", None)
    assert cause in result.reasons[0]
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("accuracy", [False, True])
def test_a_log_that_lost_its_last_line_is_noticed(run, tmp_path, accuracy):
    out = Path(run("Echo", samples=3, accuracy=accuracy).out)
    require_whole_logs(out)
    for name in ("mlperf_log_summary.txt", "mlperf_log_detail.txt", "mlperf_log_accuracy.json"):
        log = shutil.copytree(out, tmp_path / name) / name
        log.write_text("".join(log.read_text().splitlines(keepends=True)[:-1]))
        with pytest.raises(RunFailure, match=f"all of {name}. Is the disk"):
            require_whole_logs(log.parent)


def test_runs_that_fill_the_cache_at_once_each_find_it_whole(tiny_llama, tmp_path, monkeypatch):
    runs, rows = 4, [(tiny.text(range(20, 60)), "w5")] * 500
    none_has_written = threading.Barrier(runs, timeout=60)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(demo, "demo_rows", lambda: (none_has_written.wait(), rows)[1])
    models = [ModelFiles(str(tiny_llama)) for _ in range(runs)]
    assert all(model.tokenizer for model in models)  # transformers imports lazily, and not from two threads
    with ThreadPoolExecutor(runs) as pool:
        sizes = list(pool.map(lambda model: len(load_dataset(demo.demo_dataset(model))), models))
    assert sizes == [len(rows)] * runs
    assert sum(path.is_file() for path in (tmp_path / "llm-sut").iterdir()) == 1
