"""trtllm-serve and Dynamo. Both refuse any field that they do not know."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sut.backends.endpoint.protocols.base import (
    MODEL_CARD,
    SERVERS_LOG,
    CompletionRequest,
    Json,
    Protocol,
    ReplyChunk,
    WrongProtocol,
    choices,
    chunk_of_ids,
    completion_of_ids,
    with_usage,
)
from sut.backends.endpoint.protocols.facts import UNNAMED, Facts, Speculation
from sut.backends.endpoint.protocols.vllm import configured, logged_config

# A worker of any of Dynamo's engines logs this as it registers.
_PUBLISHED = re.compile(r"spec decode runtime metadata: {'nextn': (\d+)(?:[^}]*'method': '(\w+)')?")


class TensorRtLlm(Protocol):
    name, owner, facts_paths = "trtllm", "tensorrt_llm", ("/version",)
    reuse_remedy = "Start it with `enable_block_reuse: false` in its kv_cache_config."
    may_omit_eos = True

    def encode(self, completion: CompletionRequest, stream: bool, model: str | None) -> Json:
        body = completion_of_ids(completion, stream, model or self.model.name)
        if stream:
            body["stream_options"]["continuous_usage_stats"] = False
        return body | {
            "top_k": completion.decoding.top_k or 0,
            "detokenize": False,
            "include_stop_str_in_output": True,  # or it cuts one of stop_token_ids from the answer
        }

    def decode(self, reply: Json, received: int) -> ReplyChunk:
        chunk = chunk_of_ids(reply, received, "TensorRT-LLM's detokenize")
        for choice in choices(reply):
            chunk.speculated = (choice.get("avg_decoded_tokens_per_iter") or 1) > 1
        return chunk

    def learn(self, pages: Mapping[str, Any]) -> Facts:
        return Facts(version=pages["/version"].get("version"))


class Dynamo(Protocol):
    name, owner = "dynamo", "nvidia"
    reuse_remedy = "Switch off the prefix cache of its workers."
    may_omit_eos = True  # its workers may be TensorRT-LLM's
    _salts = True

    def encode(self, completion: CompletionRequest, stream: bool, model: str | None) -> Json:
        salt = self.salt("cache_salt", completion) if self._salts else {}
        extension = {"extra_fields": ["completion_token_ids"]} | salt
        return completion_of_ids(completion, stream, model or self.model.name) | {"nvext": extension}

    def simplify(self) -> bool:
        salted, self._salts = self._salts, False
        return salted

    def decode(self, reply: Json, received: int) -> ReplyChunk:
        chunk = ReplyChunk((reply.get("nvext") or {}).get("completion_token_ids") or [], None)
        for choice in choices(reply):
            if choice.get("text") and not (received or chunk.tokens):
                raise WrongProtocol("gave text without token ids, although asked for them by Dynamo's nvext")
            chunk.end = choice.get("finish_reason")
        return with_usage(chunk, reply)

    def learn(self, pages: Mapping[str, Any]) -> Facts:
        """Its frontend tells nothing of how its workers run, so only their log can."""
        facts = configured(logged_config(pages[SERVERS_LOG]))
        speculation = facts.speculation or _published_speculation(pages[SERVERS_LOG])
        return replace(facts, context=pages[MODEL_CARD].get("context_window"), speculation=speculation)


def _published_speculation(log: str) -> Speculation | None:
    """A method such as EAGLE does not tell which draft it runs."""
    if not (found := _PUBLISHED.search(log)):
        return None
    method = (found[2] or "").lower()
    name = "mtp" if method.endswith(("mtp", "nextn")) else method if method == "ngram" else UNNAMED
    return Speculation(name, int(found[1]))
