"""An open loop: each query is sent at its own time, whether or not the earlier ones are answered."""

import time
from collections.abc import Callable, Iterable

from sut.harness.dispatcher import Dispatcher, Query

LOOK_SECONDS = 0.05


def send_on_schedule(
    dispatcher: Dispatcher,
    schedule: Iterable[tuple[int, float]],
    on_sent: Callable[[Query], None],
    gives_up: Callable[[], bool],
) -> None:
    """`schedule` has each row with its seconds from now. Returns once all that were sent are answered."""
    start = next_look = time.perf_counter()
    rest = iter(schedule)
    due = next(rest, None)
    while due:
        now, (row, delay) = time.perf_counter(), due
        if now >= next_look:
            if gives_up():
                break
            # Looking holds the GIL, so it gets at most a twentieth of the time.
            next_look = now + max(LOOK_SECONDS, 20 * (time.perf_counter() - now))
        if now >= start + delay:
            dispatcher.submit([query := dispatcher.query(row, start + delay)])
            on_sent(query)
            due = next(rest, None)
        else:
            time.sleep(min(start + delay, next_look) - now)
    dispatcher.drain()
