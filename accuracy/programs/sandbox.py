"""One command in bubblewrap, without the network or the user's files, and watched from outside."""

from __future__ import annotations

import os
import resource
import selectors
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event

from accuracy.programs.usage import can_watch, threads_on_machine, usage_of
from qsl.files import MIB

# docs/scoring.md lists the limits.
MAX_MEMORY = 4096 * MIB
MAX_FILES = 256 * MIB
MAX_OUTPUT = 64 * MIB
MAX_THREADS = 128
START_SECONDS = 100
KILLED = "it was ended by SIGKILL"
_POLL_SECONDS = 0.05
_EXCERPT = 500
_LEAST_SHARE = 0.05  # of the clock's time counts, since work can be hidden in processes too brief to see
_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache")
_ENVIRONMENT = {"PATH": "/usr/local/bin:/usr/bin:/bin", "HOME": "/tmp", "LANG": "C.UTF-8"}
_INSTALL = "`sudo apt install bubblewrap`"


class Lacking(Exception):
    """No verdict can be had on this machine. The text completes "These rows need ..."."""


class NotPassed(Exception):
    """The program did not pass, and the text says why."""


class Cancelled(Exception):
    pass


@dataclass(frozen=True)
class Invocation:
    words: Sequence[str]
    mounts: Mapping[str, Path] = field(default_factory=dict)  # read-only, by their place inside
    environment: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)  # texts to put into its working folder
    talks: bool = False  # its descriptor 0 stays a socket, for `send` and `reply`
    out: Path | None = None  # a folder that it may write as /out. Never for a model's text


class Sandbox:
    """It must be closed by the thread that started it, or while that lives: it dies with that thread."""

    def __init__(self, command: Invocation, cancelled: Event) -> None:
        self._cancelled, self._cpu_seconds, self._polled = cancelled, 0.0, time.monotonic()
        self._replies, self._stdout, self._stderr = bytearray(), bytearray(), bytearray()
        self._stack = ExitStack()
        try:
            self._start(command)
            self.reply(START_SECONDS)
        except BaseException as error:
            self.close()
            if isinstance(error, NotPassed | OSError):
                raise Lacking(
                    f"a sandbox, and bubblewrap cannot start one here ({error}). It needs user namespaces, "
                    f"which Docker's defaults and AppArmor may forbid. To install it: {_INSTALL}"
                ) from error
            raise

    def __enter__(self) -> Sandbox:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._stack.close()

    def send(self, line: bytes) -> None:
        with suppress(ConnectionError):  # `reply` then says how it ended
            self._socket.sendall(line)
            self._socket.sendall(b"\n")

    def reply(self, seconds: float) -> bytes:
        self._wait(lambda: b"\n" in self._replies, seconds)
        line, found, self._replies = self._replies.partition(b"\n")
        if not found:
            raise NotPassed(self._ending() or "it ended early, with exit code 0")
        return bytes(line)

    def finish(self, seconds: float) -> tuple[bytearray, bytearray]:
        """Its stdout and stderr, if it exits with 0."""
        self._wait(lambda: False, seconds)
        if ending := self._ending():
            raise NotPassed(ending)
        return self._stdout, self._stderr

    def _start(self, command: Invocation) -> None:
        if not (bubblewrap := shutil.which("bwrap")):
            raise Lacking(f"the sandbox bubblewrap, which is for Linux. To install it: {_INSTALL}")
        if not can_watch():
            raise Lacking("a kernel that lists a process's children in /proc, so that limits can be enforced")
        _check_own_limits()
        self._socket, theirs = socket.socketpair()
        self._stack.enter_context(self._socket)
        with theirs, ExitStack() as opened:
            files = {}
            for name, text in command.files.items():
                file = opened.enter_context(os.fdopen(os.memfd_create(name), "w+b"))
                file.write(text.encode(errors="replace"))
                file.seek(0)
                files[name] = file.fileno()
            self._process = subprocess.Popen(
                [bubblewrap, *_arguments(command, files)],
                stdin=theirs.fileno(),
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env={**_ENVIRONMENT, **command.environment},
                pass_fds=list(files.values()),
                start_new_session=True,  # Ctrl-C must not look like the program's own failure
            )
        self._stack.enter_context(self._process)
        self._stack.callback(self._process.kill)
        self._selector = self._stack.enter_context(selectors.PollSelector())
        assert self._process.stdout and self._process.stderr
        self._selector.register(self._socket, selectors.EVENT_READ, lambda: self._replies)
        self._selector.register(self._process.stdout, selectors.EVENT_READ, lambda: self._stdout)
        self._selector.register(self._process.stderr, selectors.EVENT_READ, lambda: self._stderr)

    def _wait(self, done: Callable[[], bool], seconds: float) -> None:
        """Bubblewrap holds all three streams, so they end when it does."""
        spent, start = 0.0, time.monotonic()
        while not done() and self._selector.get_map():
            if self._cancelled.is_set():
                raise Cancelled
            if spent > seconds:
                raise NotPassed(f"it took more than {seconds:g} s")
            for stream, _ in self._selector.select(_POLL_SECONDS):
                chunk = b""
                with suppress(ConnectionError):
                    chunk = os.read(stream.fd, 1 << 16)
                stream.data().extend(chunk)
                if not chunk:
                    self._selector.unregister(stream.fd)
            if len(self._replies) + len(self._stdout) + len(self._stderr) > MAX_OUTPUT:
                raise NotPassed(f"it printed more than {MAX_OUTPUT // MIB} MiB")
            if (now := time.monotonic()) - self._polled >= _POLL_SECONDS:
                spent += self._poll(now - max(self._polled, start))
                self._polled = now

    def _poll(self, elapsed: float) -> float:
        """Enforces the limits. Returns the share of `elapsed` that was not spent in waiting for a core."""
        usage = usage_of(self._process.pid, MAX_THREADS)
        if usage.threads > MAX_THREADS:
            raise NotPassed(f"it had more than {MAX_THREADS} processes and threads")
        if usage.memory > MAX_MEMORY:
            raise NotPassed(f"it used more than {MAX_MEMORY // MIB:,} MiB of memory")
        if usage.file_bytes > MAX_FILES:
            raise NotPassed(f"it wrote more than {MAX_FILES // MIB} MiB of files")
        worked, self._cpu_seconds = max(usage.cpu_seconds - self._cpu_seconds, 0), usage.cpu_seconds
        slept = 0 if usage.runnable else min(elapsed, 1)  # a longer gap means that we were suspended
        return min(elapsed, max(worked + slept, _LEAST_SHARE * min(elapsed, 1)))

    def _ending(self) -> str:
        code = self._process.wait()
        if code < 0:
            raise Lacking(f"a sandbox that is left alone: one was ended from outside, by signal {-code}")
        if code == 128 + signal.SIGKILL:
            return KILLED
        names = {128 + each.value: f"it was ended by {each.name}" for each in signal.Signals}
        printed = (self._stderr.strip() or self._stdout.strip())[:_EXCERPT].decode(errors="replace")
        return ": ".join(filter(None, [names.get(code, f"exit code {code}"), printed])) if code else ""


def _check_own_limits() -> None:
    """A program inherits them, and a right one would fail under less than it is due."""
    for flag, allowed, due in (
        ("-d", resource.getrlimit(resource.RLIMIT_DATA)[1], MAX_MEMORY),
        ("-v", resource.getrlimit(resource.RLIMIT_AS)[0], MAX_MEMORY),
        ("-f", resource.getrlimit(resource.RLIMIT_FSIZE)[1], MAX_FILES),
    ):
        if allowed != resource.RLIM_INFINITY and allowed < due:
            raise Lacking(
                f"{due // MIB:,} MiB, and `ulimit {flag}` allows less. Score them without that limit"
            )


def _arguments(command: Invocation, files: Mapping[str, int]) -> list[str]:
    """Only flags that bubblewrap 0.4 has."""
    words = ["--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    words += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp", "--chdir", "/tmp"]
    for place, source in {**{path: path for path in _SYSTEM}, **command.mounts}.items():
        words += ["--ro-bind-try", str(source), place]
    for name, descriptor in files.items():
        words += ["--file", str(descriptor), f"/tmp/{name}"]
    if command.out:
        words += ["--bind", str(command.out), "/out"]
    words += ["--remount-ro", "/dev", "--remount-ro", "/"]
    # These hold between two polls. Before Linux 5.14, the user's threads outside count towards nproc too.
    threads = threads_on_machine() + 8 * MAX_THREADS
    words.append("prlimit")
    for name, limit in {"data": MAX_MEMORY, "fsize": MAX_FILES, "nproc": threads, "core": 0}.items():
        _, allowed = resource.getrlimit(getattr(resource, f"RLIMIT_{name.upper()}"))
        words.append(f"--{name}={limit if allowed == resource.RLIM_INFINITY else min(limit, allowed)}")
    # The empty line tells a sandbox that did not start from a program that failed.
    started = 'echo >&0 && exec "$@"' + ("" if command.talks else " </dev/null")
    return [*words, "sh", "-c", started, "sh", *command.words]
