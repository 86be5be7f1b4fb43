import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from qsl import InputError
from sut import RunOptions, StopRules
from sut.backends import choose_sut, find_sut
from sut.engine.cache import LayerGroup
from sut.engine.kernels import Chunk
from sut.engine.kernels.cpu import CpuKernels
from sut.engine.models import read_config
from sut.engine.models.decoder import Model
from sut.engine.runner import ModelRunner
from sut.engine.weights.checkpoint import RandomWeights
from sut.model_files import ModelFiles
from sut.system import host
from tests import tiny

RULES = StopRules(8)


def choice(model, **options):
    notices = tiny.Notices()
    sut = tiny.load_sut(model, RULES, watcher=notices, **options)
    assert [len(output) for output in tiny.answers(sut, [[20, 21]])] == [8]
    return sut.engine, sut.dtype, " ".join(notices.messages)


def test_auto_keeps_the_checkpoints_precision(tmp_path):
    assert choice(tiny.save_model(tmp_path / "a", "qwen3", torch.bfloat16)) == ("native", "bfloat16", "")
    half = tiny.save_model(tmp_path / "b", "mistral", torch.float16)
    assert choice(half)[:2] == ("native", "float32")
    assert choice(half, dtype="float16")[:2] == ("transformers", "float16")


def test_another_architecture_goes_to_transformers_and_says_why(tmp_path):
    model = tiny.save_model(tmp_path, "gpt2")
    engine, _, notices = choice(model)
    assert engine == "transformers"
    assert "this is gpt2" in notices
    for options in ({"engine": "native"}, {"dtype": "int8"}):
        with pytest.raises(InputError, match="this is gpt2"):
            choice(model, **options)


def test_without_kernels_runs_say_what_they_use_and_why(tiny_llama, monkeypatch):
    monkeypatch.setitem(sys.modules, "sut.engine.kernels.cpu._native", None)
    engine, dtype, notices = choice(tiny_llama)
    assert (engine, dtype) == ("transformers", "float32")
    assert "C++17 compiler" in notices


def test_random_weights_for_a_4_bit_checkpoint_are_held_in_4_bits(tmp_path):
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}
    stated = {"format": "pack-quantized", "config_groups": {"group_0": {"weights": weights}}}
    shape = {"model_type": "llama", "vocab_size": 64, "hidden_size": 256, "intermediate_size": 512}
    shape |= {"num_hidden_layers": 1, "num_attention_heads": 2, "quantization_config": stated}
    (tmp_path / "config.json").write_text(json.dumps(shape))
    four, eight = (
        tiny.load_sut(tmp_path, RULES, random_weights=True, threads=1, dtype=dtype)
        for dtype in ("auto", "int8")
    )
    assert four.dtype == "int4"
    assert four.describe()["weight_bytes"] < 0.7 * eight.describe()["weight_bytes"]
    assert len(tiny.answers(four, [[5, 6]])[0]) == RULES.max_new_tokens


def test_the_kv_cache_follows_dtype_unless_told(tiny_llama):
    for kv_dtype, expected in (("auto", "int8"), ("bf16", "bfloat16")):
        assert (
            tiny.load_sut(tiny_llama, RULES, dtype="int8", kv_dtype=kv_dtype).describe()["kv_dtype"]
            == expected
        )


def test_memory_is_budgeted_and_too_little_is_refused(tiny_llama, monkeypatch):
    monkeypatch.setattr(host, "available_memory", lambda: 2_000_000)
    assert 1_500_000 < tiny.load_sut(tiny_llama, RULES).describe()["kv_pool_bytes"] <= 1_600_000
    with pytest.raises(InputError, match="longest sample"):
        tiny.load_sut(tiny_llama, RULES, kv_memory=1e-4)
    monkeypatch.setattr(host, "available_memory", lambda: 100_000)
    with pytest.raises(InputError, match="the weights need"):
        tiny.load_sut(tiny_llama, RULES)


def test_a_decode_step_of_the_8b_shape_has_work_for_64_threads():
    settings = ModelFiles(str(Path(__file__).parents[2] / "scripts/shapes/llama-3.1-8b.json")).settings
    config = read_config(settings | {"num_hidden_layers": 1, "tie_word_embeddings": True})
    model = Model(config, RandomWeights(), CpuKernels("int8", 64))
    step = ModelRunner(model, groups=[LayerGroup(32)], longest=1024, step_tokens=1).forward_pass
    step([Chunk([5], 870, [list(range(32))], True, False)])
    for name in ("linear", "gated linear", "residual linear", "attention", "lm_head"):
        assert step.costs()[name][1] >= 64, name


@pytest.mark.parametrize(
    ("device", "message"),
    [
        ("cuda:-1", "auto, cpu, cuda, cuda:N, hpu or module:Class"),
        ("no_such_module:A", "cannot be imported"),
        ("json:JSONDecoder", "no subclass"),
    ],
)
def test_a_wrong_device_is_named(device, message):
    with pytest.raises(InputError, match=message):
        find_sut(device)


def test_a_flag_that_the_hardware_would_ignore_is_refused():
    with pytest.raises(InputError, match="--tensor-parallel does not apply to --device cpu"):
        choose_sut(RunOptions(device="cpu", tensor_parallel=2))


@pytest.mark.parametrize(("engine", "kernel"), [("native", "attention"), ("transformers", "aten::linear")])
def test_a_trace_has_steps_and_kernels(tiny_llama, tmp_path, engine, kernel):
    sut = tiny.load_sut(tiny_llama, StopRules(3), engine=engine, profile=True)
    sut.setup = replace(sut.setup, out=tmp_path)
    sut.close()
    names = [event.get("name") for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]]
    assert names.count("step") == 3 + (engine == "transformers")  # which first tries its cache's shapes
    assert kernel in names
