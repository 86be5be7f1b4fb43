"""A replica's process: it loads the SUT and serves until its node agent kills it."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NoReturn

from sut.backends import find_sut
from sut.backends.coroutines import complete, serve_until_closed
from sut.backends.facts import facts_of
from sut.backends.loaded_code import ImportWatch
from sut.backends.masks import prepare_masks
from sut.backends.occupancy import keep_reporting
from sut.backends.relay import Cancel, Relay
from sut.backends.replicas.messages import Ask, Assign, Closed, Command, Grant, Loaded
from sut.progress import Watcher
from sut.request import Inbox, Request
from sut.system import host
from sut.system.child import Parent


class RemoteInbox(Inbox):
    """Holds the requests granted to this replica, and asks the driver for more when the SUT wants more."""

    def __init__(self, relay: Relay, send: Callable[[object], None]) -> None:
        super().__init__(relay)
        self._relay, self._send = relay, send
        self._asking = threading.Lock()
        self._notified = False
        self._reply: Grant | None = None

    def hear(self, message: Command | Grant | Assign | Cancel) -> None:
        if isinstance(message, Cancel):
            if request := self._relay.find(message.request_id):
                self.withdraw(request)
                request.cancel()
            return
        with self._changed:
            if isinstance(message, Command):
                self._notified, self.closed = message is Command.NOTIFY, message is Command.CLOSE
            else:
                for request_id, row, prompt, rules in message.requests:
                    self._waiting.append(Request(row, prompt, rules, self._relay))
                    self._relay.expect(self._waiting[-1], request_id)
            if isinstance(message, Grant):
                self._notified, self._reply = message.more, message
                self._relay.unhurried = message.unhurried
            self._changed.notify_all()

    def _ask(self, room: int) -> Grant | None:
        with self._asking:
            if not self._notified:
                return None
            self._reply = None
            self._send(Ask(room))
            with self._changed:
                return self._changed.wait_for(lambda: self._reply)

    def wait(self) -> bool:
        # A SUT expects `take` to give a request once this has returned True. So one is fetched now: left in
        # the driver's queue, it could go to another replica first.
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._notified or self.closed)
                if self._waiting or self.closed:
                    return bool(self._waiting)
            self._ask(1)

    def peek(self) -> Request | None:
        # The request stays in the driver's queue. The SUT may look at it and decide not to take it, and
        # another replica must then be able to.
        if held := super().peek():
            return held
        reply = self._ask(0)
        return Request(*reply.first) if reply and reply.first else None

    def take(self, limit: int) -> list[Request]:
        if (room := limit - len(self._waiting)) > 0:
            self._ask(room)
        return super().take(limit)


def run_replica(driver: Parent) -> NoReturn:
    setup = driver.receive()
    relay = Relay(driver.send, streams=setup.needs.streams)
    inbox = RemoteInbox(relay, driver.send)
    threading.Thread(target=_listen, args=[driver, inbox], name="listen", daemon=True).start()
    imports = ImportWatch(setup.options.device)
    sut = find_sut(setup.options.device)[1](replace(setup, watcher=driver))
    complete(sut.load)
    if setup.needs.takes_clients:
        prepare_masks(sut.decodings, setup.model, setup.rules.eos)
        threading.Thread(target=keep_reporting, args=[sut, lambda: None, relay.tell], daemon=True).start()
    host.favour_latency()

    def state(watcher: Watcher) -> Closed:
        return Closed(facts_of(sut, watcher), host.peak_memory(), imports.loaded())

    loaded = Loaded(str(sut.engine), str(sut.dtype), bool(sut.sorts_by_length), tuple(sut.decodings))
    driver.send(loaded._replace(state=state(Watcher())) if setup.needs.early_facts else loaded)
    threading.Thread(target=relay.keep_flushing, name="flush", daemon=True).start()
    with ThreadPoolExecutor(1, "serve") as thread:
        thread.submit(serve_until_closed, sut.serve, inbox).result()
    relay.flush()
    closed = state(driver)
    try:
        complete(sut.close)
    except Exception as error:
        driver.notice(f"A replica's close() failed: {type(error).__name__}: {error}. The result stands.")
    driver.end(closed)


def _listen(driver: Parent, inbox: RemoteInbox) -> None:
    with contextlib.suppress(EOFError, OSError):
        while True:
            inbox.hear(driver.receive())
    os.killpg(0, signal.SIGKILL)  # the driver has gone, which Ray may be slow to tell the node agent
