"""A system's description: what was detected, then what the submitter states, and then what they answer."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import partial

from sut.submission.questions import NOT_STATED, Questions

SHORT_NAME = 20  # characters
UNKNOWN_COUNT = "-1"  # both checkers insist on some numbers, and no system has this one


class SystemDescription:
    def __init__(
        self, detected: dict[str, str], stated: dict[str, str], numbers: Collection[str], questions: Questions
    ) -> None:
        """`numbers` are the fields that this suite wants as whole numbers."""
        self.fields = detected | stated
        self._stated, self._numbers, self._questions = stated, numbers, questions

    def require(self, hints: Mapping[str, str]) -> None:
        """Asks for each of these fields that is empty or wrong. Even a rehearsal passes over no wrong one."""
        for name, hint in hints.items():
            if not self.is_usable(name, self.fields.get(name, "")):
                usual = UNKNOWN_COUNT if name in self._numbers else NOT_STATED
                if name.endswith("status"):
                    usual = "rdi"  # both checkers insist on one, and this claims no availability
                stand_in, usable = None if self._stated.get(name) else usual, partial(self.is_usable, name)
                answer = self._questions.answer(("system", name), hint, usable=usable, in_rehearsal=stand_in)
                self.fields[name] = answer

    def is_usable(self, name: str, value: str) -> bool:
        if name in ("status", "system_availability_status"):
            return value.lower() in ("available", "preview", "rdi")
        if name == "system_type":
            return value in ("datacenter", "edge", "datacenter,edge", "edge,datacenter")
        if name == "shortened_system_name":
            return len(value) <= SHORT_NAME
        return value.isdecimal() if name in self._numbers else bool(value.strip())
