"""What the processes in a sandbox are using, as the kernel reports it."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from qsl.cpus import read

_TICKS, _PAGE = os.sysconf("SC_CLK_TCK"), os.sysconf("SC_PAGE_SIZE")
_BUBBLEWRAPS = 2  # one process waits outside the sandbox, and its child is the first inside


@dataclass
class Usage:
    cpu_seconds: float = 0
    memory: int = 0
    file_bytes: int = 0
    threads: int = 0
    runnable: bool = False  # some thread has a core or waits for one


def usage_of(bubblewrap: int, most_threads: int) -> Usage:
    """It stops counting above `most_threads`, since a program may fork faster than it can be counted."""
    usage, pending = Usage(), [(bubblewrap, 0)]
    while pending and usage.threads <= most_threads:
        pid, depth = pending.pop()
        with suppress(OSError, IndexError):  # it has just ended
            fields = _status(Path(f"/proc/{pid}"))
            usage.cpu_seconds += sum(map(int, fields[11:15])) / _TICKS  # with that of its ended children
            usage.memory += int(fields[21]) * _PAGE
            for thread in Path(f"/proc/{pid}/task").iterdir():
                usage.threads += depth >= _BUBBLEWRAPS
                usage.runnable |= _status(thread)[:1] == ["R"]
                pending += [(int(child), depth + 1) for child in read(thread / "children").split()]
            if depth >= _BUBBLEWRAPS:
                folder = os.statvfs(f"/proc/{pid}/root/tmp")
                inodes = (folder.f_files - folder.f_ffree) * _PAGE  # an empty file costs memory too
                usage.file_bytes = (folder.f_blocks - folder.f_bfree) * folder.f_frsize + inodes
    return usage


def _status(folder: Path) -> list[str]:
    """The fields after the name, which a program may set to any bytes."""
    return (folder / "stat").read_bytes().rpartition(b")")[2].decode().split()


def can_watch() -> bool:
    return Path("/proc/thread-self/children").exists()


def threads_on_machine() -> int:
    return int(read(Path("/proc/loadavg")).split()[3].partition("/")[2])
