"""Whole curves, with real servers and the official checker. Only the client is a stand-in."""

import json
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import yaml

import sut
from sut.submission.endpoints.definition import CurveDefinition
from sut.submission.endpoints.folder import CurveFolder
from sut.submission.endpoints.plan import Plan
from sut.submission.endpoints.published import KNOWN_SETS, Published, SeedSet
from sut.submission.endpoints.tools import Checker
from tests import packages

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("curves")]
REGIONS = """
import json, sys
from submission_checker.models.aggregate.context import accuracy_bands
from submission_checker.models.regions import compute_regions
plans = json.load(sys.stdin)
bands = [[accuracy_bands(each, compute_regions(plan[-1], plan[0]))[-1] for each in plan] for plan in plans]
print(json.dumps(bands))
"""


@pytest.fixture(scope="module")
def checker_package():
    return packages.install("endpoints-submission-cli==1.5.3.0")


@pytest.fixture
def checker(environment, checker_package):
    return environment("checker", checker_package)


def test_every_plan_has_an_accuracy_run_in_each_of_the_checkers_regions(checker):
    plans = [
        Plan.between(low, high).scored for low in (1, 2, 9, 32) for high in (*range(40, 300), 1025, 32768)
    ]
    bands = json.loads(subprocess.check_output([checker, "-c", REGIONS], input=json.dumps(plans).encode()))
    wanted = ("ultra_low_concurrency", "low_concurrency", "med_concurrency", "high_concurrency")
    assert set(map(tuple, bands)) == {wanted}


def test_the_checkers_own_seeds_and_drafters_count(checker, tmp_path, monkeypatch):
    eagle = {"weight_checksum": "git-sha1:633caf45f31288cbb70ee237f7c939db707ecc94"}
    assert Checker(checker).published("gpt-oss-120b", eagle) == Published(KNOWN_SETS, "2026-10-C1")
    seeds = dict.fromkeys(KNOWN_SETS["A"].seeds, 1)
    (tmp_path / "seeds.yaml").write_text(json.dumps({"seed_sets": [{"id": "B", **seeds}]}))
    monkeypatch.setenv("MLPERF_ENDPOINTS_SEED_SETS", str(tmp_path / "seeds.yaml"))
    assert Checker(checker).published("llama3_1-8b", eagle) == Published({"B": SeedSet(seeds, [])}, None)


def test_a_dry_run_sends_one_request_and_plans_from_it(curve, tmp_path):
    outcome = sut.submit(curve(), tmp_path / "out", rehearsal=True, dry_run=True)
    assert (outcome.status, outcome.results) == ("done", [])
    assert outcome.plan[0] == "Concurrency 1: at least 4 requests and 10 min, then 4 for accuracy"
    assert "the whole curve takes 1 h 30 min" in outcome.plan[-1]  # five points of 10 min, and two of 20
    assert [path.name for path in (tmp_path / "out").glob("*/*/client.log")] == ["client.log"]


def test_a_rehearsal_and_its_resumption(curve, checker, tmp_path):
    def submit(**changes):
        outcome = sut.submit(curve(**changes), tmp_path / "out", rehearsal=True, checker=checker)
        return outcome, {path.name for path in (tmp_path / "out/runs").glob("*-endpoints-*")}

    outcome, runs = submit()
    assert (outcome.status, outcome.reasons, outcome.checked) == ("done", [], False)
    assert (tmp_path / "out/runs/checker.log").read_text().count("ERROR") == 1
    assert "only error is the unofficial model's name" in outcome.notes[-1]
    points = {each["concurrency"]: each for each in outcome.results}
    assert list(points) == [1, 2, 5, 9, 17, 33, 64]
    assert [each for each in points if points[each]["scores"]] == [1, 5, 17, 64]
    assert all(each["seconds"] >= (600 if users <= 32 else 1200) for users, each in points.items())
    assert len(runs) == 8  # the first point needed a second try, and the rest were sized from it
    # The prompts' mean is 4 tokens, and the parrot adds an EOS.
    assert (points[5]["tokens_per_second"], points[5]["tokens_per_second_per_user"]) == (25, 50)
    highest = Path(points[64]["folder"])
    assert yaml.safe_load((highest / "point.yaml").read_text())["offline"] == "elected"
    assert "region-" not in (tmp_path / "out/runs/checker.log").read_text()
    assert f"runs create --test --path {highest.parent}/r$n" in outcome.commands[0]
    assert outcome.commands[1].count("--run-ids") == 7
    assert "Serving framework: llm-sut" in (highest.parents[3] / "docs/software_disclosure.md").read_text()
    assert (highest.parents[3] / "NOT-A-SUBMISSION.md").exists()
    assert (highest.parents[3] / "src/llm-sut/own_sut/tests/serving/backends.py").exists()
    assert "Concurrency 5: 25 tokens/s" in (tmp_path / "out/report.html").read_text()

    outcome, later = submit(target_cohort="2027-06-C0")
    assert (outcome.status, later) == ("refused", runs)
    assert outcome.reasons[1].startswith(("model-name-valid", "seed-set-adoption"))
    assert "Use a set for 2027-06-C0" in outcome.notes[0]

    damaged = next((tmp_path / "out/runs").glob("*-r9-*/client/performance/result_summary.json"))
    damaged.write_text(damaged.read_text().replace('"n_samples_failed": 0', '"n_samples_failed": 1'))
    outcome, later = submit()
    assert (outcome.status, later - runs) == ("done", {"llama3.1-8b-endpoints-r9-002"})

    with (tmp_path / "clone/src/inference_endpoint/main.py").open("a") as client:
        client.write("sys.exit('a newer client fails')\n")
    outcome, _ = submit()
    assert outcome.exit_code == 3
    assert "a newer client fails" in outcome.reasons[0]
    assert "differs in the libraries (MLCommons' client" in outcome.notes[-1]


def test_failures_that_the_client_misses_are_refused(curve, tmp_path, monkeypatch):
    monkeypatch.setenv("STAND_IN_FIELDS", '{"presence_penalty": 1}')
    outcome = sut.submit(curve(), tmp_path / "out", rehearsal=True)
    assert (outcome.exit_code, outcome.reasons[0]) == (
        1,
        "One request: The server counts 4 requests as refused.",
    )
    assert not (tmp_path / "out/Example").exists()


def test_a_dead_backend_fails_the_submission(curve, tmp_path):
    (path := curve(hardware={"device": "tests.serving.backends:Faulty"})).with_name("rows.jsonl").write_text(
        '{"prompt": "w200 w20 w20 w20"}'
    )
    outcome = sut.submit(path, tmp_path / "out", rehearsal=True)
    assert outcome.exit_code == 3
    assert "fell off the bus" in outcome.reasons[0]


def test_a_launched_server_that_dies_ends_the_client_and_is_quoted(curve, tiny_llama, tmp_path):
    (tmp_path / "clone/src/inference_endpoint/main.py").write_text(
        "import os, pathlib, time\npathlib.Path('client.pid').write_text(str(os.getpid()))\ntime.sleep(600)"
    )
    (tmp_path / "server.py").write_text(
        f"""
import pathlib, sys, time, sut
options = {{"device": "tests.serving.backends:Parrot", "max_new_tokens": 256, "out": "{tmp_path}/served"}}
options["allow_chat_template"] = True
with sut.serve(sut.ServeOptions(model="{tiny_llama}", port=int(sys.argv[1]), **options)):
    while not pathlib.Path("{tmp_path}/client.pid").exists():
        time.sleep(0.1)
    sys.exit("CUDA error: out of memory")
"""
    )
    launch = shlex.join([f"PYTHONPATH={Path(__file__).parents[3]}", sys.executable, "server.py", "{port}"])
    outcome = sut.submit(curve(hardware={"launch": launch}), tmp_path / "out", rehearsal=True)
    assert outcome.status == "failed"
    assert "The server died" in outcome.reasons[0] and "out of memory" in outcome.reasons[0]
    assert not psutil.pid_exists(int((tmp_path / "client.pid").read_text()))


def test_a_given_server_is_driven_directly(curve, tiny_llama, checker, tmp_path, monkeypatch):
    window = {"sp_lo": 0, "sp_hi": 4, "n_samples": 16, "start_ns": 0, "end_ns": 700 * 10**9}
    figures = {"tps": {"system": 7}, "ttft": {"p90": 3e6}, "tpot": {"p90": 1e7}}
    verdict = {"found": True, "superpass_size": 4, "window": window} | figures
    monkeypatch.setenv("STAND_IN_VERDICT", json.dumps(verdict))  # long enough only up to concurrency 32
    options = {"device": "tests.serving.backends:Parrot", "allow_chat_template": True, "max_new_tokens": 128}
    with sut.serve(sut.ServeOptions(model=tiny_llama, port=0, out=tmp_path / "server", **options)) as server:
        keys = {"hardware": {"endpoint": server.url, "dtype": "int8"}, "techniques": {"weight_dtype": "fp8"}}
        path = curve(**keys, division="rdi", power=None, min_duration=0)
        command = [
            sys.executable,
            "-m",
            "sut",
            "submit",
            path,
            "--rehearsal",
            "--checker",
            checker.parents[1],
        ]
        printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert printed.returncode == 0, printed.stdout + printed.stderr
    assert "80.0 tokens/s, 50.0 per user, p90 TTFT 64 ms" in printed.stdout
    assert printed.stdout.count("7.0 tokens/s, 100.0 per user, p90 TTFT 3 ms (steady window)") == 5
    assert (tmp_path / "rehearsal/runs/checker.log").read_text().count("steady-state") == 2
    configs = [
        yaml.safe_load(each.read_text()) for each in tmp_path.glob("rehearsal/Example/**/r*/config.yaml")
    ]
    assert [each["endpoint_config"]["endpoints"] for each in configs] == [[server.url]] * 7
    point = yaml.safe_load(next(tmp_path.glob("rehearsal/Example/**/point.yaml")).read_text())
    assert point["model_precision"] == "fp8 (the run records int8)"
    system = json.loads(next(tmp_path.glob("rehearsal/Example/**/system_desc.json")).read_text())
    assert system["system_size"] == "not stated" and not any(name.endswith("_parallel") for name in system)
    assert system["node_types"][0]["accelerator_info"] == [{"accelerator_model_name": "not stated"}]


def test_experts_that_stay_in_mxfp4_are_in_a_points_precision(curve, tmp_path):
    definition, settings = CurveDefinition.read(curve()), {"quantization_config": {"quant_method": "mxfp4"}}
    folder = CurveFolder(tmp_path, definition, None, "s", {}, None, "", Plan.between(1, 64), "", settings)
    run = SimpleNamespace(result=SimpleNamespace(engine="native", device="cpu", dtype="bfloat16"))
    assert folder._description(run)["model_precision"] == "mxfp4 for the experts, and otherwise bfloat16"
