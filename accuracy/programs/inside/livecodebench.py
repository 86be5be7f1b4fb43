"""Runs one program against a LiveCodeBench problem's tests, and reports after each.

The program has a process of its own, which sees neither the expected results nor the channel to the scorer.
Its input is no real pipe. The stand-ins have the official scorer's gaps, by which some right programs fail.
"""

import ast
import binascii
import builtins
import ctypes
import io
import json
import os
import pickle
import socket
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

from .channel import Channel, abridged
from .surroundings import limit_output, prepare

_MODULES = "string re datetime collections heapq bisect copy math random statistics itertools functools"
_MODULES += " operator io sys json"
_PRELUDE = "".join(f"from {name} import *\n" for name in [*_MODULES.split(), "builtins", "typing"])
_PRELUDE += f"import {_MODULES.replace(' ', ', ')}\nsys.setrecursionlimit(50000)\n"
_WRAPPER = "wrapped_function"
_PR_SET_DUMPABLE = 4


class _TextOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"the private tests name {module}.{name}, and may hold only text")


def _decoded(field: Any) -> Any:
    """A field is JSON text, or a pickle of such text, compressed and in base64."""
    if not isinstance(field, str):
        return field
    if not field.lstrip().startswith(("[", "{")):
        field = _TextOnly(io.BytesIO(zlib.decompress(binascii.a2b_base64(field)))).load()
    return json.loads(field)


def _as_function(code: str) -> str:
    """The imports, then all else as one function. A __main__ guard is opened only if it comes last."""
    statements = ast.parse(code).body
    last = statements[-1] if statements else None
    if isinstance(last, ast.If) and ast.unparse(last.test) == "__name__ == '__main__'":
        statements[-1:] = last.body
    module: Any = ast.parse(f"def {_WRAPPER}(): pass")
    module.body[0].body = [each for each in statements if not isinstance(each, ast.Import | ast.ImportFrom)]
    module.body[:0] = [each for each in statements if isinstance(each, ast.Import | ast.ImportFrom)]
    return ast.unparse(module)


def _load(code: str, name: str) -> Callable[..., Any]:
    module = ModuleType("tmp_sol", "")
    exec(_PRELUDE + code, vars(module))
    return getattr(module.Solution() if "class Solution" in code else module, name)


class _Stdin:
    """It cannot be iterated, `read` gives all of the input each time, and `buffer` repeats line 1."""

    def __init__(self, text: str) -> None:
        self._stream = io.StringIO(text)
        self.read = lambda *_: text
        self.readline = self._stream.readline
        self.readlines = lambda *_: text.split("\n")
        first = (text[: text.find("\n")] if "\n" in text else text).encode() + b"\n"
        self.buffer = SimpleNamespace(read=lambda *_: text.encode(), readline=lambda *_: first)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _input(prompt: object = "", /) -> Any:
    """As Python's own, which spends most of its time in finding out that the stand-ins are no terminal."""
    if prompt != "":
        sys.stdout.write(str(prompt))
    if not (line := sys.stdin.readline()):
        raise EOFError("EOF when reading a line")
    return line[:-1] if line[-1] in ("\n", 10) else line  # a program may have made its stdin binary


class _Console:
    def __init__(self) -> None:
        vars(builtins)["input"] = staticmethod(_input)  # like a built-in, it is no method in a class
        self._stdin, self._stdout, self._open = sys.stdin, sys.stdout, builtins.open
        self.printed = io.StringIO()

    def run(self, program: Callable[[], object], text: str) -> str:
        def fake_open(*arguments: object, **keywords: object) -> Any:
            from unittest.mock import mock_open  # slow to import, and hardly ever needed

            return mock_open(read_data=text)(*arguments, **keywords)

        stdin, lines = _Stdin(text), (line for whole in [text] for line in whole.split("\n"))  # split if read
        self.printed = io.StringIO()
        vars(self.printed)["close"] = lambda _: None  # so a plain close() fails
        # `from sys import stdin` took the real one, whose lines come without their ends.
        vars(self._stdin).update(read=stdin.read, readlines=stdin.readlines, readline=lambda *_: next(lines))
        vars(sys).update(stdin=stdin, stdout=self.printed)
        vars(builtins)["open"] = fake_open
        try:
            program()
        except SystemExit:
            pass
        finally:
            sys.stdin, sys.stdout, builtins.open = self._stdin, self._stdout, self._open
        return self.printed.getvalue()


def _difference(printed: str, expected: str) -> str:
    if printed.strip() == expected.strip():
        return ""
    given, wanted = ([line.strip() for line in text.strip().split("\n")] for text in (printed, expected))
    if len(given) != len(wanted):
        return f"it printed {abridged(printed)}, with another number of lines than {abridged(expected)}"
    for number, (ours, theirs) in enumerate(zip(given, wanted, strict=True), start=1):
        if ours != theirs and not _same_numbers(ours, theirs):
            return f"line {number} is {abridged(ours)}, and not {abridged(theirs)}"
    return ""


def _same_numbers(first: str, second: str) -> bool:
    try:
        return list(map(Decimal, first.split())) == list(map(Decimal, second.split()))
    except ArithmeticError:
        return False


def _as_json(value: Any) -> Any:
    """What it equals among JSON's values, or else NaN, which equals none."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return list(map(_as_json, value))
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: _as_json(each) for key, each in value.items()}
    for number in (int, float):
        with suppress(Exception):
            if number(value) == value:
                return number(value)
    return float("nan")


def _run_program(judge: Channel) -> NoReturn:
    try:
        console = _Console()
        code, name, most_output = judge.receive()
        prepare(code)
        limit_output(judge, lambda: console.printed, most_output)
        program = _load(_as_function(code), _WRAPPER) if name is None else _load(code, name)
        judge.send()
        while True:
            if name is None:
                judge.send(printed=console.run(program, judge.receive()))
            else:
                value = program(*map(json.loads, judge.receive().split("\n")))
                value = list(value) if isinstance(value, tuple) else value
                judge.send(value=_as_json(value), shown=abridged(value))
    except BaseException as error:
        judge.fail(abridged(error))


def _judge(scorer: Channel, program: Channel) -> None:
    def ask(request: object) -> Any:
        with suppress(ConnectionError):
            program.write(request)
            if line := program.lines.readline():
                reply = json.loads(line)
                return scorer.fail(reply["failed"]) if "failed" in reply else reply
        code = os.waitstatus_to_exitcode(os.wait()[1])
        os._exit(code if code >= 0 else 128 - code)  # as the program did

    (code, most_output, proof), problem = scorer.receive(), scorer.receive()
    cases = _decoded(problem.pop("public_test_cases")) + _decoded(problem.pop("private_test_cases"))
    tests = [(case["input"], case["output"]) for case in cases]
    name = _decoded(problem["metadata"]).get("func_name")
    scorer.send(tests=len(tests))
    ask([code, name, most_output + max((len(expected) for _, expected in tests), default=0)])
    scorer.send(proof=proof)
    for given, expected in tests:
        reply = ask(given)
        if name is None:
            if difference := _difference(reply["printed"], expected):
                scorer.fail(difference)
        elif reply["value"] != (wanted := json.loads(expected)):
            scorer.fail(f"it returned {reply['shown']}, and not {abridged(wanted)}")
        scorer.send(proof=proof)


def main() -> None:
    if hasattr(sys, "set_int_max_str_digits"):
        sys.set_int_max_str_digits(50_000)
    ours, theirs = (end.detach() for end in socket.socketpair())
    if os.fork() == 0:  # before the tests are read, so that its memory never holds them
        os.dup2(theirs, 0)
        os.close(ours)
        os.close(theirs)
        _run_program(Channel())
    os.close(theirs)
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)  # no other process may read this one's memory
    scorer = Channel()
    try:
        _judge(scorer, Channel(ours))
    except Exception as error:
        scorer.fail(abridged(error))
