import random

import numpy as np
import pytest

from sut import Request, StopRules


@pytest.mark.parametrize(
    ("rules", "pieces", "output"),
    [
        (StopRules(9, eos=frozenset([2])), [[10, 1, 5, 3, 2, 2]], [10, 1, 5, 3, 2]),
        (StopRules(9, eos=frozenset([2, 5])), [[10, 1, 5, 3, 2]], [10, 1, 5]),
        (StopRules(3), [[1, 2], [3, 4]], [1, 2, 3]),
        (StopRules(9, stop_sequences=((13, 7, 13),)), [[4, 13], [7], [13, 8]], [4, 13, 7, 13]),
        (StopRules(9, 3, stop_sequences=((13,),)), [[13, 1, 13, 13, 1]], [13, 1, 13, 13]),
    ],
)
def test_an_output_ends_where_its_rules_say(rules, pieces, output):
    request = Request(0, np.array([1]), rules)
    for piece in pieces:
        request.extend(piece)
    assert (request.output, request.done) == (output, True)


def test_tokens_at_once_equal_tokens_one_by_one():
    generator = random.Random(0)
    for _ in range(500):
        rules = StopRules(generator.randint(1, 12), eos=frozenset(generator.sample(range(20), 2)))
        at_once, singly = (Request(0, np.array([1]), rules) for _ in range(2))
        for _ in range(3):
            at_once.extend(piece := generator.choices(range(20), k=generator.randint(0, 6)))
            for token in piece:
                singly.add(token)
            assert (at_once.output, at_once.done) == (singly.output, singly.done)


def test_a_float_is_no_token():
    with pytest.raises(TypeError):
        Request(0, np.array([1]), StopRules(4)).add(10.0)


def test_only_a_stop_rule_or_a_cancel_may_end_an_answer():
    whole, cancelled, short = (Request(0, np.array([1]), StopRules(4, eos=frozenset([2]))) for _ in range(3))
    whole.extend([5, 2])
    cancelled.cancel()
    for request in (whole, cancelled):
        request.finish()
    short.extend([5, 6, 7])
    with pytest.raises(RuntimeError, match="after 3 tokens of at most 4"):
        short.finish()
