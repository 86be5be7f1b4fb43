"""Whole runs of the real optimum-habana on the CPU, through LoadGen."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests import tiny
from tests.waiting import wait_until_ended

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("gaudi")]

SERVER = "--scenario Server --batch-size 2 --tpot 60000"


def logged(gaudi, key="data"):
    entries = json.loads((gaudi.out / "mlperf_log_accuracy.json").read_text())
    entries.sort(key=lambda entry: entry["qsl_idx"])
    return [np.frombuffer(bytes.fromhex(entry[key]), np.int32).tolist() for entry in entries]


def assert_all_was_compiled_before_timing(gaudi):
    compiled = gaudi.records("compile")
    assert {record["graph"] for record in compiled} == {True, False}
    assert [record for record in compiled if record["timing"]] == []


def assert_the_ranks_end(gaudi):
    wait_until_ended({record["pid"] for record in gaudi.records()})


def quant_config(gaudi, mode):
    path = gaudi.folder / f"{mode}.json"
    path.write_text(json.dumps({"mode": mode, "dump_stats_path": "./measure"}))
    return path.name


@pytest.fixture(scope="module")
def expected(stock_answers):
    """Some end at an EOS, and some go on into the next slice of the KV cache."""
    answers = stock_answers["dataset"]
    assert min(map(len, answers)) < 20 and max(map(len, answers)) == 140
    return answers


def test_offline_gives_the_tokens_of_stock_transformers_and_a_trace(gaudi, expected):
    result = gaudi.sut(
        "run --accuracy --max-new-tokens 140 --batch-size 10 --profile",
        PT_HPU_LAZY_MODE="0",
        HABANA_VISIBLE_MODULES="5",
    )
    assert logged(gaudi) == expected
    assert (result["status"], result["device"], result["engine"]) == ("valid", "hpu", "optimum-habana")
    assert result["versions"]["transformers"].startswith("4.55.")
    backend = result["backend"]
    # The widest stops short of 384, so that its buffer fits the model's context of 512.
    assert [shape["width"] for shape in backend["shapes"]] == [372, 256, 128]
    assert [card["memory_peak_bytes"] for card in backend["cards"]] == [2 << 30]
    assert gaudi.records("device_count")[0]["environment"] == {
        "PT_HPU_LAZY_MODE": "1",
        "PT_HPUGRAPH_DISABLE_TENSOR_CACHE": "1",
        "HLS_MODULE_ID": "5",
    }
    assert_all_was_compiled_before_timing(gaudi)
    profiling = ["profiler.start", *["profiler.step"] * 6, "profiler.stop"]
    assert gaudi.calls() == ["device_count", "to_hpu", "wrap_in_hpu_graph", "compile", *profiling]
    (trace,) = (gaudi.out / "hpu_trace").iterdir()
    assert sum(event["name"] == "aten::argmax" for event in json.loads(trace.read_text())["traceEvents"]) == 6


def test_server_on_two_cards_gives_the_same_tokens(gaudi, expected):
    result = gaudi.sut(
        f"run --accuracy --max-new-tokens 16 {SERVER} --ttft 500 --target-qps 50 --tensor-parallel 2",
        HABANA_VISIBLE_MODULES="6,3",
    )
    assert logged(gaudi) == [answer[:16] for answer in expected]
    assert logged(gaudi, "token_data") == [answer[:1] for answer in expected]
    assert (result["status"], len(result["backend"]["cards"])) == ("valid", 2)
    assert_all_was_compiled_before_timing(gaudi)
    for record in gaudi.records("device_count"):
        assert record["environment"]["HLS_MODULE_ID"] == "63"[record["rank"]]
        assert record["environment"]["PT_HPU_ENABLE_LAZY_COLLECTIVES"] == "true"
    order = ["device_count", "init_distributed", "OnDevice", "init_inference", "wrap_in_hpu_graph", "compile"]
    assert gaudi.calls(0) == gaudi.calls(1) == order
    assert {record["backend"] for record in gaudi.records("init_distributed")} == {"hccl"}
    assert_the_ranks_end(gaudi)


def test_fp8_is_measured_and_then_runs_offline(gaudi):
    result = gaudi.sut(f"run --samples 3 --max-new-tokens 4 --quant-config {quant_config(gaudi, 'MEASURE')}")
    loading = ["to_hpu", "wrap_in_hpu_graph", "hpu_initialize", "compile"]
    assert gaudi.calls() == ["device_count", "hpu_set_env", "prepare", *loading, "finalize_calibration"]
    assert (result["status"], result["dtype"], result["backend"]["shapes"]) == ("trial", "bfloat16", [])
    assert result["tokens_per_second"] is None

    quantising = quant_config(gaudi, "QUANTIZE")
    result = gaudi.sut(
        f"run --min-duration 0.2 --max-new-tokens 4 --batch-size 4 --quant-config {quantising}"
    )
    assert gaudi.calls() == ["device_count", "hpu_set_env", "convert", *loading]
    assert gaudi.records("hpu_initialize")[0]["mark_only_scales_as_const"]
    assert Path(gaudi.records("device_count")[0]["environment"]["QUANT_CONFIG"]).name == quantising
    assert (result["status"], result["dtype"]) == ("valid", "fp8")
    assert result["tokens_per_second"] > 0


def test_server_performance_is_valid(gaudi):
    result = gaudi.sut(f"run {SERVER} --ttft 600000 --target-qps 400 --min-duration 0.2 --max-new-tokens 3")
    assert result["status"] == "valid"
    assert result["backend"]["ttft_budget_ms"] == 480_000
    assert result["latency_ms"]["tpot_p50"] > 0.1  # no first token is held back until its answer's end
    assert_all_was_compiled_before_timing(gaudi)


def test_test06_passes(gaudi):
    verdict = gaudi.sut(f"compliance TEST06 {SERVER} --ttft 600000 --target-qps 400 --max-new-tokens 12")
    assert verdict["findings"][:3] == [
        f"{name} check pass: True" for name in ("First token", "EOS", "Sample length")
    ]
    assert any(answer[-1] in tiny.EOS for answer in logged(gaudi))


def test_a_rank_that_dies_fails_the_run_by_name(gaudi):
    (gaudi.folder / "measure_hooks_maxabs_0_2.npz").touch()
    flags = f"--tensor-parallel 2 --quant-config {quant_config(gaudi, 'QUANTIZE')}"
    result = gaudi.sut(f"run --samples 1 --max-new-tokens 4 {flags}", exit_code=3, STAND_IN_KILL_RANK="1")
    assert "tensor-parallel rank 1 died: signal 9" in result["reasons"][0]
    assert result["tokens_per_second"] is None
    assert_the_ranks_end(gaudi)
    loading = ["init_distributed", "OnDevice", "init_inference", "wrap_in_hpu_graph"]
    assert gaudi.calls(1) == ["device_count", "hpu_set_env", *loading, "convert", "hpu_initialize", "compile"]
