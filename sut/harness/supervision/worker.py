"""The supervised process. Every way out of it passes through the supervisor, which then kills it."""

from __future__ import annotations

import faulthandler
import subprocess
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from typing import NoReturn

from qsl import InputError
from sut.failure import RunFailure, is_out_of_room
from sut.harness.supervision.counters import Counter, open_board, outstanding_work
from sut.harness.supervision.messages import Ending, Phase, Reporter

PULSE_SECONDS = 0.05


def main(connection_descriptor: int, board_descriptor: int) -> NoReturn:
    faulthandler.enable()  # a crash in native code prints where it happened
    connection, board = Connection(connection_descriptor), open_board(board_descriptor)
    job, options, result = connection.recv()
    # The supervisor sends nothing more, so the read ends when it dies. A thread would need the GIL to act.
    subprocess.Popen(["/bin/sh", "-c", "read _; kill -s KILL 0"], stdin=connection_descriptor)
    reporter = Reporter(connection, board, result)
    ending = threading.Lock()  # the first thread to end the run keeps it, and any other waits there

    def end(outcome: Ending) -> NoReturn:
        sys.stdout.flush()
        reporter.end(outcome)
        while True:
            threading.Event().wait()

    def fail(error: BaseException) -> NoReturn:
        ending.acquire()
        if isinstance(error, InputError) and not reporter.claimed:
            end(Ending(refusal=str(error)))
        if isinstance(error, RunFailure):
            end(Ending(failure=str(error)))
        if is_out_of_room(error):
            cause = f"There is no room for the run's files: {error}."
            end(Ending(failure=cause) if reporter.claimed else Ending(refusal=cause))
        if not isinstance(error, InputError):
            traceback.print_exception(error)
        place = (
            outstanding_work(board) if reporter.phase is Phase.RUNNING else f"while {reporter.phase.value}"
        )
        end(Ending(failure=f"The run failed {place}: {type(error).__name__}: {error}"))

    def pulse() -> None:
        while True:
            board[Counter.PULSE] += 1
            time.sleep(PULSE_SECONDS)

    threading.Thread(target=pulse, name="pulse", daemon=True).start()
    threading.excepthook = lambda failure: fail(failure.exc_value or failure.exc_type())
    try:
        job(options, result, reporter, fail)
    except BaseException as error:
        fail(error)
    ending.acquire()
    end(Ending())
