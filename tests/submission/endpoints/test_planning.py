"""All that is decided, or refused, without a run."""

import json
import re
import socket
from pathlib import Path
from types import SimpleNamespace

import pytest

import sut
from sut.model_files import ModelFiles
from sut.records.endpoints import ClientSummary, Distribution
from sut.submission.definition import Hardware
from sut.submission.detection import detect
from sut.submission.endpoints.config import ClientConfig
from sut.submission.endpoints.definition import CurveDefinition
from sut.submission.endpoints.plan import Plan, official_seconds, passes_for
from sut.submission.endpoints.points import PointRun
from sut.submission.endpoints.published import KNOWN_SETS, Published, cohort_day, unpublished
from sut.submission.endpoints.report import ClientReport
from sut.submission.endpoints.scorers import missing_scorers
from sut.submission.endpoints.system import describe_power, describe_system
from sut.submission.endpoints.tools import Client
from sut.submission.questions import Questions
from sut.workloads.benchmark import load_benchmark

DRAFTING = {"point": {"speculative_decoding": {"weight_checksum": "git-sha1:0"}}}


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
        ({"benchmark": "llama2-70b"}, "takes the benchmarks deepseek-r1, .*llama3.1-8b"),
        ({"max_concurrency": 32}, "the highest above it"),
        ({"min_concurrency": 32, "max_concurrency": 37}, "7 points do not fit"),
        ({"concurrencies": [1, 2]}, "either max_concurrency"),
        ({"max_concurrency": None, "concurrencies": [1, 2, 3, 4, 5, 6, 256]}, "Medium region, 8 to 41"),
        ({"target_cohort": "2026-13-C0"}, "target_cohort: String should match"),
        ({"serving": {"max_model_len": 128}}, "need a context of 129, and it is 128"),
        ({"serving": {"max_new_tokens": 64}}, "asks for 128 new tokens"),
        ({"seeds": None}, "seeds: Field required"),
        ({"client": "rows.jsonl"}, "no Python environment in which inference_endpoint"),
        ({"power": None}, "rated power"),
        ({"system": {"cooling": "fans"}}, "either air or liquid"),
        ({"system": {"cooling": "air", "tensor_parallel": "two"}}, "tensor_parallel:  # cards"),
        ({"techniques": {"pruned": True}}, "Standardized division forbids pruning.*division: rdi"),
        ({"hardware": {"device": "cpu", "draft": "ngram"}}, "speculates with ngram"),
        (DRAFTING | {"hardware": {"device": "cpu", "draft": "ngram"}}, "no approved drafter"),
        (DRAFTING | {"hardware": {"draft": "mtp", "draft_policy": "joined"}}, "no approved drafter"),
        (
            {"client_settings": {"settings": {"runtime": {"n_samples_to_issue": 5}}}},
            "runtime.n_samples_to_issue",
        ),
        (
            {"hardware": {"draft": "my/head"}, "point": {"speculative_decoding": {"model_id": "their/head"}}},
            "drafts with my/head, and .* states their/head",
        ),
        ({"client_settings": {"settings": {"warmup": {"enabled": True}}}}, "unsalted"),
    ],
)
def test_even_a_rehearsal_refuses(curve, tmp_path, changes, cause):
    with pytest.raises(sut.InputError, match=cause):
        sut.submit(curve(**changes), tmp_path / "out", rehearsal=True)


def test_a_rehearsal_makes_up_no_count(curve, tmp_path):
    def describe(detected, **changes):
        questions = Questions(tmp_path / "answers.json", None, rehearsal=True)
        return describe_system(CurveDefinition.read(curve(**changes)), detected, questions)

    system = describe({}, power=None, system={"accelerators_per_node": 8})
    assert (system["system_size"], system["system_node_ensemble_total"]) == ("not stated", -1)
    assert "number_of_nodes" not in system["node_types"][0]
    with pytest.raises(sut.InputError, match="needs `number_of_nodes: 1`"):
        describe_power(CurveDefinition.read(curve()), system, "id")
    own, ours = (describe(detect(device, Hardware())) for device in ("my:Class", "cpu"))
    assert not any(name.endswith("_parallel") for name in own) and ours["tensor_parallel"] == 1


def test_only_a_rehearsal_may_cut_corners(curve, tmp_path):
    settings = {"model_params": {"max_new_tokens": 8, "top_k": 1}, "datasets": [{"path": "easier.jsonl"}]}
    path = curve(min_duration=700, client_settings=settings, target_cohort="2024-01-C0")
    with pytest.raises(sut.InputError) as refusal:
        sut.submit(path, tmp_path / "out")
    for cause in (
        "model is not",
        "dataset is not",
        "1,200 s",
        "model_params.max_new_tokens",
        "model_params.top_k",
        "changes datasets",
        "2024-01-C0 has passed",
    ):
        assert cause in str(refusal.value)


@pytest.mark.parametrize(
    ("changes", "published", "cause"),
    [
        ({}, None, None),
        (
            {"seeds": {"id": "A", **KNOWN_SETS["A"].seeds, "model_seed": 9}},
            None,
            "model_seed 93.*, and not 9",
        ),
        ({"target_cohort": "2027-01-C1"}, None, "Use a set for 2027-01-C1"),
        ({"seeds": {"id": "B", **KNOWN_SETS["A"].seeds}}, None, "Give --checker"),
        ({}, Published({"B": KNOWN_SETS["A"]}, None), "no seed set A, only B"),
        (DRAFTING, None, "Give --checker"),
        (DRAFTING, Published(KNOWN_SETS, None), "no drafter that is approved"),
        (DRAFTING, Published(KNOWN_SETS, "2026-12-C1"), "only from the cohort 2026-12-C1"),
        (DRAFTING, Published(KNOWN_SETS, "2026-12-C0"), None),
    ],
)
def test_what_would_void_every_run_is_known_at_once(curve, changes, published, cause):
    found = list(unpublished(CurveDefinition.read(curve(**changes)), published))
    assert [bool(re.search(cause, each)) for each in found] == [True] * bool(cause)


def test_a_cohort_is_a_first_or_third_wednesday():
    assert [str(cohort_day(each)) for each in ("2027-01-C0", "2027-01-C1")] == ["2027-01-06", "2027-01-20"]


def test_a_points_text_stays_as_it_was_typed(curve):
    point = {"version": "1.10", "commit": "12e45678", "warmup": {"duration_s": 1.5, "salted": True}}
    assert CurveDefinition.read(curve(point=point)).point == point


def test_a_missing_scorer_is_known_before_any_run(curve, tmp_path):
    curve()
    (tmp_path / "clone/src/evaluate.py").write_text("import rouge_score_that_is_missing")
    client = Client(tmp_path / "client", tmp_path, 1)

    def missing(method, **extras):
        return list(
            missing_scorers(client, [{}, {"accuracy_config": {"eval_method": method, "extras": extras}}])
        )

    assert "No module named 'rouge_score_that_is_missing'. Install" in missing("rouge")[0]
    with socket.socket() as service:
        service.bind(("127.0.0.1", 0))
        port = service.getsockname()[1]
        assert f"nothing listens at port {port}" in missing("code_bench_scorer", lcb_websocket_port=port)[0]
        service.listen()
        assert missing("code_bench_scorer", lcb_websocket_port=port) == []


def test_a_rehearsals_config(curve, tiny_llama, tmp_path):
    definition = CurveDefinition.read(curve())
    definition.dataset.write_text('{"prompt": "w20", "output": "w21"}')
    llama, model = load_benchmark("llama3.1-8b"), ModelFiles(str(tiny_llama))
    (schema := tmp_path / "clone/src/inference_endpoint/config/schema.py").parent.mkdir()
    for key in ("drain", "steady_state"):
        schema.write_text(
            f"class WarmUp:\n    drain: bool\nclass Settings:\n    {key}: {key.title()}Config\n"
        )
        settings = Client(tmp_path / "client", tmp_path, 1).own_settings
        config = ClientConfig(definition, llama, model, True, tmp_path, False, settings)
        whole = config.whole(config.fixed(1, 1, [], "m", tmp_path), scored=True)
        assert whole["settings"].keys() & {"drain", "steady_state"} == {key}
    assert "seed" not in whole["model_params"]  # set A's is too large for vLLM and SGLang
    assert json.loads(config.file.read_text())["answer"] == "w21"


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
    assert (config.longest_answer, config.context) == (32768, 35840)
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


@pytest.mark.parametrize(
    ("found", "passes", "seconds", "rate"),
    [(True, 4, 600, 50), (True, 3, 600, 1), (True, 4, 599, 1), (False, 4, 600, 1)],
)
def test_only_a_long_steady_window_gives_the_figures(found, passes, seconds, rate):
    window = {"sp_lo": 1, "sp_hi": 1 + passes, "n_samples": 8, "start_ns": 0, "end_ns": seconds * 10**9}
    verdict = {"found": found, "superpass_size": 2, "window": window, "global_trend": {"ttft_p90": "up"}}
    verdict |= {"tps": {"system": 50}, "ttft": {"p90": 2e6}, "tpot": {"p90_ns": 1e7}}
    timed = Distribution(700, {90: 5})
    summary = ClientSummary(10, 10, 0, 700e9, True, None, timed, timed, timed, steady_state=verdict)
    run = PointRun(32, None, SimpleNamespace(summary=summary, scores={}, agentic=False))
    assert (run.point.tokens_per_second, run.point.steady) == (rate, rate == 50)
    if run.steady:
        assert (run.point.tokens_per_second_per_user, run.point.ttft_p90_ms) == (100, 2)
        stated = run.steady.disclosure()
        assert (stated["verdict"], stated["window"]["super_pass_end"]) == ("drifting_up", 4)


def test_the_manual_names_every_key():
    named = set(re.findall(r"`(\w+)`", (Path(__file__).parents[3] / "docs/endpoints.md").read_text()))
    assert {*CurveDefinition.model_fields} <= named
