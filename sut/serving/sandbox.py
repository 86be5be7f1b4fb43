"""Work on a client's input that may take any time or memory, in a child process that can be killed."""

from __future__ import annotations

import os
import queue
import resource
import signal
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import psutil

from sut.system.child import Parent
from sut.system.parent import Child, end, receive, send, start

MEMORY_MIB = 256


class Unfinished(Exception):
    """Its message says why the work gave no text."""


class Sandbox:
    """Any thread may call `run`. Each call has a process to itself, and sound ones are used again."""

    def __init__(self, load: Callable[[], Callable[..., str]], cpu_seconds: float = 0) -> None:
        """`load` runs once in each process, and gives the work. `cpu_seconds` limits each call."""
        self._job = partial(_work_for_ever, load, cpu_seconds)
        self._idle: queue.SimpleQueue[tuple[Child, Connection]] = queue.SimpleQueue()

    def warm_up(self) -> None:
        self._idle.put(self._start())

    def _start(self) -> tuple[Child, Connection]:
        child, connection = start(self._job)
        receive(connection)  # so that its start does not count as the work's time
        return child, connection

    def run(self, seconds: float, *arguments: Any) -> str:
        try:
            child, connection = self._idle.get_nowait()
        except queue.Empty:
            child, connection = self._start()
        send(connection, arguments)
        text, problem = None, f"it took longer than {seconds} s"
        try:
            if connection.poll(seconds):
                text, problem = receive(connection)
                self._idle.put((child, connection))
            else:
                end(child, connection)
        except (EOFError, OSError):
            problem = "it crashed the process that ran it"
            end(child, connection)
        if text is None:
            raise Unfinished(problem)
        return text

    def close(self) -> None:
        with suppress(queue.Empty):
            while True:
                end(*self._idle.get_nowait())


def _work_for_ever(load: Callable[[], Callable[..., str]], cpu_seconds: float, parent: Parent) -> NoReturn:
    work = load()
    limit = psutil.Process().memory_info().vms + MEMORY_MIB * 2**20
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    parent.send(None)
    # The timer's signal ends the work even in native code. A fork takes the blow, so nothing is loaded anew.
    while cpu_seconds and (fork := os.fork()):
        if os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1]) != -signal.SIGPROF:
            os._exit(1)
        parent.send((None, f"it took more than {cpu_seconds} s of the processor's time"))
    while True:
        arguments = parent.receive()
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        outcome = _outcome(work, arguments)
        signal.setitimer(signal.ITIMER_PROF, 0)
        parent.send(outcome)


def _outcome(work: Callable[..., str], arguments: tuple[Any, ...]) -> tuple[str | None, str]:
    try:
        return work(*arguments), ""
    except MemoryError:
        return None, f"it needs more than {MEMORY_MIB} MiB"
    except Exception as error:  # a template is a program, and may raise anything
        return None, f"it fails: {str(error)[:400]!a}"
