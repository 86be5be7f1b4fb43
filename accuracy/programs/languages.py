"""How each kind of program is run. A function here returns if the program passes, and else raises NotPassed.

A program can exit with 0 and write anything. So a pass needs a proof: random text that follows its tests.
"""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from threading import Event
from typing import Any

from accuracy.programs import sandbox, tools
from accuracy.programs.header import header_folder
from accuracy.programs.problems import Problem
from accuracy.programs.sandbox import START_SECONDS, Invocation, Lacking, NotPassed, Sandbox

# The official scorers' limits, except for MATH, which has none there.
RUN_SECONDS, COMPILE_SECONDS, TEST_SECONDS, MATH_SECONDS = 20, 100, 60, 60
_LONGEST_REASON = 1000
# Each goes after the tests. It holds the proof in halves, so printing the source proves nothing.
_JAVASCRIPT_END = '\n;globalThis.process.stdout.write("%s" + "%s");\n'
_RUBY_END = '\nSTDOUT.write("%s" + "%s")\n'
_PHP_END = '\n;\\fwrite(\\STDOUT, "%s" . "%s");\n'
_CPP_END = """
extern "C" signed __real_main(signed, char**);
extern "C" signed __wrap_main(signed count, char** words) {
  signed code = __real_main(count, words);
  __builtin_puts("%s" "%s");
  return code;
}
"""


@dataclass(frozen=True)
class Program:
    language: str  # a key of LANGUAGES
    code: str
    tests: str | Problem  # MBXP's tests, MATH's reference or LiveCodeBench's problem
    entry_point: str = ""
    as_official: bool = False  # an answer that keeps its tests from running may then pass


class Worker:
    """One core's sandboxes. Those that are slow to start, and run no program, serve many answers."""

    def __init__(self, cancelled: Event) -> None:
        self.cancelled = cancelled
        self._services: dict[str, Sandbox] = {}

    def start(self, command: Invocation) -> Sandbox:
        return Sandbox(command, self.cancelled)

    def ask(self, name: str, command: Invocation, request: Any, seconds: float) -> dict[str, Any]:
        try:
            if name not in self._services:
                self._services[name] = self.start(command)
                _await_ready(self._services[name])
            self._services[name].send(json.dumps(request).encode())
            return _reply(self._services[name], seconds)
        except _Refused:
            raise
        except (NotPassed, Lacking):
            if service := self._services.pop(name, None):
                service.close()
            raise

    def close(self) -> None:
        while self._services:
            self._services.popitem()[1].close()


class _Refused(NotPassed):
    """A verdict that came from inside, so the sandbox is still in order."""


def _reply(box: Sandbox, seconds: float, proof: str | None = None) -> dict[str, Any]:
    reply = None
    with suppress(ValueError, RecursionError):
        reply = json.loads(box.reply(seconds))
    if isinstance(reply, dict) and "failed" in reply:
        why = reply["failed"]
        raise _Refused(why[:_LONGEST_REASON] if why and isinstance(why, str) else "it failed")
    if not isinstance(reply, dict) or reply.get("proof") != proof:
        raise NotPassed("it wrote to the scorer's own descriptor")
    return reply


def _await_ready(box: Sandbox, what: str = "a scorer that starts in the sandbox") -> dict[str, Any]:
    """Until then only our own code has run, so a failure is not the program's."""
    try:
        return _reply(box, START_SECONDS)
    except NotPassed as error:
        raise Lacking(f"{what} ({error})") from error


def _ending(template: str) -> tuple[str, str]:
    """Code that prints a new proof, and the proof."""
    halves = secrets.token_hex(8), secrets.token_hex(8)
    return template % halves, "".join(halves)


def _finish(box: Sandbox, *proofs: str) -> None:
    try:
        printed, _ = (stream.decode() for stream in box.finish(RUN_SECONDS))
    except UnicodeDecodeError:
        raise NotPassed("its output is not UTF-8, which the official scorer cannot read") from None
    if not any(proof in printed for proof in proofs):
        raise NotPassed("it ended before its tests did")


def _run_script(
    name: str, text: str, template: str, interpreter: Invocation, worker: Worker, may_echo: bool = False
) -> None:
    end, proof = _ending(template)
    command = replace(interpreter, words=[*interpreter.words, name], files={name: text + end})
    with worker.start(command) as box:
        _finish(box, proof, *[end] * may_echo)


def _php(program: Program, found: list[Invocation], worker: Worker) -> None:
    """Outside its tags PHP prints the tests as text. The official score, and so its bound, counts a pass."""
    code = program.code if program.as_official else re.sub(r"\?>\s*\Z", ";\n", program.code)
    _run_script("main.php", f"{code}{program.tests}", _PHP_END, found[0], worker, program.as_official)


def _interpreted(name: str, end: str) -> Callable[[Program, list[Invocation], Worker], None]:
    return lambda program, found, worker: _run_script(
        name, f"{program.code}{program.tests}", end, found[0], worker
    )


def _typescript(program: Program, found: list[Invocation], worker: Worker) -> None:
    node, compiler = found
    words = [*compiler.words, "/opt/scorer/inside/typescript.js"]
    service = Invocation(words, {**compiler.mounts, **tools.SCRIPTS}, talks=True)
    compiled = worker.ask("typescript", service, f"{program.code}{program.tests}", COMPILE_SECONDS)
    _run_script("main.js", compiled["script"], _JAVASCRIPT_END, node, worker)


def _cpp(program: Program, found: list[Invocation], worker: Worker) -> None:
    (compiler,), steps = found, '"$@" main.cpp -Wl,--wrap=main -o main && echo >&0 && exec ./main </dev/null'
    words, mounts = ["sh", "-c", steps, "sh", *compiler.words], dict(compiler.mounts)
    if "<bits/stdc++.h>" in program.code and (folder := header_folder(compiler, worker.cancelled)):
        words, mounts = [*words, "-I/opt/header"], mounts | {"/opt/header": folder}
    end, proof = _ending(_CPP_END)
    macros = [] if program.as_official else re.findall(r"#\s*define\s+(\w+)", program.code)
    undone = "".join(f"\n#undef {name}\n" for name in macros)  # they could rewrite the tests
    files = {"main.cpp": f"{program.code}{undone}{program.tests}{end}"}
    with worker.start(Invocation(words, mounts, files=files, talks=True)) as box:
        try:
            box.reply(COMPILE_SECONDS)
        except NotPassed as error:
            raise NotPassed(f"it does not compile: {error}") from None
        _finish(box, proof)


def _python(program: Program, found: list[Invocation], worker: Worker) -> None:
    source = f"{program.code.lstrip()}\n{program.tests}\ncheck({program.entry_point})"
    with worker.start(*found) as box:
        box.send(json.dumps([source, sandbox.MAX_OUTPUT]).encode())
        _await_ready(box)
        box.send(json.dumps({"proof": (proof := secrets.token_hex(16))}).encode())
        _reply(box, RUN_SECONDS, proof)


def _livecodebench(program: Program, found: list[Invocation], worker: Worker) -> None:
    problem, proof = program.tests, secrets.token_hex(16)
    with worker.start(*found) as box:
        box.send(json.dumps([program.code, sandbox.MAX_OUTPUT, proof]).encode())
        box.send(problem.encode() if isinstance(problem, str) else problem.read())
        where = (
            "" if isinstance(problem, str) else f", unlike those at byte {problem.offset:,} of {problem.path}"
        )
        tests = _await_ready(box, f"tests that can be read{where}")["tests"]
        for step in range(tests + 1):
            try:
                _reply(box, TEST_SECONDS, proof)
            except NotPassed as error:
                raise NotPassed(f"{f'test {step} of {tests}' if step else 'loading'}: {error}") from None


def _math(program: Program, found: list[Invocation], worker: Worker) -> None:
    worker.ask("math", found[0], [program.tests, program.code], MATH_SECONDS)


@dataclass(frozen=True)
class Language:
    find: Callable[[], list[Invocation]]  # raises Lacking
    run: Callable[[Program, list[Invocation], Worker], None]
    # A right program and its tests. Tools that fail it would fail every answer, and so give a false score.
    proof: tuple[str, str]


_ECHO = json.dumps([{"input": "1", "output": "1"}])
_ECHO_PROBLEM = json.dumps({"public_test_cases": _ECHO, "private_test_cases": "[]", "metadata": "{}"})
# The slowest come first, so that no core is left with a long program at the end.
LANGUAGES = {
    "livecodebench": Language(
        lambda: [tools.python("livecodebench")], _livecodebench, ("print(input())", _ECHO_PROBLEM)
    ),
    "math": Language(lambda: [tools.python("mathematics")], _math, ("1", "1")),
    "cpp": Language(
        lambda: [tools.tool("g++")], _cpp, ("#include <new>\n", "int main() { delete new int; }")
    ),
    "typescript": Language(
        lambda: [tools.node_with("lodash"), tools.node_with("typescript")],
        _typescript,
        ("import * as assert from 'assert'\n", "assert.equal(1, 1)"),
    ),
    "javascript": Language(
        lambda: [tools.node_with("lodash")],
        _interpreted("main.js", _JAVASCRIPT_END),
        ("", "require('lodash').isEqual(1, 1)"),
    ),
    "ruby": Language(lambda: [tools.tool("ruby")], _interpreted("main.rb", _RUBY_END), ("", "require 'set'")),
    "php": Language(lambda: [tools.tool("php")], _php, ("<?php ", "strlen('a');")),
    "python": Language(lambda: [tools.python("mbxp")], _python, ("import math", "def check(): pass")),
}
MBXP_LANGUAGES = ("cpp", "javascript", "php", "python", "ruby", "typescript")
