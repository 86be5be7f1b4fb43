"""Gemma, Phi and SmolLM3 as whole models, with transformers as the oracle."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from qsl import InputError
from sut import FidelityOptions, StopRules
from sut.engine import memory, native
from sut.engine.build import build_engine
from sut.engine.devices.cpu import Cpu
from sut.engine.devices.cuda import Cuda
from sut.engine.models import read_config
from sut.engine.models.config import Unsupported
from sut.engine.models.decoder import cache_spec
from sut.engine.resolving import Traffic, resolve_config
from sut.model_files import ModelFiles
from sut.request import Decoding
from tests import drafts, gpus, tiny
from tests.engine.engines import built, served
from tests.engine.test_experts import in_fp8, native_answers
from tests.engine.test_smoothing import ANSWER, PROMPT, engine_of, logits_of

always_draft, gpu = drafts.always_draft, gpus.gpu
RULES, PROMPTS = StopRules(12, 3, frozenset(tiny.EOS)), tiny.prompts(4, longest=90)
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
UNTIED = {"tie_word_embeddings": False}  # or a random Gemma would only repeat its last token
WRAPPED = {
    "gemma3": lambda: transformers.Gemma3Config(
        text_config=tiny.CONFIGS["gemma3"](), vision_config=VISION, **UNTIED
    ),
    "gemma4": lambda: transformers.Gemma4Config(
        text_config=tiny.CONFIGS["gemma4-shared"](), vision_config=VISION, **UNTIED
    ),
    "gemma4-unified": lambda: transformers.Gemma4UnifiedConfig(
        text_config=tiny.GEMMA4_KEYS | {"global_head_dim": 512, "attention_bias": True}, **UNTIED
    ),
}


@pytest.mark.parametrize("family", WRAPPED)
def test_a_checkpoint_that_also_reads_images_gives_its_text_model(family, tmp_path):
    sut = tiny.load_sut(tiny.save_model(tmp_path, WRAPPED[family]()), RULES, engine="native")
    assert tiny.answers(sut, PROMPTS) == tiny.oracle_answers(tmp_path, PROMPTS, RULES)
    assert tiny.load_sut(tmp_path, RULES, random_weights=True, dtype="int4").engine == "native"


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        ("gemma3", "int7"),
        ("gemma4-shared", "float32"),
        ("gemma4-shared", "int8"),
        ("gemma4-experts", "int4"),
        ("phi4-long", "int8"),
        ("smollm3", "bfloat16"),
    ],
)
def test_tokens_do_not_depend_on_how_they_are_computed(family, dtype, tmp_path, always_draft, monkeypatch):
    folder, prompts = tiny.save_model(tmp_path, family), tiny.prompts(6, longest=150)
    prompts += [prompts[1][:70], prompts[1][:100], [20, 21] * 30]
    rules = StopRules(60, decoding=Decoding(temperature=0.2))
    alone = built(folder, rules, dtype=dtype, batch_size=1, threads=1)
    expected, room = served(alone, prompts), 1.5 * alone.describe()["kv_peak_bytes"] / 2**30
    for options in ({"draft": "ngram"}, {"prefix_cache": True, "batch_size": 2}, {"kv_memory": room}):
        engine = built(folder, rules, 150, dtype=dtype, threads=2, **options)
        assert served(engine, prompts) == expected
    assert engine.describe()["preemptions"] > 0
    monkeypatch.setattr(Cpu, "step_limits", lambda *_: (5, 13))
    assert served(built(folder, rules, dtype=dtype), prompts) == expected


@pytest.mark.parametrize("family", tiny.SMALL_FAMILIES)
def test_smoothing_leaves_the_logits_and_int8_stays_near_them(family, tmp_path, monkeypatch):
    oracle = transformers.AutoModelForCausalLM.from_pretrained(tiny.save_model(tmp_path, family))
    # Token by token, since LongRoPE changes on the way.
    steps = [tiny.oracle_logits(oracle, PROMPT + ANSWER[:at], [0]) for at in range(len(ANSWER))]
    expected = (torch.cat(steps) - torch.cat(steps).mean(1, keepdim=True)).numpy()
    assert (logits_of(engine_of(tmp_path)) - expected).std() < 0.25 * expected.std()
    monkeypatch.setattr(native, "INTEGERS", ["float32"])
    engine = engine_of(tmp_path, "float32")
    assert engine.describe()["smoothed"]
    np.testing.assert_allclose(logits_of(engine), expected, atol=1e-3)


@pytest.mark.parametrize("options", [{}, {"draft": "ngram"}, {"prefix_cache": True, "batch_size": 1}])
def test_long_rope_changes_at_the_token_where_transformers_does(options, tmp_path, always_draft):
    folder, rules = tiny.save_model(tmp_path, "phi4-long"), StopRules(14)
    prompts = [([20, 21, 22] * 30)[:length] for length in (64, 65, 70, 76, 77, 78, 66)]
    expected = tiny.oracle_answers(folder, prompts, rules, eos_token_id=None)
    assert served(built(folder, rules, **options), prompts) == expected


@pytest.mark.parametrize("engine", ["native", "transformers"])
def test_teacher_forcing_follows_long_ropes_change(engine, tmp_path):
    oracle = transformers.AutoModelForCausalLM.from_pretrained(tiny.save_model(tmp_path, "phi4-long"))
    config = resolve_config(
        FidelityOptions(engine=engine),
        files := ModelFiles(str(tmp_path)),
        Cpu(1),
        Traffic(RULES, np.array([90])),
    )
    predict, tokens = build_engine(config, files).predict, PROMPTS[1]
    for first, end in ((74, 82), (77, 79), (74, 78), (78, 80)):  # the short RoPE serves 77 tokens
        expected = torch.cat([tiny.oracle_logits(oracle, tokens[:at], [0]) for at in range(first, end)])
        found = np.concatenate([step.logits for step in predict(tokens[:first], tokens[first:end], RULES)])
        np.testing.assert_allclose(found, expected, atol=1e-3)


def test_a_draft_reads_the_states_of_layers_that_share_kv(tmp_path, always_draft):
    _, draft = drafts.save_pair(tmp_path, tiny.SHAPE | {"num_hidden_layers": 6}, target_layers=(4, 0))
    folder, rules = tiny.save_model(tmp_path / "gemma", "gemma4-shared"), StopRules(20)
    expected = served(built(folder, rules), PROMPTS)
    assert served(built(folder, rules, draft=str(draft)), PROMPTS) == expected


@pytest.mark.parametrize("family", ["gemma4-shared", "phi4-long"])
def test_ropes_tables_are_in_the_memory_plan(family, tmp_path):
    config = built(tiny.save_model(tmp_path, family), RULES, 480).config
    groups = cache_spec(config.model, memory.kv_pages(config, 2**30), config.longest).groups
    tables = [table for group in groups for table in (group.rotary, group.long_rotary) if table is not None]
    size = sum(table.nbytes for table in tables)
    assert size == config.model.rotary_bytes(config.longest)
    config = replace(config, batch_size=1, step_tokens=1)
    kv = sum(group.pages * group.page_bytes for group in memory._least_groups(config)) / Cpu.kv_share
    memory.kv_pages(config, int(kv + 1.5 * size))
    with pytest.raises(InputError, match="there is room for"):
        memory.kv_pages(config, int(kv + 0.5 * size))


def test_layers_that_share_kv_take_no_room_for_it(tmp_path):
    sut = tiny.load_sut(tiny.save_model(tmp_path, "gemma4-shared"), StopRules(1), 31)
    tiny.answers(sut, [[20] * 31])
    padded_heads = 2 * (32 + 64 + 32)
    assert sut.describe()["kv_peak_bytes"] == 32 * 2 * padded_heads * 4


@pytest.mark.parametrize("family", tiny.SMALL_FAMILIES)
def test_a_gpu_leaves_them_to_transformers(family, gpu):
    assert "only on a CPU" in Cuda(gpu).model_obstacle(read_config(tiny.CONFIGS[family]().to_dict()))


def test_a_gpu_leaves_long_rope_to_transformers_in_any_family(gpu):
    stated = {"model_type": "llama", "head_dim": 6, "rope_scaling": tiny.LONG_ROPE}
    assert "LongRoPE only on a CPU" in Cuda(gpu).model_obstacle(read_config(stated))


def test_both_ways_of_stating_gemma4s_heads_agree():
    saved = tiny.CONFIGS["gemma4-experts"]().to_dict()
    published = {key: value for key, value in saved.items() if key != "per_layer_config"} | tiny.GEMMA4_KEYS
    assert read_config(published) == read_config(saved)
    assert read_config(saved).of_layer(2) == replace(read_config(saved).of_layer(2), head_dim=44, kv_heads=1)


@pytest.mark.parametrize(
    ("family", "stated", "error"),
    [
        ("gemma3_text", {"attn_logit_softcapping": 50}, Unsupported),
        ("gemma3_text", {"use_bidirectional_attention": True}, Unsupported),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 5}}, Unsupported),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, Unsupported),
        ("gemma4_text", {"per_layer_config": {"05": {"sliding_window": 7}}}, Unsupported),
        ("gemma4_text", {"vocab_size_per_layer_input": 100}, Unsupported),
        ("gemma4_text", {"num_kv_shared_layers": 27}, InputError),
        ("gemma4_text", {"enable_moe_block": True}, InputError),
        ("gemma3_text", {"rope_scaling": tiny.LONG_ROPE}, Unsupported),
        ("gemma4_text", {"is_causal": False}, Unsupported),
        ("qwen3_next", {"is_causal": False}, Unsupported),
        ("phi3", {"per_layer_config": {"1": {"sliding_window": 7}}}, Unsupported),
        ("phi3", {"partial_rotary_factor": 0.1}, InputError),
        ("smollm3", {"no_rope_layers": [1, 0]}, InputError),
    ],
)
def test_what_cannot_be_followed_is_named(family, stated, error):
    with pytest.raises(error, match=next(iter(stated))):
        read_config({"model_type": family} | stated)


@pytest.mark.parametrize("family", ["phi4-long", "gemma4-shared"])
def test_checkpoints_in_fp8(family, tmp_path):
    stated = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "fp8_per_channel_per_token"}}
    expected = in_fp8(tiny.save_model(tmp_path, family), "scale", (1, None), **stated)
    assert native_answers(tmp_path) == expected
