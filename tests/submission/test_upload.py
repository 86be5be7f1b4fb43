"""A tree holds what we can name a reason for, and loses nothing of the submitter's."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from sut import Watcher
from sut.submission import source
from sut.submission.upload import Upload
from tests.records.test_claims import contents, put


@pytest.fixture
def upload(tmp_path):
    (tmp_path / "runs").mkdir()
    return Upload(tmp_path, tmp_path / "runs", Watcher())


def place(upload, files):
    upload.place(top := upload.path / "open/result", lambda new: [put(new / n, t) for n, t in files.items()])
    return top


def texts(folder):
    return {name: content.decode() for name, content in contents(folder).items()}


def test_additions_stay_and_so_do_edited_descriptions_until_ours_change(upload):
    top = place(upload, ours := {"README.md": "1", "log.txt": "1", "TEST06/verdict": "1"})
    for name in (edited := ("README.md", "log.txt", "power/spl.txt")):
        put(top / name)
    place(upload, ours)
    assert texts(top) == ours | {"README.md": "mine", "power/spl.txt": "mine"}
    assert texts(upload.path / "runs/set-aside/1/open/result") == {"log.txt": "mine"}
    assert upload.notes_on(top)[-1].endswith("added or edited: README.md, power/spl.txt.")

    place(upload, {"README.md": "2", "log.txt": "2"})
    assert texts(top) == {"README.md": "2", "log.txt": "2", "power/spl.txt": "mine"}

    upload.remove(top)
    assert texts(upload.path / "runs/set-aside/1/open/result") == dict.fromkeys(edited, "mine")
    assert not top.exists()


def test_a_power_log_goes_aside_with_the_run_that_it_measured(upload):
    log, power = "performance/run_1/log.txt", "performance/power/spl.txt"
    top = place(upload, {log: "1", "accuracy.txt": "1"})
    put(top / power)
    place(upload, {log: "1", "accuracy.txt": "2"})
    assert power in texts(top)
    place(upload, ours := {log: "2", "accuracy.txt": "2"})
    assert (texts(top), texts(upload.path / "runs/set-aside/1/open/result")) == (ours, {power: "mine"})


def test_a_result_without_a_record_is_set_aside_whole(upload):
    for name in ("log.txt", "TEST06/verdict"):
        put(upload.path / "open/result" / name)
    assert texts(place(upload, {"log.txt": "1"})) == {"log.txt": "1"}
    assert sorted(texts(upload.path / "runs/set-aside/1/open/result")) == ["TEST06/verdict", "log.txt"]


def test_a_failure_while_a_folder_is_made_leaves_the_old_one(upload):
    top = place(upload, {"log.txt": "1"})
    with pytest.raises(FileNotFoundError):
        upload.place(top, lambda new: shutil.copy(upload.path / "gone", put(new / "log.txt")))
    assert texts(top) == {"log.txt": "1"}
    assert not list(upload.path.glob("runs/.partial-*"))


def test_the_source_is_all_of_the_code_and_only_the_benchmark_that_ran(tmp_path, monkeypatch):
    built = shutil.ignore_patterns("*.so", "__pycache__", ".*")
    for package in source.PACKAGES:
        shutil.copytree(Path(__file__).parents[2] / package, tmp_path / package, ignore=built)
    benchmarks = ("user_confs/__init__", "user_confs/demo/", "user_confs/llama3.1-8b/", "user_confs/rounds/")
    wanted = {name for name in contents(tmp_path) if "user_confs" not in name or name.startswith(benchmarks)}
    strays = ["sut/.env", "sut/results/rows.json", "qsl/.ipynb_checkpoints/a.py", "accuracy/report.html"]
    for name in (*strays, "user_confs/mine/benchmark.yaml", "user_confs/llama3.1-8b/rows.pkl"):
        put(tmp_path / name)
    monkeypatch.setattr(source, "resources", SimpleNamespace(files=tmp_path.joinpath))
    run = SimpleNamespace(
        benchmark="llama3.1-8b", own_modules={}, device="cpu", fingerprint=None, versions={}
    )
    assert set(map(str, source.Source.of([run]).files.keys() - source.build_files())) == wanted
