"""The API: who may ask, how much, and what each path does."""

from __future__ import annotations

import asyncio
import hmac
import secrets
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np
from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from sut.options.serve import ServeOptions
from sut.request import Constraint
from sut.serving import fields
from sut.serving.answers import Readers
from sut.serving.backend import Backend
from sut.serving.chats import ChatTemplate
from sut.serving.choices import Choice
from sut.serving.errors import ApiError
from sut.serving.grammars import Grammars
from sut.serving.handler import Exchange, json_response
from sut.serving.metrics import Metrics
from sut.serving.prompts import Asked, Prompter
from sut.serving.replies import Reply
from sut.serving.rules import decoding_for, held_back, require_masks, require_support, rules_for
from sut.serving.templates import TemplateSandbox
from sut.serving.text import Vocabulary
from sut.system import host

QUICK_BYTES = 2**14  # a larger body is tokenised on a thread, so that it holds up no stream
UPLOAD_SECONDS, SLOWEST_UPLOAD = 20, 2**16  # a body has this long, and its time at these bytes a second
MOST_ECHOED = 2**21  # tokens and log-probabilities in one reply, whose JSON holds up every stream
Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class Api:
    def __init__(
        self,
        options: ServeOptions,
        name: str,
        authorization: str | None,
        vocabulary: Vocabulary,
        grammars: Grammars,
        backend: Backend,
        metrics: Metrics,
        log: Callable[[str], None],
    ) -> None:
        """`authorization` is the header that every request must have."""
        self._options, self._name, self._authorization = options, name, authorization
        self._vocabulary, self._backend, self._metrics = vocabulary, backend, metrics
        self._limits, self._started = backend.limits.result(), int(time.time())
        self._version = host.versions().get("llm-sut")
        self._most_bytes = 2**20 + 16 * self._limits.context
        self._sandbox = TemplateSandbox(self._most_bytes) if options.allow_chat_template else None
        template = ChatTemplate(vocabulary.tokenizer)
        self._prompter = Prompter(vocabulary, template, self._sandbox, options.max_requests)
        self._readers, self._grammars = Readers(vocabulary, template), grammars
        self._log_once = lru_cache(256)(log)  # a client that keeps asking fills no log
        # Apart, so that slow templates and large schemas hold up no request that brings none.
        self._compiling = ThreadPoolExecutor(2, "compile")
        self._tokenising, self._rendering = ThreadPoolExecutor(2, "tokenise"), ThreadPoolExecutor(4, "render")
        self._handling = 0
        self.idle = asyncio.Event()
        self.idle.set()
        self.draining = False

    def application(self) -> web.Application:
        application = web.Application(middlewares=[self._guard], client_max_size=self._most_bytes)
        application.add_routes(
            [
                web.post("/v1/completions", partial(self._generate, fields.PromptRequest)),
                web.post("/v1/chat/completions", partial(self._generate, fields.ChatRequest)),
                web.post("/tokenize", self._tokenize),
                web.get("/v1/models", self._models),
                web.get("/v1/models/{name:.+}", self._model),
                web.get("/health", self._health),
                web.get("/version", self._tell_version),
                web.get("/server_info", self._tell_settings),
                web.get("/metrics", self._tell_metrics),
            ]
        )
        return application

    def close(self) -> None:
        for threads in (self._tokenising, self._rendering, self._compiling):
            threads.shutdown(cancel_futures=True)
        self._grammars.sandbox.close()
        if self._sandbox:
            self._sandbox.close()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if self._authorization and request.path != "/health":
                given = request.headers.get("Authorization", "").encode(errors="replace")
                if not hmac.compare_digest(given, self._authorization.encode()):
                    raise ApiError("The key is missing or wrong. Send it as a Bearer token.", status=401)
            return await handler(request)
        except web.HTTPException as error:
            refusal = ApiError(
                f"{error.reason}: {request.method} {request.raw_path[:200]!a}.", status=error.status
            )
        except ApiError as error:
            refusal = error
        if refusal.status < 500:  # a failed backend is reported with its cause, as the server ends
            self._log_once(f"A request was refused with status {refusal.status}. {str(refusal)[:500]}")
        headers = {"Retry-After": "1"} if refusal.status == 429 else None
        return json_response(refusal.body, refusal.status, headers)

    async def _generate(
        self, kind: type[fields.PromptRequest | fields.ChatRequest], request: web.Request
    ) -> web.StreamResponse:
        exchange, outcome = Exchange(request, self._backend, self._metrics), "failed"
        self._handling += 1
        self.idle.clear()
        try:
            self._require_health()
            self._require_room(self._handling)
            asked, prompts = await self._read(request, kind)
            choices = await self._choices(asked, prompts)
            response = await exchange.answer(Reply(asked, self._name, choices), asked.stream)
            outcome = "completed"
            return response
        except ApiError as error:
            outcome = "failed" if error.status >= 500 else "overloaded" if error.status == 429 else "refused"
            if exchange.stream is None:
                raise
            with suppress(ConnectionError):
                await exchange.cut(error)
            return exchange.stream
        except asyncio.CancelledError:
            outcome = "failed" if self._backend.failure else "cancelled"
            raise
        except ConnectionError:  # a write may find that the client has left before the server tells us
            outcome = "cancelled"
            return web.Response() if exchange.stream is None else exchange.stream
        finally:
            self._metrics.requests[outcome].inc()
            self._handling -= 1
            if not self._handling:
                self.idle.set()

    async def _choices(self, asked: fields.GenerationRequest, prompts: list[np.ndarray]) -> list[Choice]:
        if (count := asked.n * len(prompts)) > (limit := self._options.max_requests):
            raise ApiError(f"this asks for {count} answers, and the server holds {limit} at most.", "n")
        if asked.echoes and asked.n * sum(map(len, prompts)) * (1 + (asked.likeliest or 0)) > MOST_ECHOED:
            remedy = "Send fewer prompts at once, or lower n or logprobs."
            raise ApiError(f"a reply may echo {MOST_ECHOED} tokens and log-probabilities. {remedy}", "echo")
        if asked.return_token_ids and self._limits.text_only:
            raise ApiError("the server behind this one gives only text. Leave it out.", "return_token_ids")
        decoding = decoding_for(asked, self._limits)
        if any(token >= self._vocabulary.size for token, _ in decoding.logit_bias):
            raise ApiError(f"it has a token outside the vocabulary of {self._vocabulary.size}.", "logit_bias")
        rules = [rules_for(asked, len(prompt), decoding, self._limits) for prompt in prompts]
        if constraint := await self._constraint(asked, prompts[0]):
            rules = [replace(each, constraint=constraint) for each in rules]
        require_support(rules[0], self._limits)
        if (salt := self._cache_salt(asked)) is not None:
            rules = [replace(each, cache_salt=salt) for each in rules]
        self._require_room(len(self._backend) + count)
        choices = []
        for index in range(count):
            prompt = prompts[index // asked.n]
            reader = self._readers.reader(asked, prompt)
            choices.append(Choice(index, prompt, rules[index // asked.n], asked, self._vocabulary, reader))
        return choices

    async def _constraint(self, asked: fields.GenerationRequest, prompt: np.ndarray) -> Constraint | None:
        if asked.constrained_by:
            require_masks(self._limits, asked.constrained_by, "Leave it out")
            reader = self._readers.reader(asked, prompt)
            return await asyncio.wrap_future(self._compiling.submit(self._grammars.grammar, asked, reader))
        return held_back(asked, self._limits, self._vocabulary.size)

    def _cache_salt(self, asked: fields.GenerationRequest) -> str | None:
        """Without the flag, a new salt lets one request's answers share their prompt, and with nobody else.

        A SUT may have a cache all the same, so a client that sends a salt is never left without one.
        """
        options, is_salted = self._options, asked.cache_salt is not None
        if not options.prefix_cache:
            return secrets.token_hex(16) if is_salted or asked.n > 1 else None
        if is_salted and (options.endpoint or options.starts_server):
            raise ApiError("the server behind this one may ignore it. Ask that one directly.", "cache_salt")
        return asked.cache_salt

    def _require_model(self, name: str | None) -> None:
        if name not in (None, self._name):
            raise ApiError(f"this server has only {self._name}.", "model", status=404)

    def _require_health(self) -> None:
        if self._backend.failure or self.draining:
            raise ApiError(str(self._backend.failure or "The server is shutting down."), status=503)

    def _require_room(self, count: int) -> None:
        if count > (limit := self._options.max_requests):
            raise ApiError(f"The server is full: it holds {limit} requests (--max-requests).", status=429)

    async def _read(
        self, request: web.Request, kind: type[fields.Fields]
    ) -> tuple[fields.Fields, list[np.ndarray]]:
        too_large = ApiError(f"The body is larger than {self._most_bytes} bytes.", status=413)
        if (request.content_length or 0) > self._most_bytes:
            raise too_large
        # Without a limit, clients that fall silent would keep their places for ever.
        seconds = UPLOAD_SECONDS + (request.content_length or self._most_bytes) / SLOWEST_UPLOAD
        try:
            body = await asyncio.wait_for(request.read(), None if request.content.is_eof() else seconds)
        except asyncio.TimeoutError:
            raise ApiError(f"The body did not arrive within {seconds:.0f} seconds.", status=408) from None
        except web.HTTPRequestEntityTooLarge:
            raise too_large from None
        except web.RequestPayloadError:
            raise ApiError("The body cannot be read: its encoding is broken.") from None
        asked = fields.parse(body, kind)
        self._require_model(asked.model)
        assert isinstance(asked, Asked)
        if self._sandbox and getattr(asked, "chat_template", None) is not None:
            threads = self._rendering
        elif len(body) > QUICK_BYTES:
            threads = self._tokenising
        else:
            return asked, self._prompter.prompts(asked)
        return asked, await asyncio.wrap_future(threads.submit(self._prompter.prompts, asked))

    async def _tokenize(self, request: web.Request) -> web.Response:
        _, (tokens,) = await self._read(request, fields.TokenizeRequest)
        return json_response(
            {"count": len(tokens), "max_model_len": self._limits.context, "tokens": tokens.tolist()}
        )

    def _card(self) -> dict[str, object]:
        card = {"id": self._name, "object": "model", "created": self._started, "owned_by": "llm-sut"}
        return card | {"max_model_len": self._limits.context, "text_only": self._limits.text_only}

    async def _models(self, _: web.Request) -> web.Response:
        return json_response({"object": "list", "data": [self._card()]})

    async def _model(self, request: web.Request) -> web.Response:
        self._require_model(request.match_info["name"])
        return json_response(self._card())

    async def _health(self, _: web.Request) -> web.Response:
        if self._backend.failure or self.draining:  # without the cause, since this path needs no key
            raise ApiError("The server is shutting down.", status=503)
        return json_response({"status": "ok"})

    async def _tell_version(self, _: web.Request) -> web.Response:
        return json_response({"version": self._version})

    async def _tell_settings(self, _: web.Request) -> web.Response:
        drafting = {
            key: getattr(self._options, key) for key in ("draft", "block_size", "draft_policy", "draft_dtype")
        }
        settings = {"dtype": self._limits.dtype, "prefix_cache": self._options.prefix_cache}
        declared = {"declarations": self._limits.declarations}
        return json_response({"version": self._version} | settings | drafting | declared)

    async def _tell_metrics(self, _: web.Request) -> web.Response:
        text = self._metrics.text(len(self._backend), self._backend.occupancy)
        return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})
