"""Whole models with experts, and their checkpoints, with transformers as the oracle."""

import json
from itertools import product

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import qsl
from qsl import InputError
from sut import StopRules
from sut.engine.hf.loader import load_model
from sut.model_files import ModelFiles
from tests import drafts, tiny

always_draft = drafts.always_draft
RULES = StopRules(12, 3, frozenset(tiny.EOS))
PROMPTS = tiny.prompts(4, longest=90)
FAMILIES = ["granite-moe", "mixtral-windowed", "qwen3-moe", "gpt-oss-odd", "deepseek-yarn"]


def native_answers(folder, prompts=PROMPTS, **options):
    return tiny.answers(tiny.load_sut(folder, RULES, engine="native", **options), prompts)


def rewrite(folder, change, **settings):
    weights = load_file(folder / "model.safetensors")
    change(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    return folder


@pytest.mark.parametrize("family", FAMILIES)
def test_experts_are_read_in_both_forms_that_transformers_saves(family, tmp_path):
    usual = tiny.save_model(tmp_path / "usual", family)
    stacked = tiny.save_model(tmp_path / "stacked", family, save_original_format=False)
    assert native_answers(stacked) == native_answers(usual)
    assert tiny.load_sut(usual, RULES, random_weights=True, dtype="int4").engine == "native"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "int7", "int4"])
@pytest.mark.parametrize("family", ["granite-moe", "gpt-oss-odd", "deepseek-yarn"])
def test_tokens_do_not_depend_on_batch_threads_drafts_or_a_full_cache(family, dtype, tmp_path, always_draft):
    folder, rules, prompts = tiny.save_model(tmp_path, family), StopRules(70), tiny.prompts(8, longest=150)
    alone = tiny.load_sut(folder, rules, 150, dtype=dtype, batch_size=1, threads=1)
    expected, room = tiny.answers(alone, prompts), 1.5 * alone.describe()["kv_peak_bytes"] / 2**30
    for options in ({"threads": 2, "draft": "ngram"}, {"threads": 3, "kv_memory": room}):
        sut = tiny.load_sut(folder, rules, 150, dtype=dtype, **options)
        assert tiny.answers(sut, prompts) == expected
    assert sut.describe()["preemptions"] > 0


@pytest.mark.parametrize("family", FAMILIES)
def test_lower_precisions_mostly_agree_with_float32(family, tmp_path):
    """A random model's logits are nearly level, and so are its routers'. Chance is 0.5%."""
    oracle = load_model(ModelFiles(str(tiny.save_model(tmp_path, family))), "float32")
    prompts = tiny.prompts(32, longest=90)  # over four, luck moves int4's share by a tenth
    for dtype, least in (("bfloat16", 0.8), ("int8", 0.6), ("int4", 0.15)):
        assert tiny.agreement(oracle, prompts, native_answers(tmp_path, prompts, dtype=dtype), RULES) >= least


def test_an_expert_that_gets_no_row_and_one_that_gets_all(tmp_path):
    def steer(weights):
        for name in (name for name in weights if name.endswith("router.bias")):
            weights[name][:2] = torch.tensor([-99, 99])

    folder = rewrite(tiny.save_model(tmp_path, "gpt-oss-odd"), steer)
    assert native_answers(folder) == tiny.oracle_answers(folder, PROMPTS, RULES)


def test_mxfp4_experts_keep_their_values_and_their_four_bits(tmp_path):
    config = transformers.GptOssConfig(**tiny.GPT_OSS | {"hidden_size": 96, "intermediate_size": 160})
    stored = {}

    def expanded(weights):
        for name in (name for name in weights if name.endswith(("gate_up_proj", "down_proj"))):
            experts, width, channels = weights[name].shape
            blocks = torch.randint(256, (experts, channels, width // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 125, blocks.shape[:3], dtype=torch.uint8)
            weights[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).contiguous()
            stored.update({f"{name}_blocks": blocks, f"{name}_scales": scales})

    def packed(weights):
        for name in stored:
            weights.pop(name.removesuffix("_blocks"), None)
        weights.update(stored)

    folder = rewrite(tiny.save_model(tmp_path, config), expanded)
    expected = tiny.oracle_answers(folder, PROMPTS, RULES)
    plain = tiny.load_sut(folder, RULES).describe()["weight_bytes"]
    rewrite(folder, packed, quantization_config={"quant_method": "mxfp4"})
    assert native_answers(folder) == expected
    facts = tiny.load_sut(folder, RULES).describe()
    assert (facts["checkpoint"], facts["weight_bytes"] < plain / 3) == ("MXFP4", True)
    assert tiny.load_sut(folder, RULES, random_weights=True, dtype="int8").engine == "native"


def in_fp8(folder, scale_name, block, **settings):
    """Quantises the layers' matrices, and returns transformers' answers for the values that remain."""
    stored = {}

    def expanded(weights):
        for name in (name for name in weights if "proj" in name and weights[name].ndim == 2):
            shape = weights[name].shape
            sizes = [size or whole for size, whole in zip(block, shape, strict=True)]
            scales = 0.002 + 0.002 * torch.rand(
                [-(-whole // size) for size, whole in zip(sizes, shape, strict=True)]
            )
            each = scales.kron(torch.ones(sizes))[: shape[0], : shape[1]]
            values = (weights[name] / each).to(torch.float8_e4m3fn)
            weights[name] = values.float() * each
            stored.update({name: values, f"{name}_{scale_name}": scales if all(block) else scales.squeeze()})

    expected = tiny.oracle_answers(rewrite(folder, expanded), PROMPTS, RULES)
    rewrite(folder, lambda weights: weights.update(stored), **settings)
    return expected


def test_deepseeks_fp8_with_partial_blocks_and_a_layer_for_drafting(tmp_path):
    stated = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [16, 32],
    }
    expected = in_fp8(
        tiny.save_model(tmp_path, "deepseek-yarn"), "scale_inv", (16, 32), quantization_config=stated
    )
    rewrite(tmp_path, lambda weights: weights.update({"model.layers.3.enorm.weight": torch.ones(72)}))
    assert native_answers(tmp_path) == expected
    with pytest.raises(InputError, match="more layers"):
        native_answers(rewrite(tmp_path, dict, num_hidden_layers=2))


def test_fp8_experts_in_one_tensor_as_transformers_5_holds_them(tmp_path):
    def stack(weights):
        for layer, end in product((0, 2), ("", "_scale_inv")):
            prefix = f"model.layers.{layer}.mlp.experts"
            gate, up, down = (
                torch.stack([weights.pop(f"{prefix}.{each}.{part}_proj.weight{end}") for each in range(9)])
                for part in ("gate", "up", "down")
            )
            weights[f"{prefix}.gate_up_proj{end}"] = torch.cat([gate, up], dim=1)
            weights[f"{prefix}.down_proj{end}"] = down

    stated = {"quant_method": "fp8", "weight_block_size": [11, 32]}
    expected = in_fp8(
        tiny.save_model(tmp_path, "qwen3-moe"), "scale_inv", (11, 32), quantization_config=stated
    )
    assert native_answers(rewrite(tmp_path, stack)) == expected


@pytest.mark.parametrize("family", ["gpt-oss-odd", "deepseek-yarn"])
def test_a_layers_experts_may_lie_in_several_shards(family, tmp_path):
    tiny.save_model(tmp_path, family, torch.bfloat16, max_shard_size="50KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 6
    assert native_answers(tmp_path, dtype="float32") == tiny.oracle_answers(tmp_path, PROMPTS, RULES)


@pytest.mark.parametrize(
    ("algorithm", "block"), [("FP8", (None, None)), ("fp8_per_channel_per_token", (1, None))]
)
@pytest.mark.parametrize("key", ["quant_method", "quant_library", None])
def test_modelopts_fp8(tmp_path, algorithm, block, key):
    stated = {"quantization_config": {key: "modelopt", "quant_algo": algorithm}} if key else {}
    expected = in_fp8(tiny.save_model(tmp_path, "llama3"), "scale", block, **stated)
    if not key:
        (tmp_path / "hf_quant_config.json").write_text(
            json.dumps({"quantization": {"quant_algo": algorithm}})
        )
    assert native_answers(tmp_path) == expected
    with pytest.raises(InputError, match="Only the native engine"):
        tiny.load_sut(tmp_path, RULES, engine="transformers")


def test_modelopts_other_formats_are_left_to_a_serving_engine(tmp_path):
    tiny.save_model(tmp_path, "llama3")
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    with pytest.raises(InputError, match="Use a serving engine"):
        tiny.load_sut(tmp_path, RULES)


@pytest.mark.parametrize(
    ("config", "least_values"),
    [
        (
            lambda: transformers.GptOssConfig(**tiny.ROOMY | tiny.EXPERTS | {"num_hidden_layers": 2}),
            (10_000 + 128) * 2 * 2 * 64,
        ),
        (
            lambda: transformers.DeepseekV3Config(
                **tiny.DEEPSEEK
                | {"num_hidden_layers": 1, "kv_lora_rank": 54, "max_position_embeddings": 40_000}
            ),
            10_000 * 64,
        ),
    ],
    ids=["windows", "latents"],
)
def test_a_long_sample_holds_little_more_kv_than_it_must(config, least_values, tmp_path):
    folder, least = tiny.save_model(tmp_path, config()), 2 * least_values
    sut = tiny.load_sut(folder, StopRules(10), 9990, dtype="bfloat16", kv_memory=1.1 * least / 2**30)
    tiny.answers(sut, [[20] * 9990])
    assert least <= sut.describe()["kv_peak_bytes"] <= 1.1 * least


def test_a_latent_cache_is_never_int8(tmp_path):
    tiny.save_model(tmp_path, "deepseek-yarn")
    assert tiny.load_sut(tmp_path, RULES, dtype="int8").describe()["kv_dtype"] == "bfloat16"
    with pytest.raises(InputError, match="--kv-dtype bfloat16"):
        tiny.load_sut(tmp_path, RULES, kv_dtype="int8")


@pytest.mark.slow
def test_float32_tokens_equal_transformers_on_the_real_granite():
    files = ModelFiles("ibm-granite/granite-3.1-1b-a400m-instruct")
    texts = [
        "The capital of France is",
        "def fibonacci(n):",
        "Water boils at a lower temperature on a mountain because",
    ]
    prompts, rules = qsl.tokenise(texts, files.tokenizer, chat_template=False), StopRules(8, eos=files.eos)
    found = tiny.answers(tiny.load_sut(files, rules, dtype="float32", engine="native", batch_size=3), prompts)
    assert found == tiny.oracle_answers(files.folder, prompts, rules)
    assert "Paris" in files.tokenizer.decode(found[0])
