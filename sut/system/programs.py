"""Another's program, such as a server, that runs with a log and does not outlive this process."""

from __future__ import annotations

import fcntl
import os
import pickle
import select
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from sut.redaction import known

KEEPER = Path(__file__).with_name("keeper.py")


class KeptProgram:
    def __init__(
        self,
        words: Sequence[str],
        environment: Mapping[str, str],
        log: Path | None = None,
        folder: Path | None = None,
    ) -> None:
        """It runs in `folder`. Its output goes to `log` or a new temporary file, less the known secrets."""
        if not log:
            descriptor, name = tempfile.mkstemp(prefix="sut-server-", suffix=".log")
            os.close(descriptor)
        self.log = log or Path(name)
        self._code: int | None = None
        with self.log.open("ab") as output, self.log.open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # the keeper alone goes on to hold it, for `wait_for_end`
            self._keeper = subprocess.Popen(
                [sys.executable, KEEPER, *words],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                env=environment,
                cwd=folder,
                pass_fds=[lock.fileno()],
                start_new_session=True,  # it must outlast the killing of our group
            )
        assert self._keeper.stdin
        pickle.dump(known(), self._keeper.stdin)
        self._keeper.stdin.flush()

    def exit_code(self, wait_seconds: float = 0) -> int | None:
        """None if it is still running after the wait."""
        assert self._keeper.stdout
        poll = select.poll()  # `select` takes no descriptor above 1,023
        poll.register(self._keeper.stdout, select.POLLIN)
        if self._code is None and poll.poll(1000 * wait_seconds):
            self._code = int(os.read(self._keeper.stdout.fileno(), 16) or self._keeper.wait())
        return self._code

    def end(self) -> None:
        self._keeper.communicate()


def wait_for_end(log: Path) -> None:
    """For any process: returns once the program of this log, and all that it started, has ended."""
    with log.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
