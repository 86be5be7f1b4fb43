"""Who gets which request, with no process and no clock."""

import multiprocessing
import threading

import numpy as np
import pytest

from sut import Inbox, InputError, Request, StopRules
from sut.backends.relay import RequestFailed, Tokens, Update
from sut.backends.replicas.handle import ReplicaHandle
from sut.backends.replicas.messages import Ask, Command
from sut.backends.replicas.router import MOST_AHEAD, WARM_UP_SAMPLES, Router
from sut.system.messages import Failed

LENGTH = 10


class Bench:
    def __init__(self, replicas, offline=True, warm=True):
        pipes = [multiprocessing.Pipe() for _ in range(replicas)]
        self.handles, self.ends = (
            [ReplicaHandle(None, ours) for ours, _ in pipes],
            [theirs for _, theirs in pipes],
        )
        self.inbox, self.waiting = Inbox(), 0
        self.router = Router(self.handles, self.inbox, lambda: self.waiting, offline)
        for replica in range(replicas if warm else 0):
            self.issue(WARM_UP_SAMPLES)
            while self.waiting:
                self.ask(replica, 1)
                self.generate(replica, LENGTH)

    def issue(self, count):
        self.waiting += count
        self.inbox.put(Request(row, np.array([1]), StopRules(LENGTH)) for row in range(count))

    def ask(self, replica, room):
        self.router.grant(self.handles[replica], Ask(room))
        granted = len(self.ends[replica].recv().requests)
        self.waiting -= granted
        return granted

    def generate(self, replica, tokens):
        handle = self.handles[replica]
        answers = [
            Update(each, tokens == LENGTH, [5] * tokens, [], None, False, LENGTH) for each in handle.open
        ]
        self.router.record(handle, Tokens(answers))


def test_warm_up_reaches_every_replica():
    bench = Bench(3, warm=False)
    bench.issue(3 * WARM_UP_SAMPLES)
    assert bench.ask(0, 16) == WARM_UP_SAMPLES
    bench.generate(0, LENGTH)
    assert [bench.ask(replica, 16) for replica in range(3)] == [0, WARM_UP_SAMPLES, WARM_UP_SAMPLES]


def test_offline_gives_full_batches_and_then_shares_out_the_rest():
    bench = Bench(4)
    bench.issue(4 * 16 + 40)
    assert [bench.ask(replica, 16) for replica in range(4)] == [16] * 4
    for replica in (1, 2, 3):
        bench.generate(replica, LENGTH - 1)
    bench.generate(0, LENGTH)
    assert bench.ask(0, 16) == 12  # 40, and a tenth of the others' 48, among four


@pytest.mark.parametrize("offline", [True, False])
def test_only_offlines_long_queue_is_handed_out_ahead(offline):
    bench, grants = Bench(2, offline), []
    bench.issue(2000)
    while bench.waiting:
        grants.append(bench.ask(len(grants) % 2, 1))
    assert grants == sorted(grants, reverse=True)
    assert (grants[0], grants[-60]) == (MOST_AHEAD if offline else 1, 1)


def test_a_replica_with_endless_room_leaves_the_others_their_share():
    bench = Bench(2)
    bench.issue(24)
    assert [bench.ask(0, 100), bench.ask(0, 100), bench.ask(1, 100)] == [12, 0, 12]


@pytest.mark.parametrize(("offline", "granted"), [(True, 3), (False, 5)])
def test_server_keeps_nothing_back_for_a_busy_replica(offline, granted):
    bench = Bench(2, offline)
    bench.issue(1)
    bench.ask(0, 1)
    bench.issue(5)
    assert bench.ask(1, 16) == granted


def test_the_least_loaded_hears_first_and_the_others_if_it_takes_nothing():
    bench, heard = Bench(3, offline=False), []
    for replica, load in enumerate([3, 1, 2]):
        bench.handles[replica].open = dict.fromkeys(range(load))
    everyone = threading.Barrier(2)

    def hear(replica, message):
        heard.append((replica, message))
        if len(heard) == 3:
            everyone.wait(60)

    for replica, handle in enumerate(bench.handles):
        handle.send = lambda message, replica=replica: hear(replica, message)
    bench.issue(1)
    notifier = threading.Thread(target=bench.router.notify, daemon=True)
    notifier.start()
    everyone.wait(60)
    bench.inbox.take(1)
    bench.inbox.close()
    notifier.join(60)
    assert heard == [(replica, Command.NOTIFY) for replica in (1, 2, 0)] + [
        (n, Command.CLOSE) for n in range(3)
    ]


def test_a_replicas_refusal_stays_one():
    (bench := Bench(1)).issue(1)
    bench.ask(0, 1)
    (handle,) = bench.handles
    with pytest.raises(InputError, match="no such field"):
        bench.router.fail(handle, RequestFailed(min(handle.open), Failed.of(InputError("no such field"))))
