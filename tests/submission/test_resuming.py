"""A tree's runs are of one and the same system, and its figures are LoadGen's."""

import json
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import sut
from sut import host
from sut.harness.runs.checking import Inputs
from sut.harness.workloads.benchmark import load_benchmark
from sut.progress import Watcher
from sut.submission import official
from sut.submission import runs as runs_module
from sut.submission.definition import Definition
from sut.submission.runs import PREDATES, Runs
from tests.released.conftest import stored  # noqa: F401
from tests.submission.made_up import write_dataset

OWN_SUT = """
import os
from sut import SUT

class Own(SUT):
    def load(self):
        import helper
        self.words, self.engine = helper.WORDS, os.environ.get("OWN_ENGINE", "first")

    def generate(self, batch):
        for request in batch:
            request.extend([*request.prompt[: self.words], *request.rules.eos])
"""


class Stages(Watcher):
    """Lists the runs that are made, and acts just before one of them."""

    def __init__(self, before=None, act=None):
        self.made, self._before, self._act = [], before, act

    def inform(self, message):
        if message.startswith("== ") and "earlier" not in message:
            self.made.append(message.split()[-1])
            if self.made[-1] == self._before:
                self._act()


@pytest.fixture
def work(definition, tiny_llama, tmp_path, monkeypatch):
    """The working folder of a vendor, with all that a submission needs."""
    folder = tmp_path / "work"
    shutil.copytree(tiny_llama, folder / "model")
    (folder / "own.py").write_text(OWN_SUT)
    (folder / "helper.py").write_text("WORDS = 120")
    shutil.move(definition(rows=4, model="model", hardware={"device": "own:Own"}), folder)
    shutil.move(tmp_path / "rows.json", folder)
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield folder
    sys.modules.pop("own", None)


def submit(**stages):
    watcher = Stages(**stages)
    return sut.submit("submission.yaml", "out", rehearsal=True, watcher=watcher), watcher.made


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def tree_texts(outcome):
    folder = Path(outcome.results[0]["folder"])
    return [(folder / name).read_text() for name in ("README.md", "accuracy/accuracy.txt")]


@pytest.mark.slow
def test_a_resume_repeats_what_differs_and_nothing_else(work, tmp_path, monkeypatch):
    first, made = submit()
    assert (first.status, made) == ("done", ["performance", "accuracy", "TEST06"])
    texts = tree_texts(first)
    for path in work.glob("out/runs/*/result.json"):
        edit(path, tokens_per_second=999_999, latency_ms={"ttft_p99": 1}, scores={"rouge1": 1})
        edit(path, engine="native", dtype="int4")
    next(work.glob("out/runs/*/accuracy.txt")).write_text("Results\n\n{'rouge1': '1.0'}")
    again, made = submit()
    assert (again.results, tree_texts(again), made) == (first.results, texts, [])

    monkeypatch.chdir(work := work.rename(tmp_path / "moved"))
    bumped = host.versions() | {"llm-sut": "99"}
    monkeypatch.setattr(host, "versions", lambda: bumped)
    moved, made = submit()
    assert (moved.status, made) == ("done", [])

    (work / "helper.py").write_text("WORDS = 60")
    mended, made = submit()
    assert (mended.results[0]["scores"]["rouge1"], made) == (66.6667, ["performance", "accuracy", "TEST06"])
    assert sum("differs in your code (helper.py)." in note for note in mended.notes) == 3

    (work / "helper.py").write_text("WORDS = 120")
    undone, made = submit()
    assert (undone.results[0]["tokens_per_second"], made) == (first.results[0]["tokens_per_second"], [])


@pytest.mark.slow
def test_a_swap_between_two_stages_leaves_no_tree(work):
    def swap():
        (work / "helper.py").write_text("WORDS = 60")
        (work / "model/model.safetensors").write_bytes(b"other")
        write_dataset(work / "rows.json", 5)

    outcome, _ = submit(before="accuracy", act=swap)
    (reason,) = outcome.reasons
    assert (outcome.status, (work / "out/open").exists()) == ("refused", False)
    assert "performance run does not fit" in reason
    assert "your code (helper.py); the weights (model.safetensors); the data (dataset)" in reason


@pytest.mark.slow
def test_kept_runs_are_repeated_once_a_new_run_shows_another_backend(work, monkeypatch):
    outcome, _ = submit(before="accuracy", act=lambda: monkeypatch.setenv("OWN_ENGINE", "second"))
    assert outcome.status == "refused"
    assert "engine: first -> second" in outcome.reasons[0]
    outcome, made = submit()
    assert (outcome.status, made) == ("done", ["performance", "TEST06"])
    assert "| Engine | second," in tree_texts(outcome)[0]


@pytest.fixture
def half_finished(stored, monkeypatch):  # noqa: F811
    """Runs without fingerprints, on the processor and with the file times that they were made with."""
    described = host.describe() | {"processor": "Example processor"}
    monkeypatch.setattr(host, "describe", lambda: described)
    for path in Path("model").iterdir():
        os.utime(path, ns=(0, 0))
    return stored / "half-finished"


def old_performance_run(folder):
    definition = Definition.read(folder / "submission.yaml")
    options = replace(definition.options("Offline"), user_conf=folder / "tree/runs/rehearsal.conf")
    runs = Runs(folder / "tree/runs", Inputs.load(options, Watcher()), Watcher())
    return runs.performance(options, definition.options("Offline", accuracy=True)), runs.notes


def test_an_old_pair_is_kept_with_a_note_and_with_loadgens_figures(half_finished):
    (path,) = half_finished.glob("tree/runs/*performance*/result.json")
    edit(path, tokens_per_second=999_999, mode="accuracy", settings={"target_qps": 1, "ttft_ms": 1})
    run, (note,) = old_performance_run(half_finished)
    assert (run.tokens_per_second, run.mode, run.settings) == (2767.08, "performance", {"target_qps": 459})
    assert PREDATES in note


def test_an_old_performance_run_gets_no_new_accuracy_run(half_finished, monkeypatch):
    def tune(options, watcher):
        return None, sut.RunResult(benchmark="", scenario="", mode="", device="", out=options.out, started="")

    monkeypatch.setattr(runs_module, "tune", tune)
    accuracy, performance = sorted(half_finished.glob("tree/runs/llama*"))
    shutil.rmtree(accuracy)
    run, (note,) = old_performance_run(half_finished)
    assert run.out != performance
    assert f"{performance.name} differs in having no fingerprint" in note


@pytest.mark.slow
def test_an_old_pair_is_marked_in_the_tree_and_dropped_once_the_sut_is_seen_to_change(half_finished):
    def resume():
        return sut.submit(half_finished / "submission.yaml", half_finished / "tree", rehearsal=True)

    assert PREDATES in tree_texts(resume())[0]
    with Path("words_sut.py").open("a") as file:
        file.write("# mended\n")
    assert PREDATES not in tree_texts(resume())[0]


def test_a_scorers_output_is_kept_until_it_is_edited(definition, tmp_path):
    (tmp_path / "scorer.py").write_text("open('calls', 'a').write('x'); print('Results')")
    (tmp_path / "mlperf_log_accuracy.json").write_text("[]")
    stated, scorer = (
        Definition.read(definition(scorer="scorer.py")),
        load_benchmark("llama3.1-8b").official_scorer,
    )
    run = sut.RunResult(benchmark="", scenario="", mode="", device="", out=str(tmp_path), started="")
    run.model, run.dataset = "model", {"path": "rows.json"}

    def score():
        assert official.official_accuracy_txt(stated, scorer, run) == "Results\n"
        return len(next(tmp_path.glob("scorer-*/calls")).read_text())

    assert (score(), score()) == (1, 1)
    next(tmp_path.glob("scorer-*/accuracy.txt")).write_text("Results\n{'rouge1': 99}")
    assert score() == 2
