"""What runs in the child. It imports little, so that the job alone decides how long a start takes."""

from __future__ import annotations

import contextlib
import faulthandler
import logging.handlers
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from typing import NoReturn

from sut.progress import Watcher
from sut.system.messages import Failed, Notice, ProgressUpdate
from sut.system.streams import guard_streams


class Parent(Watcher):
    """The parent, as a job sees it. Any thread may send."""

    def __init__(self, connection: Connection) -> None:
        self.receive = connection.recv
        self.describe_error: Callable[[BaseException], object] = Failed.of  # a job may put its own here
        self._connection = connection
        self._sending, self._ending = threading.Lock(), threading.RLock()

    def send(self, message: object, descriptor: int | None = None) -> None:
        """The parent takes an open `descriptor` with `recv_handle`, straight after the message."""
        with self._sending, contextlib.suppress(OSError):  # the parent has gone, and this process is next
            self._connection.send(message)
            if descriptor is not None:
                send_handle(self._connection, descriptor, os.getppid())

    put_nowait = send  # makes it a queue for logging's QueueHandler

    def progress(self, stage: str, done: int = 0, total: int | None = None, detail: str = "") -> None:
        self.send(ProgressUpdate(stage, done, total))

    def inform(self, message: str) -> None:
        self.send(Notice(message, warns=False))

    def notice(self, message: str) -> None:
        self.send(Notice(message, warns=True))

    def end(self, last_message: object) -> NoReturn:
        """Sends it and waits to be killed. An ordinary exit could hang on a stuck thread or driver."""
        self._ending.acquire()  # never released, so only the first thread to end or fail is heard
        with contextlib.suppress(OSError, ValueError):  # a backend may have closed or replaced it
            sys.stdout.flush()
        self.send(last_message)
        while True:
            threading.Event().wait()

    def fail(self, error: BaseException) -> NoReturn:
        self._ending.acquire()
        self.end(self.describe_error(error))


def _start_lifeline() -> None:
    """A shell kills this process group once our input closes, which it does however the parent ends.

    A thread could not do that while native code holds the GIL.
    """
    subprocess.Popen(["/bin/sh", "-c", "read _; kill -s KILL 0"])
    with open(os.devnull) as nothing:  # noqa: PTH123
        os.dup2(nothing.fileno(), 0)  # a job that reads its input must not wait for the parent's end


def main() -> None:
    guard_streams(stdout_holds_results=False)
    faulthandler.enable()  # a crash in native code prints where it happened
    connect = pickle.load(sys.stdin.buffer)
    _start_lifeline()
    parent = Parent(connect())
    job, log_levels = parent.receive()
    for name, level in log_levels.items():
        logger = logging.getLogger(name)
        logger.setLevel(max(level, 1))  # 0 would mean the root logger's level
        logger.addHandler(logging.handlers.QueueHandler(parent))  # type: ignore[arg-type]
        logger.propagate = False  # a library may give the root logger a handler, which would print them too
    threading.excepthook = lambda failure: parent.fail(failure.exc_value or failure.exc_type())
    try:
        job(parent)
    except BaseException as error:
        parent.fail(error)
