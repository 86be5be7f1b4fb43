"""What every protocol has, and the parts of OpenAI's completions that several share."""

from __future__ import annotations

import secrets
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sut.backends.endpoint.protocols.facts import Facts
from sut.backends.endpoint.protocols.speller import Speller
from sut.model_files import ModelFiles
from sut.request import Decoding
from sut.system.failure import RunFailure

Json = dict[str, Any]
SERVERS_LOG = "log"  # among a server's pages, the start of its log if it was started here
MODEL_CARD = "card"  # its entry in /v1/models
UNADJUSTED = {"min_p": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}


class ServerFailure(RunFailure):
    """A server gave no whole answer. Nothing is retried, since that would hide it in the figures."""


class WrongProtocol(ServerFailure):
    """It answered, but in another form."""


@dataclass(frozen=True, slots=True)
class CompletionRequest:
    """What one HTTP request asks for. Each protocol encodes it in its own way."""

    prompt: list[int]
    max_tokens: int
    min_tokens: int
    eos: list[int]  # empty: go on past any EOS
    decoding: Decoding
    seed: int
    stop_sequences: tuple[tuple[int, ...], ...] = ()
    interval: int = 1  # tokens in each event of a stream, after the first
    cache_salt: str | None = None
    resumes: bool = False  # it goes on from an earlier reply, whose KV is its own to reuse

    @property
    def bans_eos(self) -> bool:
        return self.min_tokens == self.max_tokens or not self.eos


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
    text: str = ""  # from a server that gives no ids, or not all
    reasoning: str = ""  # where a chat server sends it apart from the answer
    reasoning_tokens: int = 0
    speculated: bool = False


class Protocol(ABC):
    """One server's. Every request names each sampling setting, or the server's own default would apply."""

    name: str
    owner: str | None = None  # as /v1/models gives it
    path = "/v1/completions"
    facts_paths: tuple[str, ...] = ()
    reuse_remedy: str  # how to stop its reuse of KV
    counts_cached = False  # every reply says how much KV was reused
    progress_path: str | None = None  # a page that changes while unstreamed answers grow
    gives_ids = True
    has_minimum = True
    has_interval = False
    may_omit_eos = False
    streams_every_id = True
    keeps_connections = True

    def __init__(self, model: ModelFiles, avoids_reuse: bool = True) -> None:
        self.model, self.avoids_reuse = model, avoids_reuse

    @cached_property
    def speller(self) -> Speller:
        return Speller(self.model.tokenizer)

    def salt(self, field: str, completion: CompletionRequest) -> Json:
        """A server shares KV only among requests of one salt."""
        salt = secrets.token_hex(16) if self.avoids_reuse else completion.cache_salt
        return {field: salt} if salt else {}

    @abstractmethod
    def encode(self, completion: CompletionRequest, stream: bool, model: str | None) -> Json: ...

    @abstractmethod
    def decode(self, reply: Json, received: int) -> ReplyChunk:
        """`received` is the number of ids that the reply has given so far."""

    def simplify(self) -> bool:
        """Leaves out fields that a server can do without, once it has refused a request. False if none is."""
        had_interval, self.has_interval = self.has_interval, False
        return had_interval

    def tokenise(self, text: str, model: str | None) -> Json:
        """The body for /tokenize."""
        return {"prompt": text, "add_special_tokens": False} | naming(model)

    def learn(self, pages: Mapping[str, Any]) -> Facts:
        """Reads the pages of `facts_paths`. One that the server lacks is an empty dict."""
        return Facts()


def naming(model: str | None) -> Json:
    return {"model": model} if model else {}


def sampling(completion: CompletionRequest) -> Json:
    """The settings that all but llama.cpp spell alike."""
    return {
        "temperature": completion.decoding.temperature,
        "top_p": completion.decoding.top_p,
        "top_k": completion.decoding.top_k or -1,
        **UNADJUSTED,
        "stop_token_ids": completion.eos,
        "ignore_eos": not completion.eos,
    }


def interval(completion: CompletionRequest, stream: bool) -> Json:
    return {"stream_interval": completion.interval} if stream and completion.interval > 1 else {}


def streaming(stream: bool) -> Json:
    return {"stream": True, "stream_options": {"include_usage": True}} if stream else {"stream": False}


def completion_of_ids(completion: CompletionRequest, stream: bool, model: str | None) -> Json:
    """A body for /v1/completions. Each server has its own way to ask for the answer's ids."""
    return {
        **naming(model),
        "prompt": completion.prompt,
        "max_tokens": completion.max_tokens,
        "min_tokens": completion.min_tokens,
        **sampling(completion),
        **({"seed": completion.seed % 2**63} if completion.decoding.temperature else {}),
        **streaming(stream),
    }


def with_usage(chunk: ReplyChunk, reply: Json) -> ReplyChunk:
    if usage := reply.get("usage"):
        chunk.generated, chunk.prompt_tokens = usage.get("completion_tokens"), usage.get("prompt_tokens")
        cached = usage.get("prompt_cache_hit_tokens")  # DeepSeek's
        chunk.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", cached)
        chunk.reasoning_tokens = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0
    return chunk


def choices(reply: Json) -> list[Json]:
    """One, or none in an event that only carries a stream's usage."""
    return (reply.get("choices") if "usage" in reply else reply["choices"]) or []


def _counts_any(reply: Json, received: int) -> bool:
    return not received and bool((reply.get("usage") or {}).get("completion_tokens"))


def chunk_of_ids(reply: Json, received: int, field: str) -> ReplyChunk:
    """From a reply of /v1/completions. `field` is the one that asked for the ids."""
    chunk = ReplyChunk([], None)
    for choice in choices(reply):
        if (tokens := choice.get("token_ids")) is None and (
            choice.get("text") or _counts_any(reply, received)
        ):
            raise WrongProtocol(f"gave text without token ids, although asked for them by {field}")
        chunk.tokens, chunk.end = tokens or [], choice.get("finish_reason")
    return with_usage(chunk, reply)
