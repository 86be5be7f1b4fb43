"""Whole models on both engines, with transformers as the oracle."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from qsl import InputError
from sut import StopRules
from sut.engine.hf.loader import load_model
from sut.engine.kernels.cpu import supported_isas
from sut.request import Decoding
from sut.workloads.demo import demo_rows
from tests import tiny

RULES = StopRules(24, 3, frozenset(tiny.EOS))
PROMPTS = tiny.prompts(8)
ENGINES = ["native", "transformers"]


@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_float32_tokens_equal_transformers(family, tmp_path, monkeypatch):
    tiny.save_model(tmp_path, family, max_shard_size="100KB")
    expected = tiny.oracle_answers(tmp_path, PROMPTS, RULES)
    assert (
        tiny.answers(tiny.load_sut(tmp_path, RULES, engine="transformers", batch_size=3), PROMPTS) == expected
    )
    for isa in supported_isas() if family != "gpt2" else ():
        monkeypatch.setenv("SUT_ISA", isa)
        assert tiny.answers(tiny.load_sut(tmp_path, RULES, engine="native"), PROMPTS) == expected


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "int7", "int4"])
def test_tokens_do_not_depend_on_batch_threads_or_a_full_cache(tiny_llama, dtype):
    rules, prompts = StopRules(90), tiny.prompts(20, longest=150)
    expected = tiny.answers(
        tiny.load_sut(tiny_llama, rules, 150, dtype=dtype, batch_size=1, threads=1), prompts
    )
    for options in ({"threads": 2}, {"threads": 5, "batch_size": 3}, {"threads": 3, "kv_memory": 0.0004}):
        sut = tiny.load_sut(tiny_llama, rules, 150, dtype=dtype, **options)
        assert tiny.answers(sut, prompts) == expected
    assert sut.describe()["preemptions"] > 0


@pytest.mark.parametrize("engine", ENGINES)
def test_outputs_end_at_any_eos_but_not_before_the_minimum(tiny_llama, engine):
    eos = frozenset(range(0, tiny.VOCAB, 3))
    outputs = tiny.answers(tiny.load_sut(tiny_llama, StopRules(12, 4, eos), engine=engine), tiny.prompts(24))
    for output in outputs:
        assert 5 <= len(output) <= 12
        assert not eos & set(output[:-1])
        assert output[-1] in eos or len(output) == 12
    assert min(map(len, outputs)) == 5
    assert len({output[-1] for output in outputs} & eos) > 3


@pytest.mark.parametrize("engine", ENGINES)
def test_a_stop_sequence_ends_the_output_and_is_kept(tiny_llama, engine):
    free = tiny.answers(tiny.load_sut(tiny_llama, StopRules(12), engine=engine), PROMPTS[:2])
    rules = StopRules(12, stop_sequences=(tuple(free[0][4:7]),))
    assert tiny.answers(tiny.load_sut(tiny_llama, rules, engine=engine), PROMPTS[:2]) == [
        free[0][:7],
        free[1],
    ]


def test_a_checkpoints_sampling_defaults_do_not_apply(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    defaults = {"eos_token_id": tiny.EOS, "do_sample": True, "temperature": 5.0, "repetition_penalty": 9.0}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    found = tiny.answers(tiny.load_sut(folder, RULES, engine="transformers"), PROMPTS)
    assert found == tiny.oracle_answers(tiny_llama, PROMPTS, RULES)


def reconfigured(source, tmp_path, **changes):
    folder = shutil.copytree(source, tmp_path / "model", dirs_exist_ok=True)
    (folder / "config.json").write_text(
        json.dumps(json.loads((source / "config.json").read_text()) | changes)
    )
    return folder


def test_a_stored_lm_head_is_used_though_the_config_says_tied(tiny_llama, tmp_path):
    sut = tiny.load_sut(reconfigured(tiny_llama, tmp_path, tie_word_embeddings=True), RULES)
    assert tiny.answers(sut, PROMPTS) == tiny.oracle_answers(tiny_llama, PROMPTS, RULES)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"num_hidden_layers": 2}, "more layers"), ({"num_key_value_heads": 4}, "must divide")],
)
def test_a_config_that_does_not_fit_is_refused(tiny_llama, tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        tiny.load_sut(reconfigured(tiny_llama, tmp_path, **change), RULES)


def damaged(source, tmp_path, change):
    folder = shutil.copytree(source, tmp_path / "model")
    weights = load_file(source / "model.safetensors")
    change(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("engine", ENGINES)
def test_damaged_checkpoints_are_refused_by_name(tiny_llama, tmp_path, engine):
    name = "model.layers.1.mlp.up_proj.weight"
    missing = damaged(tiny_llama, tmp_path / "a", lambda weights: weights.pop(name))
    misshapen = damaged(tiny_llama, tmp_path / "b", lambda weights: weights.update({name: torch.ones(3, 3)}))
    for folder in (missing, misshapen):
        with pytest.raises(InputError, match=name):
            tiny.load_sut(folder, RULES, engine=engine)
    file = missing / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"model\.safetensors is truncated"):
        tiny.load_sut(missing, RULES, engine=engine)


@pytest.mark.parametrize("options", [{"engine": "transformers"}, {"dtype": "bfloat16"}, {"dtype": "int8"}])
def test_nan_weights_give_no_tokens(tiny_llama, tmp_path, options):
    folder = damaged(
        tiny_llama,
        tmp_path,
        lambda weights: weights["model.layers.1.mlp.gate_proj.weight"][3, 4:5].fill_(torch.nan),
    )
    with pytest.raises((FloatingPointError, InputError), match="not numbers"):
        tiny.answers(tiny.load_sut(folder, RULES, **options), PROMPTS)


def test_float32_tokens_equal_transformers_on_the_real_model(smol):
    import qsl

    texts = [
        "What is the capital of France?",
        "Say hello.",
        min((prompt for prompt, _ in demo_rows()), key=len),
    ]
    prompts, rules = qsl.tokenise(texts, smol.tokenizer, chat_template=True), StopRules(40, eos=smol.eos)
    found = tiny.answers(tiny.load_sut(smol, rules, dtype="float32", engine="native"), prompts)
    assert found == tiny.oracle_answers(smol.folder, prompts, rules)
    assert "Paris" in smol.tokenizer.decode(found[0])


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "least"), [("float32", 1.0), ("bfloat16", 0.98), ("int8", 0.97)])
def test_agreement_with_float32_on_dolly(smol, dolly_prompts, dtype, least):
    sut = tiny.load_sut(smol, StopRules(128, eos=smol.eos), 1100, dtype=dtype, engine="native")
    outputs = tiny.answers(sut, dolly_prompts)
    assert tiny.agreement(load_model(smol, "float32"), dolly_prompts, outputs, sut.setup.rules) >= least


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1\n"])
def test_a_bin_checkpoint_without_weights_is_named(tiny_llama, tmp_path, content):
    folder = shutil.copytree(tiny_llama, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    (folder / "pytorch_model.bin").write_bytes(content)
    with pytest.raises(InputError, match="truncated, a Git LFS pointer"):
        tiny.load_sut(folder, RULES)


def test_transformers_never_drops_a_checkpoints_scales(tiny_llama, tmp_path):
    scale = {"model.layers.1.mlp.up_proj.weight_scale": torch.ones(1)}
    folder = damaged(tiny_llama, tmp_path, lambda weights: weights.update(scale))
    with pytest.raises(InputError, match="would drop its scales"):
        tiny.load_sut(folder, RULES, engine="transformers")


MLP = "model.layers.1.mlp."
OVERFLOWS = {
    "a norm's squares": {MLP + "down_proj.weight": 1e20},
    "the gated product": {MLP + "gate_proj.weight": 1e20, MLP + "up_proj.weight": 1e20},
    "the MLP's input": {"model.layers.1.post_attention_layernorm.weight": 1e30},
    "attention's scores": {f"model.layers.1.self_attn.{name}_proj.weight": 1e21 for name in "qk"},
    "the logits": {"model.norm.weight": 1e10, "lm_head.weight": 1e30},
}


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("factors", OVERFLOWS.values(), ids=OVERFLOWS)
def test_an_overflow_gives_no_tokens(tiny_llama, tmp_path, factors):
    folder = damaged(tiny_llama, tmp_path, lambda weights: [weights[k].mul_(f) for k, f in factors.items()])
    choices = [{"dtype": dtype} for dtype in ("float32", "bfloat16", "int8", "int4")]
    for options in [*choices, {"engine": "transformers"}]:
        for decoding in (Decoding(), Decoding(temperature=1)):
            sut = tiny.load_sut(folder, StopRules(3, decoding=decoding), **options)
            with pytest.raises(FloatingPointError, match="sample 0"):
                tiny.answers(sut, [[20, 21, 22]])


@pytest.mark.parametrize("engine", ENGINES)
def test_attention_whose_scores_all_overflow_downwards_gives_no_tokens(tiny_llama, tmp_path, engine):
    def oppose(weights):
        for name, value in (("q", 1e20), ("k", -1e20)):
            weights[f"model.layers.0.self_attn.{name}_proj.weight"].fill_(value)

    sut = tiny.load_sut(damaged(tiny_llama, tmp_path, oppose), StopRules(1), engine=engine)
    with pytest.raises(FloatingPointError, match="sample 0"):
        tiny.answers(sut, [[20]])


def test_a_nan_in_the_logit_of_a_banned_eos_gives_no_tokens(tiny_llama, tmp_path):
    folder = damaged(tiny_llama, tmp_path, lambda weights: weights["lm_head.weight"][2].fill_(torch.nan))
    with pytest.raises(FloatingPointError, match="sample 0"):
        tiny.answers(tiny.load_sut(folder, StopRules(3, 3, frozenset([2])), engine="transformers"), [[20]])


@pytest.mark.parametrize(
    "renamed",
    [
        lambda name: name.replace("model.embed_tokens", "lm_head"),
        lambda name: name.removeprefix("model."),
    ],
    ids=["only lm_head", "no prefix"],
)
def test_tied_weights_under_the_other_names_that_transformers_loads(tmp_path, renamed):
    usual = tiny.save_model(tmp_path / "usual", "qwen2")

    def rename(weights):
        weights.update({renamed(name): weights.pop(name) for name in list(weights)})

    sut = tiny.load_sut(damaged(usual, tmp_path, rename), RULES, engine="native")
    assert tiny.answers(sut, PROMPTS[:3]) == tiny.oracle_answers(usual, PROMPTS[:3], RULES)


def test_dynamic_rope_beyond_its_first_context_goes_to_transformers(tmp_path):
    folder = tiny.save_model(tmp_path, "llama-dynamic")
    assert [tiny.load_sut(folder, RULES, longest).engine for longest in (488, 489)] == ENGINES
