"""One server: a link, the protocol that it speaks, and its load."""

from __future__ import annotations

import asyncio
import contextlib
import time
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from sut.hardware.endpoint.answer import AnswerBuilder
from sut.hardware.endpoint.link import Link
from sut.hardware.endpoint.protocols import Facts, Json, Protocol, ServerFailure

LOOK_SECONDS = 1.0


@dataclass
class Server:
    link: Link
    protocol: Protocol
    model: str | None
    facts: Facts = field(default_factory=Facts)
    tokenizer_checked: bool = False
    room: int = 1  # the most requests that it is sent at once
    answered: int = 0
    cached_tokens: int | None = None  # None until the server reports a count
    in_flight: dict[AnswerBuilder, bool] = field(default_factory=dict)  # oldest first: is it streamed?

    async def answer(self, session: aiohttp.ClientSession, answer: AnswerBuilder, stream: bool) -> None:
        protocol, link = self.protocol, self.link

        def take(reply: Json) -> bool:
            try:
                chunk = protocol.decode(reply, answer.received)
            except (LookupError, TypeError, AttributeError):
                raise ServerFailure(f"sent what is not {protocol.name}'s protocol: {reply}") from None
            return answer.take(chunk)

        while not answer.request.done:
            # A stream may omit ids, and every id of a catch-up reply goes into the next reply's prompt.
            streamed = stream and not answer.catches_up
            body = protocol.encode(answer.next_completion(), streamed, self.model)
            if streamed:
                await link.stream(session, protocol.path, body, take)
            else:
                take(await link.fetch(session, protocol.path, body))
                link.heard_at = time.monotonic()
            answer.settle(protocol.has_minimum)
        if answer.cached_tokens is not None:
            self.cached_tokens = (self.cached_tokens or 0) + answer.cached_tokens

    def admit(self, answer: AnswerBuilder, stream: bool) -> None:
        if not self.in_flight:
            self.link.heard_at = time.monotonic()
        self.in_flight[answer] = stream

    def release(self, answer: AnswerBuilder) -> None:
        del self.in_flight[answer]
        self.answered += 1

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
                with link.naming_failures(f"sample {oldest.request.index}"):
                    raise ServerFailure(f"was silent for {timeout:g} s (--timeout){hint}")
            if self.protocol.progress_path and not streamed and quiet > timeout / 4:
                with contextlib.suppress(ServerFailure, aiohttp.ClientError, asyncio.TimeoutError):
                    page = link.fetch(session, self.protocol.progress_path)
                    earlier, progress = progress, await asyncio.wait_for(page, timeout / 2)
                    if earlier not in (None, progress):
                        link.heard_at = time.monotonic()

    def _quoted(self, said: object) -> str | None:
        return None if said is None else self.link.credentials.hide(str(said))

    def describe(self) -> dict[str, Any]:
        return {
            "url": self.link.url,
            "protocol": self.protocol.name,
            "version": self._quoted(self.facts.version),
            "model": self._quoted(self.model),
            "tokenizer_checked": self.tokenizer_checked,
            "requests": self.answered,
            "cached_prompt_tokens": self.cached_tokens,
        }
