"""Runs the methods that a SUT has written as `async def`."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from sut.request import Inbox, Request

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop


@functools.cache
def _loop() -> AbstractEventLoop:
    """One for the process, since what `load` makes is bound to its loop, and its tasks must go on running."""
    import asyncio  # here, since few SUTs need it

    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="coroutines", daemon=True).start()
    return loop


def _start(work: Awaitable[Any]) -> Future[Any]:
    import asyncio

    async def awaiting() -> Any:
        return await work

    return asyncio.run_coroutine_threadsafe(awaiting(), _loop())


def is_async(method: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(method) or inspect.iscoroutinefunction(inspect.unwrap(method))


def complete(method: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a SUT's method, plain or async, and returns once it has ended."""
    result = method(*arguments)
    return _start(result).result() if inspect.isawaitable(result) else result


def serve_until_closed(serve: Callable[[Inbox], Any], inbox: Inbox) -> None:
    complete(serve, inbox)
    if not inbox.closed:
        raise RuntimeError("serve() returned while its inbox was open")


class OverlappingCalls:
    """Continuous batching for an async `generate`: a request that ends makes room for another at once."""

    def __init__(self, generate: Callable[[list[Request]], Any], room: int) -> None:
        self._generate, self._room = generate, room
        self._open: set[Request] = set()
        self._done: set[Request] = set()  # of those, the ones whose room is about to be free
        self._calls: set[Future[None]] = set()
        self._changed = threading.Condition()
        self._ended: Future[None] = Future()

    def serve(self, inbox: Inbox) -> None:
        # On another thread, so that this one can raise a call's error while the inbox is empty.
        threading.Thread(target=self._feed, args=[inbox], name="feed", daemon=True).start()
        self._ended.result()

    def _feed(self, inbox: Inbox) -> None:
        while self._has_room() and inbox.wait():
            if batch := inbox.take(self._room - len(self._open)):
                with self._changed:
                    self._open.update(batch)
                    for request in batch:
                        request.when_done(self._release)
                    self._calls.add(call := _start(self._call(batch)))
                call.add_done_callback(self._reap)
        with self._changed:
            self._changed.wait_for(lambda: not self._calls)
            if not self._ended.done():
                self._ended.set_result(None)

    def _has_room(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: len(self._open) < self._room or self._ended.done())
            return not self._ended.done()

    async def _call(self, batch: list[Request]) -> None:
        await self._generate(batch)
        for request in batch:
            request.finish()

    def _release(self, request: Request) -> None:
        # Not before the loop is next free, so that a batch which ends as one makes room for a whole batch.
        with self._changed:
            if not self._done:
                _loop().call_soon_threadsafe(self._make_room)
            self._done.add(request)

    def _make_room(self) -> None:
        with self._changed:
            self._open -= self._done
            self._done.clear()
            self._changed.notify_all()

    def _reap(self, call: Future[None]) -> None:
        error = RuntimeError("generate() was cancelled") if call.cancelled() else call.exception()
        with self._changed:
            self._calls.remove(call)
            if error and not self._ended.done():
                self._ended.set_exception(error)
            self._changed.notify_all()
