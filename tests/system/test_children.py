"""What the supervised worker, the replicas and the Gaudi ranks all rely on."""

import contextlib
import logging
import os
import signal
import subprocess
import sys
from functools import partial

import pytest

from sut.system.messages import Failed, Notice, ProgressUpdate
from sut.system.parent import receive, send
from sut.system.parent import start as start_child
from tests.system import jobs
from tests.waiting import wait_until_ended


@pytest.fixture
def start():
    with contextlib.ExitStack() as cleanup:

        def start(job, **settings):
            child, connection = start_child(job, **settings)
            cleanup.enter_context(connection)
            cleanup.callback(child.exit_code, 60)
            cleanup.callback(child.kill)
            return child, connection

        yield start


def until_it_exits(connection):
    with contextlib.suppress(EOFError):
        while True:
            yield receive(connection)


def test_a_child_reports_in_order_and_prints_to_standard_error(start, capfd):
    child, connection = start(jobs.report)
    send(connection, 21)
    assert [receive(connection) for _ in range(4)] == [
        ProgressUpdate("Loading", 1, 3),
        Notice("A plan.", warns=False),
        Notice("A warning.", warns=True),
        42,
    ]
    assert capfd.readouterr() == ("", "a line from the job?[2J\n")
    child.kill()
    assert child.exit_code(60) == -signal.SIGKILL
    send(connection, "to the dead")
    assert list(until_it_exits(connection)) == []


def test_a_child_has_its_settings_and_imports_nothing_heavy(start, tmp_path):
    cpus = [max(os.sched_getaffinity(0))] if hasattr(os, "sched_getaffinity") else None
    (tmp_path / "pickle.py").write_text("raise SystemExit('The working folder is on the path.')")
    settings = {"environment": {"odd.name": "1"}, "import_path": ["/more"], "folder": str(tmp_path)}
    child, connection = start(jobs.describe, cpus=cpus, **settings)
    (facts,) = until_it_exits(connection)
    assert child.exit_code(60) == 0
    assert (facts["cpus"], facts["folder"], facts["input"]) == (cpus, str(tmp_path.resolve()), "")
    assert facts["path"] == [*dict.fromkeys(sys.path), "/more"]
    assert facts["environment"].items() >= {"odd.name": "1", "PATH": os.environ["PATH"]}.items()
    assert not facts["modules"] & {"numpy", "psutil", "pydantic", "rich", "torch", "sut.backends"}


@pytest.mark.parametrize(
    ("logger", "level", "count"),
    [
        ("sut", logging.DEBUG, 3),
        ("qsl", logging.DEBUG, 3),
        ("sut", logging.WARNING, 1),
        (None, logging.INFO, 2),
        (None, logging.NOTSET, 3),
    ],
)
def test_logs_reach_the_parents_loggers_at_its_level(start, caplog, capfd, logger, level, count):
    caplog.set_level(level, logger)
    name = f"{logger or 'sut'}.tested"
    sent = list(until_it_exits(start(partial(jobs.log, name))[1]))
    assert [record.levelname for record in sent] == ["DEBUG", "INFO", "WARNING"][-count:]
    assert caplog.records == sent and sent[-1].name == name
    assert "a fault" in caplog.text and "KeyError: 'lost'" in caplog.text
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("job", "cause", "refusal"),
    [
        (jobs.refuse, "No such model.", True),
        (jobs.raise_in_a_thread, "ZeroDivisionError: division by zero", False),
    ],
)
def test_an_error_on_any_thread_reaches_the_parent(start, job, cause, refusal):
    failed = receive(start(job)[1])
    assert isinstance(failed, Failed) and (failed.cause, failed.refusal) == (cause, refusal)
    assert "jobs.py" in failed.trace


def test_a_child_that_dies_before_its_job_is_no_error_of_the_parents(start):
    child, connection = start(partial(print, bytes(2**22)), environment={"PYTHONHOME": os.devnull})
    assert child.exit_code(60) == 1
    assert list(until_it_exits(connection)) == []


@pytest.mark.parametrize("ending", ["killed", "exits", "kills the child"])
def test_a_child_that_holds_the_gil_ends_with_its_parent_and_so_do_its_own(pytestconfig, ending):
    program = (
        "from sut.system.parent import start; from tests.system.jobs import hold_the_gil\n"
        "child, connection = start(hold_the_gil)\n"
        "if input(): child.kill(); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen([sys.executable, "-c", program], cwd=pytestconfig.rootpath, **pipes) as parent:
        try:
            child, helper = map(int, parent.stderr.readline().split())
            if ending == "killed":
                parent.kill()
            else:
                parent.stdin.write("\n" if ending == "exits" else "kill\n")
            wait_until_ended([child, helper])
            assert ending != "kills the child" or parent.poll() is None
        finally:
            parent.kill()
