"""Shares one queue among the replicas. A request stays in it until a replica has room.

A replica asks only after a knock, so an empty queue costs its engine nothing. Knocks go to the least loaded
first, and soon to the others, so no request waits for a busy replica while another has room.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Sequence

from sut.hardware.base import WARM_UP_SAMPLES
from sut.hardware.replicas.link import Link
from sut.hardware.replicas.messages import Ask, Call, Grant, Tokens
from sut.request import Inbox

# An engine stands still while it asks. From Offline's long queue it therefore gets several at a time, but so
# small a part of its share that even a slow replica is done with them before the end.
MOST_AHEAD, AHEAD_PARTS = 32, 16
HEAD_START_SECONDS = 0.002
BACKLOG_SECONDS = 0.02  # between looks while every replica knows of the work


class Router:
    def __init__(
        self, links: Sequence[Link], inbox: Inbox, waiting: Callable[[], int], offline: bool
    ) -> None:
        """`waiting` counts the requests in the inbox."""
        self._links, self._inbox, self._waiting, self._offline = links, inbox, waiting, offline
        self._given = self._answers = self._answer_tokens = 0
        self._sending = threading.Lock()  # keeps `knocked` in step with what the replica was last told
        self._emptied = threading.Event()

    def knock(self) -> None:
        """Tells replicas of waiting work until the inbox closes. Runs on a thread of its own."""
        while self._inbox.wait():
            self._emptied.clear()
            with self._sending:
                waiting = self._waiting()
                unaware = [link for link in self._links if not link.knocked and self._warm_up_room(link)]
                for link in sorted(unaware, key=lambda link: (len(link.open), link.given))[:waiting]:
                    link.knocked = True
                    link.send(Call.KNOCK)
            if waiting:
                self._emptied.wait(HEAD_START_SECONDS if unaware else BACKLOG_SECONDS)
        with self._sending:
            for link in self._links:
                link.send(Call.CLOSE)

    def grant(self, link: Link, ask: Ask) -> None:
        with self._sending:
            granted, ahead = [], self._ahead()
            for request in self._inbox.take(self._share(link, ask.room and max(ask.room, ahead))):
                link.open[self._given] = request
                granted.append((self._given, request.index, request.prompt, request.rules))
                self._given += 1
            link.given += len(granted)
            first = self._inbox.peek()
            shown = (first.index, first.prompt, first.rules) if first and not ask.room else None
            link.knocked = bool(first and (granted or shown))
            link.send(Grant(granted, link.knocked, ahead > 1, shown))
        if not first:
            self._emptied.set()

    def _ahead(self) -> int:
        return min(MOST_AHEAD, self._waiting() // (AHEAD_PARTS * len(self._links))) if self._offline else 0

    def _warm_up_room(self, link: Link) -> float:
        return WARM_UP_SAMPLES - link.given if self._given < WARM_UP_SAMPLES * len(self._links) else math.inf

    def _share(self, link: Link, room: int) -> int:
        """All that it has room for, until the queue runs low. Then what leaves the replicas level."""
        room, waiting = int(min(room, self._warm_up_room(link))), self._waiting()
        if waiting >= room * len(self._links):
            return room
        idle = [other for other in self._links if not other.open and other is not link]
        # Where latency counts, nothing is kept back for a replica that is busy now.
        peers = self._links if self._offline else [link, *idle]
        level = (waiting + sum(map(self._work_left, peers))) / len(peers)
        # A busy replica may be full, so only an idle one is reason enough to give this one nothing.
        least = 0 if link.open and idle else 1
        return min(room, max(math.ceil(level - self._work_left(link)), least))

    def _work_left(self, link: Link) -> float:
        """In whole answers, supposing them as long as those so far."""
        done = link.open_tokens * self._answers / self._answer_tokens if self._answer_tokens else 0
        return max(len(link.open) - done, 0)

    def record(self, link: Link, message: Tokens) -> None:
        for ticket, tokens, last in message.answers:
            request = link.open[ticket]
            link.tokens += len(tokens)
            link.open_tokens += len(tokens)
            if last:  # before LoadGen hears of it, and SingleStream issues the next
                length = len(request.output) + len(tokens)
                del link.open[ticket]
                link.open_tokens -= length
                link.finished_at = time.monotonic()
                self._answers, self._answer_tokens = self._answers + 1, self._answer_tokens + length
            request.extend(tokens)
            if last:
                request.finish()
