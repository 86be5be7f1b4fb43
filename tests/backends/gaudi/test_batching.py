"""Shapes and batches, on a simulated card with a simulated clock."""

import random
from collections import deque

import numpy as np
import pytest

from sut import Inbox, Request, StopRules, Watcher
from sut.backends.gaudi.batcher import NOT_A_NUMBER, Batcher
from sut.backends.gaudi.shapes import Shapes
from sut.request import Listener

EOS = 0


def next_token(tokens, may_stop):
    token = (31 * int(tokens[-1]) + len(tokens)) % 211
    return 1 if token == EOS and not may_stop else token


def answer(prompt, rules):
    request = Request(0, prompt, rules)
    while not request.done:
        request.add(next_token([*prompt, *request.output], request.may_stop))
    return request.output


class Simulation(Inbox, Listener):
    """A prefill takes 0.1 ms for each token and a step 20 ms. Requests arrive as that time passes."""

    def __init__(self, shapes, **limits):
        super().__init__()
        self.shapes, self.now, self.coming = shapes, 0.0, deque()
        self.graphs, self.arrivals, self.ttfts, self.tpots = set(), {}, {}, []
        self.batcher = Batcher(shapes, self.generate, clock=lambda: self.now, **limits)
        self.batcher.warm_up(211, Watcher())

    def run(self, prompts, rules, rate):
        times = self.now + np.random.default_rng(0).exponential(1 / rate, len(prompts)).cumsum()
        requests = [Request(row, prompt, rules, self) for row, prompt in enumerate(prompts)]
        self.arrivals = dict(zip(requests, times, strict=True))
        self.coming.extend(requests)
        self.batcher.serve(self)
        return [request.output for request in requests]

    def advance(self, seconds):
        self.now += seconds
        while self.coming and self.arrivals[self.coming[0]] <= self.now:
            self.put([self.coming.popleft()])

    def wait(self):
        if self.coming and not self.peek():
            self.advance(self.arrivals[self.coming[0]] - self.now + 1e-9)
        return bool(self.peek())

    def first_token(self, request):
        self.ttfts[request] = self.now - self.arrivals[request]

    def finished(self, request):
        decoding = self.now - self.arrivals[request] - self.ttfts[request]
        self.tpots.append(decoding / (len(request.output) - 1))

    def generate(self, batch, on_step):
        (batch_size, width), sliced = batch.shape, self.shapes.slice_tokens
        assert batch.room > 0 and len(batch.prompts) <= batch_size and max(map(len, batch.prompts)) <= width
        sequences = [list(prompt) for prompt in batch.prompts]
        for step in range(batch.room):
            decode = (width + batch.room, sliced and -(-(width + step) // sliced))
            self.graphs.add((batch_size, decode if step else width))
            self.advance(0.02 if step else 1e-4 * batch_size * width)
            for sequence, wait in zip(sequences, batch.steps_without_eos, strict=True):
                sequence.append(next_token(sequence, step >= wait))
            if not on_step([sequence[-1] for sequence in sequences]):
                return


def prompts_of(lengths):
    return [np.full(length, 1 + row % 200, np.int32) for row, length in enumerate(lengths)]


@pytest.mark.parametrize("seed", range(40))
def test_answers_are_whole_and_nothing_is_compiled_after_warm_up(seed):
    draw = random.Random(seed)
    lengths = np.array([draw.randint(1, draw.choice([20, 300, 1500])) for _ in range(12)])
    rules = StopRules(draw.choice([2, 30, 400]), draw.choice([1, 2, 150]), frozenset({EOS}))
    server, context = seed % 4 > 0, draw.choice([None, int(lengths.max()) + rules.max_new_tokens])
    sliced = draw.random() < 0.7
    shapes = Shapes.plan(
        lengths, rules.max_new_tokens, draw.choice([1, 3, 4]), server=server, sliced=sliced, context=context
    )
    assert len(shapes.widths) <= 8 and shapes.length <= (context or np.inf)
    simulation = Simulation(shapes, ttft=2 if server else None)
    warm, prompts = set(simulation.graphs), prompts_of(lengths)
    assert simulation.run(prompts, rules, rate=2) == [answer(prompt, rules) for prompt in prompts]
    assert simulation.graphs == warm


def test_server_keeps_both_limits_although_answers_outlast_the_ttft_limit():
    lengths = np.random.default_rng(1).integers(50, 500, 150)
    shapes = Shapes.plan(lengths, 300, 16, server=True, sliced=True, context=None)
    paced, unpaced = Simulation(shapes, ttft=2, tpot=0.1), Simulation(shapes)
    for simulation in (paced, unpaced):
        simulation.run(prompts_of(lengths), StopRules(300), rate=0.15)
    assert max(paced.ttfts.values()) < 2 < np.quantile(list(unpaced.ttfts.values()), 0.8)
    assert max(paced.tpots) <= 0.04
    assert paced.batcher.resumed > 0 == unpaced.batcher.resumed


def test_overload_does_not_spend_the_card_on_prefills():
    lengths = np.random.default_rng(1).integers(50, 500, 100)
    shapes = Shapes.plan(lengths, 300, 16, server=True, sliced=True, context=None)
    simulation, rules = Simulation(shapes, ttft=2, tpot=0.1), StopRules(300, 100, frozenset({EOS}))
    simulation.run(prompts_of(lengths), rules, rate=1000)
    assert max(simulation.tpots) < 0.05


def test_broken_logits_name_their_sample():
    shapes = Shapes.plan(np.array([5]), 8, 2, server=False, sliced=True, context=None)
    batcher = Batcher(shapes, lambda batch, on_step: on_step([3, NOT_A_NUMBER]))
    requests = [Request(row, np.ones(5, np.int32), StopRules(8)) for row in (40, 41)]
    with pytest.raises(FloatingPointError, match="sample 41"):
        batcher.serve(Inbox.holding(requests))


@pytest.mark.parametrize("stalled", range(3))
def test_one_stall_in_warm_up_changes_no_cost(stalled):
    class Stalls(Simulation):
        calls = 0

        def generate(self, batch, on_step):
            self.now, self.calls = self.now + 60 * (self.calls == stalled), self.calls + 1
            super().generate(batch, on_step)

    shapes = Shapes.plan(np.array([5]), 8, 1, server=True, sliced=True, context=None)
    assert Stalls(shapes, ttft=2).batcher.costs[shapes.all[0]] == pytest.approx(
        (1e-4 * shapes.widths[0], 0.02)
    )
