import pytest

from qsl import InputError
from sut import StopRules
from sut.engine.speculative.drafter import AcceptanceRates, History
from sut.engine.speculative.ngram import NgramDrafter
from sut.request import Decoding
from tests import drafts, tiny

always_draft = drafts.always_draft
PROMPTS = tiny.prompts(8, longest=60)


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
    assert NgramDrafter(4).continuation(History(), tokens, 0) == draft


def test_the_drafter_backs_off_while_it_is_wrong_and_comes_back():
    drafter, history, tokens = NgramDrafter(4), History(), [0, 1]
    for fresh in range(2, 60):
        tokens += [fresh, 0]  # never the same token after a 0
        draft = drafter.continuation(history, tokens, 0.1)
    assert draft == []
    for fresh in range(100, 140):
        history = History()
        drafter.continuation(history, [fresh, 1, fresh], 1)
        drafter.continuation(history, [fresh, 1, fresh, 1], 1)
    assert drafter.continuation(History(), [5, 6, 5], 0.1)[:1] == [6]


@pytest.mark.parametrize("rate", [0.05, 0.3, 0.6, 0.8, 0.97])
@pytest.mark.parametrize("row_cost", [0.02, 0.13, 0.5, 0.9])
@pytest.mark.parametrize("overhead", [0, 0.45])
def test_a_draft_has_the_length_that_gives_most_tokens_per_second(rate, row_cost, overhead):
    def speed(length):
        return sum(rate**depth for depth in range(length + 1)) / (1 + overhead + length * row_cost)

    assert len(AcceptanceRates([rate]).worth_drafting(0, 11, row_cost, overhead)) == max(range(12), key=speed)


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
