"""Renders the chat template that a request brings.

Jinja's sandbox keeps a template from Python's objects, but not from looping for ever or filling the memory.
So it runs in a child process, which has a limit on its memory and is killed when its time is up.
"""

from __future__ import annotations

import json
import queue
import resource
from contextlib import suppress
from datetime import datetime
from functools import lru_cache, partial
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import psutil
from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from sut.serving.errors import ApiError
from sut.system.child import Parent
from sut.system.parent import Child, end, receive, send, start

SECONDS, MEMORY_MIB = 2, 256


class TemplateSandbox:
    """Any thread may call `render`. Each call has a process to itself, and sound ones are used again."""

    def __init__(self, most_characters: int) -> None:
        self._most_characters = most_characters
        self._idle: queue.SimpleQueue[tuple[Child, Connection]] = queue.SimpleQueue()
        self._idle.put(self._start())

    def _start(self) -> tuple[Child, Connection]:
        child, connection = start(partial(_render_for_ever, self._most_characters))
        receive(connection)  # so that its start does not count as a template's time
        return child, connection

    def render(self, template: str, variables: dict[str, Any]) -> str:
        try:
            child, connection = self._idle.get_nowait()
        except queue.Empty:
            child, connection = self._start()
        send(connection, (template, variables))
        text, problem = None, f"it took longer than {SECONDS} s"
        try:
            if connection.poll(SECONDS):
                text, problem = receive(connection)
                self._idle.put((child, connection))
            else:
                end(child, connection)
        except (EOFError, OSError):
            problem = "it crashed the renderer"
            end(child, connection)
        if text is None:
            raise ApiError(f"{problem}.", "chat_template")
        return text

    def close(self) -> None:
        with suppress(queue.Empty):
            while True:
                end(*self._idle.get_nowait())


def _render_for_ever(most_characters: int, parent: Parent) -> NoReturn:
    limit = psutil.Process().memory_info().vms + MEMORY_MIB * 2**20
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    parent.send(None)
    while True:
        template, variables = parent.receive()
        try:
            parent.send((_render(template, variables, most_characters), ""))
        except MemoryError:
            parent.send((None, f"it needs more than {MEMORY_MIB} MiB"))
        except Exception as error:  # a template is a program, and may raise anything
            parent.send((None, f"it fails: {str(error)[:400]!a}"))


def _render(template: str, variables: dict[str, Any], most_characters: int) -> str:
    pieces, length = [], 0
    for piece in _compiled(template).generate(variables):
        pieces.append(piece)
        if (length := length + len(piece)) > most_characters:
            raise TemplateError(f"its text is longer than {most_characters} characters")
    text = "".join(pieces)
    text.encode()  # a tokenizer rejects half a surrogate pair
    return text


@lru_cache(maxsize=16)
def _compiled(template: str) -> Template:
    """With the settings and the functions that transformers gives a template."""
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
    sandbox.globals["raise_exception"] = _raise
    sandbox.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    return sandbox.from_string(template)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)
