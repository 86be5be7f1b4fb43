"""Harmless programs that run into each of the sandbox's walls."""

import os
import socket
import subprocess
import sys
import threading
from dataclasses import replace

import psutil
import pytest

from accuracy.programs import sandbox, tools
from accuracy.programs.sandbox import Cancelled, Invocation, Lacking, NotPassed, Sandbox
from qsl.files import MIB
from tests.waiting import wait_until

pytestmark = pytest.mark.slow


def start(code, cancelled=None):
    python = tools.python("mbxp")
    command = replace(python, words=[python.words[0], "-S", "-c", code], talks=False)
    return Sandbox(command, cancelled or threading.Event())


def run(code, seconds=20):
    with start(code) as box:
        return box.finish(seconds)[0].decode().strip()


def sleepers(marker):
    return [each for each in psutil.process_iter(["cmdline"]) if each.info["cmdline"] == ["sleep", marker]]


def test_it_sees_none_of_the_users_files_or_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("SUT_API_KEY", "made up")
    (tmp_path / "private").touch()
    paths = [str(tmp_path / "private"), __file__, "/etc/passwd"]
    code = f"import os; print([os.path.exists(path) for path in {paths}], 'SUT_API_KEY' in os.environ)"
    assert run(code) == "[False, False, False] False"


def test_a_marker_is_written_nowhere_that_lasts(tmp_path):
    for folder in (tmp_path, "/", "/usr", "/dev/shm", "/opt/scorer/inside"):
        with pytest.raises(NotPassed, match=r"Read-only file system|No such file"):
            run(f"open('{folder}/marker', 'w')")
    run("open('/tmp/marker', 'w')")
    assert run("import os; print(os.path.exists('/tmp/marker'))") == "False"
    assert not (tmp_path / "marker").exists()


def test_a_server_outside_cannot_be_reached():
    with socket.create_server(("127.0.0.1", 0)) as server:
        socket.create_connection(server.getsockname()).close()
        with pytest.raises(NotPassed, match="ConnectionRefusedError"):
            run(f"import _socket; _socket.socket().connect({server.getsockname()})")


@pytest.mark.parametrize(
    ("code", "why"),
    [
        ("while True: pass", "took more than 1 s"),
        ("import time; time.sleep(60)", "took more than 1 s"),
        ("import os; os.kill(os.getpid(), 19)", "took more than 1 s"),
        ("while True: print('x' * 9999)", "printed more than 1 MiB"),
        ("bytearray(400 << 20)", "MemoryError"),
        (
            "import os, time; os.fork(); os.fork(); x = b'x' * (40 << 20); time.sleep(60)",
            "more than 128 MiB of memory",
        ),
        ("import os, time\nfor _ in range(5): os.fork()\ntime.sleep(60)", "more than 16 processes"),
        (
            "import time\nfor n in range(9): open(str(n), 'w').write('x' * (1 << 20))\ntime.sleep(60)",
            "4 MiB of files",
        ),
    ],
)
def test_each_limit_ends_a_program(code, why, monkeypatch):
    limits = {"MAX_OUTPUT": MIB, "MAX_MEMORY": 128 * MIB, "MAX_THREADS": 16, "MAX_FILES": 4 * MIB}
    for name, limit in limits.items():
        monkeypatch.setattr(sandbox, name, limit)
    with pytest.raises(NotPassed, match=why):
        run(code, seconds=1 if "took" in why else 20)


def test_waiting_for_a_core_is_not_counted():
    core = min(os.sched_getaffinity(0))
    spin = f"import os, time; os.sched_setaffinity(0, [{core}])\nwhile time.process_time() < %s: pass\n"
    rivals = [subprocess.Popen([sys.executable, "-S", "-c", spin % 30]) for _ in range(6)]
    try:
        # With a seventh of the core, this takes three times its limit by the clock.
        assert run(spin % 0.4 + "print('done')", seconds=1) == "done"
    finally:
        for rival in rivals:
            rival.kill()
            rival.wait()


def test_cancelling_ends_even_a_detached_child():
    marker, cancelled = f"60.{os.getpid()}", threading.Event()
    with start(f"import os; os.system('setsid sleep {marker}')", cancelled) as box:
        wait_until(lambda: sleepers(marker))
        cancelled.set()
        with pytest.raises(Cancelled):
            box.finish(60)
    wait_until(lambda: not sleepers(marker))


def test_a_sandbox_that_cannot_start_is_no_failure_of_the_program(tmp_path):
    with pytest.raises(Lacking, match=r"cannot start one here.*apt install bubblewrap"):
        Sandbox(Invocation(["true"], out=tmp_path / "absent"), threading.Event())
