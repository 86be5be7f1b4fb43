"""The agentic benchmarks of both suites, with real servers. Only the client is a stand-in."""

import json
import runpy
import shlex
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

import sut
from sut.model_files import ModelFiles
from sut.submission.endpoints import rules
from sut.submission.endpoints.config import ClientConfig
from sut.submission.endpoints.conversations import Conversations
from sut.submission.endpoints.definition import CurveDefinition
from sut.submission.endpoints.job import CurveJob
from sut.submission.endpoints.listing import Listing
from sut.submission.endpoints.plan import passes_for
from sut.submission.endpoints.probes import empty_cache
from sut.submission.endpoints.report import ClientReport
from sut.submission.endpoints.scorers import require_one_url
from sut.submission.inference.official import CHECKER
from sut.workloads.benchmark import load_benchmark
from tests import official
from tests.submission.endpoints.test_curves import checker, checker_package  # noqa: F401

QWEN, EDGE = "qwen3_6-35b-a3b", "qwen3.6-27b"
CURVES = (QWEN, "kimi-k3", "deepseek-v4_1-flash")
OF_A_CURVE = ("suite", "max_concurrency", "seeds", "target_cohort", "power")


@pytest.fixture
def agentic(curve, tiny_llama, tmp_path):
    """Writes a submission's YAML file, and its conversations of two turns each."""
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    (model / "chat_template.jinja").write_text("{% for each in messages %}{{ each.content }}{% endfor %}")

    def write(benchmark=QWEN, conversations=3, **changes):
        rows = [
            {"conversation_id": f"c{number}", "turn": turn, "role": role, "content": "w20 w21 w22"}
            for number in range(conversations)
            for turn, role in enumerate(["user", "assistant"] * 2, 1)
        ]
        (tmp_path / "talk.jsonl").write_text("\n".join(map(json.dumps, rows)))
        usual = {"benchmark": benchmark, "model": str(model), "dataset": "talk.jsonl"}
        usual["hardware"] = {"device": "tests.serving.backends:SamplingParrot"}
        usual["client_settings"] = {"model_params": {"max_new_tokens": 8}}
        if benchmark == EDGE:
            usual |= dict.fromkeys(OF_A_CURVE) | {"division": "open"}
        return curve(**usual | changes)

    return write


def test_a_pickle_is_refused_as_no_conversations_and_not_as_untrusted(agentic, tmp_path):
    (tmp_path / "talk.pkl").write_bytes(b"cos\ngetpid\n(tR.")
    with pytest.raises(sut.InputError, match="holds no recorded conversations"):
        sut.submit(agentic(EDGE, dataset="talk.pkl", trust_pickle=True), tmp_path / "out", rehearsal=True)


def config_of(path):
    definition = CurveDefinition.read(path)
    benchmark, model = load_benchmark(definition.benchmark), ModelFiles(definition.model)
    return ClientConfig(definition, benchmark, model, False, path.parent, False)


def test_the_official_config_counts_whole_passes_of_salted_conversations(agentic, tmp_path):
    service = {"swebench_service_url": "http://scorer:1"}
    config = config_of(agentic(conversations=613, client_settings=None, scorer_settings=service))
    whole = config.whole(config.fixed(8, 2 * config.rows, [], "m", tmp_path), scored=True)
    performance, scored = whole["datasets"]
    assert performance["agentic_inference"] == {
        "num_trajectories_to_issue": 1226,
        "enable_salt": True,
        "inject_tool_delay": True,
        "stop_issuing_on_first_user_complete": False,
    }
    assert (
        scored["accuracy_config"]["extras"].items()
        >= (service | {"num_instances": 200, "workers": 10}).items()
    )
    sampling = {"temperature": 1, "top_k": 20, "top_p": 0.95, "presence_penalty": 1.5, "max_new_tokens": 8192}
    assert whole["model_params"].items() >= sampling.items() and "seed" not in whole["model_params"]
    assert "n_samples_to_issue" not in whole["settings"]["runtime"]
    with pytest.raises(sut.InputError, match="talks to one URL"):
        require_one_url(config.datasets, ["http://first", "http://second"])
    (trial,) = config.whole(config.fixed(1, 1, [], "m", tmp_path), scored=False)["datasets"]
    assert Conversations.read(Path(trial["path"])).turns == 2


def test_every_user_gets_a_conversation_and_the_untimed_end_is_made_up_for():
    assert passes_for(1, 0, 20000, {}, 613) == 1
    assert passes_for(2048, 0, 20000, {}, 613) == 4
    assert (passes_for(256, 2400, 20000, {256: 7}), passes_for(256, 2400, 20000, {256: 7}, 613)) == (1, 2)


def test_calls_and_reasoning_count_towards_the_context():
    call = {"id": "c", "function": {"name": "bash", "arguments": "ls"}}
    rows = [
        {"role": "user", "content": "Look."},
        {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_results": [{"tool_call_id": "c", "content": "a.py"}]},
        {"role": "assistant", "content": "Done."},
    ]
    assert Conversations([rows]).longest_prompt.split() == ["Look.", "Hm.", "ls", "a.py"]


def test_made_up_conversations_can_be_read_again(tmp_path):
    (path := tmp_path / "made.jsonl").write_text((made := Conversations.made_up()).lines())
    assert Conversations.read(path) == made
    assert [row["role"] for row in made.opening.recorded[0]] == ["user", "assistant", "tool", "assistant"]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"dataset": "rows.jsonl"}, "holds no recorded conversations"),
        ({"dataset": None}, f"sut fetch {QWEN}"),
        ({"suite": None}, "needs `suite: endpoints`"),
        ({"benchmark": EDGE, "suite": "endpoints"}, "needs `suite: inference`"),
        ({"benchmark": EDGE, "scenarios": ["Offline"]}, "Remove Offline"),
        ({"benchmark": EDGE, "user_conf": "rows.jsonl"}, "Remove `user_conf:`"),
        ({"client_settings": {"datasets": []}}, "changes datasets"),
        ({"scorer_settings": {"num_instances": 5}}, "changes num_instances"),
        ({"scorer_settings": {"swebench_service_auth_token": "sesame-4711"}}, "holds a key"),
        ({"serving": {"max_model_len": 12}}, "need a context of 1[78]"),
        ({"min_duration": 1200}, "2,400 s"),
        ({"conversations": 613}, "dataset is not the official one"),
        ({"client_settings": {"model_params": {"seed": 1}}}, "changes model_params.seed"),
        (
            {"client_settings": {"model_params": {"chat_template_kwargs": {"enable_thinking": False}}}},
            "changes model_params.chat_template_kwargs",
        ),
    ],
)
def test_what_cannot_be_submitted_is_refused_at_once(agentic, tmp_path, changes, cause):
    with pytest.raises(sut.InputError, match=cause):
        sut.submit(agentic(**changes), tmp_path / "out")


def test_only_a_benchmark_that_allows_it_may_reuse_kv(curve, tmp_path):
    with pytest.raises(sut.InputError, match="KV was reused"):
        sut.submit(curve(serving={"prefix_cache": True}), tmp_path / "out", rehearsal=True)


def test_an_absent_scorer_stops_it_before_any_run(agentic, tmp_path):
    with pytest.raises(sut.InputError, match=r"swe_bench_scorer does not work.*swebench_service"):
        sut.submit(agentic(conversations=613), tmp_path / "out", rehearsal=True)
    assert not list(tmp_path.glob("out/runs/*/"))


@pytest.mark.parametrize(
    ("benchmark", "changes", "flag", "drafter"),
    [
        ("kimi-k3", {}, "Inferact/Kimi-K3-DSpark", "git-sha1:cf6b"),
        ("kimi-k3", {"techniques": {"speculation": "no"}}, None, None),
        ("kimi-k3", {"techniques": {"speculation": "Inferact/Kimi-K3-DSpark"}}, "dspark", "git-sha1:cf6b"),
        (QWEN, {}, None, None),  # nothing tells which weights a folder holds
        (QWEN, {"point": {"speculative_decoding": {"weight_checksum": "mine"}}}, '"mtp"', "mine"),
    ],
)
def test_the_allowed_draft_is_used_where_it_can_be_stated(
    agentic, tmp_path, benchmark, changes, flag, drafter
):
    definition = CurveDefinition.read(path := agentic(benchmark, hardware={"engine": "vllm"}, **changes))
    config = tmp_path / "model/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"mtp_num_hidden_layers": 1}))
    outcome = sut.Submission(rehearsal=True, out=str(tmp_path / "out"))
    (tmp_path / "out/runs").mkdir(parents=True)
    CurveJob(definition, path, None, outcome, None, sut.Watcher())._prepare(None)
    options, stated = definition.serve_options(), definition.point.get("speculative_decoding")
    assert options.prefix_cache
    if flag:
        assert flag in shlex.split(options.engine_args)[1] and stated["weight_checksum"].startswith(drafter)
    else:
        assert (options.engine_args, stated) == (None, None)


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({}, None),
        ({"missing": 1}, "1 turns have no answer"),
        ({"turns": 3}, "3 of 4 requests"),
        ({"score": None}, "could not score all of performance"),
        ({"dataset_type": "accuracy"}, "did not score the turns"),
    ],
)
def test_a_lost_turn_or_score_is_a_fault_even_after_the_timing_has_ended(tmp_path, changes, fault):
    timed = {"percentiles": {"90.0": 5}, "total": 9}
    summary = {"n_samples_issued": 2, "n_samples_completed": 2, "n_samples_failed": 0, "duration_ns": 1e9}
    summary |= dict.fromkeys(("ttft", "tpot", "output_sequence_lengths"), timed)
    summary["output_sequence_lengths_full_run"] = {"output_sequence_lengths": {"avg": 400}}
    inline = {
        "dataset_name": "performance",
        "dataset_type": "performance",
        "score": 0.5586,
        "total_samples": 4,
    }
    calls = {"dataset_name": "bfcl", "score": 0.8, "total_samples": 2}
    calls["breakdown"] = {"overall_accuracy": 80, "subset_scores": {"live": 1}, "total_samples": 2}
    files = {
        "performance/result_summary.json": summary,
        "accuracy/accuracy_results.json": {"accuracy_scores": [inline | changes, calls]},
        "sample_idx_map.json": {"performance": {str(each): each for each in range(changes.get("turns", 4))}},
        "scores.json": {"turns": {"missing": changes.get("missing", 0)}},
        "events.jsonl": {},
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(content))
    report = ClientReport(tmp_path, scored=True, agentic=True)
    assert [fault in each for each in report.violations(4, 4, 2)] == [True] * bool(fault)
    assert fault or report.scores == {"inline": 55.86, "overall_accuracy": 80, "tokens_per_turn": 400}


def test_swe_bench_counts_by_its_mean_and_the_rest_at_every_point():
    benchmark = load_benchmark(QWEN)
    config = SimpleNamespace(listing=Listing.of(benchmark), conversations=True)

    def misses(*scores, inline=56):
        named = ({"inline": inline} | ({"swe_bench": each} if each else {}) for each in scores)
        runs = [SimpleNamespace(report=SimpleNamespace(scored=True, scores=each)) for each in named]
        return list(rules.score_violations(runs, benchmark, config))

    assert misses(60) == misses(72, 72, 72, 60) == []
    assert misses(60, 70, 70, 70) == ["swe_bench is 67.5, below the minimum of 69"]
    assert misses(70, inline=55) == ["inline is 55, below the minimum of 55.86"]
    assert misses(None) == ["swe_bench has a bound but no score"]


@pytest.mark.parametrize(
    ("engine", "status", "reply", "emptied"),
    [
        ("sglang", 200, "Cache flushed.", True),
        ("vllm", 200, '{"success":true}', True),
        ("vllm", 200, '{"success":false}', False),
        ("vllm", 404, "", False),
        ("llm-sut", 200, "", False),
    ],
)
def test_a_running_server_must_forget_the_last_run(engine, status, reply, emptied):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(reply.encode())

    setup = SimpleNamespace(options=sut.RunOptions())
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.timeout = 5
        threading.Thread(target=server.handle_request, daemon=True).start()
        described = {"url": f"http://127.0.0.1:{server.server_port}", "protocol": engine}
        if emptied:
            return empty_cache(described, setup)
        with pytest.raises(sut.InputError, match="may hold an earlier run's prompts"):
            empty_cache(described, setup)


def test_other_commands_say_what_to_use(tiny_llama, tiny_dataset):
    with pytest.raises(sut.InputError, match="Use `sut submit`"):
        sut.run(sut.RunOptions(benchmark=EDGE, model=tiny_llama, dataset=tiny_dataset))
    with pytest.raises(sut.InputError, match="Use `sut submit`"):
        sut.score(tiny_dataset, benchmark=QWEN, dataset=tiny_dataset)


@pytest.mark.slow
def test_a_client_that_drops_a_seed_is_stopped_after_its_first_turns(agentic, tmp_path):
    dropped = {
        "model_params": {"max_new_tokens": 8},
        "settings": {"runtime": {"dataloader_random_seed": None}},
    }
    with pytest.raises(sut.InputError, match="did not take the seed 586478644936801402"):
        sut.submit(agentic(client_settings=dropped), tmp_path / "out", rehearsal=True)


@pytest.mark.slow
def test_a_lost_turn_ends_the_run_at_once_and_the_same_command_resumes(agentic, tmp_path, monkeypatch):
    monkeypatch.setenv("STAND_IN_LOSES", "6")
    outcome = sut.submit(path := agentic(EDGE), tmp_path / "out", rehearsal=True)
    assert (outcome.status, outcome.results) == ("failed", []) and "lost a turn" in outcome.reasons[0]
    monkeypatch.delenv("STAND_IN_LOSES")
    for _ in range(2):
        (result,) = sut.submit(path, tmp_path / "out", rehearsal=True).results
    assert (result["mean_turn_ms"], result["scores"]) == (1000, {"scored-rows": 50, "inline": 25})
    assert len(list(tmp_path.glob("out/runs/*-r1-*"))) == 2
    assert "| Prefix cache | on" in Path(result["folder"], "README.md").read_text()


@pytest.mark.slow
def test_a_server_may_reuse_kv_only_if_it_starts_afresh(agentic, tmp_path):
    options = {"model": str(tmp_path / "model"), "device": "tests.serving.backends:Parrot"}
    running = sut.serve(sut.ServeOptions(**options, prefix_cache=True, port=0, out=tmp_path / "own"))
    with running as server, pytest.raises(sut.InputError, match="cannot be emptied"):
        sut.submit(agentic(EDGE, hardware={"endpoint": server.url}), tmp_path / "out", rehearsal=True)
    words = [
        f"PYTHONPATH={Path(__file__).parents[3]}",
        sys.executable,
        "-m",
        "sut",
        "serve",
        "--prefix-cache",
    ]
    words += [*(f"--{key}={value}" for key, value in options.items()), "--port", "{port}", "--overwrite"]
    path = agentic(EDGE, hardware={"launch": shlex.join([*words, "--out", str(tmp_path / "launched")])})
    assert sut.submit(path, tmp_path / "out", rehearsal=True, dry_run=True).status == "done"


@pytest.mark.slow
def test_the_inference_checker_takes_the_edge_tree(agentic, tmp_path):
    known = runpy.run_path((official.clone() / CHECKER).with_name("constants.py"))["MODEL_CONFIG"]["v6.1"]
    assert known["accuracy-sample-count"][EDGE] == load_benchmark(EDGE).accuracy_samples
    outcome = sut.submit(agentic(EDGE, division="closed"), tmp_path / "out", rehearsal=True)
    assert outcome.status == "refused" and "overall_accuracy has a bound but no score" in outcome.reasons[0]
    outcome = sut.submit(agentic(EDGE), tmp_path / "out", rehearsal=True, checker=official.clone())
    assert (outcome.reasons, outcome.checked) == ([], True)


@pytest.mark.slow
@pytest.mark.xdist_group("curves")
def test_an_agentic_curve_has_no_offline_point(agentic, checker, tmp_path):  # noqa: F811
    outcome = sut.submit(agentic(conversations=100), tmp_path / "out", rehearsal=True, checker=checker)
    assert outcome.status == "done" and "only error is the unofficial model's name" in outcome.notes[-1]
    points = {each["concurrency"]: each for each in outcome.results}
    assert all(each["seconds"] >= (600 if users <= 32 else 2400) for users, each in points.items())
    assert (points[2]["scores"], round(points[2]["interactivity"])) == ({"inline": 25}, 4)
    assert Path(points[2]["folder"], "accuracy_results.json").exists()
    assert yaml.safe_load(Path(points[64]["folder"], "point.yaml").read_text())["offline"] == "none"


@pytest.mark.slow
@pytest.mark.xdist_group("curves")
@pytest.mark.parametrize("name", CURVES)
def test_the_endpoints_checker_has_the_same_bounds(name, checker_package):  # noqa: F811
    known = runpy.run_path(checker_package / "submission_checker/agentic_targets.py")
    theirs, bounds = known["get_agentic_targets"](name), load_benchmark(name).bounds
    assert (bounds["inline"].minimum, bounds["swe_bench"].minimum) == (theirs.inline_min, theirs.swebench_min)
    assert (bounds["tokens_per_turn"].minimum, bounds["tokens_per_turn"].maximum) == theirs.osl_range
