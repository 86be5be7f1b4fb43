"""Log-probabilities, and what may change a row's logits before its token is chosen."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
import transformers

from sut import Inbox, Request, StopRules
from sut.request import Decoding, Listener
from tests import drafts, tiny
from tests.engine.engines import built

always_draft = drafts.always_draft
PROMPTS = tiny.prompts(5, longest=150)
SCORED = StopRules(12, logprobs=3, scores_prompt=True)
ADJUSTED = Decoding(presence_penalty=0.3, frequency_penalty=-0.2, logit_bias=((30, 0.4), (210, 0.3), (5, -9)))


@dataclass(frozen=True)
class Cycle:
    """Allows a third of the first 192 tokens, by the token before."""

    dead_end: int = -1

    def start(self):
        return self

    def flags(self, output):
        return (np.arange(192) % 3 == (sum(output[-1:]) + 1) % 3) & (len(output) != self.dead_end)

    def allowed(self, output):
        return np.packbits(self.flags(output), bitorder="little").view(np.int32)


def answered(engine, rules, prompts=PROMPTS):
    requests = [Request(row, np.array(prompt), rules) for row, prompt in enumerate(prompts)]
    engine.serve(Inbox.holding(requests))
    return requests


def results(requests):
    return [(request.output, request.logprobs) for request in requests]


def assert_true_to_transformers(folder, requests, tolerance):
    oracle = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for request in requests:
        tokens = [*request.prompt.tolist(), *request.output]
        first = 1 if request.rules.scores_prompt else len(request.prompt)
        rows = tiny.oracle_logits(oracle, tokens[:first], tokens[first:]).log_softmax(1).numpy()
        for row, token, (logprob, top) in zip(rows, tokens[first:], request.logprobs, strict=True):
            found = [logprob, *(value for _, value in top), *(row[each] for each, _ in top)]
            best = np.sort(row)[::-1][: request.rules.logprobs]
            assert np.abs(np.array([row[token], *best, *best]) - found).max() < tolerance


@pytest.mark.parametrize("family", ["llama3", "gpt-oss-odd", "deepseek-lite", "gemma4-shared"])
def test_logprobs_are_those_of_transformers(tmp_path, family):
    folder = tiny.save_model(tmp_path, family)
    assert_true_to_transformers(folder, answered(built(folder, SCORED, dtype="float32"), SCORED), 1e-4)


@pytest.mark.parametrize("engine", ["native", "transformers"])
def test_logprobs_come_before_penalties_masks_and_temperature(tiny_llama, engine):
    decoding = replace(ADJUSTED, temperature=3, repetition_penalty=1.4)
    rules = StopRules(12, decoding=decoding, constraint=Cycle(), logprobs=20)
    sut = tiny.load_sut(tiny_llama, rules, engine=engine, dtype="float32")
    assert_true_to_transformers(tiny_llama, requests := answered(sut, rules), 1e-4)
    plain = answered(sut, replace(rules, logprobs=None))
    assert [each.output for each in plain] == [each.output for each in requests]
    assert ("prompt log-probabilities" in sut.decodings) == (engine == "native")


def test_in_int8_the_greedy_token_stays_and_is_the_likeliest(tiny_llama):
    engine = built(tiny_llama, SCORED, dtype="int8")
    assert_true_to_transformers(tiny_llama, requests := answered(engine, SCORED), 0.5)
    fewer = answered(engine, replace(SCORED, logprobs=0))
    for request, bare, plain in zip(requests, fewer, answered(engine, StopRules(12)), strict=True):
        assert request.output == plain.output
        assert bare.logprobs == [(logprob, []) for logprob, _ in request.logprobs]
        for token, (logprob, top) in zip(request.output, request.logprobs[-12:], strict=True):
            assert top[0] == (token, logprob)


@pytest.mark.parametrize("engine", ["native", "transformers"])
def test_penalties_bias_and_mask_come_before_the_argmax(tiny_llama, engine):
    oracle = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama)
    sut = tiny.load_sut(tiny_llama, StopRules(25), engine=engine, dtype="float32")
    for constraint in (None, Cycle()):
        for request in answered(sut, StopRules(25, decoding=ADJUSTED, constraint=constraint)):
            output = request.output
            for at, row in enumerate(tiny.oracle_logits(oracle, request.prompt.tolist(), output)):
                for token, count in Counter(output[:at]).items():
                    row[token] -= 0.3 - 0.2 * count
                for token, bias in ADJUSTED.logit_bias:
                    row[token] += bias
                if constraint:
                    row = row[:192].where(torch.from_numpy(constraint.flags(output[:at])), -torch.inf)
                assert output[at] == row.argmax()


@pytest.mark.parametrize("engine", ["native", "transformers"])
def test_a_mask_that_allows_nothing_fails_only_its_request(tiny_llama, engine):
    failed = []

    class Failures(Listener):
        def failed(self, request, error):
            failed.append((request.index, len(request.output), str(error)))

    rules = [StopRules(6, constraint=Cycle(dead_end)) for dead_end in (3, -1)]
    requests = [Request(row, np.array([20]), each, Failures()) for row, each in enumerate(rules)]
    tiny.load_sut(tiny_llama, rules[0], engine=engine).serve(Inbox.holding(requests))
    assert failed == [(0, 3, "its mask allows no token that has a finite logit")]
    assert len(requests[1].output) == 6


@pytest.mark.parametrize(
    "rules",
    [
        replace(SCORED, max_new_tokens=70, decoding=ADJUSTED),
        replace(SCORED, max_new_tokens=70, decoding=replace(ADJUSTED, temperature=0.1, top_k=9, min_p=0.2)),
        replace(SCORED, max_new_tokens=70, constraint=Cycle()),
    ],
)
def test_nothing_depends_on_batch_threads_preemption_drafts_or_hits(tiny_llama, always_draft, rules):
    def engine(**options):
        return built(tiny_llama, rules, longest=150, dtype="int8", **options)

    expected = results(answered(alone := engine(batch_size=1, threads=1), rules))
    assert results(answered(drafting := engine(draft="ngram", threads=2), rules)) == expected
    assert (max(drafting.scheduler.rounds) > 1) == (rules.constraint is None)
    pages = 12 * alone.scheduler.cache.pools[0].page_bytes / 2**30
    for prefix_cache in (False, True):
        tight = engine(kv_memory=pages, prefix_cache=prefix_cache)
        tight.scheduler.step_tokens = 7  # so that a prompt is preempted with only some of its scores
        assert results(answered(tight, rules)) == results(answered(tight, rules)) == expected
        assert tight.scheduler.preemptions


@pytest.mark.parametrize("family", ["llama3", "mixtral-windowed"])
def test_choices_share_their_prompt_and_keep_every_score(tmp_path, family):
    folder, rules = tiny.save_model(tmp_path, family), replace(SCORED, max_new_tokens=1)
    engine, afresh = (built(folder, rules, dtype="int8", prefix_cache=on) for on in (True, False))

    def cached(rules, shared, *endings):
        prompts = [PROMPTS[1][:shared] + ending for ending in endings]
        requests = answered(engine, rules, prompts)
        assert results(requests) == results(answered(afresh, rules, prompts))
        return [request.cached_tokens for request in requests]

    assert cached(StopRules(1), 100, [3]) == [0]
    assert cached(rules, 100, [3, 4], [5], [6] * 40) == [0, 96, 96]  # the KV alone was of no use
    assert cached(rules, 96, [7, 8]) == [64]  # the third page's last row scored another token
    assert cached(replace(rules, logprobs=5), 100, [3]) == [0]
    assert cached(replace(rules, logprobs=5, cache_salt="other"), 100, [3]) == [0]
