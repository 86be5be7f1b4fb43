"""We delete and replace only what we wrote, and --overwrite takes all of that."""

import json
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest

import sut
from sut.records.claim import Claim
from sut.records.folder import RECORD_FILE, Folder, FolderError

STORED = Path(__file__).parents[1] / "released/stored/runs"
LOG = "mlperf_log_detail.txt"


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != RECORD_FILE)
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def put(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def start(claim):
    """Leaves the folder as a kill just after the start does."""
    names = {"benchmark": "demo", "scenario": "Offline", "mode": "performance", "device": "cpu"}
    claim.take(sut.RunResult(**names, out=str(claim.path), started=claim.id), sut.Watcher()).close()


def run(out, **options):
    start(Claim.of(sut.RunOptions(out=out, **options)))


def tuned(out, killed=False):
    run(out, profile=True)
    for name in (LOG, "replica-0/trace.json", "hpu_trace/0/trace"):
        put(out / name, "ours")
    sut.write_report([out], out / "report.html")
    Folder(out).write("user.conf", "ours")
    with Folder(out).writing("TEST06/verify_accuracy.txt"):
        put(out / "TEST06/verify_accuracy.txt", "ours")
    if not killed:
        Folder(out).seal()


def swept(out, killed=False, overwrite=False):
    claim = Claim.of_parts(options := sut.SweepOptions(out=out, overwrite=overwrite))
    start(part := claim.part("dtype-int8", options))
    put(part.path / "points.jsonl", "ours")
    if not killed:
        Folder(part.path).seal()
        Folder(out).write("sweep.csv", "ours")


@pytest.mark.parametrize("killed", [False, True])
@pytest.mark.parametrize("earlier", [tuned, swept])
def test_overwrite_takes_all_that_we_wrote_and_nothing_else(tmp_path, earlier, killed):
    earlier(out := tmp_path / "a [1] *", killed)
    with pytest.raises(FolderError, match="add --overwrite"):
        run(out)
    run(out / "accuracy-int8")  # another command's
    mine = ["notes.txt", "result.json.part", "TEST06/notes", "dtype-int8/notes", "replica-0/notes"]
    for name in mine:
        put(out / name)
    run(out := out.rename(tmp_path / "moved"), overwrite=True)
    assert sorted(contents(out)) == sorted([*mine, "accuracy-int8/result.json", "result.json"])
    assert not (out / "hpu_trace").exists()


@pytest.mark.parametrize(
    ("earlier", "name"),
    [
        *((tuned, name) for name in (LOG, "result.json", "report.html", "TEST06/verify_accuracy.txt")),
        *((swept, name) for name in ("sweep.csv", "dtype-int8/points.jsonl")),
    ],
)
def test_an_edited_file_neither_is_lost_nor_stands_beside_the_new_run(tmp_path, earlier, name):
    earlier(tmp_path)
    edited = put(tmp_path / name, (tmp_path / name).read_text() + " ").read_bytes()
    run(tmp_path, overwrite=True)
    assert contents(tmp_path).keys() == {"result.json", f"set-aside/1/{name}"}
    assert (tmp_path / "set-aside/1" / name).read_bytes() == edited


@pytest.mark.parametrize("name", ["accuracy.txt", "sweep.html", "TEST07/verify_accuracy.txt"])
def test_a_file_of_the_users_that_is_in_the_way_costs_nothing(tmp_path, name):
    tuned(tmp_path)
    put(tmp_path / name)
    before = contents(tmp_path)
    with pytest.raises(FolderError, match=f"holds {name}, .* move it away"):
        run(tmp_path, overwrite=True)
    assert contents(tmp_path) == before


def test_files_are_read_only_when_they_go_so_a_late_edit_is_kept(tmp_path, monkeypatch):
    tuned(tmp_path)
    claim = Claim.of(sut.RunOptions(out=tmp_path, overwrite=True))
    with monkeypatch.context() as patch:
        read = []
        patch.setattr("sut.records.folder.sha256_of", lambda path: read.append(path.name))
        claim.check()
    assert set(read) <= {"user.conf"}
    put(tmp_path / LOG)
    claim.begin(sut.Watcher())
    assert (tmp_path / "set-aside/1" / LOG).read_text() == "mine"


def test_an_edited_conf_stays(tmp_path):
    tuned(tmp_path)
    put(tmp_path / "user.conf")
    run(tmp_path, overwrite=True)
    assert (tmp_path / "user.conf").read_text() == "mine"


def test_an_input_stays_until_a_command_does_not_read_it(tmp_path):
    tuned(tmp_path)
    run(tmp_path, overwrite=True, user_conf=tmp_path / "user.conf")
    assert sorted(contents(tmp_path)) == ["result.json", "user.conf"]
    run(tmp_path, overwrite=True)
    assert list(contents(tmp_path)) == ["result.json"]


@pytest.mark.parametrize(("earlier", "name"), [(tuned, LOG), (tuned, "TEST06"), (swept, "dtype-int8")])
def test_what_was_moved_and_linked_is_not_followed(tmp_path, earlier, name):
    earlier(out := tmp_path / "out", killed=True)
    (archive := tmp_path / "archive").mkdir()
    (out / name).symlink_to((out / name).rename(archive / name))
    before = contents(archive)
    with suppress(FolderError):
        swept(out, overwrite=True)
    assert contents(archive) == before


def test_a_sweep_leaves_another_commands_run_in_its_folder(tmp_path):
    run(tmp_path / "dtype-int8")
    before = contents(tmp_path)
    with pytest.raises(FolderError, match="belongs to something else"):
        swept(tmp_path, overwrite=True)
    assert contents(tmp_path) == before


def test_a_record_cannot_reach_outside_its_folder(tmp_path):
    swept(tmp_path / "other")
    run(out := tmp_path / "out")
    (out / "link").symlink_to(tmp_path / "other")
    before, folder = contents(tmp_path / "other"), Folder(out)
    files = {
        f"{top}/sweep.csv": Folder(tmp_path / "other").record.files["sweep.csv"]
        for top in ("../other", "link")
    }
    parts, pending = ["../other/dtype-int8", "link/dtype-int8", "."], ["../*", f"{tmp_path}/*", "link/*"]
    folder.save(replace(folder.record, files=folder.record.files | files, parts=parts, pending=pending))
    run(out, overwrite=True)
    assert contents(tmp_path / "other") == before


@pytest.mark.parametrize("record", [None, "{"])
def test_a_result_without_a_record_is_set_aside_whole(tmp_path, record):
    before = contents(out := shutil.copytree(STORED / "tune", tmp_path / "out"))
    put(out / "notes.txt")
    if record:
        put(out / RECORD_FILE, record)
    with pytest.raises(FolderError, match="add --overwrite"):
        run(out)
    run(out, overwrite=True)
    assert contents(out / "set-aside/1") == before
    assert sorted(path.name for path in out.glob("[!.]*")) == ["notes.txt", "result.json", "set-aside"]


def test_a_sweep_without_a_record_takes_its_curves_aside(tmp_path):
    stored = {"format": 1, "out": "/else", "curves": [{"result": {"out": "/else/dtype-int4"}}]}
    put(tmp_path / "sweep.json", json.dumps(stored))
    put(tmp_path / "dtype-int4/points.jsonl")
    swept(tmp_path, overwrite=True)
    assert sorted(contents(tmp_path / "set-aside/1")) == ["dtype-int4/points.jsonl", "sweep.json"]


def test_a_report_replaces_only_an_unedited_page_of_ours(tmp_path):
    page = tmp_path / "page.html"
    for folder in ("tune", "accuracy"):
        sut.write_report([STORED / folder], page)
    assert list(tmp_path.iterdir()) == [page]
    ours = page.read_text()
    for text in ("<p>mine</p>", ours.replace("<main>", "<main>mine"), ours + "mine"):
        with pytest.raises(sut.InputError, match="was edited"):
            sut.write_report([STORED / "tune"], put(page, text))
        assert page.read_text() == text
    sut.write_report([STORED / "tune"], put(page, released := ours.rpartition("<!--")[0]))
    assert (tmp_path / "set-aside/1/page.html").read_text() == released
