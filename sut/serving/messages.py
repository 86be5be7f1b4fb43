"""What the HTTP side tells the supervised process, and hears from it beside a relay's tokens."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from sut.request import StopRules


class ServerLimits(NamedTuple):
    """The first message of a SUT that is loaded and warm: what may be asked of it."""

    defaults: StopRules
    decodings: tuple[str, ...]
    context: int
    longest_prompt: int
    longest_answer: int
    dtype: str
    declarations: dict[str, Any]  # those that the options do not tell

    @property
    def text_only(self) -> bool:
        return "text_only" in self.declarations


class NewRequests(NamedTuple):
    requests: list[tuple[int, int, np.ndarray, StopRules]]  # each one's id, row, prompt and rules
