from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sut.backends.endpoint.protocols.base import (
    SERVERS_LOG,
    CompletionRequest,
    Json,
    Protocol,
    ReplyChunk,
    chunk_of_ids,
    completion_of_ids,
    interval,
)
from sut.backends.endpoint.protocols.facts import Facts, Speculation, stated

_SPECULATION = re.compile(r"SpeculativeConfig\(method='(.*?)', model=(?:'(.*?)'|None), num_spec_tokens=(\d+)")


class Vllm(Protocol):
    name = owner = "vllm"
    facts_paths: tuple[str, ...] = ("/version", "/metrics", "/server_info")
    reuse_remedy = "Start it with --no-enable-prefix-caching."
    has_interval = True

    def encode(self, completion: CompletionRequest, stream: bool, model: str | None) -> Json:
        return {
            **completion_of_ids(completion, stream, model),
            **interval(completion, stream),
            "return_token_ids": True,
            **self.salt("cache_salt", completion),
        }

    def decode(self, reply: Json, received: int) -> ReplyChunk:
        chunk = chunk_of_ids(reply, received, "vLLM's return_token_ids")
        if "usage" in reply:
            chunk.speculated = bool((reply.get("metrics") or {}).get("speculative_decoding"))
        return chunk

    def learn(self, pages: Mapping[str, Any]) -> Facts:
        """Its log has a line of settings, and so has /server_info, which only its development mode serves."""
        metrics = str(pages["/metrics"])
        config = str(pages["/server_info"].get("vllm_config") or logged_config(pages[SERVERS_LOG]))
        facts = configured(config)
        return replace(
            facts,
            version=pages["/version"].get("version"),
            engines=len(_labels(metrics, "cache_config_info", "engine")) or 1,
            kv_dtype=stated(min(_labels(metrics, "cache_config_info", "cache_dtype"), default=None))
            or facts.kv_dtype,
            has_prefix_cache="True" in _labels(metrics, "cache_config_info", "enable_prefix_caching"),
            speculation=facts.speculation or _counted_speculation(metrics),
            hides_speculation=facts.hides_speculation and "vllm:" not in metrics,  # --disable-log-stats
        )


def logged_config(log: str) -> str:
    logged = re.search("LLM engine .* with config: (.*)", log)
    return logged[1] if logged else ""


def configured(config: str) -> Facts:
    """From vLLM's line of settings, which is empty if it was not seen."""
    speculation = None
    if found := _SPECULATION.search(config):
        method, draft, tokens = found.groups()
        speculation = Speculation("mtp" if method.endswith("mtp") else draft or method, int(tokens))
    return Facts(
        dtype=_setting(config, "dtype"),
        quantisation=_setting(config, "quantization"),
        kv_dtype=_setting(config, "kv_cache_dtype"),
        speculation=speculation,
        hides_speculation=not config,
    )


def _setting(config: str, name: str) -> str | None:
    found = re.search(rf", {name}=([\w.-]+),", config)
    return stated(found and found[1])


def _labels(metrics: str, metric: str, label: str) -> set[str]:
    """The values that a label takes in Prometheus' text."""
    return set(re.findall(rf'^vllm:{metric}\w*{{(?:.*,)?{label}="(.*?)"', metrics, re.MULTILINE))


def _counted_speculation(metrics: str) -> Speculation | None:
    if "vllm:spec_decode_num_draft" in metrics:
        positions = _labels(metrics, "spec_decode_num_accepted_tokens_per_pos", "position")
        return Speculation(tokens=len(positions) or None)
    return None
