"""Runs another's program, and ends it and all that it started once our input closes.

The input closes however our parent ends. The program gets SIGTERM first, since `docker run` and `srun` pass
that on, and would leave their work running if they were killed. This file runs as a script.
"""

import contextlib
import ctypes
import itertools
import os
import pickle
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil

GRACE_SECONDS = 15
KILL_SECONDS = 30  # a GPU's driver may take long to let a process go
POLL_SECONDS = 0.05
LAST_WORDS_SECONDS = 1  # to copy them. A process that is left may hold the pipe open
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


def _copy_lines(source: int, hide: Callable[[str], str]) -> None:
    """To our stderr. Only whole lines go, since a read may end inside a secret."""
    rest = b""
    for more in itertools.chain(iter(partial(os.read, source, 2**16), b""), [b""]):
        rest += more
        end = max(rest.rfind(b"\n"), rest.rfind(b"\r")) + 1 if more else len(rest)
        lines, rest = rest[:end].decode(errors="surrogateescape"), rest[end:]
        with contextlib.suppress(OSError):  # a full disk must not block the program
            os.write(2, hide(lines).encode(errors="surrogateescape"))


def main() -> None:
    """Our stdin starts with the secrets to hide. Our stdout gets the code of a program that exits."""
    sys.path.append(str(Path(__file__).parents[2]))  # the program's environment may have another PYTHONPATH
    from sut.redaction import redact_words

    secrets, (source, output) = pickle.load(sys.stdin.buffer), os.pipe()
    if sys.platform == "linux":  # its orphans become our children, even those that left its session
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        program = subprocess.Popen(
            sys.argv[1:], stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
    except OSError as error:
        print(f"{sys.argv[1]} cannot be started: {error.strerror}", file=sys.stderr)
        os.write(1, b"%d" % NOT_STARTED)
        return
    os.close(output)
    hide = partial(redact_words, secrets=secrets)
    (copier := threading.Thread(target=_copy_lines, args=[source, hide], daemon=True)).start()
    try:
        while not select.select([0], [], [], 4 * POLL_SECONDS)[0]:
            if (code := program.poll()) is not None:
                copier.join(LAST_WORDS_SECONDS)
                os.write(1, b"%d" % code)
                break
    finally:
        _end_all()
        copier.join(LAST_WORDS_SECONDS)


if __name__ == "__main__":
    main()
