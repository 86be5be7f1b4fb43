"""Smoothing leaves the model as it is, and lowers what rounding loses."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from sut import FidelityOptions, StopRules
from sut.engine import native, own_tokens, smoothing
from sut.engine.build import build_engine
from sut.engine.devices.cpu import Cpu
from sut.engine.kernels import cpu
from sut.engine.kernels.formats import Packing
from sut.engine.models.rope import Rope
from sut.engine.query_mean import query_mean
from sut.engine.resolving import Traffic, resolve_config
from sut.model_files import ModelFiles
from sut.progress import Watcher
from tests import tiny

RULES, PROMPT = StopRules(40), tiny.prompts(2, longest=50)[1]
ANSWER = tiny.prompts(2, longest=40)[1]


def engine_of(folder, dtype="int8", threads=1, **options):
    files, traffic = ModelFiles(str(folder)), Traffic(RULES, np.array([len(PROMPT)]))
    return build_engine(
        resolve_config(FidelityOptions(dtype=dtype, **options), files, Cpu(threads), traffic), files
    )


def logits_of(engine):
    logits = np.concatenate([step.logits for step in engine.predict(PROMPT, ANSWER, RULES)])
    return logits - logits.mean(1, keepdims=True)


def edited(source, folder, edit):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    edit(weights := load_file(source / "model.safetensors"))
    save_file(weights, folder / "model.safetensors")
    return folder


def with_outliers(weights):
    """The same model, with a few huge activations before each kind of matmul, and in the keys."""
    for layer in range(tiny.SHAPE["num_hidden_layers"]):
        own = {name.split(".")[-2]: values for name, values in weights.items() if f"layers.{layer}." in name}
        own["input_layernorm"][5] *= 100
        own["post_attention_layernorm"][5] *= 100
        for name in ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "down_proj"):
            own[name][:, 5] /= 100
        own["up_proj"][5] *= 100
        own["v_proj"][::12] *= 100
        own["o_proj"][:, ::12] /= 100
        own["k_proj"][::6] *= 100
        own["q_proj"][::6] /= 100


@pytest.mark.parametrize(
    "family", ["granite", "qwen3", "granite-moe", "gpt-oss-odd", "deepseek-lite", "qwen3.5-moe", "qwen3-next"]
)
def test_without_rounding_it_is_the_same_model(family, tmp_path, monkeypatch):
    oracle = transformers.AutoModelForCausalLM.from_pretrained(tiny.save_model(tmp_path, family))
    monkeypatch.setattr(native, "INTEGERS", ["float32"])
    engine, expected = engine_of(tmp_path, "float32"), tiny.oracle_logits(oracle, PROMPT, ANSWER)
    assert engine.describe()["smoothed"]
    np.testing.assert_allclose(logits_of(engine), expected - expected.mean(1, keepdim=True), atol=1e-3)


@pytest.mark.parametrize(("dtype", "most"), [("int8", 0.2), ("int7", 0.3), ("int4", 0.9)])
def test_outliers_cost_little(tiny_llama, tmp_path, monkeypatch, dtype, most):
    folder, true = edited(tiny_llama, tmp_path, with_outliers), logits_of(engine_of(tiny_llama, "float32"))
    error = (logits_of(engine_of(folder, dtype)) - true).std() / true.std()
    monkeypatch.setattr(native, "cached_scales", lambda *_: {})
    plain = (logits_of(engine_of(folder, dtype)) - true).std() / true.std()
    assert error < most < plain


def without(monkeypatch, *sites):
    """Later loads lack the measurements of these sites."""

    def fewer(*given):
        return {
            site: own for site, own in smoothing.cached_scales(*given).items() if not site.endswith(sites)
        }

    monkeypatch.setattr(native, "cached_scales", fewer)


def with_loud_final_column(weights):
    weights["model.norm.weight"][5] *= 300
    weights["lm_head.weight"][:, 5] /= 300


def test_lm_head_is_smoothed(tiny_llama, tmp_path, monkeypatch):
    folder = edited(tiny_llama, tmp_path, with_loud_final_column)
    true, smoothed = logits_of(engine_of(folder, "float32")), logits_of(engine_of(folder))
    without(monkeypatch, "lm_head")
    assert (smoothed - true).std() < 0.5 * (logits_of(engine_of(folder)) - true).std()


def test_the_stored_mean_of_the_embedding_changes_nothing(tiny_llama, monkeypatch):
    stored = logits_of(engine_of(tiny_llama))
    without(monkeypatch, "embedding mean")
    assert np.array_equal(logits_of(engine_of(tiny_llama)), stored)


@pytest.mark.parametrize("kind", [{}, {"rope_type": "yarn", "factor": 4}, {"partial_rotary_factor": 0.5}])
def test_the_mean_query_shortens_queries_at_every_position(kind):
    sizes = {"max_position_embeddings": 4096, "original_max_position_embeddings": 1024}
    rope = Rope(**{"rope_type": "default", "rope_theta": 1e6, **sizes, **kind})
    queries = torch.randn(200, 2, 3, 64, generator=torch.Generator().manual_seed(0)) * 0.3 + 1
    mean, squares = query_mean(queries.numpy(), rope)
    (cos, sin), (low, high) = rope.table(64, 4096)[::5, None].chunk(2, -1), queries[0, :, 0].chunk(2, -1)
    turned = torch.cat([low * cos - high * sin, high * cos + low * sin], -1).numpy()
    left = np.square(turned - mean).sum((1, 2))
    assert (left / np.square(turned).sum((1, 2))).max() < 0.8
    assert left.mean() == pytest.approx(squares.sum() / 2, rel=0.15)


def test_a_mean_query_lowers_the_error_of_an_int8_cache(tmp_path, monkeypatch):
    def constant_queries(weights):
        for name in filter(lambda name: "q_proj.bias" in name, weights):
            weights[name].view(-1, 2, 6)[..., 5] = 100  # the pair that turns most slowly

    folder = edited(tiny.save_model(tmp_path / "plain", "qwen2"), tmp_path / "model", constant_queries)
    monkeypatch.setattr(native, "INTEGERS", ["float32"])
    true, centred = (logits_of(engine_of(folder, "float32", kv_dtype=kv)) for kv in ("float32", "int8"))
    without(monkeypatch, "query means")
    plain = logits_of(engine_of(folder, "float32", kv_dtype="int8"))
    assert (centred - true).std() < 0.7 * (plain - true).std()


@pytest.mark.parametrize("family", ["llama", "granite-moe"])
def test_int7_leaves_the_last_mlp_in_int8(family, tmp_path, monkeypatch):
    formats, choose = [], cpu.choose_format
    monkeypatch.setattr(cpu, "choose_format", lambda *given: formats.append(choose(*given)) or formats[-1])
    monkeypatch.setattr(native, "cached_scales", lambda *_: {})
    engine_of(tiny.save_model(tmp_path, family), "int7")
    assert [each.name for each in formats if each.name != "int7"] == ["int8", "int8"]
    assert Packing("int8") in formats[-2:]  # lm_head may follow


def test_dead_columns_and_a_dead_layer_do_no_harm(tiny_llama, tmp_path):
    def kill(weights):
        weights["model.layers.0.input_layernorm.weight"][:9] = 0
        weights["model.layers.0.mlp.down_proj.weight"][:, :9] = 0
        weights["model.layers.0.mlp.up_proj.weight"][5:15] = 0
        weights["model.layers.1.post_attention_layernorm.weight"][:] = 0

    true = logits_of(engine_of(edited(tiny_llama, tmp_path, kill), "float32"))
    assert (logits_of(engine_of(tmp_path)) - true).std() < 0.15 * true.std()


def test_the_weights_owe_nothing_to_the_threads_or_the_cache(tiny_llama, tmp_path, monkeypatch):
    measured, measure = [], smoothing.measure_scales
    monkeypatch.setattr(smoothing, "measure_scales", lambda *given: measured.append(1) or measure(*given))
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache := tmp_path / "cache"))
    folder = edited(tiny_llama, tmp_path / "model", lambda _: None)
    first = logits_of(engine_of(folder))
    assert np.array_equal(logits_of(engine_of(folder, threads=2)), first)
    assert len(measured) == 1

    (entry,) = cache.rglob("smoothing/*")
    whole = entry.read_bytes()
    for damaged in (b"", whole[:-4], whole[:-64] + bytes(64), whole.replace(b"0 mlp", b"0 mlq")):
        entry.write_bytes(damaged)
        assert np.array_equal(logits_of(engine_of(folder, threads=3)), first)
        assert entry.read_bytes() == whole
    engine_of(edited(tiny_llama, folder, with_outliers))
    assert len(measured) == 6

    monkeypatch.setattr(smoothing, "__file__", shutil.copy(smoothing.__file__, tmp_path))
    engine_of(folder)
    (tmp_path / "model" / "decoder.py").touch()  # other code of the engine has changed
    engine_of(folder)
    assert len(measured) == 8

    monkeypatch.setenv("XDG_CACHE_HOME", str(entry))  # no folder can be made there
    assert np.array_equal(logits_of(engine_of(tiny_llama)), first)


def test_a_processor_with_another_int4_does_not_take_the_cached_scales(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(smoothing, "measure_scales", lambda *_: {})
    for has_trellis in (False, True, False):
        monkeypatch.setattr(cpu.extension().Machine, "has_trellis", lambda _, own=has_trellis: own)
        smoothing.cached_scales(None, None, [], "int4", 1, None)
    assert len(list(tmp_path.rglob("smoothing/*"))) == 2


def test_with_little_memory_the_same_tokens_are_sampled_in_fewer_states(tmp_path, monkeypatch):
    model = native._load_model(
        engine_of(folder := tiny.save_model(tmp_path, "qwen3.5-moe"), "float32").config,
        ModelFiles(str(folder)),
        Watcher(),
    )
    slots, runner = [], own_tokens.ModelRunner
    monkeypatch.setattr(
        own_tokens,
        "ModelRunner",
        lambda *given, **sizes: slots.append(sizes["groups"][1].pages) or runner(*given, **sizes),
    )
    tokens, each = own_tokens.own_tokens(model, 512, Watcher()), Cpu().free_bytes() / own_tokens._room(model)
    for free in (0, 3.5 * each):
        monkeypatch.setattr(Cpu, "free_bytes", lambda _, free=free: free)
        assert own_tokens.own_tokens(model, 512, Watcher()) == tokens
    assert slots == [8, 1, 3]


def test_pruned_and_random_weights_are_left_alone(tiny_llama, tmp_path):
    def prune(weights):
        for name in filter(lambda name: "_proj" in name, weights):
            weights[name] *= torch.arange(weights[name].shape[1]) % 2

    assert "smoothed" not in engine_of(edited(tiny_llama, tmp_path, prune)).describe()
    assert "smoothed" not in tiny.load_sut(tiny_llama, RULES, dtype="int8", random_weights=True).describe()
