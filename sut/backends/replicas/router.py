"""Shares one queue among the replicas. A request stays in it until a replica has room.

A replica asks for requests only after it is notified that some wait, so its engine loses no time on an empty
queue. The least loaded replica is notified first and the others soon after, so no request waits for a busy
replica while another has room. Only a prefix cache is worth such a wait.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Sequence

from qsl import InputError
from sut.backends.base import WARM_UP_SAMPLES
from sut.backends.relay import Cancel, RequestFailed, Tokens
from sut.backends.replicas.affinity import Affinity
from sut.backends.replicas.handle import ReplicaFailure, ReplicaHandle
from sut.backends.replicas.messages import Ask, Assign, Command, Grant
from sut.request import Inbox, Request
from sut.system.streams import print_error

# An engine stands still while it asks. So while Offline's queue is long, a replica gets more requests than it
# has room for: up to MOST_AHEAD, and at most 1/AHEAD_PARTS of its share of the queue. That is so few that
# even a slow replica has finished them before the queue is empty.
MOST_AHEAD, AHEAD_PARTS = 32, 16
HEAD_START_SECONDS = 0.002  # for the notified replicas to ask, before more are notified
BACKLOG_SECONDS = 0.02  # between looks at the queue, once every replica has been notified


class Router:
    def __init__(
        self,
        replicas: Sequence[ReplicaHandle],
        inbox: Inbox,
        waiting: Callable[[], int],
        offline: bool,
        affinity: Affinity | None = None,
    ) -> None:
        """`waiting` counts the requests in the inbox."""
        self._replicas, self._inbox, self._waiting, self._offline = replicas, inbox, waiting, offline
        self._affinity = affinity
        self._given = self._answers = self._answer_tokens = 0
        self._sending = threading.Lock()  # keeps `notified` in step with what the replica was last told
        self._emptied = threading.Event()

    def notify(self) -> None:
        """Tells replicas of waiting work until the inbox closes. Runs on a thread of its own."""
        while self._inbox.wait():
            self._emptied.clear()
            with self._sending:
                waiting = self._waiting()
                unaware = [
                    replica
                    for replica in self._replicas
                    if not replica.notified and self._warm_up_room(replica)
                ]
                unaware.sort(key=lambda replica: (len(replica.open), replica.given))
                for replica in unaware[:waiting]:
                    replica.notified = True
                    replica.send(Command.NOTIFY)
            if waiting:
                self._emptied.wait(HEAD_START_SECONDS if unaware else BACKLOG_SECONDS)
        with self._sending:
            for replica in self._replicas:
                replica.send(Command.CLOSE)

    def grant(self, replica: ReplicaHandle, ask: Ask) -> None:
        with self._sending:
            granted, ahead = [], self._ahead()
            for request in self._inbox.take(self._share(replica, ask.room and max(ask.room, ahead))):
                taker = replica
                if self._affinity and self._warm_up_room(replica) == math.inf:
                    taker = self._affinity.place(request, replica)
                taker.open[self._given] = request
                entry = self._given, request.index, request.prompt, request.rules
                self._given, taker.given = self._given + 1, taker.given + 1
                if taker is replica:
                    granted.append(entry)
                else:
                    taker.send(Assign([entry]))
            first = self._inbox.peek()
            shown = (first.index, first.prompt, first.rules) if first and not ask.room else None
            replica.notified = bool(first and (granted or shown))
            replica.send(Grant(granted, replica.notified, ahead > 1, shown))
        if not first:
            self._emptied.set()

    def _ahead(self) -> int:
        return min(MOST_AHEAD, self._waiting() // (AHEAD_PARTS * len(self._replicas))) if self._offline else 0

    def _warm_up_room(self, replica: ReplicaHandle) -> float:
        """No replica gets more than its warm-up samples until all have had theirs."""
        return (
            WARM_UP_SAMPLES - replica.given
            if self._given < WARM_UP_SAMPLES * len(self._replicas)
            else math.inf
        )

    def _share(self, replica: ReplicaHandle, room: int) -> int:
        """How many requests to grant: all that fit, or from a short queue as many as even out the load."""
        room, waiting = int(min(room, self._warm_up_room(replica))), self._waiting()
        if waiting >= room * len(self._replicas):
            return room
        idle = [other for other in self._replicas if not other.open and other is not replica]
        # Outside Offline latency counts, so no request is kept waiting for a replica that is busy now.
        peers = self._replicas if self._offline else [replica, *idle]
        level = (waiting + sum(map(self._work_left, peers))) / len(peers)
        # Grant at least one, unless this replica is busy and another is idle. Others that are merely less
        # loaded may have no room, and the request would then wait for nothing.
        least = 0 if replica.open and idle else 1
        return min(room, max(math.ceil(level - self._work_left(replica)), least))

    def _work_left(self, replica: ReplicaHandle) -> float:
        """How many answers' worth of tokens it still owes, if they are as long as the mean answer so far."""
        done = replica.open_tokens * self._answers / self._answer_tokens if self._answer_tokens else 0
        return max(len(replica.open) - done, 0)

    def record(self, replica: ReplicaHandle, message: Tokens) -> None:
        for update in message.updates():
            request_id, count, last = update.request_id, len(update.tokens), update.ended
            if (request := replica.open.get(request_id)) is None:  # it was cancelled
                continue
            if request.done and not last:
                self._cancel(replica, request_id)
                continue
            replica.tokens += count
            replica.open_tokens += count
            if last:  # first, since LoadGen may issue the next query as soon as it has the last token
                length = len(request.output) + count
                del replica.open[request_id]
                replica.open_tokens -= length
                replica.finished_at = time.monotonic()
                self._answers, self._answer_tokens = self._answers + 1, self._answer_tokens + length
            update.apply(request)
            if last:
                request.finish()

    def pass_on_cancels(self) -> None:
        """Of the requests that give no token just now. `record` sees those that do."""
        for replica in self._replicas:
            for request_id in [each for each, request in replica.open.items() if request.done]:
                self._cancel(replica, request_id)

    def _cancel(self, replica: ReplicaHandle, request_id: int) -> None:
        self._forget(replica, request_id)
        with self._sending:
            replica.send(Cancel(request_id))

    @staticmethod
    def _forget(replica: ReplicaHandle, request_id: int) -> Request:
        request = replica.open.pop(request_id)
        replica.open_tokens = sum(len(each.output) for each in replica.open.values())
        return request

    def fail(self, replica: ReplicaHandle, message: RequestFailed) -> None:
        if message.request_id not in replica.open:  # it was cancelled
            return
        request, error = self._forget(replica, message.request_id), message.error
        print_error(error.trace)
        kind = InputError if error.refusal else ReplicaFailure  # a server tells its client which
        request.fail(kind(f"{replica.placement} failed on sample {request.index}: {error.cause}"))
