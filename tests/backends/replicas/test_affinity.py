"""Which replica a prompt goes back to."""

import numpy as np

from sut import Request, StopRules
from sut.backends.replicas.affinity import MOST_EXTRA, Affinity
from sut.backends.replicas.handle import ReplicaHandle


def request(*runs, salt=None):
    return Request(
        0, np.concatenate([[token] * count for token, count in runs]), StopRules(1, cache_salt=salt)
    )


def test_a_prompt_goes_to_the_holder_of_much_of_it():
    affinity, first, second = Affinity(), ReplicaHandle(None), ReplicaHandle(None)
    assert affinity.place(request((1, 200)), first) is first
    assert affinity.place(request((1, 200), (2, 200)), second) is first
    assert affinity.place(request((1, 200), salt="other"), second) is second
    assert affinity.place(request((1, 200), (3, 2000)), second) is second


def test_a_busy_replica_loses_its_conversation():
    affinity, first, second = Affinity(), ReplicaHandle(None), ReplicaHandle(None)
    affinity.place(request((1, 200)), first)
    first.open = dict.fromkeys(range(MOST_EXTRA))
    assert affinity.place(request((1, 300)), second) is second
    first.open = {}
    assert affinity.place(request((1, 400)), first) is second


def test_the_oldest_prompts_are_forgotten(monkeypatch):
    monkeypatch.setattr("sut.backends.replicas.affinity.MOST_BLOCKS", 4)
    affinity, first, second = Affinity(), ReplicaHandle(None), ReplicaHandle(None)
    for token in range(3):
        affinity.place(request((token, 128)), first)
    assert [affinity.place(request((token, 128)), second) for token in (1, 0)] == [first, second]
