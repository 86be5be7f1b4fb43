"""Whether a server takes the client's requests as the benchmark means them. Its answers would not show it."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from qsl import InputError
from sut.backends.base import Setup
from sut.backends.endpoint.http_client import BadStatus, HttpClient
from sut.backends.endpoint.preflight import PROBE_TEXT
from sut.submission.endpoints.config import BARE_TEMPLATE, ClientConfig, Json

SAMPLER_FLAGS = {"llama.cpp": ["--top-k", "0", "--min-p", "0"]}  # the client sends neither
_EMPTYING = {"vllm": "/reset_prefix_cache", "sglang": "/flush_cache"}


def template_flags(engine: str, config: ClientConfig) -> list[str]:
    """Only vLLM can take the template from a request. The others must be started with it."""
    return {
        "vllm": ["--trust-request-chat-template"],
        "sglang": ["--chat-template", str(config.template_file)],
        "llama.cpp": ["--jinja", "--chat-template-file", str(config.template_file)],
    }.get(engine, [])


def _ask(http: HttpClient, send: Callable[..., Awaitable[Any]], setup: Setup, *request: Any) -> Any:
    async def in_session() -> Any:
        async with http:
            return await asyncio.wait_for(send(*request), setup.options.timeout)

    return asyncio.run(in_session())


def empty_cache(server: Json, setup: Setup) -> None:
    """The client's salts are the same in every run, so an earlier run would have left all its prompts."""
    http, path = HttpClient(server["url"]), _EMPTYING.get(server["protocol"])
    with http.naming_failures("an empty prefix cache"), suppress(BadStatus):
        if path and not re.search(r'"success":\s*false', _ask(http, http.read, setup, path, {})):
            return
    raise InputError(
        f"The prefix cache of {server['url']} cannot be emptied, and may hold an earlier run's prompts. "
        "Have the server started for each run, with `engine:` or `launch:`. A running SGLang will do if it "
        "is idle, and so will vLLM under VLLM_SERVER_DEV_MODE=1."
    )


def probe_server(server: Json, name: str, config: ClientConfig, setup: Setup) -> None:
    """`server` is as the backend describes it."""
    url, engine, http = server["url"], server["protocol"], HttpClient(server["url"])
    fetch = partial(_ask, http, http.fetch, setup)
    with http.naming_failures("a request like the client's"):
        if engine in SAMPLER_FLAGS and config.samples:
            usual = fetch("/props").get("default_generation_settings", {}).get("params", {})
            if usual.get("top_k", 0) > 0 or usual.get("min_p"):
                raise InputError(
                    f"{url} samples from fewer tokens than the benchmark. "
                    f"Start it with {' '.join(SAMPLER_FLAGS[engine])}."
                )
        if not config.listing.sends_template:
            return
        flags = " ".join(template_flags(engine, config)) or f"the template in {config.template_file}"
        body = {"model": name, "messages": [{"role": "user", "content": PROBE_TEXT}], "max_tokens": 1}
        try:
            reply = fetch("/v1/chat/completions", body | {"chat_template": BARE_TEMPLATE})
        except BadStatus as error:
            if error.status not in (400, 422):
                raise
            raise InputError(
                f"{url}, sent the client's chat template, {http.quote(error)} Start it with {flags}."
            ) from None
    tokenizer = setup.model.tokenizer
    wanted = len(tokenizer.encode((tokenizer.bos_token or "") + PROBE_TEXT, add_special_tokens=False))
    if not (read := (reply.get("usage") or {}).get("prompt_tokens")):
        setup.watcher.notice(f"{url} counts no prompt tokens, so its chat template was not checked.")
    elif read != wanted:
        if engine == "vllm":  # it refuses what it does not trust, so a gateway has dropped the field
            flags = f"--chat-template {config.template_file}"
        raise InputError(
            f"{url} ignores the client's chat template: it read {read} tokens of a prompt of {wanted}. "
            f"Start it with {flags}."
        )
