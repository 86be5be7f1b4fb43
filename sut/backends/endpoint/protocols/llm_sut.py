from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from sut.backends.endpoint.protocols.facts import Facts, Speculation
from sut.backends.endpoint.protocols.vllm import Vllm
from sut.records.declarations import draft_facts


class LlmSut(Vllm):
    """`sut serve`, which takes vLLM's requests."""

    name = owner = "llm-sut"
    facts_paths = ("/server_info",)
    reuse_remedy = "Start it without --prefix-cache."
    has_interval = False

    def learn(self, pages: Mapping[str, Any]) -> Facts:
        page = pages["/server_info"]
        facts, dtype = draft_facts(page), page.get("dtype")
        draft, tokens = facts.pop("speculation"), facts.pop("draft_tokens")
        return Facts(
            version=page.get("version"),
            dtype=None if dtype == "unknown" else dtype,
            has_prefix_cache=bool(page.get("prefix_cache")),
            speculation=Speculation(draft, tokens, traits=tuple(filter(facts.get, facts))) if draft else None,
        )
