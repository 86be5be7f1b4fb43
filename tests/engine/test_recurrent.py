"""Whole models with recurrent layers: their state under batching, preemption, drafts and the prefix cache."""

import random

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from qsl import InputError
from sut import Inbox, Request, StopRules
from sut.engine.devices.cuda import Cuda
from sut.engine.models import read_config
from sut.engine.models.config import Unsupported
from sut.request import Decoding
from tests import drafts, tiny
from tests.engine.engines import built, served
from tests.engine.test_prefix_cache import assert_all_pages_are_back

always_draft = drafts.always_draft


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("dense"), "qwen3.5")


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("experts"), "qwen3.5-moe")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "int7", "int4"])
def test_tokens_do_not_depend_on_batch_threads_chunks_or_preemption(dense, dtype):
    rules, prompts = StopRules(90), tiny.prompts(8, longest=150)
    expected = served(built(dense, rules, 150, dtype=dtype, batch_size=1, threads=1), prompts)
    engine = built(dense, rules, 150, dtype=dtype, threads=3)
    pool = engine.scheduler.cache.pools[0]
    engine.scheduler.step_tokens, pool.free, pool.total = 23, 14, 14
    assert served(engine, prompts) == expected
    assert engine.scheduler.preemptions
    assert_all_pages_are_back(engine.scheduler.cache)


def test_states_count_towards_the_caches_memory(dense):
    rules, prompts = StopRules(4), tiny.prompts(8, longest=20)
    roomy = built(dense, rules, 20, dtype="float32")
    state = roomy.scheduler.cache.states.pool.page_bytes
    assert state >= 3 * 6 * 19 * 13 * 4
    tight = built(dense, rules, 20, dtype="float32", kv_memory=2.9 * state / 2**30)
    assert served(tight, prompts) == served(roomy, prompts)
    assert 2 * state < tight.describe()["kv_peak_bytes"] <= tight.describe()["kv_pool_bytes"] < 2.9 * state
    with pytest.raises(InputError, match="--kv-memory allows"):
        built(dense, rules, 20, dtype="float32", kv_memory=state / 2**30)


@pytest.mark.parametrize("decoding", [Decoding(), Decoding(temperature=0.1, repetition_penalty=0.5)])
def test_rejected_drafts_change_no_token_and_nothing_runs_twice(experts, decoding, always_draft):
    rules, prompts = StopRules(100, decoding=decoding), tiny.prompts(5, longest=60)
    engine, chunks = built(experts, rules, dtype="int8", draft="ngram", block_size=5), []
    run = engine.runner.forward_pass
    engine.runner.forward_pass = lambda step: chunks.extend(step) or run(step)
    assert served(engine, prompts) == served(built(experts, rules, dtype="int8"), prompts)
    rounds = engine.scheduler.rounds
    accepted = sum((length - 1) * count for length, count in rounds.items())
    drafted = sum(chunk.slots.drafted for chunk in chunks)
    assert 0 < accepted < drafted
    assert sum(len(chunk.tokens) for chunk in chunks) == sum(map(len, prompts)) + rounds.total() + drafted


def ask(engine, *prompts):
    requests = [Request(0, np.array(prompt), engine.config.rules) for prompt in prompts]
    engine.serve(Inbox.holding(requests))
    return requests


@pytest.mark.parametrize("options", [{}, {"draft": "ngram"}, {"kv_memory": 0.003}])
def test_agents_get_most_of_their_prompts_from_the_cache(dense, options, always_draft):
    """Each turn lacks the end of the last prompt, and has a recorded answer in place of the model's."""
    generator, rules = random.Random(0), StopRules(36)
    cached = built(dense, rules, 1400, dtype="int8", prefix_cache=True, **options)
    prompts, asked = [generator.choices(range(12, 99), k=400) for _ in range(2)], []
    for _ in range(24):
        asked += ask(cached, *prompts)
        prompts = [[*prompt[:-4], *generator.choices(range(12, 99), k=44)] for prompt in prompts]
    plain = built(dense, rules, 1400, dtype="int8")
    assert [each.output for each in asked[::7]] == served(plain, [each.prompt for each in asked[::7]])
    assert sum(each.cached_tokens for each in asked) > 0.9 * sum(len(each.prompt) for each in asked)
    assert_all_pages_are_back(cached.scheduler.cache)


def test_states_are_saved_in_an_answer_and_where_prompts_part(dense):
    engine, shared = built(dense, StopRules(70), dtype="float32", prefix_cache=True), [20, 21, 22] * 33
    together = ask(engine, *([*shared, *[token] * 70] for token in (30, 31, 32, 33)))
    assert [each.cached_tokens for each in together] == [0, 0, 96, 96]
    following = [*together[0].prompt, *together[0].output, 40]
    assert [each.cached_tokens for each in ask(engine, following, following[:200])] == [224, 160]


def test_a_multimodal_checkpoint_gives_its_text_model(tmp_path, experts):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 72}
    text = transformers.AutoModelForCausalLM.from_pretrained(experts)
    config = transformers.Qwen3_5MoeConfig(text_config=text.config.to_dict(), vision_config=vision)
    whole = transformers.Qwen3_5MoeForConditionalGeneration(config)
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    whole.save_pretrained(tmp_path, save_original_format=False)
    weights = load_file(tmp_path / "model.safetensors")
    assert "model.language_model.layers.0.mlp.experts.gate_up_proj" in weights
    save_file(weights | {"mtp.fc.weight": torch.ones(72, 144)}, tmp_path / "model.safetensors")
    rules, prompts = StopRules(12), tiny.prompts(3, longest=40)
    found, expected = (served(built(each, rules, engine="native"), prompts) for each in (tmp_path, experts))
    assert found == expected


@pytest.mark.parametrize("layers", [["linear_attention"] * 2, ["full_attention"] * 2])
def test_random_weights_run_with_either_kind_of_layer_alone(tmp_path, layers):
    sizes = tiny.DELTA_EXPERTS | {"num_hidden_layers": 2}
    transformers.Qwen3NextConfig(**sizes, layer_types=layers).save_pretrained(tmp_path)
    assert len(served(built(tmp_path, StopRules(5), dtype="int4", random_weights=True), [[20] * 40])[0]) == 5


@pytest.mark.parametrize(
    ("stated", "error"),
    [
        ({"attn_output_gate": False}, Unsupported),
        ({"output_gate_type": "sigmoid"}, Unsupported),
        ({"linear_conv_kernel_dim": 5}, Unsupported),
        ({"linear_num_key_heads": 5}, InputError),
        ({"layer_types": ["linear_attention"]}, InputError),
    ],
)
def test_what_is_not_implemented_is_named(stated, error):
    with pytest.raises(error, match=next(iter(stated))):
        read_config({"model_type": "qwen3_5", "text_config": stated})


def test_a_gpu_leaves_them_to_transformers():
    assert "delta net" in Cuda.model_obstacle(None, read_config({"model_type": "qwen3_5"}))
