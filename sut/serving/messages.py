"""What the HTTP side tells the supervised process, and hears from it beside a relay's tokens."""

from __future__ import annotations

from typing import NamedTuple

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


class NewRequests(NamedTuple):
    requests: list[tuple[int, int, np.ndarray, StopRules]]  # each one's id, row, prompt and rules
