"""`sut check` refuses what a run would, and a run does so before it downloads."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import sut
from sut.engine.devices.cpu import Cpu
from sut.engine.resolving import Traffic, check_memory, resolve_config
from sut.model_files import ModelFiles
from sut.system import host
from tests import tiny


@pytest.fixture
def options(tiny_llama, tiny_dataset, tmp_path):
    def options(config=None, **given):
        model = tiny_llama
        if config:
            model = shutil.copytree(tiny_llama, tmp_path / "model")
            settings = json.loads((tiny_llama / "config.json").read_text()) | config
            (model / "config.json").write_text(json.dumps(settings))
        usual = {"model": model, "dataset": tiny_dataset, "device": "cpu", "max_new_tokens": 8}
        return sut.RunOptions(**usual | {"out": tmp_path / "out"} | given)

    return options


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"dtype": "fp8"}, "On the CPU --dtype is one of"),
        ({"kv_dtype": "fp8"}, "On the CPU --kv-dtype is one of"),
        ({"engine": "transformers", "draft": "ngram"}, "--draft needs the native engine"),
        ({"dtype": "float16", "draft": "ngram"}, "--draft needs the native engine"),
        ({"engine": "transformers", "dtype": "int8"}, "Only the native engine runs int8"),
        ({"engine": "transformers", "dtype": "int7"}, "Only the native engine runs int7"),
        ({"engine": "native", "dtype": "float16"}, "no float16 kernels"),
        ({"dtype": "int8", "config": {"hidden_act": "gelu"}}, "lacks the activation gelu"),
        ({"config": {"num_key_value_heads": 4}}, "must divide"),
        ({"config": {"model_type": "vit"}}, "not a causal language model"),
        ({"config": {"quantization_config": {"transform_config": {"u": 1}}}}, "transform_config"),
        ({"config": {"quantization_config": {"quant_method": "gptq", "bits": 4}}}, "cannot be loaded"),
        ({"config": {"model_type": "gpt2", "n_embd": 50, "hidden_size": 50}}, "cannot be built"),
        (
            {"random_weights": True, "engine": "transformers", "config": {"vocab_size": 10**10}},
            "weights need",
        ),
        ({"kv_memory": 1e-4}, "The longest sample"),
        (
            {"random_weights": True, "config": {"num_hidden_layers": 4096, "intermediate_size": 10**7}},
            "weights need",
        ),
        ({"random_weights": True, "config": {"num_hidden_layers": 10**7}}, "at most 4,096 layers"),
        ({"device": "hpu", "dtype": "int8"}, "A Gaudi runs float32, bfloat16 and fp8"),
        ({"device": "endpoint"}, "add --endpoint"),
    ],
)
def test_check_refuses_what_loading_would(options, given, message):
    with pytest.raises(sut.InputError, match=message):
        sut.check(options(**given))


def test_check_refuses_a_draft_a_decoding_an_instruction_set_and_a_folder(
    options, tiny_llama, tiny_dataset, tmp_path, monkeypatch
):
    with pytest.raises(sut.InputError, match="on the CPU --draft-dtype is one of"):
        sut.check(options(draft=tiny_llama, draft_dtype="fp8"))
    (beams := tmp_path / "beams.yaml").write_text(
        "name: beams\ntoken_latencies: false\ngeneration: {max_new_tokens: 8, beams: 2}\n"
    )
    with pytest.raises(sut.InputError, match="listing 'beams'"):
        sut.check(options(benchmark=beams, device="tests.suts:Echo"))
    with pytest.raises(sut.InputError, match="write over its own dataset"):
        sut.check(
            options(dataset=shutil.copy(tiny_dataset, tmp_path / "trace.json"), out=tmp_path, overwrite=True)
        )
    monkeypatch.setenv("SUT_ISA", "sse9")
    with pytest.raises(sut.InputError, match="SUT_ISA is sse9"):
        sut.check(options())


def test_check_gives_each_replica_its_share_of_memory(options, monkeypatch):
    monkeypatch.setattr(host, "available_memory", lambda *_: 40 * 2**30)
    alone = options({"num_hidden_layers": 2000, "hidden_size": 6144}, random_weights=True, threads=1)
    assert sut.check(alone).device == "cpu"
    with pytest.raises(sut.InputError, match=r"weights need 22\.5 GiB, and 19\.8 GiB are free"):
        sut.check(replace(alone, replicas=2))


def test_check_says_when_the_slower_engine_would_run(options):
    sut.check(options({"hidden_act": "gelu"}), notices := tiny.Notices())
    assert any("slower transformers engine" in message for message in notices.messages)


def test_a_run_refuses_before_it_fetches_weights(smol, tiny_dataset, tmp_path, monkeypatch):
    """The cache holds the model's small files alone, and the hub is switched off."""
    snapshot = tmp_path / smol.folder.relative_to(smol.folder.parents[2])
    shutil.copytree(smol.folder, snapshot, ignore=shutil.ignore_patterns("*.safetensors"))
    (refs := snapshot.parents[1] / "refs").mkdir()
    (refs / "main").write_text(snapshot.name)
    (snapshot / "model.safetensors.index.json").write_text('{"weight_map": {"w": "model-1.safetensors"}}')
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    usual = {"model": smol.name, "dataset": tiny_dataset, "device": "cpu", "out": tmp_path / "out"}
    with pytest.raises(sut.InputError, match=r"lacks the weight files|could not be downloaded"):
        sut.run(sut.RunOptions(**usual))
    with pytest.raises(sut.InputError, match="The longest sample"):
        sut.run(sut.RunOptions(**usual, kv_memory=1e-4))
    with pytest.raises(sut.InputError, match="needs 4096 GPUs"):
        sut.run(sut.RunOptions(**usual | {"device": "tests.suts:NeedsACard"}, replicas=4096))


def test_the_hub_tells_the_weights_format_with_no_download(smol, monkeypatch):
    files = ModelFiles(smol.name)
    monkeypatch.setattr(files, "_is_here", lambda name: False)
    monkeypatch.setattr(files, "_download", None)
    files.check_weights()
    assert files.has_safetensors


def test_check_refuses_a_default_folder_that_cannot_be_made(options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "results").write_text("a file")
    with pytest.raises(sut.InputError, match="Cannot write results"):
        sut.check(options(out=None))


@pytest.mark.parametrize(
    ("kind", "given", "advice"),
    [
        (sut.RunOptions, {}, "Lower --max-new-tokens, or raise that"),
        (sut.RunOptions, {"input_tokens": 9, "output_tokens": 9}, "Lower --input-tokens or --output-tokens,"),
        (sut.GenerateOptions, {}, "Lower --max-input-tokens or --max-new-tokens,"),
        (sut.ServeOptions, {}, "Lower --max-model-len,"),
    ],
)
def test_a_small_kv_cache_is_met_with_the_commands_own_flags(tiny_llama, kind, given, advice):
    files, traffic = ModelFiles(str(tiny_llama)), Traffic(sut.StopRules(9), np.array([9]))
    with pytest.raises(sut.InputError, match=f"--kv-memory allows.*{advice}"):
        check_memory(resolve_config(kind(kv_memory=1e-6, **given), files, Cpu(), traffic), files)
