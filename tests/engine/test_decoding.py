"""Beams, sampling and the repetition penalty."""

from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import transformers

from qsl import InputError
from sut import SUT, Inbox, Request, RunOptions, Setup, StopRules
from sut.model_files import ModelFiles
from sut.request import Decoding, Listener
from tests import tiny

PROMPTS = tiny.prompts(6, longest=40)
EOS = list(range(2, 22))  # so many that some searches end early
BEAMS = StopRules(20, 3, frozenset(EOS), decoding=Decoding(beams=4))


def sampling(tokens=12, **decoding):
    return StopRules(tokens, 1, frozenset(tiny.EOS), decoding=Decoding(**{"temperature": 1} | decoding))


def test_batched_beams_equal_stock_transformers_one_at_a_time(tiny_llama):
    notices = tiny.Notices()
    outputs = tiny.answers(tiny.load_sut(tiny_llama, BEAMS, watcher=notices), PROMPTS)
    stock = partial(tiny.oracle_answers, tiny_llama, PROMPTS, BEAMS, eos_token_id=EOS)
    assert outputs == stock(num_beams=4, early_stopping=True) != stock()
    assert len(set(map(len, outputs))) > 1
    assert "this run asks for beams" in notices.messages[0]


def test_beams_give_no_token_before_the_search_ends_but_keep_the_watchdog_quiet(tiny_llama):
    events = []

    class Recorder(Listener):
        def alive(self):
            events.append("alive")

        def first_token(self, request):
            events.append("first")

    rules = replace(BEAMS, min_new_tokens=20)
    request = Request(0, np.array(PROMPTS[1]), rules, Recorder())
    tiny.load_sut(tiny_llama, rules).serve(Inbox.holding([request]))
    assert events == ["alive"] * 20 + ["first"]


def test_a_sample_depends_on_its_seed_and_row_but_not_on_its_batch(tiny_llama):
    prompts = [*PROMPTS, PROMPTS[-1]]
    batched = tiny.answers(tiny.load_sut(tiny_llama, sampling()), prompts)
    assert batched == tiny.answers(tiny.load_sut(tiny_llama, sampling(), batch_size=1), prompts)
    assert batched != tiny.answers(tiny.load_sut(tiny_llama, sampling(seed=1)), prompts)
    assert batched[-1] != batched[-2]
    assert batched == tiny.answers(tiny.load_sut(tiny_llama, sampling(), engine="transformers"), prompts)


@pytest.mark.parametrize("engine", ["native", "transformers"])
def test_the_repetition_penalty_is_that_of_transformers(tiny_llama, engine):
    rules = sampling(30, temperature=0, repetition_penalty=1.5)
    stock = partial(tiny.oracle_answers, tiny_llama, PROMPTS, rules)
    outputs = tiny.answers(tiny.load_sut(tiny_llama, rules, engine=engine), PROMPTS)
    assert outputs == stock(repetition_penalty=1.5) != stock()


@pytest.mark.parametrize("decoding", [{}, {"temperature": 0.4}, {"top_k": 5}, {"top_p": 0.3}])
def test_first_tokens_follow_the_distribution_that_transformers_samples(tiny_llama, decoding):
    draws, rules = 3000, sampling(2, **decoding)
    outputs = tiny.answers(tiny.load_sut(tiny_llama, rules, batch_size=draws), [[20]] * draws)
    counts = Counter(output[0] for output in outputs)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama).generate(
        torch.tensor([[20]]),
        **{"top_k": 0, "do_sample": True, "min_new_tokens": 1, "max_new_tokens": 1} | decoding,
        output_scores=True,
        return_dict_in_generate=True,
    )
    expected = stock.scores[0][0].softmax(0).numpy()
    assert all(expected[token] > 0 for token in counts)
    # Kolmogorov-Smirnov at the 0.1% level
    gaps = np.cumsum([counts[token] / draws for token in range(tiny.VOCAB)] - expected)
    assert np.abs(gaps).max() < 1.95 / draws**0.5


def test_int8_gives_the_penalty_logits_at_their_true_level(tiny_llama, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama)
    model.lm_head.weight.data += 5  # the mean row, which int8 takes out
    model.save_pretrained(tmp_path)
    prompts = [[token, *range(100, 180)] for token in range(12, 100)]

    def repeats(dtype):
        """Against logits far from zero, the penalty rules a seen token out or does nothing."""
        sut = tiny.load_sut(tmp_path, sampling(1, temperature=0, repetition_penalty=0.9), dtype=dtype)
        return np.array(
            [output[0] in prompt for prompt, output in zip(prompts, tiny.answers(sut, prompts), strict=True)]
        )

    assert np.mean(repeats("int8") == repeats("float32")) > 0.9


@pytest.mark.parametrize("options", [{"engine": "transformers"}, {"dtype": "float32"}, {"dtype": "int8"}])
def test_each_request_of_a_batch_has_rules_of_its_own(tiny_llama, options):
    own = [
        StopRules(9, 3, frozenset(tiny.EOS)),
        sampling(14, top_k=4, seed=3),
        StopRules(17),
        sampling(5, top_p=0.5, temperature=0.7),
        sampling(11, temperature=0, repetition_penalty=1.7),
        sampling(8, top_k=10**12, temperature=1e-60),
    ]
    sut = tiny.load_sut(tiny_llama, own[0], **options)

    def answers(rows):
        requests = [Request(row, np.array(PROMPTS[row]), own[row]) for row in rows]
        sut.serve(Inbox.holding(requests))
        return [request.output for request in requests]

    together = answers(range(6))
    assert together == [answers([row])[0] for row in range(6)]
    assert len(together[2]) == 17


def test_hardware_that_would_decode_greedily_is_refused(tiny_llama):
    with pytest.raises(InputError, match="asks for beams"):
        tiny.load_sut(tiny_llama, BEAMS, engine="native")
    with pytest.raises(InputError, match="listing 'beams' in its `decodings`"):
        SUT(
            Setup(
                options=RunOptions(),
                model=ModelFiles(str(tiny_llama)),
                rules=BEAMS,
                prompt_lengths=np.array([1]),
            )
        )
