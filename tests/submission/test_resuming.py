"""A tree's runs are of one and the same system, and its figures are LoadGen's."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import yaml

import sut
from sut.progress import Watcher
from sut.records.fingerprint import Fingerprint
from sut.submission.inference import official
from sut.submission.inference.definition import Definition
from sut.submission.store import RunStore
from sut.system import host
from sut.workloads.benchmark import load_benchmark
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


@pytest.mark.slow
def test_a_file_that_an_option_names_is_an_input_unless_each_run_writes_it(work):
    (work / "helper.py").write_text(
        "WORDS = int(open('words.txt').read())\nwith open('trace.txt', 'a') as file: file.write('x')"
    )
    (work / "words.txt").write_text("120")
    stated = yaml.safe_load((work / "submission.yaml").read_text())
    stated["hardware"]["sut_option"] = {"words": "words.txt", "trace": "trace.txt"}
    (work / "submission.yaml").write_text(yaml.safe_dump(stated))
    assert submit()[0].status == "done"
    assert submit()[1] == []
    (work / "words.txt").write_text("60")
    mended, made = submit()
    assert (mended.results[0]["scores"]["rouge1"], made) == (66.6667, ["performance", "accuracy", "TEST06"])
    assert "differs in the files that options name (words.txt)." in mended.notes[0]


def finished(store, step, files):
    out = store.new_folder(step)
    result = sut.RunResult(
        status="valid", benchmark="", scenario="", mode="", device="", out=str(out), started=""
    )
    result.fingerprint = None if files is None else Fingerprint(files=files)
    result.save()
    return result


def test_a_file_that_was_edited_during_a_run_is_not_taken_for_its_output(tmp_path):
    def expect():
        return Fingerprint(files={"table": "new"})

    store = RunStore(tmp_path, Watcher(), [])
    store.add("first", finished(store, "first", {"table": "old"}), expect)
    store.add("second", finished(store, "second", {"table": "new"}), expect)
    (mismatch,) = store.mismatches()
    assert mismatch.startswith("The first run does not fit")

    store = RunStore(tmp_path, Watcher(), notes := [])
    assert store.find("first", "first", expect, bool) and store.find("second", "second", expect, bool)
    assert store.outdated
    store.start_over()
    assert store.find("first", "first", expect, bool) is None
    assert "table changed during the run" in notes[0]


def test_runs_that_prove_nothing_neither_serve_nor_are_written_over(tmp_path):
    store = RunStore(tmp_path, Watcher(), notes := [])
    finished(store, "step", None)
    (store.new_folder("step") / "result.json").write_text("{")
    (store.new_folder("step") / "mlperf_log_detail.txt").write_text("of a killed run")
    assert store.find("Step", "step", Fingerprint, bool) is None
    assert "step-001 differs in having no fingerprint" in notes[0]
    assert store.new_folder("step").name == "step-004"


def test_a_scorers_output_is_kept_until_it_is_edited(definition, tmp_path):
    (tmp_path / "scorer.py").write_text("open('calls', 'a').write('x'); print('Results')")
    (tmp_path / "mlperf_log_accuracy.json").write_text("[]")
    stated, scorer = (
        Definition.read(definition(scorer="scorer.py")),
        load_benchmark("llama3.1-8b").official_scorer,
    )
    run = sut.RunResult(benchmark="", scenario="", mode="", device="", out=str(tmp_path), started="")
    run.model, run.dataset = str(tmp_path), {"path": "rows.json"}

    def score():
        assert official.official_accuracy_txt(stated, scorer, run) == "Results\n"
        return len(next(tmp_path.glob("scorer-*/calls")).read_text())

    assert (score(), score()) == (1, 1)
    next(tmp_path.glob("scorer-*/accuracy.txt")).write_text("Results\n{'rouge1': 99}")
    assert score() == 2
    (tmp_path / "its_helper.py").touch()
    assert score() == 3


def test_a_scorer_gets_the_tokenizer_of_the_revision_that_ran(definition, tmp_path, monkeypatch):
    snapshots = tmp_path / "snapshots"
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda _, revision, **__: snapshots / revision)
    (tmp_path / "scorer.py").write_text("import sys; print(sys.argv[sys.argv.index('--model-name') + 1])")
    (tmp_path / "mlperf_log_accuracy.json").write_text("[]")
    run = sut.RunResult(benchmark="", scenario="", mode="", device="", out=str(tmp_path), started="")
    run.model, run.revision, run.dataset = "org/model", "c0ffee", {"path": "rows.json"}
    stated, benchmark = Definition.read(definition(scorer="scorer.py")), load_benchmark("llama3.1-8b")
    assert official.official_accuracy_txt(stated, benchmark.official_scorer, run) == f"{snapshots}/c0ffee\n"
