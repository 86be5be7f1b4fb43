"""The keys of a SUT's `describe()` that decide whether, and in which division, a result may be submitted."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

DESCRIBE_ERROR = "describe_error"  # the key that stands in for the facts if `describe()` failed


@dataclass(frozen=True, kw_only=True)
class Declarations:
    """What cannot be seen from outside a SUT. docs/submitting.md describes each key."""

    pruned: bool = False
    retraining: bool = False
    speculation: str | None = None  # the name of the draft model or method
    speculation_is_unseen: bool = False  # a server would not show any
    draft_is_unnamed: bool = False  # that name does not tell which draft it is
    draft_tokens: tuple[int, ...] = ()  # how many are drafted in a row, for each server that says
    draft_top_k: int = 0
    draft_lookup: bool = False  # ngram's guesses join the draft's
    draft_is_adaptive: bool = False  # `draft_tokens` is only the most
    draft_is_rounded: bool = False  # below the precision of its checkpoint
    text_only: bool = False  # the answers' ids are not the model's own
    kv_reuse: bool = False
    gpus_used: int = 0
    unknown: bool = False  # the SUT could not say, so the fields above may be wrong

    @classmethod
    def of(cls, facts: Mapping[str, Any]) -> Declarations:
        """A user's SUT may give any type, such as the share of zeros for `pruned`. Any true value counts."""
        speculation, drafted = facts.get("speculation"), facts.get("draft_tokens")
        counts = map(_count, drafted if isinstance(drafted, list) else [drafted])
        facts = {**facts, "unknown": facts.get(DESCRIBE_ERROR)}
        return cls(
            **{each.name: bool(facts.get(each.name)) for each in fields(cls) if each.default is False},
            speculation=str(speculation) if speculation else None,
            draft_tokens=tuple(filter(None, counts)),
            draft_top_k=_count(facts.get("draft_top_k")),
            gpus_used=_count(facts.get("gpus_used")),
        )


def draft_facts(flags: Mapping[str, Any]) -> dict[str, Any]:
    """What the native engine will declare under these options, as far as they alone tell."""
    draft, block_size, policy = flags.get("draft"), flags.get("block_size"), flags.get("draft_policy")
    facts = {"speculation": draft, "draft_tokens": block_size and block_size - 1}
    if not draft or draft == "ngram" or block_size == 1:
        return facts
    return facts | {
        "draft_lookup": policy not in ("alone", "fixed"),
        "draft_is_adaptive": policy != "fixed" or not block_size,
        "draft_is_rounded": flags.get("draft_dtype") not in ("stored", "float32"),
    }


def _count(value: object) -> int:
    return int(str(value)) if str(value).isdecimal() else 0
