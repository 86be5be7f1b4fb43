from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from sut.backends.endpoint.protocols.base import (
    CompletionRequest,
    Json,
    Protocol,
    ReplyChunk,
    ServerFailure,
    interval,
    sampling,
)
from sut.backends.endpoint.protocols.facts import Facts, Speculation, stated

BANNED = -1e4  # a logit's bias, which must be finite


class Sglang(Protocol):
    name = owner = "sglang"
    path, facts_paths = "/generate", ("/server_info",)
    reuse_remedy = "Start it with --disable-radix-cache."
    has_interval = True

    def encode(self, completion: CompletionRequest, stream: bool, model: str | None) -> Json:
        settings = {"max_new_tokens": completion.max_tokens} | sampling(completion)
        if self.has_minimum:
            settings["min_new_tokens"] = completion.min_tokens
        elif completion.bans_eos and completion.eos:
            settings["logit_bias"] = {str(token): BANNED for token in completion.eos}
        if completion.decoding.temperature:
            settings["sampling_seed"] = completion.seed % (2**31 - 1)
        return {
            "input_ids": completion.prompt,
            "sampling_params": settings | interval(completion, stream),
            **self.salt("extra_key", completion),
            "stream": stream,
        }

    def decode(self, reply: Json, received: int) -> ReplyChunk:
        meta = reply["meta_info"]
        end = (reason := meta.get("finish_reason")) and reason["type"]
        if end == "abort":
            raise ServerFailure(f"aborted the request: {reason.get('message')}")
        # output_ids holds all so far, or only the new ones under --incremental-streaming-output.
        new = (generated := meta["completion_tokens"]) - received
        tokens = reply["output_ids"][-new:] if new > 0 else []
        counts = generated, meta.get("prompt_tokens"), meta.get("cached_tokens")
        return ReplyChunk(tokens, end, *counts, speculated=bool(meta.get("spec_verify_ct")))

    def learn(self, pages: Mapping[str, Any]) -> Facts:
        page = pages["/server_info"]
        self.has_minimum = not page.get("skip_tokenizer_init")  # it then refuses min_new_tokens
        engines = page.get("internal_states") or []
        running = sum(engine.get("effective_max_running_requests_per_dp") or 0 for engine in engines)
        # Its pool of KV may hold fewer tokens than the model's context.
        limits = (page.get(name) for name in ("max_req_len", "max_total_num_tokens", "context_length"))
        return Facts(
            version=page.get("version"),
            context=min(filter(None, limits), default=None),
            capacity=running or None,
            engines=len(engines) or 1,
            dtype=stated(page.get("dtype")),
            quantisation=stated(page.get("quantization")),
            kv_dtype=stated(page.get("kv_cache_dtype")),
            has_prefix_cache=page.get("disable_radix_cache") is False,
            speculation=_speculation(page),
        )


def _speculation(page: Json) -> Speculation | None:
    if not (method := page.get("speculative_algorithm")):
        return None
    draft = page.get("speculative_draft_model_path")
    if draft in (None, page.get("model_path")):  # EAGLE without a draft of its own runs the model's head
        draft = "mtp" if method in ("EAGLE", "NEXTN") else method.lower()
    return Speculation(draft, page.get("speculative_num_steps"), page.get("speculative_eagle_topk"))
