"""All that is decided, or refused, without a run."""

import json
import re
from pathlib import Path

import pytest

import sut
from sut.model_files import ModelFiles
from sut.submission.endpoints.config import ClientConfig
from sut.submission.endpoints.definition import CurveDefinition
from sut.submission.endpoints.plan import Plan, official_seconds, passes_for
from sut.submission.endpoints.report import ClientReport
from sut.workloads.benchmark import load_benchmark


def test_the_plan_of_the_rules_example():
    assert Plan.between(1, 256) == Plan([1, 3, 7, 17, 41, 102, 256], scored=[1, 7, 41, 256])
    assert Plan.of([256, 1, 2, 4, 8, 16, 32, 42]).scored == [1, 4, 32, 256]
    assert [official_seconds(each) for each in (32, 33)] == [600, 1200]


def test_passes_follow_the_rates_seen():
    assert passes_for(1, 600, 100, {}) == 1
    assert passes_for(256, 0, 100, {}) == 3  # enough to reach the concurrency
    assert passes_for(4, 600, 100, {2: 1}) == 14  # 2 requests/s at best, with a tenth to spare
    assert passes_for(8, 600, 100, {2: 1, 4: 1}) == 7  # it has stopped growing


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"suite": "endpoint"}, "not one of inference, endpoints"),
        ({"scenarios": ["Offline"]}, "scenarios is a key of `suite: inference` only"),
        ({"suite": None}, "client is a key of `suite: endpoints` only"),
        ({"benchmark": "llama2-70b"}, "takes the benchmarks deepseek-r1, gpt-oss-120b, llama3.1-8b"),
        ({"max_concurrency": 32}, "the highest above it"),
        ({"min_concurrency": 32, "max_concurrency": 37}, "7 points do not fit"),
        ({"concurrencies": [1, 2]}, "either max_concurrency"),
        ({"max_concurrency": None, "concurrencies": [1, 2, 3, 4, 5, 6, 256]}, "Medium region, 8 to 41"),
        ({"seeds": None}, "seeds: Field required"),
        ({"client": "rows.jsonl"}, "no Python environment in which inference_endpoint"),
        ({"power": None}, "rated power"),
        ({"system": {"cooling": "fans"}}, "either air or liquid"),
        ({"system": {"cooling": "air", "tensor_parallel": "two"}}, "tensor_parallel:  # cards"),
        ({"techniques": {"pruned": True}}, "Standardized division forbids pruning.*division: rdi"),
        ({"hardware": {"device": "cpu", "draft": "ngram"}}, "speculates with ngram"),
        (
            {"client_settings": {"settings": {"runtime": {"n_samples_to_issue": 5}}}},
            "runtime.n_samples_to_issue",
        ),
        ({"client_settings": {"settings": {"warmup": {"enabled": True}}}}, "unsalted"),
    ],
)
def test_even_a_rehearsal_refuses(curve, tmp_path, changes, cause):
    with pytest.raises(sut.InputError, match=cause):
        sut.submit(curve(**changes), tmp_path / "out", rehearsal=True)


def test_only_a_rehearsal_may_cut_corners(curve, tmp_path):
    path = curve(min_duration=700, client_settings={"model_params": {"max_new_tokens": 8, "top_k": 1}})
    with pytest.raises(sut.InputError) as refusal:
        sut.submit(path, tmp_path / "out")
    for cause in (
        "model is not",
        "dataset is not",
        "1,200 s",
        "model_params.max_new_tokens",
        "model_params.top_k",
    ):
        assert cause in str(refusal.value)


def test_the_official_config(curve, tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setenv("SUT_API_KEY", "sesame")
    (tmp_path / "per$f.jsonl").write_text('{"input_tokens": [1]}\n' * 6396)
    renamed = {"settings": {"runtime": {"scheduler_random_seed": None, "scheduler_rng_seed": 7}}}
    definition = CurveDefinition.read(
        curve(benchmark="gpt-oss-120b", dataset="per$f.jsonl", client_settings=renamed)
    )
    config = ClientConfig(
        definition,
        load_benchmark("gpt-oss-120b"),
        ModelFiles(str(tiny_llama)),
        False,
        tmp_path,
        shares_cores=False,
    )
    fixed = config.fixed(8, 6396, ["http://127.0.0.1:1"], "m", tmp_path)
    whole = config.whole(fixed, scored=True)
    performance, *scored = whole["datasets"]
    assert performance["path"].endswith("per$$f.jsonl")
    assert [each["generation_config_override"]["max_new_tokens"] for each in scored] == [32768] * 3
    assert (whole["model_params"]["max_new_tokens"], whole["model_params"]["skip_special_tokens"]) == (
        10240,
        False,
    )
    runtime = {
        "n_samples_to_issue": 6396,
        "dataloader_random_seed": 586478644936801402,
        "scheduler_rng_seed": 7,
    }
    assert whole["settings"]["runtime"] == runtime
    assert whole["endpoint_config"]["api_key"] == "${SUT_API_KEY}"
    assert config.whole(fixed, scored=False)["datasets"] == [performance]


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({}, None),
        ({"n_samples_failed": 2}, "2 requests failed"),
        ({"event": "error.generic"}, "1 requests failed. The first: .*HTTP 503"),
        ({"finish_reason_counts": {"stop": 3}}, "1 streams ended without"),
        ({"n_samples_completed": 3, "finish_reason_counts": None}, "3 of 4 requests"),
        ({"rows": 1}, "drew from 1 rows"),
        ({"tpot": {}}, "no TTFT or TPOT"),
        ({"total_samples": 1}, "has 1 samples, and needs 2"),
        ({"score": None}, "could not score"),
    ],
)
def test_what_the_checker_lets_through_is_a_fault(tmp_path, changes, fault):
    timed = {"percentiles": {"90.0": 5}}
    summary = {"n_samples_issued": 4, "n_samples_completed": 4, "n_samples_failed": 0, "duration_ns": 1e9}
    summary |= {"ttft": timed, "tpot": timed, "output_sequence_lengths": {"total": 9}}
    score = {"dataset_name": "a", "score": {"rouge1": "38.9"}, "total_samples": 2}
    files = {
        "performance/result_summary.json": summary | changes,
        "accuracy/accuracy_results.json": {"accuracy_scores": [score | changes]},
        "sample_idx_map.json": {
            "performance": {str(each): each % changes.get("rows", 2) for each in range(4)}
        },
        "events.jsonl": {"event_type": changes.get("event", "sample.complete"), "data": ["HTTP 503"]},
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(content, separators=(",", ":")))
    report = ClientReport(tmp_path, scored=True)
    faults = list(report.violations(samples=4, rows=2, accuracy_rows=2))
    if fault:
        assert len(faults) == 1
        assert re.search(fault, faults[0])
    else:
        assert (faults, report.scores) == ([], {"rouge1": 38.9})


def test_the_manual_names_every_key():
    named = set(re.findall(r"`(\w+)`", (Path(__file__).parents[3] / "docs/endpoints.md").read_text()))
    assert {*CurveDefinition.model_fields} <= named
