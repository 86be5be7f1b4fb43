"""Standard streams whose loss stops no run, and text that is safe to print on them."""

from __future__ import annotations

import errno
import io
import os
import re
import select
import sys
from contextlib import suppress
from typing import Any

_READER_GONE = (errno.EPIPE, errno.ECONNRESET, errno.EBADF, errno.EIO)  # EIO: the terminal has hung up


def inert(text: str) -> str:
    """Without the control characters that a terminal would obey."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", text)


def print_error(text: str) -> None:
    """An error or a traceback, which may quote a backend, a server or a file."""
    if sys.stderr:  # otherwise `print` would use stdout
        with suppress(OSError):
            print(inert(text).rstrip("\n"), file=sys.stderr)


def fill_closed_descriptors() -> None:
    """Otherwise the next file to be opened would take a closed stream's number, and get what is printed."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


class _Output(io.FileIO):
    """After a failed write it drops everything. Only a result that was wanted, and is lost, is an error."""

    def __init__(self, descriptor: int, holds_results: bool) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self._holds_results = holds_results

    def write(self, data: Any) -> int:
        try:
            while (written := super().write(data)) is None:  # a full pipe that does not block
                select.select([], [self], [])
            return written
        except OSError as error:
            with open(os.devnull, "w") as nothing:  # noqa: PTH123
                os.dup2(nothing.fileno(), self.fileno())
            if self._holds_results and error.errno not in _READER_GONE:
                raise OSError(error.errno, error.strerror, "stdout") from None
            return len(data)


class _ChildOutput(_Output):
    """What a backend prints. Its stderr is left alone, since a download draws its bars there."""

    def write(self, data: Any) -> int:
        return super().write(bytes(data).replace(b"\x1b", b"?"))


def guard_streams(stdout_holds_results: bool) -> None:
    """For the start of a process of our own. A program that imports `sut` keeps its streams."""
    fill_closed_descriptors()
    sys.stdin = sys.stdin or io.StringIO()
    output = _Output if stdout_holds_results else _ChildOutput
    sys.stdout = _text(output(1, stdout_holds_results), sys.stdout)
    sys.stderr = _text(_Output(2, holds_results=False), sys.stderr)


def _text(output: _Output, replaced: Any) -> io.TextIOWrapper:
    encoding = replaced and replaced.encoding
    return io.TextIOWrapper(io.BufferedWriter(output), encoding, "backslashreplace", line_buffering=True)
