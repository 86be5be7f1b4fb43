"""Each server's wire format: a request's fields, what a reply says, and what the server says of itself."""

from sut.backends.endpoint.protocols.base import (
    CompletionRequest,
    Json,
    Protocol,
    ReplyChunk,
    ServerFailure,
    WrongProtocol,
)
from sut.backends.endpoint.protocols.facts import Facts, Speculation
from sut.backends.endpoint.protocols.llama_cpp import LlamaCpp
from sut.backends.endpoint.protocols.llm_sut import LlmSut
from sut.backends.endpoint.protocols.nvidia import Dynamo, TensorRtLlm
from sut.backends.endpoint.protocols.sglang import Sglang
from sut.backends.endpoint.protocols.text import ChatText, Text
from sut.backends.endpoint.protocols.vllm import Vllm

__all__ = [
    "PROTOCOLS",
    "ChatText",
    "CompletionRequest",
    "Facts",
    "Json",
    "Protocol",
    "ReplyChunk",
    "ServerFailure",
    "Speculation",
    "Text",
    "WrongProtocol",
    "named_protocol",
]

# An unknown server is tried in this order: those with a path of their own first, and text last.
PROTOCOLS: tuple[type[Protocol], ...] = (LlamaCpp, Sglang, Vllm, TensorRtLlm, Dynamo, Text, ChatText)
_KINDS: tuple[type[Protocol], ...] = (*PROTOCOLS, LlmSut)  # with those that only an owner names


def named_protocol(asked: str | None, owner: object) -> type[Protocol] | None:
    """That of `--protocol`, or else of the owner that /v1/models names. The owner's may be a kind of it."""
    wanted = next((kind for kind in PROTOCOLS if kind.name == asked), None)
    owned = next((kind for kind in _KINDS if owner and kind.owner == owner), None)
    return owned if owned and (not wanted or issubclass(owned, wanted)) else wanted
