from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from sut.backends.endpoint.protocols.base import (
    MODEL_CARD,
    CompletionRequest,
    Json,
    Protocol,
    ReplyChunk,
    naming,
)
from sut.backends.endpoint.protocols.facts import Facts, Speculation


class LlamaCpp(Protocol):
    name, owner = "llama.cpp", "llamacpp"
    path, facts_paths = "/completion", ("/props", "/slots")
    reuse_remedy = "Start it with --no-cache-prompt."
    counts_cached = True
    progress_path = "/slots"
    has_minimum = False
    streams_every_id = False  # a token that ends inside a UTF-8 character gets no event
    keeps_connections = False  # an open connection holds one of its threads, and it has few beyond its slots

    def encode(self, completion: CompletionRequest, stream: bool, model: str | None) -> Json:
        decoding = completion.decoding
        return {
            **naming(model),
            "prompt": completion.prompt,
            "n_predict": completion.max_tokens,
            "samplers": ["temperature", "top_k", "top_p"],  # in transformers' order, and with no penalty
            "temperature": decoding.temperature,
            "top_k": (decoding.top_k or 0) if decoding.temperature else 1,
            "top_p": decoding.top_p,
            "mirostat": 0,
            "seed": completion.seed % (2**32 - 1),  # 2**32 - 1 would ask for a random seed
            "ignore_eos": completion.bans_eos,
            "logit_bias": [[token, False] for token in completion.eos if completion.bans_eos],
            "return_tokens": True,
            **({"cache_prompt": completion.resumes} if self.avoids_reuse else {}),
            "stream": stream,
        }

    def decode(self, reply: Json, received: int) -> ReplyChunk:
        end, timings = None, reply.get("timings", {})
        if reply["stop"]:
            end = {"eos": "stop", "limit": "length"}.get(reply["stop_type"], reply["stop_type"])
        counts = reply.get("tokens_predicted"), reply.get("tokens_evaluated"), timings.get("cache_n")
        text = reply.get("content") or ""
        return ReplyChunk(reply["tokens"], end, *counts, text, speculated=bool(timings.get("draft_n")))

    def tokenise(self, text: str, model: str | None) -> Json:
        return {"content": text, "add_special": False} | naming(model)

    def learn(self, pages: Mapping[str, Any]) -> Facts:
        page, sizes = pages["/props"], pages[MODEL_CARD].get("meta") or {}
        return Facts(
            version=page.get("build_info"),
            context=page.get("default_generation_settings", {}).get("n_ctx"),
            slots=page.get("total_slots"),
            capacity=page.get("total_slots"),
            bits_per_weight=round(8 * sizes["size"] / sizes["n_params"], 1) if sizes.get("size") else None,
            speculation=Speculation() if any(slot.get("speculative") for slot in pages["/slots"]) else None,
        )
