"""Each server's wire format: a request's fields, and what a reply or one event of a stream says."""

from __future__ import annotations

import secrets
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from sut.failure import RunFailure
from sut.request import Decoding

Json = dict[str, Any]


class ServerFailure(RunFailure):
    """A server gave no whole answer. Nothing is retried, since that would hide it in the figures."""


@dataclass(frozen=True, slots=True)
class Completion:
    """What one HTTP request asks for. Each protocol encodes it in its own way."""

    prompt: list[int]
    max_tokens: int
    min_tokens: int
    eos: list[int]  # empty: go on past any EOS
    decoding: Decoding
    seed: int


@dataclass(slots=True)
class ReplyChunk:
    """One event of a stream, or a whole reply.

    The counts are the server's own totals since the reply began, or None where it gives none.
    """

    tokens: list[int]  # the new ones
    end: str | None  # "stop", "length", or the server's word for giving up
    generated: int | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None


@dataclass(frozen=True)
class Facts:
    version: str | None = None
    context: int | None = None
    slots: int | None = None  # how many requests it works on at once


class Protocol(ABC):
    """Every request names each sampling setting, or the server's own default would apply."""

    name: str
    owner: str  # as /v1/models gives it
    path: str
    facts_path: str
    reuse_switch: str  # how to start it without reuse of KV
    progress_path: str | None = None  # a page that changes while unstreamed answers grow
    has_minimum = True
    streams_every_id = True
    keeps_connections = True

    @abstractmethod
    def encode(self, completion: Completion, stream: bool, model: str | None) -> Json: ...

    @abstractmethod
    def decode(self, reply: Json, received: int) -> ReplyChunk:
        """`received` is the number of ids that the reply has given so far."""

    def tokenise(self, text: str, model: str | None) -> Json:
        """The body for /tokenize."""
        return {"prompt": text, "add_special_tokens": False} | _naming(model)

    def facts(self, page: Json) -> Facts:
        """Only these fields are kept, since SGLang's page also holds its API key."""
        return Facts(version=page.get("version"))


def _naming(model: str | None) -> Json:
    return {"model": model} if model else {}


def _sampling(completion: Completion) -> Json:
    """The settings that vLLM and SGLang spell alike."""
    return {
        "temperature": completion.decoding.temperature,
        "top_p": completion.decoding.top_p,
        "top_k": completion.decoding.top_k or -1,
        "min_p": 0,
        "repetition_penalty": 1,
        "presence_penalty": 0,
        "frequency_penalty": 0,
        "stop_token_ids": completion.eos,
        "ignore_eos": not completion.eos,
    }


class Vllm(Protocol):
    name, owner, path, facts_path = "vllm", "vllm", "/v1/completions", "/version"
    reuse_switch = "--no-enable-prefix-caching"

    def encode(self, completion: Completion, stream: bool, model: str | None) -> Json:
        return {
            **_naming(model),
            "prompt": completion.prompt,
            "max_tokens": completion.max_tokens,
            "min_tokens": completion.min_tokens,
            **_sampling(completion),
            **({"seed": completion.seed % 2**63} if completion.decoding.temperature else {}),
            "return_token_ids": True,
            "cache_salt": secrets.token_hex(16),  # KV is shared only among requests of one salt
            "stream": stream,
            **({"stream_options": {"include_usage": True}} if stream else {}),
        }

    def decode(self, reply: Json, received: int) -> ReplyChunk:
        chunk = ReplyChunk([], None)
        for choice in reply["choices"]:  # one, or none in the event that carries a stream's usage
            if (tokens := choice.get("token_ids")) is None and choice.get("text"):
                raise ServerFailure("gave text without token ids. It must know vLLM's return_token_ids.")
            chunk.tokens, chunk.end = tokens or [], choice.get("finish_reason")
        if usage := reply.get("usage"):
            chunk.generated, chunk.prompt_tokens = usage["completion_tokens"], usage.get("prompt_tokens")
            chunk.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        return chunk


class Sglang(Protocol):
    name, owner, path, facts_path = "sglang", "sglang", "/generate", "/server_info"
    reuse_switch = "--disable-radix-cache"

    def encode(self, completion: Completion, stream: bool, model: str | None) -> Json:
        limits = {"max_new_tokens": completion.max_tokens, "min_new_tokens": completion.min_tokens}
        seed = {"sampling_seed": completion.seed % (2**31 - 1)} if completion.decoding.temperature else {}
        return {
            "input_ids": completion.prompt,
            "sampling_params": limits | _sampling(completion) | seed,
            "extra_key": secrets.token_hex(16),  # the radix cache shares KV only under one key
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
        return ReplyChunk(tokens, end, generated, meta.get("prompt_tokens"), meta.get("cached_tokens"))


class LlamaCpp(Protocol):
    name, owner, path, facts_path = "llama.cpp", "llamacpp", "/completion", "/props"
    reuse_switch = "--no-cache-prompt"
    progress_path = "/slots"
    has_minimum = False
    streams_every_id = False  # a token that ends inside a UTF-8 character gets no event
    keeps_connections = False  # an open connection holds one of its threads, and it has few beyond its slots

    def encode(self, completion: Completion, stream: bool, model: str | None) -> Json:
        decoding, bans_eos = (
            completion.decoding,
            completion.min_tokens == completion.max_tokens or not completion.eos,
        )
        return {
            **_naming(model),
            "prompt": completion.prompt,
            "n_predict": completion.max_tokens,
            "samplers": ["temperature", "top_k", "top_p"],  # in transformers' order, and with no penalty
            "temperature": decoding.temperature,
            "top_k": (decoding.top_k or 0) if decoding.temperature else 1,
            "top_p": decoding.top_p,
            "mirostat": 0,
            "seed": completion.seed % (2**32 - 1),  # 2**32 - 1 would ask for a random seed
            "ignore_eos": bans_eos,
            "logit_bias": [[token, False] for token in completion.eos if bans_eos],
            "return_tokens": True,
            "cache_prompt": False,
            "stream": stream,
        }

    def decode(self, reply: Json, received: int) -> ReplyChunk:
        end = None
        if reply["stop"]:
            end = {"eos": "stop", "limit": "length"}.get(reply["stop_type"], reply["stop_type"])
        return ReplyChunk(
            reply["tokens"],
            end,
            reply.get("tokens_predicted"),
            reply.get("tokens_evaluated"),
            reply.get("timings", {}).get("cache_n"),
        )

    def tokenise(self, text: str, model: str | None) -> Json:
        return {"content": text, "add_special": False} | _naming(model)

    def facts(self, page: Json) -> Facts:
        context = page.get("default_generation_settings", {}).get("n_ctx")
        return Facts(page.get("build_info"), context, page.get("total_slots"))


# An unknown server is tried in this order. vLLM comes last, because the others answer on its path too.
PROTOCOLS = (LlamaCpp(), Sglang(), Vllm())
