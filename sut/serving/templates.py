"""Renders the chat template that a request brings.

Jinja's sandbox keeps a template from Python's objects, but not from looping for ever or filling the memory.
So it runs in a child process, which has a limit on its memory and is killed when its time is up.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from datetime import datetime
from functools import lru_cache, partial
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from sut.serving.errors import ApiError
from sut.serving.sandbox import Sandbox, Unfinished

SECONDS = 2


class TemplateSandbox(Sandbox):
    def __init__(self, most_characters: int) -> None:
        super().__init__(partial(_renderer, most_characters))
        self.warm_up()

    def render(self, template: str, variables: dict[str, Any]) -> str:
        try:
            return self.run(SECONDS, template, variables)
        except Unfinished as error:
            raise ApiError(f"{error}.", "chat_template") from None


def _renderer(most_characters: int) -> Callable[..., str]:
    return partial(_render, most_characters=most_characters)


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
