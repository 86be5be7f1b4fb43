"""Whole runs through LoadGen, on this machine and on a real Ray cluster of two nodes."""

import json
import logging
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import sut
from sut import InputError, RunOptions, StopRules
from tests import tiny
from tests.backends.replicas.ray_cluster import two_nodes
from tests.suts import FATAL_ROW
from tests.waiting import has_ended, wait_until, wait_until_ended

OURS = "tests.backends.replicas.backends:"
slow = pytest.mark.slow
pytestmark = pytest.mark.xdist_group("ray")


def answers(result):
    entries = json.loads(Path(result.out, "mlperf_log_accuracy.json").read_text())
    entries.sort(key=lambda entry: entry["qsl_idx"])
    return [np.frombuffer(bytes.fromhex(entry["data"]), np.int32).tolist() for entry in entries]


def each_backend(result):
    return [result.backend | replica["backend"] for replica in result.backend["replicas"]]


def assert_all_end(out):
    pids = [pid for path in out.glob("*.pids") for pid in json.loads(path.read_text())]
    assert len(pids) == 4
    wait_until_ended(pids)


@pytest.mark.parametrize("scenario", [pytest.param("Offline", marks=slow), "Server"])
def test_tokens_equal_a_single_suts(run, tiny_llama, ray_address, scenario):
    result = run(replicas=2, ray_address=ray_address, scenario=scenario, accuracy=True, target_qps=200)
    rules = StopRules(20, eos=frozenset(tiny.EOS))
    assert answers(result) == tiny.answers(tiny.load_sut(tiny_llama, rules), tiny.prompts(24))
    assert (result.status, result.device, result.engine) == ("valid", "cpu", "native")
    assert [replica["node"] for replica in result.backend["replicas"]] == [0, 1 if ray_address else 0]
    assert result.peak_memory_bytes > sum(each["peak_memory_bytes"] for each in result.backend["replicas"])


def test_answers_in_one_piece_have_no_tpot(run):
    result = run(device=OURS + "GivesWhole", replicas=1, scenario="SingleStream", samples=8)
    assert (result.status, "ttft_p50" in result.latency_ms) == ("trial", True)
    assert "tpot_p50" not in result.latency_ms


@slow
def test_a_limit_that_a_replica_moves_reaches_the_driver(run):
    result = run(device=OURS + "MovesTheLimit", replicas=1, accuracy=True, samples=2)
    assert answers(result) == [[20] * 3, [20] * 3 + [21] * 27]


def test_a_replicas_logs_reach_the_caller_through_the_worker(run, ray_address, caplog):
    caplog.set_level(logging.INFO, "sut")
    assert run(device=OURS + "Logs", replicas=2, ray_address=ray_address, samples=4).status == "trial"
    logged = [record.message for record in caplog.records if record.name == "sut.tested"]
    assert sorted(logged) == ["replica 0 loads", "replica 1 loads"]


@slow
@pytest.mark.parametrize("scenario", ["Offline", "Server"])
def test_a_performance_run_is_valid_and_passes_test06(
    run, tiny_llama, tiny_dataset, tmp_path, cluster, scenario
):
    flags = {"replicas": 2, "ray_address": cluster, "scenario": scenario, "device": "tests.suts:Counter"}
    rate = {"target_qps": 300} if scenario == "Server" else {}
    result = run(**flags | rate, min_duration=1, ttft=20_000, tpot=20_000)
    assert result.status == "valid" and result.tokens_per_second
    assert min(replica["samples"] for replica in result.backend["replicas"]) > result.samples / 5
    options = RunOptions(
        **flags, model=tiny_llama, dataset=tiny_dataset, target_qps=100, out=tmp_path / "audit"
    )
    assert sut.verify_compliance("TEST06", sut.run_compliance("TEST06", options).out, options).passed


@slow
def test_a_replica_that_dies_fails_the_run_by_name_and_nothing_outlives_it(run, tmp_path, ray_address):
    result = run(device=OURS + "LingersAndDies", replicas=2, ray_address=ray_address, samples=24)
    assert (result.status, result.exit_code, result.tokens_per_second) == ("failed", 3, None)
    victim = (tmp_path / "out/victim").read_text()
    assert re.match(rf"Replica {victim} \(.*\) died on sample {FATAL_ROW}: signal 9", result.reasons[0])
    assert_all_end(tmp_path / "out")


@slow
@pytest.mark.parametrize(("sent", "on_ray"), [(signal.SIGTERM, False), (signal.SIGKILL, True)])
def test_no_process_outlives_an_ended_command(tiny_llama, tiny_dataset, tmp_path, cluster, sent, on_ray):
    flags = ["--model", tiny_llama, "--dataset", tiny_dataset, "--samples", "24", "--out", tmp_path]
    flags += ["--device", OURS + "Lingers", "--replicas", "2", *["--ray-address", cluster] * on_ray]
    with subprocess.Popen([sys.executable, "-m", "sut", "run", *flags]) as command:
        try:
            wait_until((tmp_path / "stuck").exists)
        finally:
            command.send_signal(sent)
    assert_all_end(tmp_path)


@slow
def test_a_replica_that_never_loads_is_named(run):
    reason = run(device=OURS + "OneNeverLoads", replicas=2, load_timeout=10).reasons[0]
    assert re.search(r'--load-timeout\). It stopped at "Replica 1 \(.*\): Compiling"', reason)


@slow
def test_ray_hands_out_each_nodes_cards(run, cluster, tmp_path, monkeypatch):
    (tmp_path / "accuracy").mkdir()  # as in a results tree
    monkeypatch.chdir(tmp_path)
    result = run(device=OURS + "OnGpu", replicas=4, ray_address=cluster, samples=8)
    assert sorted(own["visible"][0] for own in each_backend(result)) == ["0", "0", "1", "1"]
    assert len({own["ancestors"][1] for own in each_backend(result)}) == 2  # raylets
    assert all(has_ended(own["pid"]) for own in each_backend(result))
    gaudi = {"device": OURS + "OnGaudi", "ray_address": cluster, "tensor_parallel": 2, "overwrite": True}
    result = run(**gaudi, replicas=2, samples=8)
    assert [sorted(own["visible"][1].split(",")) for own in each_backend(result)] == [["0", "1"]] * 2
    with pytest.raises(InputError, match="needs 6 Gaudi cards, and the cluster's nodes can give them 4"):
        run(**gaudi, replicas=3)


@slow
def test_a_lost_node_fails_the_run_by_name(run, cluster, tmp_path):
    with two_nodes() as doomed:
        result = run(device=OURS + "LosesTheOtherNode", replicas=2, ray_address=doomed, samples=24)
        assert (result.status, result.tokens_per_second) == ("failed", None)
        assert re.match(r"Replica \d \(.*\) was lost with the Ray node", result.reasons[0])
        assert_all_end(tmp_path / "out")


@slow
def test_an_address_where_no_cluster_answers_is_refused(cluster):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="No Ray cluster answers"):
            sut.check(RunOptions(replicas=2, ray_address=f"127.0.0.1:{unheard.getsockname()[1]}"))


def test_check_shows_the_placement_and_refuses_what_a_run_would(tiny_llama, tiny_dataset, monkeypatch):
    told, options = tiny.Notices(), {"model": tiny_llama, "dataset": tiny_dataset, "device": OURS + "OnGpu"}
    told.inform = told.notice
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    sut.check(RunOptions(**options, replicas=2), told)
    assert re.findall(r"Replica (\d) .*card (\d)", "\n".join(told.messages)) == [("0", "4"), ("1", "5")]
    with pytest.raises(InputError, match="--replicas 3 needs 3 GPUs"):
        sut.check(RunOptions(**options, replicas=3))
    for address in ("localhost", "ray://127.0.0.1:1", "127.0.0.1:70000"):
        with pytest.raises(InputError, match="HOST:PORT"):
            sut.check(RunOptions(**options, replicas=2, ray_address=address))
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(InputError, match=r"llm-sut\[ray\]"):
        sut.check(RunOptions(**options, replicas=2, ray_address="auto"))
