"""Finding out what a server is, and that it can answer this benchmark, before anything is timed."""

from __future__ import annotations

import asyncio
import random
import time
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from qsl import InputError
from sut.backends.base import Setup
from sut.backends.endpoint import evidence
from sut.backends.endpoint.access import KEY_VARIABLE
from sut.backends.endpoint.http_client import BadStatus, HttpClient
from sut.backends.endpoint.protocols import (
    PROTOCOLS,
    CompletionRequest,
    Json,
    ServerFailure,
    Text,
    WrongProtocol,
    named_protocol,
)
from sut.backends.endpoint.protocols.base import MODEL_CARD, SERVERS_LOG
from sut.backends.endpoint.server import RemoteServer
from sut.redaction import redact_output
from sut.request import Decoding, Request

PROBE_WORDS = 64
PROBE_PROMPT = 300  # tokens: more than a page of any server's cache, so that reuse would show
TIMED_PROMPT = 600  # tokens: a GPU takes longer for these than for a request's overhead
PROBE_ANSWER = 4
PROBE_TEXT = "The first days of the week are Monday, Tuesday,"
MOST_ADDED = 2  # tokens, such as a BOS, that a server of text may add to a prompt
STREAM_INTERVAL = 100  # tokens. LoadGen times only the first and the last, and those come at once
_FORMS: dict[str, type] = {"/metrics": str, "/slots": list}  # other pages are JSON objects
_NOT_THERE = (404, 405, 501)
REFUSED = (400, 422)
_NOT_ALLOWED = (401, 403)


class Preflight:
    def __init__(self, url: str, setup: Setup, log: str, sends_prompts: bool) -> None:
        """Without `sends_prompts`, a server that says what it is gets none, and its model does no work."""
        self._http, self._setup, self._sends_prompts = HttpClient(url), setup, sends_prompts
        self._is_client = not setup.needs.other_client
        self._timeout = setup.options.timeout  # for each request
        self._log = log  # of a server that was started here
        self._interval = setup.options.stream_interval or (1 if setup.needs.every_token else STREAM_INTERVAL)
        self._refusals: list[str] = []
        self._extra_prompt_tokens, self._streams_no_usage = 0, False

    async def server(self) -> RemoteServer:
        http = self._http
        with http.naming_failures("a preflight check"):
            try:
                async with http:
                    server = await self._identify()
                    if self._streams_no_usage and not server.protocol.gives_ids:
                        await self._check_longest_prompt(server)
                    await self._forbid_reuse(server)
                return server
            except asyncio.TimeoutError:
                raise ServerFailure(f"was silent for {self._timeout:g} s (--timeout)") from None
            except BadStatus as error:
                if error.status not in _NOT_ALLOWED:
                    raise
                cause = "refuses the key in" if http.authorization else "needs a key. Put it in"
                raise InputError(
                    f"{http.url} answered HTTP {error.status}: it {cause} {KEY_VARIABLE}."
                ) from None

    async def _identify(self) -> RemoteServer:
        card, model = await self._model_card(), self._setup.model
        asked = self._setup.options.protocol or (Text.name if card.get("text_only") else None)
        named = named_protocol(asked, card.get("owned_by"))
        wrapping = None  # a server of text that puts a template of its own around the prompt
        for kind in [named] if named else PROTOCOLS:  # a router in front of a server names no engine
            if not (kind.gives_ids or model.has_tokenizer):
                self._refusals.append(f"{kind.name}: {model.name} has no tokenizer to make text with")
                continue
            protocol = kind(model, avoids_reuse=self._is_client and not self._setup.options.prefix_cache)
            server = RemoteServer(self._http, protocol, card.get("id"), interval=self._interval)
            await self._learn(server, card)
            if named:  # before the probe, which a server of the wrong model may refuse with a vaguer error
                await self._inspect(server, card)
            if (named and not self._sends_prompts) or await self._answers(server, is_guess=not named):
                if named:
                    return server
                if kind is Text and self._extra_prompt_tokens > MOST_ADDED:
                    wrapping = server
                    continue
                await self._inspect(server, card)
                return server
        if wrapping:
            await self._inspect(wrapping, card)
            return wrapping
        remedy = "\nTo drive it by text, add --protocol text." if named and named.gives_ids else ""
        tried = "".join(f"\n- {refusal}" for refusal in self._refusals)
        raise InputError(f"{self._http.url} answers in no protocol that was tried.{tried}{remedy}")

    async def _optional(self, path: str, body: Json | None = None) -> Any:
        """Fetches a page. It is empty if the server lacks it or has switched it off."""
        http = self._http
        try:
            asking = http.read(path) if path == "/metrics" else http.fetch(path, body)
            page = await asyncio.wait_for(asking, self._timeout)
        except ServerFailure as error:
            if isinstance(error, BadStatus) and error.status in (429, 503):
                raise
            return {}
        return page if isinstance(page, _FORMS.get(path, dict)) else {}

    async def _model_card(self) -> Json:
        cards = {card.get("id"): card for card in (await self._optional("/v1/models")).get("data") or ()}
        name = self._setup.options.api_model_name
        if not cards:
            return {"id": name}
        if name is None and len(cards) == 1:
            return next(iter(cards.values()))
        if card := cards.get(name or self._setup.options.model or self._setup.model.name):
            return card
        listed = redact_output(", ".join(map(str, cards)))
        cause = f"has no model {name}" if name else "has several models"
        raise InputError(f"{self._http.url} {cause}. Give one of these as --api-model-name: {listed}.")

    async def _answers(self, server: RemoteServer, is_guess: bool) -> bool:
        protocol = server.protocol
        self._http.keeps_connections = False
        while True:
            try:
                await self._probe(server)
            except (BadStatus, WrongProtocol) as error:
                status = error.status if isinstance(error, BadStatus) else None
                # A gateway may forbid a path that it lacks, and a server may fail at a foreign body.
                excused = (403, 500) if is_guess and server.protocol.gives_ids else ()
                if status not in (None, *_NOT_THERE, *REFUSED, *excused):
                    raise
                if status in REFUSED and protocol.simplify():
                    continue
                self._refusals.append(f"{protocol.name}, at {protocol.path}: {self._http.quote(error)}")
                return False
            self._http.keeps_connections = protocol.keeps_connections
            return True

    async def _probe(self, server: RemoteServer) -> None:
        """One prompt, whole and then streamed. The second time shows whether its KV was kept."""
        setup = self._setup
        count = min(PROBE_ANSWER, setup.rules.max_new_tokens)
        if server.protocol.gives_ids:
            prompt = np.array(self._new_prompt(True, min(PROBE_PROMPT, int(setup.prompt_lengths.max()))))
            rules = replace(setup.rules, max_new_tokens=count, min_new_tokens=count)
        else:  # it may have no minimum, and random ids are not the tokens of their own text
            prompt = np.array(setup.model.tokenizer.encode(PROBE_TEXT))
            rules = replace(setup.rules, max_new_tokens=count, min_new_tokens=0)
        for stream in (False, True):
            answer = server.accumulator(Request(0, prompt, rules), is_read=False, needs_ids=not stream)
            await asyncio.wait_for(server.answer(answer, stream), self._timeout)
        self._extra_prompt_tokens = (answer.told.prompt_tokens or 0) - len(prompt)
        self._streams_no_usage = not answer.told.prompt_tokens

    async def _check_longest_prompt(self, server: RemoteServer) -> None:
        """A whole reply may count the prompt where a stream does not, and so show that it was cut."""
        if self._sends_prompts:
            prompt = np.array(self._new_prompt(False, int(self._setup.prompt_lengths.max())))
            rules = replace(self._setup.rules, max_new_tokens=1, min_new_tokens=0)
            answer = server.accumulator(Request(0, prompt, rules), is_read=True, needs_ids=False)
            await asyncio.wait_for(server.answer(answer, stream=False), self._timeout)

    async def _forbid_reuse(self, server: RemoteServer) -> None:
        options = self._setup.options
        if options.prefix_cache or (self._is_client and not options.forbids_kv_reuse):
            return
        if options.sends_new_prompts:  # which a cache cannot help with
            server.gets_new_prompts, server.reuses_kv = True, False
        elif sign := await self._sign_of_reuse(server):
            raise InputError(f"{self._http.url} {server.reuse_violation(sign)}")
        server.forbids_reuse = True

    async def _sign_of_reuse(self, server: RemoteServer) -> str | None:
        if server.facts.has_prefix_cache and not self._is_client:
            return "its prefix cache is on, and MLCommons' client repeats prompts"
        times = self._sends_prompts and not (server.reuses_kv or server.protocol.counts_cached)
        if times and await self._repeats_are_quicker(server):
            return "it answers a prompt much sooner the second time"
        return "it reports cached prompt tokens" if server.reuses_kv else None

    async def _repeats_are_quicker(self, server: RemoteServer) -> bool:
        protocol, length = server.protocol, min(TIMED_PROMPT, int(self._setup.prompt_lengths.max()))
        prompt = list[int]()

        async def seconds_for(repeats: bool) -> float:
            nonlocal prompt
            prompt = prompt if repeats else self._new_prompt(protocol.gives_ids, length)
            completion = CompletionRequest(prompt, 1, 0, sorted(self._setup.rules.eos), Decoding(), seed=0)
            body, start = protocol.encode(completion, False, server.model), time.perf_counter()
            reply = await asyncio.wait_for(self._http.fetch(protocol.path, body), self._timeout)
            seconds = time.perf_counter() - start
            server.count_reuse(server.decode(reply), length)
            return seconds

        await seconds_for(False)
        return await evidence.repeats_are_quicker(seconds_for, random.Random())

    def _new_prompt(self, as_ids: bool, length: int) -> list[int]:
        """Random, so that no cache has seen it. Ids are low, so that any vocabulary has them."""
        pool = range(min(self._setup.model.vocab_size, 128)) if as_ids else self._word_tokens
        return random.SystemRandom().choices(pool, k=length)

    @cached_property
    def _word_tokens(self) -> list[int]:
        """Any run of them keeps about its length as text."""
        tokenizer = self._setup.model.tokenizer
        words = filter(str.isascii, _words_across(tokenizer).split())
        return tokenizer.encode(" ".join([PROBE_TEXT, *words]), add_special_tokens=False)

    async def _learn(self, server: RemoteServer, card: Json) -> None:
        pages = {path: await self._optional(path) for path in server.protocol.facts_paths}
        server.facts = server.protocol.learn(pages | {MODEL_CARD: card, SERVERS_LOG: self._log})

    async def _inspect(self, server: RemoteServer, card: Json) -> None:
        limits = server.facts.context, card.get("max_model_len")
        context, lengths = min(filter(None, limits), default=None), self._setup.prompt_lengths
        if context and lengths.max() + self._setup.rules.max_new_tokens > context:
            raise InputError(
                f"Row {lengths.argmax()} has {lengths.max()} prompt tokens, which with "
                f"{self._setup.rules.max_new_tokens} new ones exceed the {context} that {self._http.url} "
                "allows a request. Start it with a larger context, or more memory for KV."
            )
        if server.protocol.gives_ids:
            await self._compare_tokenizers(server)
        elif self._setup.options.audit_conf:
            raise InputError(f"A compliance test needs token ids, and {self._http.url} is driven by text.")

    async def _compare_tokenizers(self, server: RemoteServer) -> None:
        """The server's ids for a text must decode to that text here, however the server splits it."""
        model, url, notice = self._setup.model, self._http.url, self._setup.watcher.notice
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
