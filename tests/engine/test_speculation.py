import random

import numpy as np
import pytest

from qsl import InputError
from sut import StopRules
from sut.engine.scheduler import Sequence
from sut.engine.speculative.acceptance import Guess
from sut.engine.speculative.config import DraftConfig
from sut.engine.speculative.drafter import PROBING_SHARE, DraftCost, Drafter
from sut.request import Decoding, Request
from tests import drafts, tiny

always_draft = drafts.always_draft
PROMPTS = tiny.prompts(8, longest=60)


def sequence_of(tokens):
    return Sequence(Request(0, np.array(tokens), StopRules(10**6)), tokens)


def drafted(drafter, sequence, row_cost):
    sequence.draft.room = drafter.config.block_size - 1
    drafter.propose([sequence], DraftCost(row_cost, 1))
    return sequence.draft.guess


class Network(Drafter):
    """Guesses that the next token is 1, and takes `seconds` on a clock of its own."""

    def __init__(self, monkeypatch, seconds, probabilities=lambda: None, **config):
        super().__init__(DraftConfig(**{"model": object(), "lookup": False} | config), seconds)
        self.passes, self.probabilities = 0, probabilities
        monkeypatch.setattr("time.perf_counter", lambda: self.passes * seconds)

    def guess(self, sequences):
        self.passes += 1
        return [[Guess(1, self.probabilities())] for _ in sequences]


@pytest.mark.parametrize(
    ("tokens", "draft"),
    [
        ([1, 2, 3, 4, 5, 9, 3, 8, 2, 3], [4, 5, 9]),  # the longest match, not the latest
        ([7, 1, 2, 1], [2, 1, 2]),
        ([55_300, 200_000, 55_300], [200_000, 55_300, 200_000]),
        ([1, 2, 3], []),
        ([1], []),
    ],
)
def test_a_draft_is_what_followed_before(tokens, draft):
    assert drafted(Drafter(DraftConfig(block_size=4)), sequence_of(tokens), 0) == draft


def test_the_drafter_backs_off_while_it_is_wrong_and_comes_back():
    drafter, sequence = Drafter(DraftConfig(block_size=4)), sequence_of([0, 1])
    for fresh in range(2, 60):
        sequence.tokens += [fresh, 0]  # never the same token after a 0
        draft = drafted(drafter, sequence, 0.1)
    assert draft == []
    for fresh in range(100, 140):
        drafted(drafter, sequence := sequence_of([fresh, 1, fresh]), 1)
        sequence.tokens.append(1)
        drafted(drafter, sequence, 1)
    assert drafted(drafter, sequence_of([5, 6, 5]), 0.1)[:1] == [6]


@pytest.mark.parametrize("rate", [0.05, 0.3, 0.6, 0.8, 0.97])
@pytest.mark.parametrize("row_cost", [0.02, 0.13, 0.5, 0.9])
@pytest.mark.parametrize("pass_cost", [0.01, 0.1, 0.45])
def test_drafts_are_nearly_as_fast_as_at_their_best_length(monkeypatch, rate, row_cost, pass_cost):
    def speed(length):
        return sum(rate**depth for depth in range(length + 1)) / (1 + length * (row_cost + pass_cost))

    drafter, sequence, generator = Network(monkeypatch, pass_cost), sequence_of([0]), random.Random(0)
    rounds, rows, expected = 500, 0, 0
    for _ in range(rounds):
        rows += (length := len(drafted(drafter, sequence, row_cost)))
        expected += sum(rate**depth for depth in range(length + 1))
        sequence.tokens.append(int(generator.random() < rate))
        while sequence.tokens[-1] and (length := length - 1) >= 0:
            sequence.tokens.append(int(generator.random() < rate))
    seconds = rounds + rows * row_cost + drafter.passes * pass_cost
    assert expected / seconds > 0.93 * max(map(speed, range(12)))


def test_a_network_that_does_not_pay_runs_only_now_and_then(monkeypatch):
    drafter, sequence = Network(monkeypatch, 0.5), sequence_of([0])
    for at in range(3000):
        drafter.passes *= at != 1000
        drafted(drafter, sequence, 0.1)
        sequence.tokens.append(0)
    assert 0.5 * drafter.passes == pytest.approx(2000 * PROBING_SHARE, rel=0.15)


@pytest.mark.parametrize("batch", [1, 4])
def test_drafts_come_back_after_a_slow_spell(monkeypatch, batch):
    drafter, sequences = Network(monkeypatch, 0.1), [sequence_of([0]) for _ in range(batch)]
    lengths = []
    for cost in [DraftCost(0.2, 1)] * 20 + [DraftCost(0.1, 0.001)] * 200 + [DraftCost(0.2, 1)] * 2000:
        for sequence in sequences:
            sequence.draft.room = 2
        drafter.propose(sequences, cost)
        lengths.append(len(sequences[-1].draft.guess))
        for sequence in sequences:
            sequence.tokens.append(1)
    assert (lengths[19], min(lengths[200:220]), lengths[-1]) == (2, 0, 2)


def test_a_draft_ends_where_the_network_is_unsure(monkeypatch):
    drafter = Network(monkeypatch, 0.01, iter([0.9, 0.9, 0.9, 0.05, 0.9]).__next__)
    assert (drafted(drafter, sequence_of([0]), 0.1), drafter.passes) == ([1, 1, 1], 4)


@pytest.mark.parametrize(("lookup", "draft"), [(True, [7, 8, 9]), (False, [1, 1, 1])])
def test_a_long_match_overrules_an_unsure_network_unless_the_rules_forbid(monkeypatch, lookup, draft):
    drafter = Network(monkeypatch, 9, lambda: 0.1, block_size=4, lookup=lookup, fixed=True)
    assert drafted(drafter, sequence_of([2, 3, 4, 5, 6, 7, 8, 9, 2, 3, 4, 5, 6]), 0.99) == draft


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("decoding", [Decoding(), Decoding(temperature=0.1, repetition_penalty=0.8)])
def test_speculation_changes_no_token(tiny_llama, dtype, decoding, always_draft):
    rules = StopRules(150, 3, frozenset(tiny.EOS[:1]), decoding=decoding)
    sut = tiny.load_sut(tiny_llama, rules, dtype=dtype, draft="ngram", block_size=5, batch_size=3)
    assert tiny.answers(sut, PROMPTS) == tiny.answers(tiny.load_sut(tiny_llama, rules, dtype=dtype), PROMPTS)
    assert 1 < max(sut.describe()["acceptance_histogram"]) <= 5


def test_an_engine_that_would_not_speculate_is_refused(tiny_llama):
    with pytest.raises(InputError, match="--draft needs the native engine"):
        tiny.load_sut(tiny_llama, StopRules(4), engine="transformers", draft="ngram")
