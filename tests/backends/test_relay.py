import pickle
from dataclasses import replace

import numpy as np

from sut import Logprobs, Request, StopRules
from sut.backends.relay import Relay

# What a request is given, or keeps for its own process.
NOT_RELAYED = {"index", "prompt", "first_token_at"}


def test_all_that_a_sut_tells_of_a_request_reaches_the_other_side():
    theirs = Request(0, np.array([1]), StopRules(9))

    def send(message):
        for update in pickle.loads(pickle.dumps(message)).updates():
            update.apply(theirs)

    ours = Request(0, theirs.prompt, theirs.rules, relay := Relay(send))
    fresh = Request(0, theirs.prompt, theirs.rules)
    relay.expect(ours, 7)
    ours.rules, ours.cached_tokens, ours.counted = replace(ours.rules, max_new_tokens=3), 5, 4
    ours.logprobs += [Logprobs(-token, []) for token in range(3)]
    ours.extend([20, 21, 22])
    for name in {name for name in Request.__slots__ if not name.startswith("_")} - NOT_RELAYED:
        assert getattr(fresh, name) != getattr(ours, name) == getattr(theirs, name), name
