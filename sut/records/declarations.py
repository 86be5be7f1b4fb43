"""The keys of a SUT's `describe()` that decide whether, and in which division, a result may be submitted."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

DESCRIBE_ERROR = "describe_error"  # the key that stands in for the facts if `describe()` failed


@dataclass(frozen=True, kw_only=True)
class Declarations:
    """What cannot be seen from outside a SUT. docs/submitting.md describes each key."""

    pruned: bool = False
    retraining: bool = False
    speculation: str | None = None  # the name of the draft model or method
    kv_reuse: bool = False
    gpus_used: int = 0
    unknown: bool = False  # the SUT could not say, so the fields above may be wrong

    @classmethod
    def of(cls, facts: Mapping[str, Any]) -> Declarations:
        """A user's SUT may give any type, such as the share of zeros for `pruned`. Any true value counts."""
        speculation, gpus = facts.get("speculation"), str(facts.get("gpus_used"))
        return cls(
            pruned=bool(facts.get("pruned")),
            retraining=bool(facts.get("retraining")),
            speculation=str(speculation) if speculation else None,
            kv_reuse=bool(facts.get("kv_reuse")),
            gpus_used=int(gpus) if gpus.isdecimal() else 0,
            unknown=bool(facts.get(DESCRIBE_ERROR)),
        )
