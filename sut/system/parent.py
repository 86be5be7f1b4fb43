"""Starting a child, hearing from it and killing it."""

from __future__ import annotations

import contextlib
import logging
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from sut.system.child import Parent
from sut.system.messages import LOGGERS

# The child gets our import path. `python -m` would put the working folder first, where results trees keep
# folders named `accuracy`, and multiprocessing would import the caller's own script again.
_PROGRAM = "import sys; sys.path[:] = sys.argv[1:]; from sut.system.child import main; main()"


class Child:
    """A Python process in a group of its own. The whole group is killed if this process ends."""

    def __init__(
        self,
        connect: Callable[[], Connection],
        *,
        environment: Mapping[str, str] | None = None,
        descriptors: Sequence[int] = (),
        cpus: Sequence[int] = (),
        import_path: Sequence[str] = (),
        folder: str | None = None,
    ) -> None:
        """The child calls `connect`, which must be picklable, and then waits there for `send_job`.

        `environment` and `import_path` add to ours, and the open `descriptors` are inherited.
        """
        self._process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, *map(str, dict.fromkeys([*sys.path, *import_path]))],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=2,  # whatever a backend prints stays out of --json
            env={**os.environ, **(environment or {})},
            cwd=folder,
            pass_fds=descriptors,
            start_new_session=True,
        )
        assert self._process.stdin
        self._lifeline = self._process.stdin
        with contextlib.suppress(BrokenPipeError, ProcessLookupError):  # `exit_code` tells of an early death
            if cpus:  # before it can go on, so that its threads inherit them and its memory is near them
                os.sched_setaffinity(self._process.pid, cpus)
            self._lifeline.write(pickle.dumps(connect))

    def exit_code(self, wait_seconds: float | None = 0) -> int | None:
        """None if it is still running after the wait."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(wait_seconds)
        return None

    def kill(self) -> None:
        """Kills the processes that it started too."""
        if not self._lifeline.closed:  # by a second call, another group may have the same number
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._lifeline.close()


def start(job: Callable[[Parent], object], **settings: Any) -> tuple[Child, Connection]:
    """A child that runs `job`, and a pipe to it. The settings are those of Child."""
    connection, childs_end = multiprocessing.Pipe()
    with childs_end:
        settings["descriptors"] = [childs_end.fileno(), *settings.get("descriptors", ())]
        child = Child(partial(Connection, childs_end.fileno()), **settings)
    try:
        send_job(connection, job)
    except BaseException:
        child.kill()
        raise
    return child, connection


def end(child: Child, connection: Connection) -> None:
    child.kill()
    child.exit_code(wait_seconds=1)
    connection.close()


def send_job(connection: Connection, job: Callable[[Parent], object]) -> None:
    """The child exits if the job returns. If any of its threads raises, the child sends Failed."""
    send(connection, (job, {name: logging.getLogger(name).getEffectiveLevel() for name in LOGGERS}))


def send(connection: Connection, message: object) -> None:
    """A dead child is no error here. It is found by `receive` or `exit_code`, where its cause is known."""
    with contextlib.suppress(OSError):
        connection.send(message)


def receive(connection: Connection) -> Any:
    """The child's next message. A log record is given back too, once this process's loggers have had it."""
    try:
        message = connection.recv()
    except OSError as error:
        raise EOFError from error
    if isinstance(message, logging.LogRecord):
        logger = logging.getLogger(message.name)
        if logger.isEnabledFor(message.levelno):
            logger.handle(message)
    return message
