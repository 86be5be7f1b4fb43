"""One server: a link, the protocol that it speaks, and its load."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import aiohttp

from sut.hardware.endpoint.answer import AnswerBuilder
from sut.hardware.endpoint.link import Link
from sut.hardware.endpoint.protocols import Facts, Json, Protocol, ServerFailure, Speculation, WrongProtocol
from sut.hardware.endpoint.text_answer import TextAnswerBuilder
from sut.redaction import redact_output
from sut.request import Request

LOOK_SECONDS = 1.0


@dataclass
class Server:
    link: Link
    protocol: Protocol
    model: str | None
    facts: Facts = field(default_factory=Facts)
    tokenizer_checked: bool = False
    room: int = 1  # the most requests that it is sent at once
    interval: int = 1  # the tokens wanted in each event of a stream
    answered: int = 0
    texts: Counter[str] = field(default_factory=Counter)  # totals over answers that came as text
    cached_tokens: int | None = None  # None until the server reports a count
    in_flight: dict[AnswerBuilder, bool] = field(default_factory=dict)  # oldest first: is it streamed?

    def builder(self, request: Request, is_read: bool, needs_ids: bool) -> AnswerBuilder:
        if self.protocol.gives_ids:
            return AnswerBuilder(request, needs_ids)
        return TextAnswerBuilder(request, self.protocol.model.tokenizer, is_read)

    async def answer(self, session: aiohttp.ClientSession, answer: AnswerBuilder, stream: bool) -> None:
        protocol, link = self.protocol, self.link

        def take(reply: Json) -> bool:
            try:
                chunk = protocol.decode(reply, answer.received)
            except (LookupError, TypeError, AttributeError):
                raise WrongProtocol(f"sent what is not {protocol.name}'s protocol: {reply}") from None
            if chunk.speculated and not self.facts.speculation:
                self.facts = replace(self.facts, speculation=Speculation())
            return not answer.request.done and answer.take(chunk)

        while not answer.request.done:
            # A stream may omit ids, and every id of a catch-up reply goes into the next reply's prompt.
            streamed = stream and not answer.catches_up
            body = protocol.encode(answer.next_completion(self._interval), streamed, self.model)
            if streamed:
                await link.stream(session, protocol.path, body, take)
            else:
                take(await link.fetch(session, protocol.path, body))
                link.heard_at = time.monotonic()
            if answer.request.done:  # whoever asked has given it up
                return
            answer.settle(protocol.has_minimum, protocol.may_omit_eos)
        if answer.cached_tokens is not None:
            self.cached_tokens = (self.cached_tokens or 0) + answer.cached_tokens

    @property
    def _interval(self) -> int:
        return self.interval if self.protocol.has_interval else 1

    def admit(self, answer: AnswerBuilder, stream: bool) -> None:
        if not self.in_flight:
            self.link.heard_at = time.monotonic()
        self.in_flight[answer] = stream

    def release(self, answer: AnswerBuilder) -> None:
        del self.in_flight[answer]
        self.answered += 1
        if not self.protocol.gives_ids:
            self.texts["counted_by_usage" if answer.by_usage else "counted_by_tokenising"] += 1
            if answer.prompt_tokens:
                self.texts["prompt_tokens_sent"] += len(answer.request.prompt)
                self.texts["prompt_tokens_read"] += answer.prompt_tokens

    async def watch(self, session: aiohttp.ClientSession, timeout: float) -> None:
        """Raises once this server is silent. The supervisor would miss that while other servers answer.

        Silence is judged for the server as a whole, since any one request may be waiting in its queue.
        """
        link, pause, progress = self.link, min(timeout / 8, LOOK_SECONDS), None
        while True:
            await asyncio.sleep(pause)
            if not self.in_flight:
                continue
            quiet, (oldest, streamed) = time.monotonic() - link.heard_at, next(iter(self.in_flight.items()))
            oldest.request.alive()
            if quiet > timeout:
                hint = "" if streamed else ". This answer comes whole, so raise the limit if it takes longer"
                if streamed and self._interval > 1:
                    hint = (
                        f". It sends {self._interval} tokens at a time: lower --stream-interval if it is slow"
                    )
                with link.naming_failures(f"sample {oldest.request.index}"):
                    raise ServerFailure(f"was silent for {timeout:g} s (--timeout){hint}")
            if self.protocol.progress_path and not streamed and quiet > timeout / 4:
                with contextlib.suppress(ServerFailure, aiohttp.ClientError, asyncio.TimeoutError):
                    page = link.fetch(session, self.protocol.progress_path)
                    earlier, progress = progress, await asyncio.wait_for(page, timeout / 2)
                    if earlier not in (None, progress):
                        link.heard_at = time.monotonic()

    def quoted(self, said: object) -> str | None:
        return None if said is None else redact_output(str(said))

    def describe(self) -> dict[str, Any]:
        facts = self.facts
        speculation = facts.speculation and replace(
            facts.speculation, name=str(self.quoted(facts.speculation.name))
        )
        return {
            "url": self.link.url,
            "protocol": self.protocol.name,
            "version": self.quoted(facts.version),
            "model": self.quoted(self.model),
            "tokenizer_checked": self.tokenizer_checked,
            "requests": self.answered,
            "cached_prompt_tokens": self.cached_tokens,
            "stream_interval": self._interval,
            "capacity": facts.capacity,
            "dtype": self.quoted(facts.dtype),
            "quantisation": self.quoted(facts.quantisation),
            "bits_per_weight": facts.bits_per_weight,
            "kv_dtype": self.quoted(facts.kv_dtype),
            "speculation": speculation and asdict(speculation),
            **self.texts,
        }
