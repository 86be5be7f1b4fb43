"""A replica's process: it loads the SUT and serves until its node agent kills it."""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NoReturn

from sut.backends import SUT, find_sut
from sut.backends.coroutines import complete
from sut.backends.facts import facts_of
from sut.backends.loaded_code import ImportWatch
from sut.backends.relay import Relay, RemoteInbox
from sut.backends.replicas.messages import Closed, Loaded
from sut.system import host
from sut.system.child import Parent


def run_replica(driver: Parent) -> NoReturn:
    setup = driver.receive()
    relay = Relay(driver.send, streams=setup.needs.streams)
    inbox = RemoteInbox(relay, driver.send)
    threading.Thread(target=_listen, args=[driver, inbox], name="listen", daemon=True).start()
    imports = ImportWatch(setup.options.device)
    sut = find_sut(setup.options.device)[1](replace(setup, watcher=driver))
    complete(sut.load)
    # Sending a first token and receiving requests must not wait on a garbage collection or for the GIL.
    gc.freeze()
    sys.setswitchinterval(0.0005)
    driver.send(Loaded(str(sut.engine), str(sut.dtype), bool(sut.sorts_by_length), tuple(sut.decodings)))
    threading.Thread(target=relay.keep_flushing, name="flush", daemon=True).start()
    with ThreadPoolExecutor(1, "serve") as thread:
        thread.submit(_serve, sut, inbox).result()
    relay.flush()
    closed = Closed(facts_of(sut, driver), host.peak_memory(), imports.loaded())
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


def _serve(sut: SUT, inbox: RemoteInbox) -> None:
    complete(sut.serve, inbox)
    if not inbox.closed:
        raise RuntimeError("serve() returned while its inbox was open")
