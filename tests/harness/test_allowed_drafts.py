"""A draft stays in the closed division only as the benchmark's file allows it."""

import json

import pytest

import sut
from sut.backends import CpuSUT
from sut.harness.division import forbidden_in_closed
from sut.harness.inputs import Inputs
from sut.records.declarations import Declarations, draft_facts
from sut.workloads.benchmark import load_benchmark
from tests import heads

ANY = {"closed_draft_tokens": None, "closed_draft_precision": "any"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return heads.save(tmp_path_factory.mktemp("mtp"), "deepseek")[0]


@pytest.mark.parametrize(
    ("rules", "given", "expected", "fault"),
    [
        ({}, {}, (3, False, "float32"), None),
        ({"closed_draft_tokens": 2}, {}, (2, False, "float32"), None),
        ({}, {"block_size": 6}, (5, False, "float32"), "this drafts 5"),
        ({}, {"draft_dtype": "int8"}, (3, False, "int8"), "is rounded"),
        ({}, {"draft_policy": "alone"}, (3, True, "float32"), "this one varies"),
        ({}, {"draft_policy": "joined"}, (3, True, "float32"), "ngram's join"),
        ({}, {"scenario": "Offline"}, (11, True, "int8"), "no speculation in Offline"),
        (ANY, {}, (11, True, "int8"), None),
        (ANY, {"dtype": "float32"}, (11, True, "float32"), None),
        (ANY, {"dtype": "int4"}, (11, True, "int4"), None),
        (ANY, {"draft_policy": "joined"}, (11, True, "int8"), "ngram's join"),
    ],
)
def test_a_run_follows_the_rules_unless_told_otherwise(
    model, tiny_dataset, tmp_path, rules, given, expected, fault
):
    stated = {
        "name": "mine",
        "generation": {"max_new_tokens": 9},
        "closed_speculation": {"SingleStream": "mtp"},
    }
    (path := tmp_path / "mine.yaml").write_text(json.dumps(stated | rules))
    given = {"scenario": "SingleStream", "draft": "mtp", "dtype": "int8"} | given
    options = sut.RunOptions(benchmark=path, model=model, dataset=tiny_dataset, **given)
    inputs = Inputs.load(options, sut.Watcher())
    (backend := CpuSUT(setup := inputs.setup(options, sut.Watcher(), None))).load()
    facts = backend.describe()
    assert (facts["draft_tokens"], facts["draft_is_adaptive"], facts["draft_dtype"]) == expected
    # What `sut submit` foresees and what `sut serve` publishes come from the options alone.
    for used in map(Declarations.of, (facts, draft_facts(vars(setup.options)))):
        faults = forbidden_in_closed(used, inputs.benchmark, options.scenario)
        assert [fault in text for text, _ in faults] == [True] * bool(fault)


FIXED = {"draft_policy": "fixed", "block_size": 4, "draft_dtype": "stored"}


@pytest.mark.parametrize(
    ("benchmark", "scenario", "draft", "expected"),
    [
        ("deepseek-r1", "Interactive", "mtp", FIXED),
        ("deepseek-r1", "Interactive", "/a/folder", {}),
        ("deepseek-r1", "Server", "mtp", {}),
        ("gpt-oss-120b", "Interactive", "nvidia/gpt-oss-120b-Eagle3-long-context", FIXED),
        ("gpt-oss-120b", "Interactive", "/a/folder", FIXED),
        ("gpt-oss-120b", "Interactive", "another/head", {}),
        ("qwen3.6-27b", "SingleStream", "mtp", {"draft_policy": "alone", "draft_dtype": "stored"}),
    ],
)
def test_the_bundled_benchmarks_have_mlperfs_rules(benchmark, scenario, draft, expected):
    unset = {
        "draft": draft,
        "draft_policy": "auto",
        "block_size": None,
        "draft_dtype": "auto",
        "dtype": "auto",
    }
    assert unset | load_benchmark(benchmark).draft_defaults(scenario, unset) == unset | expected
