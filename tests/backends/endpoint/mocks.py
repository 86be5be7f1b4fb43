"""Loopback stand-ins for servers, with their fields, defaults, events and errors.

vLLM's follow entrypoints/openai/completion/{protocol,serving}.py and v1/core/sched/utils.py. SGLang's follow
srt/entrypoints/http_server.py, managers/tokenizer_manager.py and sampling/sampling_params.py in 1.0.1.
trtllm-serve's follow serve/{openai_protocol,postprocess_handlers}.py.
Their model repeats the first six tokens of the prompt, then gives an EOS, and so on.
"""

import asyncio
import itertools
import json
import threading
from dataclasses import dataclass, field

from aiohttp import web

from tests import tiny

PAGE = 16
NOISE = 13
SAMPLING = {"temperature", "top_p", "top_k", "min_p", "stop_token_ids", "ignore_eos"}
SAMPLING |= {"repetition_penalty", "presence_penalty", "frequency_penalty"}
SGLANGS = {"max_new_tokens", "min_new_tokens", "sampling_seed", "stream_interval", "logit_bias"}


def expected(prompt):
    return [*prompt[:6], tiny.EOS[0]]


@dataclass
class Mock:
    fault: str | None = None  # the name of a branch in `generate`, or an HTTP status
    fault_every: int = 1
    fault_after: int = 2  # requests; the preflight makes two
    key: str | None = None
    models: tuple = ("tiny",)
    owner: str | None = None
    context: int = 512
    per_chunk: int = 1
    has_interval: bool = False  # off, so that a short answer has several events for a fault to strike
    pause: float = 0  # before each chunk
    gathers: int = 0  # after `fault_after`, it answers nothing until this many requests are in
    honours_salt: bool = True
    tells_cached: bool = True
    prefill: float = 0  # seconds for a prompt that is not in its cache
    tokenizer_shift: int | None = 0  # None: no /tokenize
    label: str = "text/event-stream"  # a stream's Content-Type
    pages: dict = field(default_factory=dict)  # by path, in place of its own or besides them
    refuses: tuple = ()  # fields that it does not know
    speculates: bool = False  # as its replies show
    bodies: list = field(default_factory=list)
    hang_ups: int = 0
    active: int = 0
    peak: int = 0

    def __enter__(self):
        self._cache, self._loop = set(), asyncio.new_event_loop()
        app = web.Application(middlewares=[self._authorise])
        app.add_routes([web.get("/v1/models", self._list), *self.routes()])
        if self.tokenizer_shift is not None:
            app.router.add_post("/tokenize", self._tokenize)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        self._loop.run_until_complete(self._runner.setup())
        self._loop.run_until_complete(web.TCPSite(self._runner, "127.0.0.1", 0).start())
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        if not self._loop.is_closed():
            asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    @web.middleware
    async def _authorise(self, request, handler):
        if self.key and request.headers.get("Authorization") != self.key:
            return web.json_response({"error": "Unauthorized"}, status=401)
        if (page := self.pages.get(request.path)) is not None:
            return web.Response(text=page) if isinstance(page, str) else web.json_response(page)
        return await handler(request)

    async def _list(self, _):
        card = {"object": "model", "owned_by": self.owner or self.name, "max_model_len": self.context}
        return web.json_response({"object": "list", "data": [card | {"id": name} for name in self.models]})

    async def _tokenize(self, request):
        body = await request.json()
        tokens = [int(word[1:]) + self.tokenizer_shift for word in body["prompt"].split()]
        tokens = [1, *tokens] if body.get("add_special_tokens", True) else tokens
        return web.json_response({"tokens": tokens, "count": len(tokens), "max_model_len": self.context})

    def _decode(self, prompt, settings, most, least):
        """As for a model whose generation_config.json samples, with a penalty, unless told otherwise."""
        greedy = settings.get("temperature", 0.6) == 0 and settings.get("repetition_penalty", 1.1) == 1
        stops = {*settings.get("stop_token_ids", ()), *([] if settings.get("ignore_eos") else tiny.EOS[:1])}
        tokens = []
        for token in itertools.cycle(expected(prompt)):
            banned = (token in stops and len(tokens) < least) or str(token) in settings.get("logit_bias", ())
            tokens.append(token if greedy and not banned else NOISE)
            if tokens[-1] in stops or len(tokens) == most:
                return tokens, "stop" if tokens[-1] in stops else "length"

    def _cached(self, prompt, salt):
        entry = (salt if self.honours_salt else None, *prompt)
        known = entry in self._cache
        self._cache.add(entry)
        return known * (len(prompt) - 1) // PAGE * PAGE

    async def generate(self, request):
        body = await request.json()
        if unknown := set(self.refuses) & body.get("sampling_params", body).keys():
            raise web.HTTPBadRequest(text=f"Extra inputs are not permitted: {unknown}")
        if self.read(body)[2:4] == (1, 0) and "logit_bias" not in body.get("sampling_params", body):
            return await self._answer(request, body, None)  # the preflight's timing, which is not counted
        self.bodies.append(body)
        number = len(self.bodies) - self.fault_after
        fault = self.fault if number > 0 and number % self.fault_every == 0 else None
        self.active += 1
        self.peak = max(self.peak, self.active)
        try:
            while fault == "silence" or (number > 0 and self.peak < self.gathers):
                await asyncio.sleep(0.01)
            if isinstance(fault, int):
                error = {"message": f"Too busy for {dict(request.headers)}", "code": fault}
                return web.json_response({"error": error}, status=fault)
            return await self._answer(request, body, fault)
        except (asyncio.CancelledError, ConnectionError):
            self.hang_ups += 1
            raise asyncio.CancelledError from None
        finally:
            self.active -= 1

    async def _answer(self, request, body, fault):
        prompt, settings, most, least, salt = self.read(body)
        tokens, end = self._decode(prompt, settings, 2 if fault == "cap" else most, least)
        instead = {
            "only eos": tiny.EOS[:1],
            "nothing": [],
            "no eos": tokens[:-1],
            "too long": [20] * 3 * most,
        }
        tokens = instead.get(fault, tokens)
        end = "abort" if fault == "abort" else end
        cached = self._cached(prompt, salt)
        await asyncio.sleep(0 if cached else self.prefill)
        usage = {
            "prompt_tokens": len(prompt) + (fault == "bos"),
            "cached_tokens": cached * self.tells_cached,
            "completion_tokens": len(tokens) - {"one short": 1, "undercount": 2}.get(fault, 0),
        }
        if not body.get("stream") or fault == "whole":
            await asyncio.sleep(self.pause * len(tokens))
            return web.json_response(self.whole(body, tokens, end, usage))
        events = list(self.events(body, tokens, end, usage))
        if fault == "drop":
            del events[1]
        elif fault == "error":
            events[1:] = [{"error": {"message": "The engine died", "code": 500}}]
        elif fault == "stranger":
            events[1:] = [{"token": "hello"}]
        lines = [f"data: {json.dumps(event)}\n\n" for event in events] + ["data: [DONE]\n\n"]
        response = web.StreamResponse(headers={"Content-Type": self.label})
        await response.prepare(request)
        for line in lines[:1] if fault in ("cut", "reset", "pings") else lines:
            await asyncio.sleep(self.pause)
            for half in (line[:20], line[20:]):
                await response.write(half.encode())
                await asyncio.sleep(0)
        while fault == "pings":
            await asyncio.sleep(0.01)
            await response.write(b":\n\n")
        if fault == "held open":
            await asyncio.Event().wait()
        if fault == "reset":
            request.transport.close()
        return response

    def steps(self, tokens, interval=1):
        if self.has_interval and interval > 1:
            return list(itertools.pairwise([0, *range(1, len(tokens), interval), len(tokens)]))
        return [
            (at, min(at + self.per_chunk, len(tokens))) for at in range(0, len(tokens) or 1, self.per_chunk)
        ]


@dataclass
class Vllm(Mock):
    name = "vllm"
    knows_token_ids: bool = True

    def routes(self):
        async def version(_):
            return web.json_response({"version": "0.11.0"})

        async def metrics(_):
            return web.Response(text='vllm:num_requests_running{engine="0"} 0.0\n')

        pages = [web.get("/version", version), web.get("/metrics", metrics)]
        return [web.post("/v1/completions", self.generate), *pages]

    def read(self, body):
        if body.get("model", self.models[0]) not in self.models:
            raise web.HTTPNotFound
        if "stream_options" in body and not body.get("stream"):
            raise web.HTTPBadRequest(text="Stream options can only be defined when `stream=True`.")
        most, least = body.get("max_tokens", 16), body.get("min_tokens", 0)
        return body["prompt"], body, most, least, body.get("cache_salt")

    def _reply(self, body, tokens, end, first):
        choice = {"index": 0, "text": tiny.text(tokens), "logprobs": None, "finish_reason": end}
        if self.knows_token_ids:
            asked = body.get("return_token_ids")
            choice["token_ids"] = tokens if asked else None
            choice["prompt_token_ids"] = body["prompt"] if asked and first else None
        return {"id": "cmpl-0", "object": "text_completion", "model": self.models[0], "choices": [choice]}

    def _usage(self, usage):
        counts = {name: usage[name] for name in ("prompt_tokens", "completion_tokens")}
        return counts | {"prompt_tokens_details": {"cached_tokens": usage["cached_tokens"]}}

    def whole(self, body, tokens, end, usage):
        return self._reply(body, tokens, end, True) | {"usage": self._usage(usage)}

    def events(self, body, tokens, end, usage):
        for start, stop in self.steps(tokens, body.get("stream_interval", 1)):
            yield self._reply(body, tokens[start:stop], end if stop == len(tokens) else None, start == 0)
        if body.get("stream_options", {}).get("include_usage"):
            yield {"id": "cmpl-0", "object": "text_completion", "choices": [], "usage": self._usage(usage)}


@dataclass
class Sglang(Mock):
    name = "sglang"
    incremental: bool = False

    def routes(self):
        async def server_info(_):
            return web.json_response({"version": "1.0.1", "api_key": self.key, "disable_radix_cache": False})

        return [web.post("/generate", self.generate), web.get("/server_info", server_info)]

    def read(self, body):
        settings = body.get("sampling_params", {})
        if settings.keys() - SAMPLING - SGLANGS:
            raise web.HTTPBadRequest(text="Unexpected keyword argument")
        if settings.get("top_k") == 0:
            raise web.HTTPBadRequest(text="top_k must be -1 (disable) or at least 1, got 0.")
        most, least = settings.get("max_new_tokens", 128), settings.get("min_new_tokens", 0)
        if least and self.pages.get("/server_info", {}).get("skip_tokenizer_init"):
            raise web.HTTPBadRequest(
                text=f"min_new_tokens={least} is unavailable when skip_tokenizer_init=True"
            )
        return body["input_ids"], settings, most, least, body.get("extra_key")

    def whole(self, body, tokens, end, usage):
        reason = end and {"type": end} | ({"message": "Aborted"} if end == "abort" else {})
        meta = (
            usage | {"id": "0", "finish_reason": reason} | ({"spec_verify_ct": 1} if self.speculates else {})
        )
        return {"text": tiny.text(tokens), "output_ids": tokens, "meta_info": meta}

    def events(self, body, tokens, end, usage):
        for start, stop in self.steps(tokens, body["sampling_params"].get("stream_interval", 1)):
            shown = tokens[start if self.incremental else 0 : stop]
            yield self.whole(
                body, shown, end if stop == len(tokens) else None, usage | {"completion_tokens": stop}
            )


@dataclass
class TensorRtLlm(Vllm):
    name = "trtllm"
    owner: str = "tensorrt_llm"
    refuses: tuple = ("return_token_ids", "cache_salt", "stream_interval", "nvext")
    tokenizer_shift: int | None = None
    eos: str = "sent"  # or left out of the ids, and then "counted" or "uncounted"

    def _cached(self, prompt, salt):
        return 0

    def read(self, body):
        if body.get("top_k", 0) < 0 or "model" not in body:
            raise web.HTTPBadRequest(text="require top_k >= 0, and a model")
        return super().read(body)

    def _reply(self, body, tokens, end, first):
        ids = [token for token in tokens if token not in tiny.EOS or self.eos == "sent"]
        choice = (
            {"text": tiny.text(tokens)} if body.get("detokenize", True) else {"text": "", "token_ids": ids}
        )
        return {
            "choices": [choice | {"finish_reason": end, "avg_decoded_tokens_per_iter": 1 + self.speculates}]
        }

    def _usage(self, usage):
        omitted = self.eos == "uncounted" and usage["completion_tokens"] < self.bodies[-1]["max_tokens"]
        return super()._usage(usage | {"completion_tokens": usage["completion_tokens"] - omitted})


@dataclass
class OpenAi(Vllm):
    """Text alone, and no minimum length."""

    name = "a-host"
    paths: tuple = ("/v1/completions", "/v1/chat/completions")
    counts: bool = True  # whether it gives its usage
    hidden: int = 0  # tokens that it counts, and does not show
    template: int = 0  # tokens that it adds to the prompt

    def routes(self):
        return [web.post(path, self.generate) for path in self.paths]

    def _cached(self, prompt, salt):
        return 0 if self.honours_salt else super()._cached(prompt, salt)

    def read(self, body):
        text = body["messages"][-1]["content"] if "messages" in body else body["prompt"]
        if not isinstance(text, str):
            raise web.HTTPBadRequest(text="cannot unmarshal array into a string")
        prompt = [int(word[1:]) or NOISE for word in text.split()]
        settings = {"temperature": body["temperature"], "repetition_penalty": 1}
        return prompt, settings, body.get("max_tokens") or body["max_completion_tokens"], 0, None

    def _reply(self, body, tokens, end, first):
        text = "".join(f" w{token}" for token in tokens if token not in tiny.EOS)
        part = {"delta" if body["stream"] else "message": {"content": text}}
        return {"choices": [(part if "messages" in body else {"text": text}) | {"finish_reason": end}]}

    def _usage(self, usage):
        generated = min(usage["completion_tokens"] + self.hidden, self.bodies[-1].get("max_tokens", 99))
        counts = {"prompt_tokens": usage["prompt_tokens"] + self.template, "completion_tokens": generated}
        return counts if self.counts else None


class Retokenised(OpenAi):
    """Its token 22 leaves no text, as the start of a character. The text of its 23 has two tokens."""

    def read(self, body):
        return super().read(body | {"prompt": body["prompt"].replace("</s>", "w20")})  # a warm-up's

    def _reply(self, body, tokens, end, first):
        spelt = [each for token in tokens for each in {22: [], 23: [23, 23]}.get(token, [token])]
        return super()._reply(body, spelt, end, first)
