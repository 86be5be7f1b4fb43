"""The prefix cache: first on the scheduler with no model, then on the kernels."""

import random
from dataclasses import replace

import numpy as np
import pytest

from qsl import InputError
from sut.engine.cache import CacheManager, LayerGroup
from sut.engine.loop import StepLoop
from sut.engine.scheduler import Scheduler
from sut.engine.speculative.config import DraftConfig
from sut.engine.speculative.drafter import Drafter
from sut.request import Decoding, Inbox, Listener, Request, StopRules
from tests import drafts, tiny
from tests.engine.engines import built
from tests.engine.test_scheduler import EOS, Device, alone

always_draft = drafts.always_draft


class SharingDevice(Device):
    """Each slot remembers the salt and all the tokens from which it was computed."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.computed, self._salts, self._sources = 0, [], {}
        self._states = {}  # by slot: the salt, the tokens, and how few of them it can go back to

    def run(self, chunks, requests):
        self.computed += sum(len(chunk.tokens) for chunk in chunks)
        self._salts.append([request.rules.cache_salt for request in requests])
        return super().run(chunks, requests)

    def _finish(self, end):
        self._step_salts = self._salts.pop(0)
        yield from super()._finish(end)

    def _check_states(self, chunks):
        before, written = dict(self._states), []
        for chunk, salt in zip(chunks, self._step_salts, strict=True):
            (own, source, saves, drafted), end = chunk.slots, chunk.start + len(chunk.tokens)
            tokens = bytes(self._memory[self._slot(chunk, at)] for at in range(end))
            if chunk.start:
                its_salt, its_tokens, least = before[own if source is None else source]
                assert (its_salt, its_tokens[: chunk.start]) == (salt, tokens[: chunk.start])
                assert least <= chunk.start
            self._states |= {slot: (salt, tokens[:at], at) for at, slot in saves}
            self._states[own] = salt, tokens, end - drafted
            written += [own, *(slot for _, slot in saves)]
        assert len({*written} - {chunk.slots.source for chunk in chunks}) == len(written)

    def _check_window(self, chunks, group, window):
        if chunks[0].slots:
            self._check_states(chunks)
        for reading in (False, True):
            for chunk, salt in zip(chunks, self._step_salts, strict=True):
                end = chunk.start + len(chunk.tokens)
                tokens = bytes(self._memory[self._slot(chunk, at)] for at in range(end))
                for at in range(max(chunk.start + 1 - window, 0) if reading else chunk.start, end):
                    if reading:
                        assert self._sources[self._slot(chunk, at, group)] == (salt, tokens[: at + 1])
                    else:
                        self._sources[self._slot(chunk, at, group)] = salt, tokens[: at + 1]


def assert_all_pages_are_back(cache):
    for pool in cache.all_pools:
        assert (pool.free, pool._sharers) == (pool.total, {})
        assert sorted([*pool._returned, *pool._idle]) == list(range(pool.touched))
        assert sorted(pool.by_key.values()) == sorted(pool._key_of) == sorted(pool._idle)


def converse(seed, steps_ahead, drafter, recurrent):
    """Conversations that branch, repeat and are given up, in a cache that is often too small."""
    generator, longest, requests = random.Random(seed), 70, []
    inbox, keeps = Inbox(), seed % 5 > 0

    def ask(prompt):
        salt = generator.choice([None, "a", "a", "a", "b"])
        rules = StopRules(
            generator.randint(1, 14), generator.randint(0, 9), frozenset([EOS]), cache_salt=salt
        )
        prompt = prompt + generator.choices(range(3), k=generator.choice([0, 1, 9]))
        for _ in range(generator.choice([1, 1, 3])):
            requests.append(Request(0, np.array(prompt[: longest - 14]), rules, Turns()))
            inbox.put(requests[-1:])

    class Turns(Listener):
        def finished(self, request):
            if len(requests) < 20:
                whole = request.prompt.tolist() + request.output
                ask(whole[: generator.choice([longest, longest, generator.randint(1, len(whole))])])
            if all(each.done for each in requests):
                inbox.close()

    def on_launch(chunks):
        for index, pool in enumerate(cache.pools):
            tables = [sequence.tables[index] for sequence in scheduler.running]
            assert 0 <= pool.free == pool.total - sum(len(table) - table.returned for table in tables)
            assert pool.touched <= pool.total
        if generator.random() < 0.05:
            cancelled.append(generator.choice(requests))
            cancelled[-1].cancel()

    cancelled, device = [], SharingDevice(size := generator.choice([1, 4, 8]), steps_ahead, on_launch)
    for window in generator.sample(range(1, 21), 0 if recurrent else seed % 3) or [longest]:
        device.windowed.append(LayerGroup((-(-window // size) + 1) * generator.choice([1, 2, 50]), window))
    first = LayerGroup(-(-longest // size) * generator.choice([1, 1, 2, 50]))
    states = [LayerGroup(generator.choice([1, 2, 4, 7, 50]), recurrent=True)] if recurrent else []
    cache = CacheManager([first, *device.windowed, *states], size, keeps)
    scheduler = Scheduler(cache, generator.randint(1, 8), generator.randint(1, 64), seed % 4 == 0)
    for _ in range(3):
        ask([1] * generator.randint(1, 20))
    StepLoop(device, scheduler, drafter).serve(inbox)
    for request in requests:
        expected = alone(request.prompt.tolist(), request.rules)
        assert request.output == (expected[: len(request.output)] if request in cancelled else expected)
        assert (request.cached_tokens or 0) < (len(request.prompt) if keeps else 1)
    assert_all_pages_are_back(cache)
    return sum(request.cached_tokens or 0 for request in requests), scheduler.preemptions


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize(("steps_ahead", "drafts"), [(0, False), (1, False), (0, True)])
def test_a_hit_changes_no_token_and_every_page_comes_back(always_draft, steps_ahead, drafts, recurrent):
    outcomes = [
        converse(seed, steps_ahead, Drafter(DraftConfig(block_size=6)) if drafts else None, recurrent)
        for seed in range(120)
    ]
    assert sum(hits > 0 and preemptions > 0 for hits, preemptions in outcomes) > (3 if recurrent else 10)


class Bench:
    def __init__(self, pages=99, window=None, prefix_cache=True):
        self.device = SharingDevice(4, 0)
        self.device.windowed = [LayerGroup(pages, window or 999)]
        self.cache = CacheManager([LayerGroup(pages), *self.device.windowed], 4, prefix_cache)
        self._loop = StepLoop(self.device, Scheduler(self.cache, 8, 64))

    def ask(self, *prompts, salt=None, tokens=1):
        rules = StopRules(tokens, cache_salt=salt)
        self.requests = [Request(0, np.array(prompt), rules) for prompt in prompts]
        self._loop.serve(Inbox.holding(self.requests))
        return [request.cached_tokens for request in self.requests]


@pytest.mark.parametrize("window", [None, 6])
def test_the_next_turn_finds_the_prompt_and_the_answer(window):
    bench = Bench(window=window)
    prompt = [1, 2, 3] * 3
    assert bench.ask(prompt, tokens=8) == [0]
    turn = [*prompt, *bench.requests[0].output, 5, 5]
    assert bench.ask(turn) == [16]
    assert bench.ask(turn[:16]) == [12]  # the last token is computed for its logits
    assert bench.ask([7, *turn[1:]]) == bench.ask(turn[4:]) == [0]
    assert [bench.ask(turn, salt=salt) for salt in ("", "None", "")] == [[0], [0], [16]]


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    bench, (first, second, third) = Bench(pages=7), ([token] * 13 for token in (1, 2, 3))
    assert [bench.ask(prompt) for prompt in (first, second, first, third[:9])] == [[0], [0], [12], [0]]
    assert [bench.ask(prompt) for prompt in (first, second)] == [[12], [4]]


@pytest.mark.parametrize("window", [None, 6])
@pytest.mark.parametrize(
    ("prefix_cache", "salt", "computed"), [(True, None, 103), (False, "n", 103), (False, None, 303)]
)
def test_requests_that_come_together_compute_their_prompt_once(window, prefix_cache, salt, computed):
    bench = Bench(window=window, prefix_cache=prefix_cache)
    bench.ask(*[[*range(101)]] * 3, salt=salt)
    assert bench.device.computed == computed


def test_sharing_without_the_cache_takes_no_more_memory_over_time():
    bench = Bench(prefix_cache=False)
    for salt in "abcdefgh":
        bench.ask([1] * 21, [1] * 21, salt=salt, tokens=3)
    assert bench.cache.pools[0].touched == 7


def chat(engine, rules):
    """Three turns of two conversations, of which one is also asked twice at once."""
    prompts, outputs, cached = [tiny.prompts(2, 70)[1], [20, 21] * 33], [], 0
    for turn in range(3):
        asked = [Request(row, np.array(prompt), rules) for row, prompt in enumerate([*prompts, prompts[0]])]
        engine.serve(Inbox.holding(asked))
        outputs += [request.output for request in asked]
        cached += sum(request.cached_tokens or 0 for request in asked)
        prompts = [[*each.prompt.tolist(), *each.output, *[30 + turn] * 9] for each in asked[:2]]
    return outputs, cached


SAMPLED = Decoding(temperature=0.9, top_k=30, repetition_penalty=1.6)


@pytest.mark.parametrize(
    ("family", "decoding", "options"),
    [
        ("llama3", Decoding(), {"dtype": "float32"}),
        ("llama3", SAMPLED, {"dtype": "bfloat16"}),
        ("llama3", Decoding(repetition_penalty=1.6), {"dtype": "int4"}),
        ("llama3", Decoding(), {"dtype": "int8", "draft": "ngram"}),
        ("gpt-oss-odd", SAMPLED, {"dtype": "int8"}),
        ("mixtral-windowed", SAMPLED, {"dtype": "float32"}),
        ("deepseek-lite", Decoding(), {"dtype": "int8"}),
    ],
)
def test_a_hit_changes_no_token_of_a_model(tmp_path, always_draft, family, decoding, options):
    folder, rules = tiny.save_model(tmp_path, family), StopRules(40, decoding=decoding)
    expected, _ = chat(built(folder, rules, **options), rules)
    engine = built(folder, rules, prefix_cache=True, **options)
    assert chat(engine, rules) == (expected, 64 + 3 * 96 + 3 * 128 + 32 * 1)
    assert chat(engine, replace(rules, cache_salt="other"))[0] == expected
    assert_all_pages_are_back(engine.scheduler.cache)


def test_a_draft_model_guesses_as_well_after_a_hit(tmp_path, always_draft):
    (target, draft), rules = drafts.save_pair(tmp_path), StopRules(40)

    def answered(**options):
        engine, prompt = built(target, rules, draft=str(draft), **options), tiny.prompts(2, 70)[1]
        for _ in range(3):
            engine.serve(Inbox.holding([request := Request(0, np.array(prompt), rules)]))
            prompt = [*prompt, *request.output, 30]
        return prompt, engine.scheduler.rounds, request.cached_tokens

    assert answered(prefix_cache=True) == (*answered()[:2], 128)


@pytest.mark.parametrize(("family", "engine"), [("llama3", "transformers"), ("gpt2", "auto")])
def test_the_transformers_engine_refuses_it_by_name(tmp_path, family, engine):
    with pytest.raises(InputError, match="--prefix-cache needs the native engine"):
        built(tiny.save_model(tmp_path, family), StopRules(4), engine=engine, prefix_cache=True)
