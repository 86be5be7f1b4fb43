"""Jobs for child processes. This file imports nothing heavy, so that a test can see what a child needs."""

import ctypes
import logging
import os
import subprocess
import sys
import threading

from qsl import InputError


def report(parent):
    parent.progress("Loading", 1, 3)
    parent.inform("A plan.")
    parent.notice("A warning.")
    print("a line from the job\x1b[2J")
    parent.end(parent.receive() * 2)


def describe(parent):
    cpus = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    facts = {"modules": set(sys.modules), "cpus": cpus, "folder": os.path.realpath("."), "path": sys.path}
    parent.send(facts | {"environment": dict(os.environ), "input": sys.stdin.read()})


def log(name, parent):
    logging.basicConfig()  # as some libraries do when they are imported
    logger = logging.getLogger(name)
    logger.debug("a detail of %s", threading.Lock())  # which cannot be pickled
    logger.info("a step")
    try:
        raise KeyError("lost")
    except KeyError:
        logger.warning("a fault", exc_info=True)


def refuse(parent):
    raise InputError("No such model.")


def raise_in_a_thread(parent):
    threading.Thread(target=lambda: 1 / 0).start()
    parent.receive()


def hold_the_gil(parent):
    """Beside a helper process. That tells both process ids once this one can no longer run Python."""
    helper = "import os, time; input(); print(os.getppid(), os.getpid(), flush=True); time.sleep(600)"
    helping = subprocess.Popen([sys.executable, "-c", helper], stdin=subprocess.PIPE)
    holding_the_gil = ctypes.PyDLL(None)
    holding_the_gil.write(helping.stdin.fileno(), b"\n", 1)
    holding_the_gil.sleep(600)
