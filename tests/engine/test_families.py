"""Our reading of config.json, with transformers' as the oracle."""

import json

import pytest
import torch
import transformers

from qsl import InputError
from sut.engine.models import FAMILIES, read_config
from sut.engine.models.config import Unsupported
from sut.model_files import ModelFiles
from tests import tiny

ORIGINAL = {"original_max_position_embeddings": 256}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0}
UNLIKE_LLAMA = ("gemma", "phi", "qwen3_5", "qwen3_next")


def written(folder, **settings):
    (folder / "config.json").write_text(json.dumps(settings))
    return ModelFiles(str(folder))


@pytest.mark.parametrize(
    "stated",
    [
        {},
        {"num_attention_heads": 64},
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "head_dim": 32},
        {"use_sliding_window": True},
        {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 30},
        {"sliding_window": None},
    ],
)
@pytest.mark.parametrize("family", [name for name in FAMILIES if not name.startswith(UNLIKE_LLAMA)])
def test_omitted_keys_have_the_defaults_of_transformers(tmp_path, family, stated):
    files = written(tmp_path, model_type=family, **stated)
    ours, theirs = read_config(files.settings), files.config
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(theirs)
    layer, weights = model.model.layers[0], dict(model.named_parameters())
    attention = layer.self_attn
    matrices = [weight for name, weight in weights.items() if weight.ndim > 1 and "bias" not in name]
    assert ours.parameters == sum(weight.numel() for weight in matrices)
    assert (ours.heads, ours.epsilon) == (theirs.num_attention_heads, theirs.rms_norm_eps)
    if not ours.latent:
        assert (ours.head_dim, ours.kv_heads) == (attention.head_dim, theirs.num_key_value_heads)
    assert (ours.attention_scale or ours.head_dim**-0.5) == pytest.approx(attention.scaling)
    assert ours.qkv_bias == ((attention.q_proj or attention.q_a_proj).bias is not None)
    assert ours.out_bias == (attention.o_proj.bias is not None)
    if ours.experts:
        assert ours.experts.routing.top_k == theirs.num_experts_per_tok
    else:
        assert ours.mlp_bias == (layer.mlp.up_proj.bias is not None)
    rotary = model.model.rotary_emb.config.rope_parameters
    assert (ours.rope.rope_type, ours.rope.rope_theta) == (rotary["rope_type"], rotary["rope_theta"])
    assert ours.head_norms == hasattr(attention, "q_norm")
    everywhere = theirs.sliding_window if family in ("mistral", "mixtral") else None
    windows = [getattr(layer.self_attn, "sliding_window", everywhere) for layer in model.model.layers]
    assert list(ours.windows) == windows
    assert (ours.rope.max_position_embeddings, ours.vocab) == (files.context, files.vocab_size)
    assert files.eos == {theirs.eos_token_id} - {None}


@pytest.mark.parametrize("family", [name for name in FAMILIES if name.startswith((*UNLIKE_LLAMA, "smol"))])
def test_a_file_without_keys_means_what_transformers_would_save_for_it(family):
    saved = json.loads(transformers.AutoConfig.for_model(family).to_json_string(use_diff=False))
    assert read_config({"model_type": family}) == read_config(saved)


@pytest.mark.parametrize("family", tiny.SMALL_FAMILIES | tiny.RECURRENT_CONFIGS)
def test_parameters_are_counted_as_transformers_has_them(family):
    config = tiny.CONFIGS[family]()
    named = transformers.AutoModelForCausalLM.from_config(config).named_parameters()
    weights = [weight for name, weight in named if "conv1d" not in name]
    assert read_config(config.to_dict()).parameters == sum(each.numel() for each in weights if each.ndim > 1)


@pytest.mark.parametrize("head_dim", [24, 64, 128])
@pytest.mark.parametrize(
    "stated",
    [
        {},
        {"rope_theta": 500_000},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
        {"rope_scaling": {"type": "linear", "factor": 3.0}},
        {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
        {"rope_scaling": LLAMA3 | ORIGINAL, "rope_theta": 5e5},
        {"rope_scaling": LLAMA3 | {"factor": 32.0, "original_max_position_embeddings": 1000}},
        {"rope_parameters": LLAMA3 | ORIGINAL | {"factor": 6.0, "rope_theta": 2e5}},
        {"rope_scaling": YARN},
        {"rope_scaling": YARN | ORIGINAL, "rope_theta": 1e6},
        {"rope_scaling": YARN | ORIGINAL, "original_max_position_embeddings": 512},
        {"rope_scaling": YARN | ORIGINAL | {"factor": None}},
        {"rope_scaling": YARN | ORIGINAL | {"truncate": False, "beta_fast": 16.0, "beta_slow": 2.0}},
        {"rope_scaling": YARN | ORIGINAL | {"mscale": 1.0, "mscale_all_dim": 0.7}},
        {"rope_scaling": YARN | ORIGINAL | {"attention_factor": 1.25}},
    ],
)
def test_the_rope_table_equals_transformers_bit_for_bit(tmp_path, stated, head_dim):
    files = written(tmp_path, model_type="llama", head_dim=head_dim, **stated)
    rotary = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(files.config)
    cos, sin = (part[0, :, : head_dim // 2] for part in rotary(torch.zeros(1), torch.arange(900)[None]))
    assert torch.equal(read_config(files.settings).rope.table(head_dim, 900), torch.cat([cos, sin], dim=1))


@pytest.mark.parametrize(
    ("stated", "reason"),
    [
        ({"model_type": "gpt2"}, "this is gpt2"),
        ({"hidden_act": "gelu"}, "activation gelu"),
        ({"rope_scaling": {"type": "mrope"}}, "mrope"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1e4}}}, "full_attention"),
        ({"head_dim": 512}, "at most 256"),
        ({"quantization_config": {"quant_method": "awq"}}, "this is awq"),
        ({"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}, "this is NVFP4"),
        ({"quantization_config": {"quant_method": "mxfp4"}}, "only in gpt-oss"),
        ({"model_type": "deepseek_v3", "kv_lora_rank": 1024}, "at most 576"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 32}, "the kind linear_attention"),
        ({"model_type": "llama", "layer_types": ["chunked_attention"] * 32}, "the kind chunked_attention"),
        ({"model_type": "mistral", "layer_types": ["full_attention"] * 32}, "Ministral"),
    ],
)
def test_what_the_native_engine_lacks_is_left_to_transformers(stated, reason):
    with pytest.raises(Unsupported, match=reason):
        read_config({"model_type": "llama"} | stated)


@pytest.mark.parametrize(
    ("stated", "named"),
    [
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"rope_scaling": {"type": "linear"}}, "needs factor"),
        ({"rope_theta": None}, "rope_theta"),
        ({"quantization_config": "fp8"}, "quantization_config"),
        ({"model_type": "qwen2", "layer_types": ["full_attention"]}, "layer_types"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "num_experts_per_tok"),
        ({"model_type": "deepseek_v3", "n_group": 7}, "n_group"),
        (
            {"model_type": "gpt_oss", "hidden_size": 72, "quantization_config": {"quant_method": "mxfp4"}},
            "of 32",
        ),
    ],
)
def test_a_faulty_key_is_named(stated, named):
    with pytest.raises(InputError, match=named):
        read_config({"model_type": "llama"} | stated)


@pytest.mark.parametrize(
    "odd",
    [
        {"sliding_window": -1},
        {"sliding_window": 0},
        {"rope_scaling": False},
        {"rope_scaling": {"rope_type": "default", "factor": 0, "low_freq_factor": None, "truncate": None}},
    ],
)
@pytest.mark.parametrize("family", FAMILIES)
def test_odd_ways_of_saying_none_mean_none(family, odd):
    config = read_config({"model_type": family, "sliding_window": None} | odd)
    assert not any(config.windows)
    assert config.rope.rope_type == (
        "yarn" if family == "gpt_oss" and not odd.get("rope_scaling") else "default"
    )


@pytest.mark.parametrize("family", tiny.CONFIGS | tiny.OFFICIAL_CONFIGS)
def test_sizes_are_read_without_transformers_as_it_reads_them(tmp_path, family):
    config = (tiny.CONFIGS | tiny.OFFICIAL_CONFIGS)[family]()
    config.save_pretrained(tmp_path)
    files = ModelFiles(str(tmp_path))
    found = files.vocab_size, files.context, files.eos
    stretched = {
        "llama-linear-biased": 2 * 512,
        "llama-dynamic": 2 * 512,
        "gpt-oss": 32 * 4096,
        "gpt-oss-odd": 32 * 4096,
    }
    context = stretched.get(family, config.max_position_embeddings)
    assert found == (config.vocab_size, context, {config.eos_token_id})
    assert "config" not in vars(files)
