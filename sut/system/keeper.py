"""Runs another's program, and ends it and all that it started once our input closes.

The input closes however our parent ends. The program gets SIGTERM first, since `docker run` and `srun` pass
that on, and would leave their work running if they were killed. This file runs as a script.
"""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import time

import psutil

GRACE_SECONDS = 15
KILL_SECONDS = 30  # a GPU's driver may take long to let a process go
POLL_SECONDS = 0.05
PR_SET_CHILD_SUBREAPER = 36
NOT_STARTED = 127


def _living() -> list[psutil.Process]:
    living = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            # A process whose first thread has ended shows as a zombie while its others still hold memory.
            if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                living.append(process)
    return living


def _signal(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def _end_all() -> None:
    _signal(_living(), signal.SIGTERM)
    kill_at = time.monotonic() + GRACE_SECONDS
    while (living := _living()) and time.monotonic() < kill_at + KILL_SECONDS:
        if time.monotonic() > kill_at:
            _signal(living, signal.SIGKILL)
        time.sleep(POLL_SECONDS)


def main() -> None:
    """The program writes to our stderr. Our stdout gets its exit code, if it ends by itself."""
    if sys.platform == "linux":  # its orphans become our children, even those that left its session
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        program = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL, stdout=2, start_new_session=True)
    except OSError as error:
        print(f"{sys.argv[1]} cannot be started: {error.strerror}", file=sys.stderr)
        os.write(1, b"%d" % NOT_STARTED)
        return
    try:
        while not select.select([0], [], [], 4 * POLL_SECONDS)[0]:
            if (code := program.poll()) is not None:
                os.write(1, b"%d" % code)
                break
    finally:
        _end_all()


if __name__ == "__main__":
    main()
