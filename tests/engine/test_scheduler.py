"""The scheduler with no model: a stand-in step reads its tokens back through the block tables."""

import random
import zlib
from collections import deque

import numpy as np
import pytest

from sut.engine.cache import CacheManager, LayerGroup
from sut.engine.costs import LEAST_PREFILL, MARGIN, PrefillBudget, StepCosts
from sut.engine.kernels import Chunk, StepOutput
from sut.engine.loop import StepLoop
from sut.engine.scheduler import Scheduler, Sequence
from sut.engine.speculative.config import DraftConfig
from sut.engine.speculative.drafter import Drafter
from sut.request import Inbox, Listener, Request, StopRules
from tests import drafts

always_draft = drafts.always_draft
EOS = 0


def next_token(tokens, bans_eos):
    token = zlib.crc32(bytes(tokens)) % 9
    return 1 if token == EOS and bans_eos else token


def alone(prompt, rules):
    output = []
    while len(output) < rules.max_new_tokens and EOS not in output:
        output.append(next_token(prompt + output, len(output) < rules.min_new_tokens))
    return output


class Events(Listener):
    def __init__(self):
        self.firsts, self.ends = [], []

    def first_token(self, request):
        self.firsts.append(request.index)

    def finished(self, request):
        self.ends.append(request.index)


class Device:
    """Stands in for the model runner. It runs a step as late as it may: when that step's tokens are read."""

    def __init__(self, page_tokens, steps_ahead, on_launch=lambda chunks: None):
        self.page_tokens, self.steps_ahead, self._on_launch = page_tokens, steps_ahead, on_launch
        self._memory, self._queue, self._sampled = {}, deque(), []
        self.windowed, self._window_memory = [], {}  # the groups after the first
        self.now = self._busy_until = 0.0  # simulated seconds

    def engine(self, pages, longest, max_sequences, step_tokens, **options):
        first = LayerGroup(min(pages, (-(-longest // self.page_tokens) + 1) * max_sequences))
        cache = CacheManager([first, *self.windowed], self.page_tokens)
        return StepLoop(self, Scheduler(cache, max_sequences, step_tokens), **options)

    def run(self, chunks, requests):
        assert len(self._queue) <= self.steps_ahead
        self._on_launch(chunks)
        self._busy_until = max(self._busy_until, self.now) + 0.02 + 0.001 * sum(len(c.tokens) for c in chunks)
        self._queue.append([chunk._replace(tables=list(map(list, chunk.tables))) for chunk in chunks])
        return StepOutput(self._finish(self._busy_until))

    def _finish(self, end):
        self.now, chunks = end, self._queue.popleft()
        for chunk in chunks:
            for position, token in enumerate(chunk.tokens, chunk.start):
                assert token >= 0 or self.steps_ahead
                self._memory[self._slot(chunk, position)] = token if token >= 0 else self._sampled[~token]
        for number, group in enumerate(self.windowed, 1):
            self._check_window(chunks, number, group.window)
        self._sampled = [
            next_token(
                [self._memory[self._slot(chunk, at)] for at in range(chunk.start + len(chunk.tokens) - back)],
                chunk.bans_eos,
            )
            for chunk in chunks
            for back in reversed(range(chunk.samples))
        ]
        yield from self._sampled

    def _check_window(self, chunks, group, window):
        """Every key within sight is still the sequence's own once the whole step has written its keys."""
        for reading in (False, True):
            for chunk in chunks:
                first = max(chunk.start + 1 - window, 0) if reading else chunk.start
                for at in range(first, chunk.start + len(chunk.tokens)):
                    if reading:
                        assert self._window_memory[self._slot(chunk, at, group)] == self._slot(chunk, at)
                    else:
                        self._window_memory[self._slot(chunk, at, group)] = self._slot(chunk, at)

    def _slot(self, chunk, position, group=0):
        return group, chunk.tables[group][position // self.page_tokens], position % self.page_tokens


class Trickle(Inbox):
    """Requests arrive at random, whenever the engine looks."""

    def __init__(self, requests, generator):
        super().__init__()
        self._unsent, self._generator = list(requests), generator

    def arrive(self, counts=(0, 0, 1, 8)):
        arriving = self._generator.choice(counts)
        self.put(self._unsent[:arriving])
        del self._unsent[:arriving]
        if not self._unsent:
            self.close()

    def wait(self):
        self.arrive((1, 8))
        return super().wait()


def simulate(seed, steps_ahead, drafter=None):
    generator = random.Random(seed)
    rules = StopRules(generator.randint(2, 30), generator.randint(1, 12), frozenset([EOS]))
    prompts = [
        generator.choices(range(9), k=generator.randint(1, 40)) for _ in range(generator.randint(1, 30))
    ]
    events, longest = Events(), max(map(len, prompts)) + rules.max_new_tokens
    requests = [Request(row, np.array(prompt), rules, events) for row, prompt in enumerate(prompts)]
    inbox = Trickle(requests, generator)

    def on_launch(chunks):
        inbox.arrive()
        assert 0 < sum(len(chunk.tokens) for chunk in chunks) <= scheduler.step_tokens
        assert all(chunk.start + len(chunk.tokens) < longest for chunk in chunks)
        assert len(scheduler.running) <= scheduler.max_sequences
        assert not any(sequence.request.done for sequence in [*scheduler.running, *scheduler.waiting])
        held = [page for sequence in scheduler.running for page in sequence.tables[0]]
        assert len(set(held)) == len(held) == pool.total - pool.free
        assert all(page < pool.total for page in held)

    device = Device(generator.choice([1, 4, 32]), steps_ahead, on_launch)
    for window in generator.sample(range(1, 21), [1, 0, 0, 2, 0, 0][seed % 6]):
        least = -(-window // device.page_tokens) + 1
        device.windowed.append(LayerGroup(least * generator.choice([1, 2, 50]), window))
    engine = device.engine(
        longest=longest,
        pages=-(-longest // device.page_tokens) * generator.choice([1, 2, 3, 50]),
        max_sequences=generator.randint(1, 12),
        step_tokens=generator.randint(1, 64),
        drafter=drafter,
    )
    scheduler, pool = engine.scheduler, engine.scheduler.cache.pools[0]
    scheduler.prefill_first, schedule = seed % 4 == 0, scheduler.schedule
    scheduler.schedule = lambda inbox, _: schedule(
        inbox, generator.randint(1, 80)
    )  # as a prefill budget might
    engine.serve(inbox)
    assert [request.output for request in requests] == [alone(prompt, rules) for prompt in prompts]
    assert sorted(events.firsts) == sorted(events.ends) == list(range(len(prompts)))
    assert all(each.free == each.total for each in scheduler.cache.pools)
    return scheduler


@pytest.mark.parametrize("steps_ahead", [0, 1])
def test_every_request_ends_once_with_its_own_tokens_and_every_page_comes_back(steps_ahead):
    preemptions = [simulate(seed, steps_ahead).preemptions for seed in range(400)]
    assert sum(count > 0 for count in preemptions) > 20


@pytest.mark.parametrize("steps_ahead", [0, 1])
def test_the_same_holds_with_drafts(always_draft, steps_ahead):
    drafter = Drafter(DraftConfig(block_size=6))
    schedulers = [simulate(seed, steps_ahead, drafter) for seed in range(200)]
    assert sum(scheduler.preemptions > 0 for scheduler in schedulers) > 10
    assert any(scheduler.rounds[3] for scheduler in schedulers)


def test_a_draft_must_be_likelier_the_fuller_the_step():
    costs, decode = StepCosts(), Chunk([0], 0, [], 1, False)
    assert costs.draft_cost([decode]).least_chance == 1
    for tokens in range(2, 200):
        costs.observe([Chunk([0] * tokens, 7 * tokens % 90, [], 1, False)], 0.009 + 0.001 * tokens)
    assert costs.draft_cost([decode]).least_chance == pytest.approx(0.1, abs=0.02)
    assert costs.draft_cost([decode] * 81).least_chance == pytest.approx(0.9, abs=0.02)


@pytest.mark.parametrize("stall", [0, 50, 10_000])
def test_no_clock_makes_a_step_seem_free_or_a_row_cost_more_than_a_step(stall):
    for seed in range(100):
        costs, generator, decode = StepCosts(), random.Random(seed), [Chunk([0], 101, [], 1, False)]
        assert costs.draft_cost(decode).step_seconds > 0
        for start, tokens in [
            (0, 101),
            *((101 + step, generator.choice([1, 3, 4])) for step in range(6)),
        ] * 3:
            costs.observe(
                [Chunk([0] * tokens, start, [], 1, False)], generator.choice([1, 1, 1, 1, stall]) * 1e-3
            )
            least_chance, step_seconds = costs.draft_cost(decode)
            assert 0 <= least_chance <= 1 and step_seconds >= (1e-3 if stall else 1e-9)


@pytest.mark.parametrize("kind", [StepCosts, lambda: PrefillBudget(0.1)])
@pytest.mark.parametrize("stalled", [0, 1, 2, 5, 100, 101])
def test_a_stall_is_soon_forgotten(kind, stalled):
    costs, generator = kind(), random.Random(stalled)
    for step in range(stalled + 100):
        tokens = 1 if step % 2 else generator.randint(16, 300)
        seconds = (0.02 + 0.001 * tokens) * (10_000 if step == stalled else 1)
        costs.observe([Chunk([0] * tokens, generator.randint(0, 500), [], 1, False)], seconds)
    assert costs.seconds([Chunk([0], 200, [], 1, False)]) == pytest.approx(0.021, rel=0.3)
    assert costs.seconds([Chunk([0] * 200, 200, [], 1, False)]) == pytest.approx(0.22, rel=0.3)


def test_a_step_that_ran_during_a_stall_is_not_taken_for_quick():
    budget, decode = PrefillBudget(0.1), [Chunk([0], 9, [], 1, False)]
    for seconds in [0.01] * 3 + [5, 1e-5, 0.01] * 3:
        budget.observe(decode, seconds)
        assert budget.seconds(decode) > 0.0099


def test_costs_are_fitted_seldom_and_still_follow_a_change(monkeypatch):
    fits, solve = [], np.linalg.solve
    monkeypatch.setattr(np.linalg, "solve", lambda *system: fits.append(1) or solve(*system))
    costs, decode = StepCosts(), [Chunk([0], 9, [], 1, False)]
    for steps, seconds in [(1, 0.01), (999, 0.01), (1000, 0.03)]:
        for _ in range(steps):
            costs.observe(decode, seconds)
            draft_cost = costs.draft_cost(decode)
        assert draft_cost.step_seconds == pytest.approx(seconds, rel=0.02)
    assert len(fits) < 100


def test_costs_learn_that_each_row_reads_more_experts():
    def seconds(rows):
        return 0.01 + 0.0002 * rows + 0.1 * (1 - 0.9**rows)

    costs, decode = StepCosts(expert_share=0.1), Chunk([0], 0, [], 1, False)
    for step in range(600):
        rows = [1, 2, 5, 20, 300][step % 5]
        costs.observe([decode] * rows, seconds(rows))
    for rows in (1, 3, 40, 200):
        assert costs.seconds([decode] * rows) == pytest.approx(seconds(rows), rel=0.05)
    assert costs.draft_cost([decode]).least_chance == pytest.approx(seconds(2) / seconds(1) - 1, abs=0.05)


def test_a_request_that_is_ended_from_outside_frees_its_pages_at_the_next_step():
    scheduler = Scheduler(CacheManager([LayerGroup(8)], 4), 1, 6)
    running, queued, last = (Request(row, np.ones(9, int), StopRules(4)) for row in range(3))
    inbox = Inbox.holding([running, queued, last])
    scheduler.advance(scheduler.schedule(inbox, 6))
    running.cancel()
    queued.cancel()
    assert [sequence.request for sequence, _ in scheduler.schedule(inbox, 6)] == [last]
    assert scheduler.cache.pools[0].free == 5


def test_a_sample_longer_than_the_cache_fails_by_name():
    scheduler = Scheduler(CacheManager([LayerGroup(2)], 4), 4, 64)
    with pytest.raises(MemoryError, match="sample 5"):
        scheduler.schedule(Inbox.holding([Request(5, np.ones(9, int), StopRules(4))]), 64)


def test_logits_that_are_not_numbers_fail_by_name():
    scheduler = Scheduler(CacheManager([LayerGroup(8)], 4), 4, 64)
    step = scheduler.schedule(Inbox.holding([Request(5, np.ones(3, int), StopRules(4))]), 64)
    scheduler.advance(step)
    with pytest.raises(FloatingPointError, match="sample 5"):
        scheduler.record(step, StepOutput([-1]))


def test_the_lowest_pages_are_reused_first():
    cache = CacheManager([LayerGroup(100)], 4)
    first, second = cache.admit(9), cache.admit(4)
    cache.free(first)
    cache.grow(second, 12, 12)
    assert (second, cache.pools[0].touched) == ([[3, 0, 1]], 4)


def test_the_pages_of_rejected_drafts_come_back_in_every_group():
    cache = CacheManager([LayerGroup(8), LayerGroup(8, window=30)], 4)
    scheduler, inbox = Scheduler(cache, 1, 64), Inbox.holding([Request(0, np.ones(2, int), StopRules(20))])
    for guess in ([], [5] * 9):
        step = scheduler.schedule(inbox, 64)
        if drafting := scheduler.reserve_drafts(step, 10):
            drafting[0].draft.guess = guess
            scheduler.add_drafts(step, drafting)
            assert [pool.free for pool in cache.pools] == [5, 5]
        scheduler.advance(step)
        scheduler.record(step, StepOutput([5, 6] + [7] * 8))
    assert (step[0][0].request.output, [pool.free for pool in cache.pools]) == ([5, 5, 6], [6, 6])


def test_the_prefill_budget_spends_what_the_most_pressed_sequence_can_afford():
    budget, generator = PrefillBudget(tpot=0.1), random.Random(0)
    for _ in range(200):
        chunks = [
            Chunk([0], generator.randint(1, 900), [], True, False) for _ in range(generator.randint(0, 9))
        ]
        chunks.append(Chunk([0] * generator.randint(2, 300), generator.randint(0, 900), [], True, False))
        budget.observe(chunks, 0.02 + 0.001 * sum(len(chunk.tokens) for chunk in chunks))

    def answering(tokens, since):
        request = Request(0, np.ones(1, int), StopRules(99))
        request.extend([1] * tokens)
        request.first_token_at = since
        return Sequence(request, [1] * (1 + tokens), cached=tokens)

    assert budget.tokens([], 512, now=0) == 512
    fresh, ahead, late = answering(1, since=0), answering(5, since=-0.1), answering(2, since=-9)
    assert budget.tokens([ahead], 512, now=0) == pytest.approx((0.5 * MARGIN - 0.121) / 0.001, abs=5)
    assert budget.tokens([ahead, fresh], 512, now=0) == pytest.approx((0.1 * MARGIN - 0.022) / 0.001, abs=3)
    assert budget.tokens([ahead, late], 512, now=0) == LEAST_PREFILL
    on_its_way = Sequence(Request(0, np.ones(1, int), StopRules(99)), [1, ~0], cached=1)
    assert budget.tokens([on_its_way], 512, now=7) == budget.tokens([fresh], 512, now=0)


@pytest.mark.parametrize("steps_ahead", [0, 1])
def test_pacing_keeps_the_tpot_limit_and_spends_most_of_it(steps_ahead, monkeypatch):
    device, tpots = Device(32, steps_ahead), []
    monkeypatch.setattr("time.perf_counter", lambda: device.now)

    class Timer(Listener):
        def finished(self, request):
            tpots.append((device.now - request.first_token_at) / (len(request.output) - 1))

    generator = random.Random(0)
    prompts = [np.ones(generator.randint(20, 250), int) for _ in range(60)]
    requests = [Request(0, prompt, StopRules(generator.randint(2, 9)), Timer()) for prompt in prompts]
    engine = device.engine(longest=260, pages=999, max_sequences=64, step_tokens=512, tpot=0.1)
    engine.serve(Inbox.holding(requests))
    settled = tpots[20:]  # the first steps teach the budget what work costs
    assert 0.07 < np.median(settled) <= max(settled) < 0.085
