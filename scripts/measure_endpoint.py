"""How many streamed tokens a second the whole client takes on one core, and how much latency it adds.

A stand-in on another core gives each request its first token at once, and then one token a step. It gathers
them into events by the request's stream_interval, as vLLM and SGLang do. So the true TTFT is 0 and the true
TPOT one step. The client is a whole Server run, LoadGen included. Linux only.
"""

from __future__ import annotations

import argparse
import asyncio
import functools
import gc
import json
import multiprocessing
import os
import socket
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from aiohttp import web
from peers.contestants import checked_run
from pydantic_core import from_json

from sut import RunOptions
from sut.comparison.load import read_run

SHAPE = Path(__file__).with_name("shapes") / "llama-3.1-8b.json"
PROMPT, TOKEN = 870, 12345
STEP_SECONDS = 0.01
FORMS = ("vllm", "sglang", "sglang-cumulative")  # the last is without --incremental-streaming-output


def vllm_reply(count: int, end: str | None, prompt: int) -> dict[str, Any]:
    choice = {
        "index": 0,
        "text": " word" * count,
        "logprobs": None,
        "finish_reason": end,
        "stop_reason": None,
    }
    ids = {"prompt_token_ids": [TOKEN] * prompt or None, "token_ids": [TOKEN] * count}
    return {
        "id": f"cmpl-{'0' * 32}",
        "object": "text_completion",
        "created": 1_700_000_000,
        "model": "meta-llama/Llama-3.1-8B-Instruct",
        "choices": [choice | ids],
    }


@functools.cache
def events(form: str, prompt: int, start: int, stop: int, total: int) -> list[dict[str, Any]]:
    """What carries the tokens from `start` to `stop`. A whole reply is the union of its events."""
    usage, is_last = {"prompt_tokens": prompt, "completion_tokens": stop}, stop == total
    if form == "vllm":
        reply = vllm_reply(stop - start, "length" if is_last else None, 0 if start else prompt)
        return [reply, {"choices": [], "usage": usage}] if is_last else [reply]
    count = stop if form == "sglang-cumulative" else stop - start
    meta = {"id": "0" * 32, "finish_reason": {"type": "length"} if is_last else None, "cached_tokens": 0}
    return [{"text": " word" * count, "output_ids": [TOKEN] * count, "meta_info": meta | usage}]


@functools.cache
def frames(form: str, prompt: int, start: int, stop: int, total: int) -> bytes:
    """As HTTP chunks. Writing these straight to the socket keeps the stand-in ahead."""
    texts = (json.dumps(event, separators=(",", ":")) for event in events(form, prompt, start, stop, total))
    lines = (f"data: {text}\n\n".encode() for text in texts)
    return b"".join(b"%x\r\n%b\r\n" % (len(line), line) for line in lines)


async def serve(listener: socket.socket, form: str) -> None:
    loop = asyncio.get_running_loop()

    async def complete(request: web.Request) -> web.StreamResponse:
        body = from_json(await request.read())
        settings, prompt = body.get("sampling_params", body), len(body.get("prompt") or body["input_ids"])
        total = settings.get("max_tokens") or settings["max_new_tokens"]
        if not body["stream"]:
            reply, *rest = events(form, prompt, 0, total, total)
            return web.json_response(dict(*rest) | reply)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        transport: Any = request.transport
        began, sent = loop.time(), asyncio.Event()

        def send(start: int, stop: int) -> None:
            transport.write(frames(form, prompt, start, stop, total))
            if stop == total:
                return sent.set()
            following = min(stop + settings.get("stream_interval", 1), total)
            loop.call_at(began + (following - 1) * STEP_SECONDS, send, stop, following)

        send(0, 1)
        await sent.wait()
        await response.write_eof(b"data: [DONE]\n\n")
        return response

    app = web.Application()
    app.router.add_post("/v1/completions" if form == "vllm" else "/generate", complete)
    await (runner := web.AppRunner(app)).setup()
    await web.SockSite(runner, listener, backlog=4096).start()
    await asyncio.Event().wait()


def serve_on(core: int, listener: socket.socket, form: str) -> None:
    os.sched_setaffinity(0, {core})
    gc.disable()  # its pauses would pass for the client's
    asyncio.run(serve(listener, form))


def steady_rate(folder: Path) -> float:
    """Tokens a second between the first answer's end and the last's. LoadGen's figure includes the ramp."""
    requests = read_run(folder, "").requests
    assert requests
    return requests.tokens[1:].sum() / np.ptp(requests.finished)


def measure(url: str, offered: int, arguments: argparse.Namespace) -> None:
    began, used = time.monotonic(), sum(os.times()[2:4])
    with tempfile.TemporaryDirectory() as scratch:
        result = checked_run(
            RunOptions(
                model=str(SHAPE),
                random_weights=True,
                input_tokens=PROMPT,
                max_new_tokens=arguments.tokens,
                endpoint=[url],
                stream_interval=arguments.stream_interval,
                batch_size=round(2 * offered * STEP_SECONDS),
                scenario="Server",
                target_qps=offered / arguments.tokens,
                min_duration=arguments.seconds,
                out=Path(scratch),
            )
        )
        rate = steady_rate(Path(scratch))
    latency, load = result.latency_ms, (sum(os.times()[2:4]) - used) / (time.monotonic() - began)
    print(
        f"{arguments.form}, {offered:,} tokens/s offered: {rate:,.0f} taken, {result.status.upper()}; "
        f"TTFT median {latency['ttft_p50']:.1f} ms, p99 {latency['ttft_p99']:.1f}; "
        f"TPOT median {latency['tpot_p50']:.3f} ms, p99 {latency['tpot_p99']:.3f}; "
        f"{load:.0%} of the core on average",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rates", type=int, nargs="*", default=[200_000], help="tokens a second to offer")
    parser.add_argument("--seconds", type=float, default=30, help="for which requests come, at each rate")
    parser.add_argument("--tokens", type=int, default=2000, help="in each answer")
    parser.add_argument("--form", choices=FORMS, default=FORMS[0], help="of the stand-in's events")
    parser.add_argument("--stream-interval", type=int, help="default: that of a run")
    arguments = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        raise SystemExit("This needs two cores: one for the client, and one for its server.")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        work = (cores[-1], listener, arguments.form)
        multiprocessing.Process(target=serve_on, args=work, daemon=True).start()
        os.sched_setaffinity(0, {cores[0]})
        for rate in arguments.rates:
            measure(f"http://127.0.0.1:{listener.getsockname()[1]}", rate, arguments)


if __name__ == "__main__":
    main()
