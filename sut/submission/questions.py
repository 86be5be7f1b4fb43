"""Asking the submitter for what neither the machine nor the YAML file tells."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path

from qsl import InputError
from sut.records.storage import read_json, write_whole

Ask = Callable[[str], str]
NOT_STATED = "not stated"


class Questions:
    """Answers are kept in `answers_file`, so that a resumed submission asks nothing twice."""

    def __init__(self, answers_file: Path, ask: Ask | None, rehearsal: bool) -> None:
        self._file, self._ask, self._rehearsal = answers_file, ask, rehearsal
        self._answers = read_json(answers_file, dict[str, str]) if answers_file.exists() else {}
        self._open: dict[tuple[str, ...], str] = {}

    def answer(
        self,
        keys: tuple[str, ...],
        hint: str,
        *,
        subject: str = "",
        usable: Callable[[str], bool] = bool,
        in_rehearsal: str | None = NOT_STATED,
        required: bool = True,
    ) -> str:
        """`keys` lead to its place in the YAML file. An answer holds only for the same `subject`.

        If there is nobody to ask, a required one is empty, and `require_answers` then raises.
        """
        name = f"{keys[-1]} {subject}".strip()
        if usable(answer := self._answers.get(name, "")):
            return answer
        if self._rehearsal and in_rehearsal:
            return in_rehearsal
        if not (self._ask or required):
            return NOT_STATED
        if not self._ask:
            self._open[keys] = hint
            return ""
        while not usable(answer):
            answer = self._ask(f"{keys[-1]} ({hint})").strip()
        self._answers[name] = answer
        write_whole(self._file, json.dumps(self._answers, indent=2))
        return answer

    def require_answers(self) -> None:
        """Names all that is missing at once, as lines for the YAML file."""
        lines: dict[tuple[str, ...], str] = {}
        for keys, hint in sorted(self._open.items(), key=lambda question: question[0][:-1]):
            for depth, key in enumerate(keys):
                lines[keys[: depth + 1]] = f"{'  ' * depth}{key}:"
            lines[keys] += f"  # {hint}"
        if lines:
            heading = "The machine cannot tell these. State them in the YAML file:"
            raise InputError("\n".join([heading, *lines.values()]))
