"""The folders that d2612e9 wrote, with their fingerprints."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import sut
from tests.released.comparing import assert_holds, read_json, read_lines

STAND_IN = Path(__file__).parents[1] / "submission/endpoints/stand_in"
RUNS = Path("d2612e9/runs")

pytestmark = pytest.mark.usefixtures("unpacked")


def test_every_field_of_every_result_comes_back(unpacked):
    paths = list(unpacked.rglob("result.json"))
    assert len(paths) == 19
    for path in paths:
        written = read_json(path)
        del written["format"]  # a later release may raise it as it reads
        assert_holds(json.loads(sut.RunResult.load(path.parent).to_json()), written)


@pytest.mark.parametrize("name", ["sweep", "bench"])
def test_every_field_of_a_sweep_and_a_bench_comes_back(name):
    written = read_json(RUNS / name / f"{name}.json")
    del written["format"]
    assert_holds(json.loads(getattr(sut, name.title()).load(RUNS / name).to_json()), written)


def test_every_field_of_a_tuning_comes_back():
    written = read_json(RUNS / "tune/tune.json")
    assert_holds(vars(sut.Tuning.load(RUNS / "tune")), written)


@pytest.mark.parametrize(
    ("folder", "shown"),
    [
        ("performance", ["361.8", "Example processor"]),
        ("accuracy", ["58.46", "48.864", "at least 30", "mbxp"]),
        ("tune", ["2,796.9", "319.9", "694.2", "519.2", "the TTFT limit of 250 ms"]),
        ("generate", ["w20 w21 w22"]),
        ("serve", ["words_sut:FirstWords", "completed"]),
        ("bench/batch-size-2", ["1,171.8"]),
        ("sweep/batch-size-2", ["words_sut:FirstWords", "sweep"]),
    ],
)
def test_the_report_shows_what_a_folder_holds(report, folder, shown):
    text = report(RUNS / folder)
    assert [each for each in shown if each not in text] == []


def test_a_folder_takes_a_new_report(command):
    page = RUNS / "performance/report.html"
    earlier = page.stat().st_mtime
    code, _, complaint = command("report", page.parent)
    assert code == 0, complaint
    assert page.stat().st_mtime > earlier


@pytest.mark.parametrize(
    ("old", "new", "shown"),
    [
        ("runs/tune", RUNS / "tune", "2,796"),
        ("runs/accuracy", RUNS / "accuracy", "58.46"),
        (RUNS / "bench/batch-size-1", RUNS / "bench/batch-size-2", "1,172"),
        (RUNS / "sweep/batch-size-2", RUNS / "sweep/batch-size-4", "2,398"),
        (RUNS / "sweep", "copy", "2,398"),
    ],
)
def test_stored_folders_can_be_compared(command, old, new, shown):
    shutil.copytree(RUNS / "sweep", "copy")
    code, printed, complaint = command("compare", old, new)
    assert code == 0, complaint
    assert shown in printed


@pytest.mark.parametrize("folder", ["performance", "tune"])
def test_loadgens_logs_give_the_figures_that_were_recorded(folder):
    told, written = sut.explain(RUNS / folder), read_json(RUNS / folder / "result.json")
    assert (told.tokens_per_second, told.latency_ms) == (written["tokens_per_second"], written["latency_ms"])


def test_an_accuracy_run_is_scored_from_its_folder_alone():
    scored = sut.score(RUNS / "accuracy")
    assert scored.scores == read_json(RUNS / "accuracy/result.json")["scores"]
    answers = [line["answer"] for line in read_lines(RUNS / "accuracy/answers.jsonl")]
    assert sorted(each.answer for each in scored.answers) == sorted(answers)


def resumed(folder):
    """The code has changed, so each run is made again. The earlier ones must be recognised, and kept."""
    earlier = {path: path.read_bytes() for path in folder.glob("tree/runs/llama*/**/*") if path.is_file()}
    outcome = sut.submit(folder / "submission.yaml", folder / "tree", rehearsal=True)
    assert outcome.status == "done", outcome.reasons
    assert {path: path.read_bytes() for path in earlier} == earlier
    names = {path.relative_to(folder).parts[2] for path in earlier}
    assert [name for name in names if not any(name in note for note in outcome.notes)] == []
    return outcome.results


@pytest.mark.slow
def test_a_submission_resumes(unpacked):
    (result,) = resumed(unpacked / "submitted")
    assert_holds(result, {"scores": {"rouge1": 100, "gen_num": 6}, "compliance": ["TEST06"]})
    assert "example/draft" in Path(result["folder"], "README.md").read_text(encoding="utf-8")


@pytest.mark.slow
def test_an_endpoints_submission_resumes(unpacked):
    (python := unpacked / "curve/client/bin/python").parent.mkdir(parents=True)
    python.write_text(f'#!/bin/sh\nPYTHONPATH="{STAND_IN}" exec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    points = resumed(unpacked / "curve")
    assert [each["tokens_per_second"] for each in points] == [4, 8, 20, 36, 64, 64, 64]
