from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from sut.backends.endpoint.protocols.facts import Facts, Speculation
from sut.backends.endpoint.protocols.vllm import Vllm
from sut.records.declarations import Declarations, draft_facts


class LlmSut(Vllm):
    """`sut serve`, which takes vLLM's requests."""

    name = owner = "llm-sut"
    facts_paths = ("/server_info",)
    reuse_remedy = "Start it without --prefix-cache."
    has_interval = False

    def learn(self, pages: Mapping[str, Any]) -> Facts:
        page = pages["/server_info"]
        used, dtype = Declarations.of(draft_facts(page) | page.get("declarations", {})), page.get("dtype")
        traits = tuple(key for key, value in vars(used).items() if key.startswith("draft_") and value is True)
        draft, tokens = used.speculation, max(used.draft_tokens, default=None)
        return Facts(
            version=page.get("version"),
            dtype=None if dtype == "unknown" else dtype,
            has_prefix_cache=bool(page.get("prefix_cache")),
            speculation=Speculation(draft, tokens, used.draft_top_k or None, traits) if draft else None,
            hides_speculation=used.speculation_is_unseen,
        )
