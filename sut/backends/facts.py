"""Asking a SUT to describe itself."""

from __future__ import annotations

from typing import Any

from sut.backends.base import SUT
from sut.backends.coroutines import complete
from sut.progress import Watcher
from sut.records.declarations import DESCRIBE_ERROR
from sut.records.storage import plain


def facts_of(sut: SUT, watcher: Watcher) -> dict[str, Any]:
    """In JSON's own types, since another process may lack a vendor's. A failure here costs no result."""
    try:
        if not isinstance(facts := plain(complete(sut.describe)), dict):
            raise TypeError(f"it must return a dict, not {facts!r:.80}")
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        watcher.notice(
            f"The backend's describe() failed: {cause}. What it would declare is unknown, so this result "
            "cannot be submitted."
        )
        return {DESCRIBE_ERROR: cause}
    return facts
