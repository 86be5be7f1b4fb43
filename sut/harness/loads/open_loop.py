"""An open loop: each query is sent at its own time, whether or not the earlier ones are answered."""

import time
from collections.abc import Callable, Iterable

from sut.harness.dispatcher import Dispatcher, Query

LOOK_SECONDS = 0.05


class Tally:
    """Counts the queries that are sure to miss each limit, finished or not."""

    def __init__(self, limits: dict[str, float]) -> None:
        self.limits = limits
        self.open: list[Query] = []
        self.latencies: dict[str, list[float]] = {name: [] for name in limits}
        self.sent = self.tokens = 0
        self._late = dict.fromkeys(limits, 0)

    def add(self, query: Query) -> None:
        self.open.append(query)
        self.sent += 1

    def late(self) -> dict[str, int]:
        now, late, queries = time.perf_counter(), dict(self._late), self.open
        self.open = []
        for query in queries:
            finished = bool(query.finished_at)
            latencies = query.latencies(now)
            if finished:
                self.tokens += len(query.output)
            else:
                self.open.append(query)
            for name, limit in self.limits.items():
                late[name] += latencies[name] > limit
                if finished:
                    self._late[name] += latencies[name] > limit
                    self.latencies[name].append(latencies[name])
        return late


def send_on_schedule(
    dispatcher: Dispatcher,
    delays: Iterable[float],
    send: Callable[[float], None],
    gives_up: Callable[[], bool],
) -> None:
    """`delays` are in seconds from now, and `send` gets the time due. Returns when all are done."""
    start = next_look = time.perf_counter()
    rest = iter(delays)
    delay = next(rest, None)
    while delay is not None:
        now = time.perf_counter()
        if now >= next_look:
            busy = time.thread_time()  # which no stall lengthens
            if gives_up():
                break
            # Looking holds the GIL, so it gets at most a twentieth of the time.
            next_look = now + max(LOOK_SECONDS, 20 * (time.thread_time() - busy))
        if now >= start + delay:
            send(start + delay)
            delay = next(rest, None)
        else:
            time.sleep(min(start + delay, next_look) - now)
    dispatcher.drain()
