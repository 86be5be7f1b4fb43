"""Prompt templates such as '{context}\\n\\n{instruction}'."""

from __future__ import annotations

from string import Formatter

from qsl.errors import InputError
from qsl.table import Table


class PromptTemplate:
    """Parsed here rather than by str.format, which would also follow `{a.b}` and `{a[0]}` into a cell."""

    def __init__(self, template: str) -> None:
        advice = "Put only column names in braces, and write {{ and }} for braces of your own."
        try:
            # A shell passes '\n' on as two characters.
            parts = list(Formatter().parse(template.replace("\\n", "\n")))
        except ValueError as error:
            raise InputError(f"the prompt template {template!r} is malformed: {error}. {advice}") from None
        if any(name == "" or spec or conversion for _, name, spec, conversion in parts):
            raise InputError(f"the prompt template {template!r} has a field that is no column name. {advice}")
        if not any(name for _, name, _, _ in parts):
            raise InputError(f"the prompt template {template!r} names no column; write one as {{column}}")
        self._parts = [(literal, name) for literal, name, _, _ in parts]

    @property
    def names(self) -> list[str]:
        return [name for _, name in self._parts if name]

    def fill(self, table: Table) -> list[str]:
        cells = {name: table.texts(table.require(name)) for name in self.names}
        return [
            "".join(literal + (cells[name][row] if name else "") for literal, name in self._parts)
            for row in range(len(table))
        ]
