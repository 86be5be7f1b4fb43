"""Finding out what a server is, and that it can answer this benchmark, before anything is timed."""

from __future__ import annotations

import asyncio
from dataclasses import replace
from typing import Any

import aiohttp
import numpy as np

from qsl import InputError
from sut.hardware.base import Setup
from sut.hardware.endpoint.access import KEY_VARIABLE
from sut.hardware.endpoint.answer import AnswerBuilder
from sut.hardware.endpoint.link import BadStatus, Link
from sut.hardware.endpoint.protocols import PROTOCOLS, Json, ServerFailure
from sut.hardware.endpoint.server import Server
from sut.request import Request

PROBE_WORDS = 64
PROBE_PROMPT = 300  # tokens: more than a page of any server's cache, so that reuse would show
PROBE_ANSWER = 4
_NOT_THERE = (404, 405, 501)
_NOT_ALLOWED = (401, 403)


class Preflight:
    def __init__(self, session: aiohttp.ClientSession, link: Link, setup: Setup, sends_prompts: bool) -> None:
        """Without `sends_prompts`, a server that says what it is gets none, and its model does no work."""
        self._session, self._link, self._setup, self._sends_prompts = session, link, setup, sends_prompts
        self._timeout = setup.options.timeout  # for each request

    async def server(self) -> Server:
        link = self._link
        with link.naming_failures("a preflight check"):
            try:
                return await self._identify()
            except asyncio.TimeoutError:
                raise ServerFailure(f"was silent for {self._timeout:g} s (--timeout)") from None
            except BadStatus as error:
                if error.status not in _NOT_ALLOWED:
                    raise
                fault = "refuses the key in" if link.credentials.headers else "needs a key. Put it in"
                raise InputError(
                    f"{link.url} answered HTTP {error.status}: it {fault} {KEY_VARIABLE}."
                ) from None

    async def _identify(self) -> Server:
        card = await self._model_card()
        named = [protocol for protocol in PROTOCOLS if protocol.owner == card.get("owned_by")]
        for protocol in named or PROTOCOLS:  # a router in front of a server names no engine
            server = Server(self._link, protocol, card.get("id"))
            if named:  # before the probe, which a server of the wrong model may refuse with a vaguer error
                await self._inspect(server, card)
            if (named and not self._sends_prompts) or await self._answers(server):
                if not named:
                    await self._inspect(server, card)
                self._link.keeps_connections = protocol.keeps_connections
                return server
        paths = ", ".join(protocol.path for protocol in named or PROTOCOLS)
        raise InputError(
            f"{self._link.url} is no vLLM, SGLang or llama.cpp server: nothing answers at {paths}."
        )

    async def _optional(self, path: str, body: Json | None = None) -> Json:
        """Fetches a page. It is empty if the server lacks it or has switched it off."""
        try:
            page = await asyncio.wait_for(self._link.fetch(self._session, path, body), self._timeout)
        except ServerFailure as error:
            if isinstance(error, BadStatus) and error.status in (429, 503):
                raise
            return {}
        return page if isinstance(page, dict) else {}

    async def _model_card(self) -> Json:
        cards = {card.get("id"): card for card in (await self._optional("/v1/models")).get("data") or ()}
        name = self._setup.options.api_model_name
        if not cards:
            return {"id": name}
        if name is None and len(cards) == 1:
            return next(iter(cards.values()))
        if card := cards.get(name or self._setup.options.model or self._setup.model.name):
            return card
        listed = self._link.credentials.hide(", ".join(map(str, cards)))
        fault = f"has no model {name}" if name else "has several models"
        raise InputError(f"{self._link.url} {fault}. Give one of these as --api-model-name: {listed}.")

    async def _answers(self, server: Server) -> bool:
        """One prompt, whole and then streamed. The second time shows whether its KV was kept."""
        setup = self._setup
        length = min(PROBE_PROMPT, int(setup.prompt_lengths.max()))
        # The ids are low, so that any vocabulary has them, and random, so that no cache has seen them.
        prompt = np.random.default_rng().integers(min(setup.model.vocab_size, 128), size=length)
        count = min(PROBE_ANSWER, setup.rules.max_new_tokens)
        rules = replace(setup.rules, max_new_tokens=count, min_new_tokens=count)
        try:
            for stream in (False, True):
                answer = AnswerBuilder(Request(0, prompt, rules), needs_ids=not stream)
                await asyncio.wait_for(server.answer(self._session, answer, stream), self._timeout)
        except BadStatus as error:
            if error.status in _NOT_THERE:
                return False
            raise
        return True

    async def _inspect(self, server: Server, card: Json) -> None:
        server.facts = server.protocol.facts(await self._optional(server.protocol.facts_path))
        context, lengths = server.facts.context or card.get("max_model_len"), self._setup.prompt_lengths
        if context and lengths.max() + self._setup.rules.max_new_tokens > context:
            raise InputError(
                f"Row {lengths.argmax()} has {lengths.max()} prompt tokens, which with "
                f"{self._setup.rules.max_new_tokens} new ones exceed the {context} that {self._link.url} "
                "allows a request. Start it with a larger context."
            )
        await self._compare_tokenizers(server)

    async def _compare_tokenizers(self, server: Server) -> None:
        """The server's ids for a text must decode to that text here, however the server splits it."""
        model, url, notice = self._setup.model, self._link.url, self._setup.watcher.notice
        if not model.has_tokenizer:
            notice(f"The tokenizer of {url} was not checked, since {model.name} has none.")
            return
        text = _words_across(model.tokenizer)
        ids = (await self._optional("/tokenize", server.protocol.tokenise(text, server.model))).get("tokens")
        if not isinstance(ids, list):
            notice(f"The tokenizer of {url} was not checked, since it does not answer at /tokenize.")
            return
        ours = model.tokenizer.encode(text, add_special_tokens=False)
        if _letters(model.tokenizer, ids) != _letters(model.tokenizer, ours):
            served = server.describe()["model"]
            raise InputError(
                f"The tokenizer of {url} is not that of {model.name}, so it would misread every prompt. "
                f"Give --model the model that it serves{f', {served}' if served else ''}."
            )
        server.tokenizer_checked = True


def _words_across(tokenizer: Any) -> str:
    """Words from all over the vocabulary, since related tokenizers differ only in their later ids."""
    ids = np.linspace(0, len(tokenizer) - 1, PROBE_WORDS, dtype=int).tolist()
    words = (tokenizer.decode([token], skip_special_tokens=True).strip() for token in ids)
    return " ".join(word for word in words if word.isalnum())


def _letters(tokenizer: Any, ids: list[int]) -> str:
    known = [token for token in ids if token < len(tokenizer)]
    return "".join(tokenizer.decode(known, skip_special_tokens=True).split())
