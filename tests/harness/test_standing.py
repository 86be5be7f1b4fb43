"""What a result says of itself: its division, its title, and flags that seem missing or ignored."""

import json
import shutil

import pytest

import sut
from sut.cli.check import check_summary
from sut.harness.division import judge_division
from sut.harness.inputs import Inputs
from sut.model_files import ModelFiles
from sut.report.terminal import run_summary
from sut.workloads.benchmark import bundled_benchmarks, load_benchmark
from sut.workloads.recognition import missing_benchmark
from sut.workloads.workload import find_model
from tests import tiny

OFFICIAL = """
name: mine
official: true
model_shape: {model_type: llama, num_hidden_layers: %d}
samples: 24
generation: {max_new_tokens: 20}
latency: {Server: {ttft_ms: 2000, tpot_ms: 100}}
closed_scenarios: [[Offline], [SingleStream]]
closed_speculation: {SingleStream: listed}
rounds: {v6.1: [mine]}
"""
MIXTRAL = load_benchmark("mixtral-8x7b")


@pytest.fixture
def judged(tiny_llama, tiny_dataset, tmp_path):
    def judged(layers=3, backend=None, status="valid", **given):
        (benchmark := tmp_path / "mine.yaml").write_text(OFFICIAL % layers)
        options = sut.RunOptions(benchmark=benchmark, model=tiny_llama, dataset=tiny_dataset, **given)
        named = {"benchmark": "mine", "mode": "performance", "device": "cpu", "out": "", "started": ""}
        result = sut.RunResult(**named, scenario=options.scenario, status=status, backend=backend or {})
        judge_division(result, options, Inputs.load(options, sut.Watcher()))
        return result

    return judged


@pytest.mark.parametrize(
    ("given", "division", "reason"),
    [
        ({}, "closed", None),
        ({"total_sample_count": 24, "max_new_tokens": 20}, "closed", None),
        ({"scenario": "SingleStream", "backend": {"speculation": "listed"}}, "closed", None),
        ({"backend": {"speculation": "listed"}}, "open", "no speculation in Offline"),
        ({"layers": 32}, "open", "num_hidden_layers is 3, and not 32"),
        ({"backend": {"pruned": True}}, "open", "forbids pruning"),
        ({"scenario": "Server"}, "open", "no Server in the closed division"),
        ({"status": "invalid"}, None, "not VALID"),
        ({"backend": {"kv_reuse": True}}, None, "KV was reused"),
        ({"max_new_tokens": 19}, None, "--max-new-tokens"),
        ({"total_sample_count": 23}, None, "--total-sample-count"),
        ({"random_weights": True}, None, "random"),
        ({"output_tokens": "9+-2"}, None, "traffic is synthetic"),
        ({"min_duration": 1}, None, "min_duration_ms"),
        ({"round": "v6.0"}, None, "no benchmark of round v6.0"),
    ],
)
def test_the_division_that_a_result_could_enter(judged, given, division, reason):
    result = judged(**given)
    assert (result.division, result.submittable) == (division, division == "closed")
    assert [reason in why for why in result.division_reasons] == ([True] if reason else [])


def test_a_run_on_ones_own_data_has_its_name(run, tmp_path):
    result = run("Echo", samples=2)
    assert run_summary(result).startswith("TRIAL: rows.json, Offline")
    assert "rows.json, Offline, performance</h1>" in (tmp_path / "out/report.html").read_text()
    assert result.benchmark == "demo"


@pytest.mark.parametrize(("backend", "cause"), [("Echo", "does not say"), ("InHalves", "float16, not int8")])
def test_a_backend_that_does_not_run_the_precision_asked_for_is_refused(run, backend, cause):
    with pytest.raises(sut.InputError, match=cause):
        run(backend, samples=2, dtype="int8")


def test_the_references_mixtral_command_is_told_which_flag_it_lacks(tiny_llama, tiny_dataset, tmp_path):
    dataset = shutil.copy(tiny_dataset, tmp_path / "cnn_eval.json")
    found = sut.check(sut.RunOptions(model=tiny_llama, dataset=dataset), notices := tiny.Notices())
    assert "add --benchmark gptj or --benchmark llama3.1-8b." in notices.messages[0]
    assert check_summary(found).startswith("READY: cnn_eval.json,")
    (dataset := tmp_path / MIXTRAL.dataset.file_names[0]).write_text("not a pickle")
    with pytest.raises(sut.InputError, match=r"not a pickle.*add --benchmark mixtral-8x7b"):
        sut.check(sut.RunOptions(model=tiny_llama, dataset=dataset))


def test_an_official_model_or_size_is_recognised_and_nothing_else(tiny_llama, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(MIXTRAL.model_shape))
    own, other = tmp_path / "rows.pkl", ModelFiles(str(tiny_llama))
    assert "official model of mixtral-8x7b" in missing_benchmark(own, 9, ModelFiles(str(tmp_path)))
    assert "official dataset of deepseek-r1" in missing_benchmark(own, 4388, other)
    assert missing_benchmark(own, 5000, other) is None


def test_the_shapes_in_scripts_are_those_of_their_benchmarks(request):
    eight, one = (
        ModelFiles(f"{request.config.rootpath}/scripts/shapes/llama-{n}.json") for n in ("3.1-8b", "3.2-1b")
    )
    benchmark = load_benchmark("llama3.1-8b")
    assert (benchmark.shape_violation(eight), bool(benchmark.shape_violation(one))) == (None, True)


def test_an_official_model_is_fetched_at_its_pinned_revision_unless_told(monkeypatch):
    monkeypatch.setattr("sut.workloads.workload.ModelFiles", lambda name, revision, _: revision)
    for benchmark in bundled_benchmarks():
        if benchmark.official and benchmark.model:
            assert len(find_model(benchmark, None)) == 40
    assert find_model(MIXTRAL, MIXTRAL.model) == MIXTRAL.revision
    assert find_model(MIXTRAL, None, revision="main") == "main"
    assert find_model(MIXTRAL, "someone/else") is None


def test_a_run_records_its_revision_and_refuses_one_for_a_folder(run, smol):
    assert run("Echo", model=smol.name, revision=smol.revision, samples=2).revision == smol.folder.name
    with pytest.raises(sut.InputError, match="--revision is for a model on the hub"):
        run("Echo", revision="main", overwrite=True)
