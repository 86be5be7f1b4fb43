"""The benchmark and submission files of earlier releases, and a submission left half finished."""

import dataclasses
import filecmp
import fnmatch
import json
from pathlib import Path

import pytest
import yaml

import sut
from tests.released.comparing import INTERFACE, assert_holds, read_json, validated

BENCHMARKS = ["benchmark.yaml", "beams.yaml", "accuracy-mode.yaml", "least-benchmark.yaml"]
SUBMISSIONS = ["submission.yaml", "half-finished/submission.yaml"]
FILES = {
    "benchmark": [*BENCHMARKS, "d2612e9/benchmark.yaml"],
    "submission": [*SUBMISSIONS, "d2612e9/submitted/submission.yaml", "d2612e9/served.yaml"],
    "endpoints": ["d2612e9/curve/submission.yaml", "d2612e9/curve/listed.yaml"],
}

pytestmark = pytest.mark.usefixtures("stored")


def read_yaml(path):
    return yaml.safe_load(Path(path).read_bytes())


def dotted_keys(section):
    for key, value in section.items():
        yield key
        if isinstance(value, dict):
            yield from (f"{key}.{inner}" for inner in dotted_keys(value))


@pytest.mark.parametrize("kind", FILES)
def test_the_stored_files_set_every_released_key_and_are_still_valid(kind):
    present = [key for file in FILES[kind] for key in dotted_keys(read_yaml(file))]
    assert [key for key in INTERFACE["yaml_keys"][kind] if not fnmatch.filter(present, key)] == []
    for file in FILES[kind]:
        validated(Path(file))


@pytest.mark.parametrize("file", FILES["benchmark"])
def test_a_benchmark_has_the_same_values_and_defaults(command, file):
    code, printed, complaint = command("benchmarks", file, "--json")
    assert code == 0, complaint
    assert_holds(json.loads(printed), read_json(Path("printed", file).with_suffix(".json")))


@pytest.mark.parametrize(("accuracy", "rows"), [(False, 12), (True, 8)])
def test_a_benchmark_gives_each_mode_its_own_data(accuracy, rows):
    found = sut.check(
        sut.RunOptions(benchmark="benchmark.yaml", device="words_sut:FirstWords", accuracy=accuracy)
    )
    assert (found.benchmark, found.rows) == ("words", rows)
    assert_holds(found.settings, {"loadgen_model": "words-for-loadgen", "min_duration_ms": 0})


class Planned(BaseException):
    """Not an Exception, so that no handler takes it for a failure."""


@pytest.fixture
def first_run(stored, monkeypatch):
    """The options of a submission's first run. It stops there, since its servers and model do not exist."""
    construct = sut.RunOptions.__init__

    def construct_and_stop(options, *arguments, **keywords):
        construct(options, *arguments, **keywords)
        if options.benchmark == "llama3.1-8b":
            raise Planned(options)

    def plan(file):
        with pytest.raises(Planned) as planned:
            sut.submit(file, "tree")
        return planned.value.args[0]

    for name in ("scorer.py", "scorer-python"):
        (stored / name).touch()
    monkeypatch.setattr(sut.RunOptions, "__init__", construct_and_stop)
    return plan


def test_a_submissions_values_reach_its_runs(first_run, stored):
    expected = read_yaml("submission.yaml")["hardware"] | {
        "quant_config": stored / "quantisation.json",
        "round": "v6.0",
        "scenario": "Offline",
        "model": str(stored / "model"),
        "dataset": stored / "prepared.pkl",
        "user_conf": stored / "user.conf",
        "trust_pickle": True,
        "trust_remote_code": True,
        "min_duration": 0.001,
        "target_qps": 40,
    }
    options = first_run("submission.yaml")
    assert {name: getattr(options, name) for name in expected} == expected


def test_a_submission_has_the_same_defaults(first_run):
    options = first_run("least-submission.yaml")
    assert options.round == "v6.1"
    names = {field.name for field in dataclasses.fields(sut.RunOptions)} - {"benchmark", "round"}
    plain = sut.RunOptions()
    assert {name: getattr(options, name) for name in names} == {name: getattr(plain, name) for name in names}


@pytest.mark.parametrize("key", ["accuracy_dataset", "test07_dataset", "scorer", "scorer_python"])
def test_a_submissions_other_files_are_looked_for_beside_it(first_run, stored, key):
    path = stored / read_yaml("submission.yaml")[key]
    path.unlink()
    with pytest.raises(sut.InputError) as refused:
        first_run("submission.yaml")
    assert str(path) in str(refused.value)


def test_a_half_finished_submissions_runs_stay_whole_and_are_repeated(command, stored):
    file, tree = "half-finished/submission.yaml", stored / "half-finished/tree"
    old = set(tree.glob("runs/llama*"))
    finished = {path: path.read_bytes() for path in tree.glob("runs/llama*/*")}

    code, printed, complaint = command("submit", file, "--out", tree, "--rehearsal", "--json")

    assert code == 0, printed + complaint
    accuracy, performance, _ = sorted(set(tree.glob("runs/llama*")) - old)
    assert sum("having no fingerprint" in note for note in json.loads(printed)["notes"]) == 2
    assert {path: path.read_bytes() for path in finished} == finished

    submitter = tree / "open/Example"
    folder = submitter / "results/example-system/words-model/Offline"
    result = {"scenario": "Offline", "folder": str(folder)}
    result |= {"scores": {"rouge1": 100, "gen_num": 6}, "compliance": ["TEST06"]}
    assert_holds(json.loads(printed), {"status": "done", "rehearsal": True, "results": [result]})
    for place, run in (("performance/run_1", performance), ("accuracy", accuracy)):
        assert filecmp.cmp(folder / place / "mlperf_log_detail.txt", run / "mlperf_log_detail.txt", False)
    assert filecmp.cmp(folder / "user.conf", performance / "user.conf", False)

    definition = read_yaml(file)
    stated = {name: str(value) for name, value in definition["system"].items()}
    system = read_json(submitter / "systems/example-system.json")
    assert system["sw_notes"].endswith(stated.pop("sw_notes"))  # after the mark of a rehearsal
    assert_holds(system, stated | {"submitter": "Example", "division": "open"})
    techniques, measurements = definition["techniques"], read_json(folder / "measurements.json")
    assert measurements["retraining"] == techniques["retraining"]
    assert techniques["quantisation"] in measurements["weight_transformations"]
    assert "pruned" in measurements["weight_transformations"]
    assert techniques["speculation"] in (folder / "README.md").read_text(encoding="utf-8")
