"""A smaller model as the draft. A broken one still gives the right tokens, so its guesses are checked."""

import json
import shutil

import pytest
import transformers

import sut
from qsl import InputError
from sut import RunOptions, StopRules
from sut.cli.comma_lists import take_lists
from sut.commands.configurations import combinations
from sut.engine import memory
from sut.engine.devices.cpu import Cpu
from sut.options import Flag
from sut.request import Decoding
from tests import drafts, tiny
from tests.engine.engines import built, resolved, served

always_draft = drafts.always_draft
PROMPTS = tiny.prompts(4, longest=100)
PROMPTS += [PROMPTS[1][:70] + each[:9] for each in PROMPTS]
SAMPLED = Decoding(temperature=0.3, top_k=9, repetition_penalty=0.8)


@pytest.mark.parametrize(
    ("family", "decoding", "prefix_cache"),
    [("llama3", Decoding(), False), ("llama3", SAMPLED, True), ("qwen3.5", SAMPLED, True)],
)
def test_a_model_guesses_its_own_tokens_whatever_happens_to_the_cache(
    tmp_path, always_draft, monkeypatch, family, decoding, prefix_cache
):
    monkeypatch.setattr("sut.engine.speculative.draft_model.STATE_SLOTS", 2)
    plan = memory.kv_pages
    monkeypatch.setattr(
        memory, "kv_pages", lambda *given: [plan(*given)[0]._replace(pages=8), *plan(*given)[1:]]
    )
    model, rules = tiny.save_model(tmp_path, family), StopRules(90, decoding=decoding)
    answers = served(built(model, rules, dtype="int8"), PROMPTS)
    engine = built(model, rules, dtype="int8", draft=model, prefix_cache=prefix_cache)
    guess, right, wrong_drafts = engine.drafter.guess, [], []

    def checked(sequences):
        for sequence, own in zip(sequences, guesses := guess(sequences), strict=True):
            ahead, before = answers[sequence.request.index][sequence.answered :], list(sequence.draft.guess)
            for each in own:
                truth = right if before == ahead[: len(before)] else wrong_drafts
                truth.append(each.token == ahead[len(before)])
                before.append(each.assumed)
        return guesses

    engine.drafter.guess = checked
    assert served(engine, PROMPTS) == answers
    assert all(right) and len(right) > 300 and wrong_drafts
    assert engine.scheduler.preemptions


@pytest.mark.parametrize(
    ("family", "dtype", "vocab"),
    [
        ("qwen2", "int4", 256),
        ("deepseek-lite", "auto", 211),
        ("gemma4-shared", "bfloat16", 211),
        ("phi4-long", "float32", 211),
    ],
)
def test_any_native_model_drafts_in_its_own_precision(
    tiny_llama, tmp_path, always_draft, family, dtype, vocab
):
    config, rules = tiny.CONFIGS[family](), StopRules(30, decoding=SAMPLED)
    config.vocab_size = vocab
    engine = built(tiny_llama, rules, draft=tiny.save_model(tmp_path, config), draft_dtype=dtype)
    engine.scheduler.step_tokens = engine.drafter._rows = 40  # a prompt then takes several passes
    assert served(engine, PROMPTS) == served(built(tiny_llama, rules), PROMPTS)
    facts, held = engine.describe(), dtype.replace("auto", "int8")
    assert (facts["speculation"], facts["draft_dtype"], facts["draft_lookup"]) == (str(tmp_path), held, True)
    assert held in [name.removesuffix("_trellis") for name in engine.drafter.model.kernels.packed_bytes]


def test_a_guess_has_the_drafts_own_probability(tiny_llama, always_draft):
    engine, seen = built(tiny_llama, StopRules(3), draft=tiny_llama, draft_dtype="float32"), []
    guess = engine.drafter.guess
    engine.drafter.guess = lambda sequences: seen.append(guess(sequences)) or seen[-1]
    oracle = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama)
    logits = tiny.oracle_logits(oracle, PROMPTS[1], served(engine, [PROMPTS[1]])[0])
    assert seen[0][0][0].probability == pytest.approx(float(logits[1].softmax(0).max()), rel=1e-3)


def test_the_draft_reads_a_shared_prefix_once(tiny_llama, always_draft):
    engine, rows = built(tiny_llama, StopRules(9), draft=tiny_llama, prefix_cache=True), []
    step = engine.drafter.forward_pass
    engine.drafter.forward_pass = lambda chunks: rows.append(chunks[0].start) or step(chunks)
    for start in (0, 96):
        rows.clear()
        served(engine, [PROMPTS[1]])
        assert min(rows) == start


def test_the_drafts_weights_and_pages_are_in_the_memory_plan(tiny_llama):
    plain, drafted = (resolved(tiny_llama, draft, dtype="int8") for draft in (None, tiny_llama))
    weights = Cpu().weight_bytes(plain.model, "int8")
    assert memory.require_weights(drafted, drafted.model, 3 * weights) == weights
    with pytest.raises(InputError, match="the weights and draft need"):
        memory.require_weights(drafted, drafted.model, 2 * weights - 1)
    assert memory.kv_pages(drafted, 2**30)[0].page_bytes == 2 * memory.kv_pages(plain, 2**30)[0].page_bytes


def test_a_drafts_recurrent_states_leave_less_for_the_kv_cache(tiny_llama, tmp_path):
    config = resolved(tiny_llama, tiny.save_model(tmp_path, "qwen3.5"))
    states = 16 * Cpu().state_bytes(config.draft.model, 11)
    with pytest.raises(InputError, match=r"room for 0\.0 MiB"):
        memory.kv_pages(config, states)


def test_a_bias_may_name_a_token_that_the_draft_lacks(tiny_llama, tmp_path, always_draft):
    model = tiny.save_model(tmp_path, transformers.LlamaConfig(**tiny.SHAPE | {"vocab_size": 256}))
    rules = StopRules(9, decoding=Decoding(logit_bias=((7, 1.0), (255, 2.0))))
    assert served(built(model, rules, draft=tiny_llama), PROMPTS) == served(built(model, rules), PROMPTS)


def test_acceptance_covers_requests_with_limits_of_their_own(tiny_llama):
    served(engine := built(tiny_llama, StopRules(50), draft="ngram"), PROMPTS[:2], StopRules(7))
    assert sum(size * count for size, count in engine.describe()["acceptance_histogram"].items()) == 2 * 6


@pytest.mark.slow
@pytest.mark.parametrize("replicas", [None, 2])
def test_acceptance_covers_every_replica_and_no_warm_up(tiny_llama, tmp_path, replicas):
    (text := tmp_path / "text.txt").write_text("w20 w21 w22 " * 30)
    shape = {"input_tokens": "20", "max_new_tokens": 8, "batch_size": 4, "iterations": 2}
    options = sut.BenchOptions(
        model=tiny_llama, draft="ngram", text=text, replicas=replicas, out=tmp_path / "out", **shape
    )
    counts = sut.bench(options).timings[-1].result.backend["acceptance_histogram"]
    assert sum(int(size) * count for size, count in counts.items()) == 2 * 4 * 7


def test_a_drafts_settings_are_only_for_the_listed_drafts_that_have_such():
    given = {"draft": "none,ngram,mtp", "block_size": "3", "draft_dtype": "int4", "draft_policy": "auto"}
    listed = ("draft", str), ("block_size", int)
    lists = take_lists(given, [Flag("", name=key, type=kind, sweeps=True) for key, kind in listed])
    found = combinations(RunOptions(**given), lists, "draft").values()
    assert [(each.block_size, each.draft_dtype) for each in found] == [
        (None, "auto"),
        (3, "auto"),
        (3, "int4"),
    ]


def test_another_vocabulary_is_refused_by_name(tiny_llama, tmp_path):
    words = (draft := shutil.copytree(tiny_llama, tmp_path / "draft")) / "tokenizer.json"
    words.write_text(words.read_text().replace('"w77"', '"other"'))
    with pytest.raises(InputError, match=f"{draft} .* not that of {tiny_llama}: .* the token 'other'"):
        resolved(tiny_llama, draft)
    transformers.LlamaConfig(**tiny.SHAPE | {"vocab_size": 300}).save_pretrained(tmp_path / "bare")
    with pytest.raises(InputError, match="it has 300 tokens, not 211"):
        resolved(tiny_llama, tmp_path / "bare")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "vit"}, "this is vit"),
        ({"architectures": ["MedusaModel"]}, "MedusaModel"),
        ({"architectures": 3}, "it is a 3"),
        ({"hidden_size": "wide"}, "The draft .*hidden_size"),
    ],
)
def test_what_is_no_native_model_is_refused(tiny_llama, tmp_path, change, message):
    settings = json.loads((tiny_llama / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(settings | change))
    with pytest.raises(InputError, match=message):
        resolved(tiny_llama, tmp_path)


def test_a_precision_needs_a_draft_model():
    with pytest.raises(InputError, match="Add --draft MODEL"):
        RunOptions(draft="ngram", draft_dtype="int8")
