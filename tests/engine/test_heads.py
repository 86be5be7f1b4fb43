"""EAGLE3 and MTP heads. A wrong head still gives the right tokens, so its states are held to an oracle's."""

import json
import shutil
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from qsl import InputError
from sut import Inbox, Request, StopRules
from sut.request import Decoding
from tests import drafts, heads, tiny
from tests.engine.engines import built, resolved, served
from tests.heads import assert_like_oracle, watch

always_draft = drafts.always_draft
pytestmark = pytest.mark.usefixtures("always_draft")
PROMPTS = tiny.prompts(4, longest=100)
EXACT = {"draft_dtype": "float32", "block_size": 4, "draft_policy": "fixed"}
KINDS = [*heads.EAGLE3_HEADS, *heads.MTP_MODELS]
SHARING_A_LOOP = ["original", "deepseek", "qwen3.5"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda kind: heads.save(tmp_path_factory.mktemp(kind), kind))


@pytest.mark.parametrize("kind", KINDS)
def test_states_and_guesses_are_the_oracles(saved, kind):
    folder, draft, oracle = saved(kind)
    engine = built(folder, StopRules(16), 100, draft=draft, **EXACT)
    engine.scheduler.step_tokens = 45  # so that prompts come in chunks
    seen = watch(engine)
    served(engine, PROMPTS)
    assert {len(each.earlier) for each in seen} == {0, 1, 2}
    assert max(engine.describe()["acceptance_histogram"]) > 1
    assert_like_oracle(seen, oracle)
    assert_like_oracle([each for each in seen if len(each.earlier) == 2], oracle, 2)


def test_a_guess_has_the_heads_own_probability(saved):
    folder, draft, _ = saved("original")
    engine = built(folder, StopRules(9), 100, draft=draft, **EXACT | {"draft_policy": "joined"})
    seen, weights = watch(engine), torch.load(f"{draft}/pytorch_model.bin")
    served(engine, PROMPTS)
    normed = torch.nn.functional.rms_norm(
        torch.stack([each.state for each in seen]), [72], weights["norm.weight"]
    )
    expected = (normed @ weights["lm_head.weight"].T).softmax(1).amax(1)
    assert [each.probability for each in seen] == pytest.approx(expected.tolist(), rel=1e-3)


def test_a_model_whose_windows_give_pages_back_has_a_head_that_sees_everything(tmp_path):
    config = transformers.GptOssConfig(**tiny.GPT_OSS | {"num_hidden_layers": 8})
    folder, draft, oracle = heads.save(tmp_path, "specforge-outputs", config)
    engine = built(folder, StopRules(8), 100, draft=draft, **EXACT)
    seen = watch(engine)
    served(engine, PROMPTS[1:2])
    assert len(engine.scheduler.cache.pools) == 2
    assert_like_oracle(seen, oracle, 3)


def with_few_pages(engine, pages):
    pool = engine.scheduler.cache.pools[0]
    pool.total = pool.free = pages
    return engine


@pytest.mark.parametrize("kind", SHARING_A_LOOP)
@pytest.mark.parametrize(
    ("dtype", "decoding", "prefix_cache"),
    [("int8", Decoding(), True), ("float32", Decoding(temperature=0.3, top_k=3, seed=3), False)],
)
def test_a_head_changes_no_token_in_a_batch_or_a_full_cache(saved, kind, dtype, decoding, prefix_cache):
    folder, draft, _ = saved(kind)
    rules, prompts = StopRules(70, 3, decoding=decoding), [prompt[:30] for prompt in PROMPTS]
    engine = with_few_pages(built(folder, rules, 30, dtype=dtype, draft=draft, prefix_cache=prefix_cache), 7)
    assert served(engine, prompts) == served(built(folder, rules, 30, dtype=dtype, batch_size=1), prompts)
    assert max(engine.describe()["acceptance_histogram"]) > 2
    assert engine.describe()["preemptions"]


@pytest.mark.parametrize("kind", SHARING_A_LOOP)
@pytest.mark.parametrize("prefix_cache", [False, True])
def test_preemption_changes_no_guess(saved, kind, prefix_cache):
    folder, draft, oracle = saved(kind)
    engine = with_few_pages(
        built(folder, StopRules(50), 30, draft=draft, prefix_cache=prefix_cache, **EXACT), 6
    )
    seen = watch(engine)
    served(engine, [prompt[:30] for prompt in PROMPTS[1:]])
    assert engine.describe()["preemptions"]
    assert_like_oracle(seen, oracle, 6)


@pytest.mark.parametrize("kind", SHARING_A_LOOP)
@pytest.mark.parametrize("first_answer", [1, 40])
def test_a_prefix_hit_changes_no_guess(saved, kind, first_answer):
    """A page's last row depends on the token after it, and a request may end in the step that fills it."""
    (folder, draft, _), prompt = saved(kind), PROMPTS[1]
    engine, plain = (
        built(folder, StopRules(40), 200, draft=draft, prefix_cache=cached, **EXACT)
        for cached in (True, False)
    )
    (answer,) = served(engine, [prompt], StopRules(first_answer))
    seen, expected, hits = watch(engine), watch(plain), []
    for later in (prompt + answer + [20], [*prompt[:97], 21], [*prompt[:96], 22, 23], prompt[:96]):
        request = Request(0, np.array(later), StopRules(6))
        engine.serve(Inbox.holding([request]))
        assert served(plain, [later], StopRules(6)) == [request.output]
        hits.append(request.cached_tokens)
    assert hits[:3] == [96 + 32 * (first_answer > 1), 96, 64] or (kind == "qwen3.5" and min(hits) == 64)
    assert [each.token for each in seen] == [each.token for each in expected]
    assert all(torch.equal(ours.state, theirs.state) for ours, theirs in zip(seen, expected, strict=True))


@pytest.mark.parametrize("kind", heads.MTP_MODELS)
def test_a_random_head_runs_and_says_what_it_shows(saved, kind):
    watcher, rules = tiny.Notices(), StopRules(8)
    sut = tiny.load_sut(saved(kind)[0], rules, watcher=watcher, draft="MTP", random_weights=True)
    plain = tiny.load_sut(saved(kind)[0], rules, random_weights=True)
    assert tiny.answers(sut, PROMPTS) == tiny.answers(plain, PROMPTS)
    facts = sut.describe()
    assert (facts["speculation"], facts["draft_lookup"], facts["draft_is_adaptive"]) == ("mtp", False, False)
    assert any("none of its gain" in message for message in watcher.messages)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"speculators_model_type": "peagle"}, "speculators_model_type: peagle"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state"),
        ({"eagle_config": {"use_mtp_layernorm": True}}, "use_mtp_layernorm"),
        ({"eagle_config": {"parallel_draft_step": 4}}, "parallel_draft_step: 4"),
        ({"eagle_config": [1]}, "not a JSON object"),
        ({"model_type": "deepseek_v3"}, "model_type deepseek_v3"),
        ({"hidden_size": 64}, r"are \(64, "),
        ({"vocab_size": 300}, "width and vocabulary"),
        ({"draft_vocab_size": "4"}, "draft_vocab_size"),
        ({"layer_types": ["sliding_attention"]}, "sliding_window"),
        ({heads.TAPS: [2, 4, 9]}, "different layers"),
        ({heads.TAPS: 2}, "must list layers"),
        ({heads.TAPS: [2, 4]}, "fc.weight .* shape"),
        ({"norm_before_fc": True}, "lacks the weight input_norm"),
        ({"attention_bias": False}, "holds midlayer.self_attn.k_proj.bias"),
    ],
)
def test_a_head_that_is_not_understood_is_refused_by_name(saved, tmp_path, change, message):
    folder, draft, _ = saved("specforge-outputs")
    config = shutil.copytree(draft, tmp_path / "head") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(InputError, match=message):
        built(folder, StopRules(4), draft=str(config.parent))


def test_damaged_weights_of_a_head_are_refused(saved, tmp_path):
    folder, draft, _ = saved("original")
    path = shutil.copytree(draft, tmp_path / "head") / "pytorch_model.bin"
    weights = torch.load(path)
    for stored, message in [
        (weights | {"d2t": torch.tensor(heads.DRAFT_TOKENS)}, "d2t leaves the vocabulary"),
        (weights | {"fc.weight": range(3)}, "more than tensors"),
    ]:
        torch.save(stored, path)
        with pytest.raises(InputError, match=message):
            built(folder, StopRules(4), draft=str(path.parent))


def test_a_model_without_a_usable_head_is_refused(saved, tmp_path):
    with pytest.raises(InputError, match="the model has no MTP head"):
        built(saved("original")[0], StopRules(4), draft="mtp")
    config = shutil.copytree(saved("qwen3.5")[0], tmp_path / "qwen") / "config.json"
    settings = json.loads(config.read_text())
    for key, value, message in [
        ("mtp_num_hidden_layers", 2, "2 layers"),
        ("mtp_use_dedicated_embeddings", True, "dedicated"),
    ]:
        config.write_text(json.dumps(settings | {key: value}))
        with pytest.raises(InputError, match=message):
            built(config.parent, StopRules(4), draft="mtp")
    path = shutil.copytree(saved("deepseek")[0], tmp_path / "model") / "model.safetensors"
    save_file({name: each for name, each in load_file(path).items() if "layers.3." not in name}, path)
    with pytest.raises(InputError, match="transformers drops the head"):
        resolved(path.parent, "mtp")  # before any weights are loaded


def test_a_head_that_is_stored_in_integers_counts_as_rounded(saved, tmp_path):
    config = shutil.copytree(saved("deepseek")[0], tmp_path / "model") / "config.json"
    scheme = {"num_bits": 4, "type": "int", "strategy": "channel", "symmetric": True}
    stated = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    stated["config_groups"] = {"all": {"targets": ["Linear"], "weights": scheme}}
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": stated}))
    assert not resolved(config.parent, "mtp", draft_dtype="stored").draft.rounded
    weights = load_file(path := config.with_name("model.safetensors"))
    save_file(weights | {"model.layers.3.self_attn.o_proj.weight_scale": torch.ones(1)}, path)
    assert resolved(config.parent, "mtp", draft_dtype="stored").draft.rounded


def test_a_fixed_draft_is_whole_beside_prefill_and_in_a_full_batch(saved):
    (folder, draft, _), prompts = saved("deepseek"), tiny.prompts(150, longest=12)
    engine, lengths = built(folder, StopRules(12), 12, draft=draft, batch_size=150, **EXACT), set()
    advance = engine.scheduler.advance

    def watched(step):
        prefills = any(not sequence.answered for sequence, _ in step)
        decodes = [chunk for each, chunk in step if each.answered and each.unanswered >= 4]
        lengths.update((len(chunk.tokens), prefills) for chunk in decodes)
        advance(step)

    engine.scheduler.advance = watched
    assert served(engine, prompts) == served(built(folder, StopRules(12), 12), prompts)
    assert lengths == {(4, True), (4, False)}
