"""A pytest plugin that swaps the C++ kernels for ones in another process, which $SUT_TEST_GUEST starts.

The tests and their reference then run at full speed, and only the kernels are emulated.
"""

import builtins
import os
import shlex
import subprocess
import sys

import pytest

from tests.engine.emulated import wire

guest = subprocess.Popen(
    shlex.split(os.environ["SUT_TEST_GUEST"]), stdin=subprocess.PIPE, stdout=subprocess.PIPE
)
dropped = []
NATIVE = "sut.engine.kernels.cpu._native"
# The precision for which another processor has run the same code.
REPEATED = {"neon": "float32", "neon-dot": "bfloat16", "neon-i8mm": "float32"}


def ask(action, *arguments):
    unused = [dropped.pop() for _ in range(len(dropped))]
    wire.send(guest.stdin, (unused, action, arguments), lambda remote: remote.number)
    if not guest.stdout.peek(1):
        pytest.exit(f"The emulated kernels ended with code {guest.wait()}.", 1)
    error, result = wire.receive(guest.stdout, Remote)
    if error:
        raise getattr(builtins, error)(result)
    return result


class Remote:
    def __init__(self, number):
        vars(self)["number"] = number

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return ask("get", self, name)

    def __setattr__(self, name, value):
        ask("set", self, name, value)

    def __call__(self, *args, **kwargs):
        return ask("call", self, args, kwargs)

    def __del__(self):
        dropped.append(self.number)


sys.modules[NATIVE] = Remote(0)


def pytest_collection_modifyitems(items):
    """Emulation is a thousand times slower. The marked tests reach every kernel, format and size of tile."""
    best = sys.modules[NATIVE].supported_isas()[0]

    def is_marked(item):
        given, mark = item.callspec.params, item.get_closest_marker("emulated")
        if not mark or given.get("dtype") == REPEATED[best]:
            return False
        return all(given[name] in values for name, values in mark.kwargs.items())

    items[:] = [item for item in items if "isa" in item.fixturenames and item.callspec.params["isa"] == best]
    if os.environ.get("SUT_TEST_ARM") != "all":
        items[:] = filter(is_marked, items)


def pytest_unconfigure():
    guest.communicate()
