"""What the servers' ways mean for a result: notes for the user, and declarations for the rules."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from qsl import InputError
from sut.backends.base import SUT, Setup
from sut.backends.endpoint.accumulator import Accumulator
from sut.backends.endpoint.protocols import Facts
from sut.backends.endpoint.server import RemoteServer

QUANTISED = ("int8", "int4", "fp8")
BITS = {"float32": 32, "bfloat16": 16, "float16": 16, "int8": 8, "fp8": 8, "int4": 4}


def notes_on(server: RemoteServer, answer: Accumulator | None) -> Iterator[tuple[str, str]]:
    """After the preflight, and after each answer. Each note comes with its kind, to be given only once."""
    url, protocol = server.http.url, server.protocol
    if draft := server.facts.speculation:
        yield "draft", f"{url} speculates, with {server.quoted(draft.name)}."
    if not (answer or protocol.gives_ids):
        yield "text", f"{url} is driven by text, at {protocol.path}, so this result cannot be submitted."
    if answer and answer.hidden:
        yield "reasoning", f"{url} hides its reasoning, which counts in TTFT and not as output tokens."
    if answer and answer.unseen:
        note = f"The stream of {url} omits the ids of tokens that end inside a character. They are counted"
        yield "unseen", f"{note}, but an accuracy or compliance run of this scenario would fail."


def _joined(values: Iterable[str | None]) -> str:
    return "+".join(sorted(set(filter(None, values))))


def reported_dtype(servers: Sequence[RemoteServer], setup: Setup) -> str:
    """The weights' precision, where every server tells it."""
    dtypes = [server.quoted(_dtype(server.facts, setup)) for server in servers]
    return _joined(dtypes) if all(dtypes) else SUT.dtype


def _dtype(facts: Facts, setup: Setup) -> str | None:
    asked, bits = setup.options.dtype, facts.bits_per_weight
    # Scales, and the matrices that a format keeps finer, add to the bits of a weight.
    if bits and asked in BITS and not 0.9 * BITS[asked] < bits < 2 * BITS[asked]:
        raise InputError(
            f"The server's weights have {bits} bits each, so they are not {asked}. Drop --dtype."
        )
    if not facts.quantisation:  # SGLang names none that it takes from the checkpoint
        return None if setup.model.settings.get("quantization_config") else facts.dtype
    if "fp8" in facts.quantisation:
        return "fp8"
    if "awq" in facts.quantisation:
        return "int4"
    # A format such as compressed-tensors holds any precision, so it does not gainsay --dtype.
    return asked if asked in QUANTISED and "fp4" not in facts.quantisation else facts.quantisation


def declarations(servers: Sequence[RemoteServer]) -> dict[str, Any]:
    """The keys of `Declarations`, and the precision of the KV cache."""
    declared: dict[str, Any] = {"kv_reuse": any(server.reuses_kv for server in servers)}
    if kv_dtype := _joined(server.quoted(server.facts.kv_dtype) for server in servers):
        declared["kv_dtype"] = kv_dtype
    if not all(server.protocol.gives_ids for server in servers):
        declared["text_only"] = True
    if drafts := [server.facts.speculation for server in servers if server.facts.speculation]:
        declared |= {
            "speculation": servers[0].quoted(_joined(draft.name for draft in drafts)),
            "draft_is_unnamed": not any(draft.is_named for draft in drafts),
            "draft_tokens": sorted({draft.tokens for draft in drafts if draft.tokens}),
            "draft_top_k": max(draft.top_k or 0 for draft in drafts),
            **{trait: True for draft in drafts for trait in draft.traits},
        }
    elif any(server.facts.hides_speculation for server in servers):
        declared["speculation_is_unseen"] = True
    return declared
