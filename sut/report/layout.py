"""Text as a terminal should get it."""

import re
from collections.abc import Sequence


def table(title: str, rows: Sequence[tuple[str, str]]) -> str:
    return "\n".join([title, *(f"  {label:<18} {text}" for label, text in rows)])


def inert(text: str) -> str:
    """Without the control characters that a terminal would obey."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", text)
