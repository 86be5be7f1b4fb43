"""What `sut serve` costs. docs/performance.md has the results.

overhead    streamed tokens/s and TTFT with a backend that runs no model, and the server on one core
memory      100,000 requests, a tenth of which hang up
offline     the real model through HTTP at concurrency 64, against Offline on the same prompts
guidellm    the real model under guidellm, against llama.cpp's server
turns       the real model's TTFT over a recorded conversation, with and without the prefix cache
schema      the real model's tokens/s under a JSON Schema, against plain text
pressure    the real model's memory, with a KV cache that is too small and clients that hang up
"""

from __future__ import annotations

import argparse
import asyncio
import json
import os
import re
import socket
import statistics
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import psutil
from compare_guidellm import guidellm_metrics

import sut
from sut.workloads.benchmark import load_benchmark
from sut.workloads.workload import load_workload

PROMPT = list(range(1000, 1870))  # as long as the mean of llama3.1-8b's
WORD = 1028  # a token that is text by itself, so that each gives an event
SUT_SERVE = [sys.executable, "-m", "sut", "serve"]
REAL_MODEL = [*SUT_SERVE, "--device", "cpu", "--dtype", "int8"]


class NoModel(sut.SUT):
    """Gives every request a token in each step. A request's first comes as soon as it does."""

    def serve(self, inbox: sut.Inbox) -> None:
        running: list[sut.Request] = []
        pause, due = float((self.setup.options.sut_option or {}).get("step", 0)), 0.0
        while running or inbox.wait():
            arrived = inbox.take(10**6)
            if steps := time.perf_counter() >= due:
                due = max(due + pause, time.perf_counter())
            for request in running * steps + arrived:
                request.add(WORD)
            running = [request for request in running + arrived if not request.done]
            time.sleep(min(pause, 0.001) if running else 0)


class Load(NamedTuple):
    tokens_per_second: float
    ttft_ms: float  # the median
    tokens_per_read: float


@contextmanager
def server(command: Sequence[str]) -> Iterator[tuple[str, psutil.Process]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        url = f"http://127.0.0.1:{(port := free.getsockname()[1])}"
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent.absolute())}
        words = [*command, "--port", str(port)]
        process = psutil.Popen(words, cwd=folder, env=environment, stdout=log, stderr=log)
        try:
            while not _is_healthy(url):
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(log.read())
                time.sleep(0.02)
            yield url, process
        finally:
            with suppress(psutil.NoSuchProcess):
                process.terminate()
            process.wait()


def _is_healthy(url: str) -> bool:
    with suppress(OSError), urllib.request.urlopen(f"{url}/health"):
        return True
    return False


def without_model(step_seconds: float = 0) -> list[str]:
    return [*SUT_SERVE, "--device", "measure_serving:NoModel", "--sut-option", f"step={step_seconds}"]


async def load(url: str, bodies: Sequence[dict[str, Any]], concurrency: int, leaving: int = 0) -> Load:
    """Every `leaving`th client hangs up after its first token."""
    extra = {"stream": True, "stream_options": {"include_usage": True}}
    waiting = iter(enumerate([json.dumps(body | extra).encode() for body in bodies]))
    ttfts: list[float] = []
    tokens = reads = 0

    async def client(session: aiohttp.ClientSession) -> None:
        nonlocal tokens, reads
        for number, body in waiting:
            sent, blocks = time.perf_counter(), []
            async with session.post(f"{url}/v1/completions", data=body, raise_for_status=True) as reply:
                blocks.append(await reply.content.readany())
                ttfts.append(time.perf_counter() - sent)
                if leaving and number % leaving == 0:
                    reply.close()
                    continue
                blocks += [block async for block in reply.content.iter_any()]
            usage = b"".join(blocks).rsplit(b"data: ", 2)[1]
            tokens, reads = tokens + json.loads(usage)["usage"]["completion_tokens"], reads + len(blocks)

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        start = time.perf_counter()
        await asyncio.gather(*(client(session) for _ in range(concurrency)))
        return Load(tokens / (time.perf_counter() - start), 1000 * statistics.median(ttfts), tokens / reads)


def overhead(_: argparse.Namespace) -> None:
    theirs, ours = sorted(os.sched_getaffinity(0))[:2]
    os.sched_setaffinity(0, [ours])
    pinned, body = ["taskset", "-c", str(theirs)], {"prompt": PROMPT, "max_tokens": 128}
    with server(pinned + without_model()) as (url, _process):
        print("At once, 64 streams:", asyncio.run(load(url, [body] * 2000, 64)))
    with server(pinned + without_model(0.01)) as (url, _process):
        for streams in (100, 210, 300):
            print(
                f"Steps of 10 ms, {streams} streams:", asyncio.run(load(url, [body] * streams * 4, streams))
            )


def memory(arguments: argparse.Namespace) -> None:
    # Those that hang up ask for a long answer, so that each is still open when its client leaves.
    bodies = [{"prompt": "Name a river.", "max_tokens": 4 if row % 10 else 4000} for row in range(10_000)]
    with server(without_model(0.001)) as (url, process):
        for done in range(len(bodies), arguments.requests + 1, len(bodies)):
            asyncio.run(load(url, bodies, 64, leaving=10))
            print(f"{done:,} requests: {_resident(process)}", flush=True)
        print(*metrics(url, "requests_total"), sep="\n")


def pressure(_: argparse.Namespace) -> None:
    with server([*REAL_MODEL, "--prefix-cache", "--kv-memory", "0.02", "--max-model-len", "512"]) as (
        url,
        process,
    ):
        for turn in range(8):
            prompts = [PROMPT[turn * 40 + row % 24 :][: 32 + row] for row in range(48)]
            asyncio.run(
                load(url, [{"prompt": each, "max_tokens": 64, "ignore_eos": True} for each in prompts], 24, 3)
            )
            time.sleep(0.5)  # for the gauge to follow
            print(_resident(process), *metrics(url, "kv_cache|cached_prompt"), flush=True)


def metrics(url: str, names: str) -> list[str]:
    with urllib.request.urlopen(f"{url}/metrics") as page:
        return re.findall(rf"^sut_(?:{names})(?!.*_created).*", page.read().decode(), re.MULTILINE)


def _resident(process: psutil.Process) -> str:
    sizes = [each.memory_info().rss / 2**20 for each in (process, *process.children())]
    return f"HTTP {sizes[0]:.1f} MiB, SUT {sum(sizes[1:]):.1f} MiB"


def offline(arguments: argparse.Namespace) -> None:
    options = sut.RunOptions(device="cpu", dtype="int8", samples=arguments.requests)
    workload = load_workload(load_benchmark(options.benchmark), options)
    prompts = [workload.dataset.prompt(row).tolist() for row in range(len(workload.dataset))]
    bodies = [{"prompt": prompt, "max_tokens": workload.rules.max_new_tokens} for prompt in prompts]
    for _ in range(arguments.rounds):
        with tempfile.TemporaryDirectory() as folder:
            options.out = Path(folder)
            print("Offline:", sut.run(options).tokens_per_second, flush=True)
        with server(REAL_MODEL) as (url, _process):
            print("HTTP:", asyncio.run(load(url, bodies, 64)), flush=True)


def llama(arguments: argparse.Namespace, flags: str) -> list[str]:
    model = ["-m", str(arguments.gguf.absolute()), "--temp", "0"]
    return [arguments.llama_server, *model, *flags.split(), *arguments.llama_flags.split()]


def guidellm(arguments: argparse.Namespace) -> None:
    streams = arguments.concurrency
    commands = {
        "llm-sut": REAL_MODEL,
        "llama.cpp": llama(arguments, f"--no-cache-prompt -np {streams} -c {512 * streams}"),
    }
    traffic = (
        f"--profile kind=concurrent,streams={streams} "
        f"--constraint kind=max_requests,count={arguments.requests} "
        "--data kind=synthetic_text,prompt_tokens=256,output_tokens=128"
    )
    keys = ("output_tokens_per_second", "prompt_token_count", "output_token_count", "time_to_first_token_ms")
    for name in arguments.only or commands:
        with server(commands[name]) as (url, _):
            found = guidellm_metrics(arguments.guidellm, url, traffic, {})
        means = {key: round(found[key]["successful"]["mean"], 1) for key in keys}
        print(name, found["request_totals"], means)


def conversation(count: int = 20, tokens: int = 8000) -> list[dict[str, Any]]:
    """A request for each turn. The answers in it are recorded too, so the cache never holds them."""
    workload = load_workload(load_benchmark("demo"), sut.RunOptions())
    tokenizer, dataset = workload.model.tokenizer, workload.dataset
    text = " ".join(tokenizer.decode(dataset.prompt(row), True) for row in range(len(dataset)))
    words, size = tokenizer.encode(text, verbose=False), tokens // (2 * count)
    messages = [
        {"role": ("user", "assistant")[at % 2], "content": tokenizer.decode(words[at * size :][:size])}
        for at in range(2 * count)
    ]
    return [{"messages": messages[: 2 * turn + 1], "max_tokens": 1} for turn in range(count)]


def first_tokens(bodies: Sequence[dict[str, Any]], command: Sequence[str]) -> list[float]:
    seconds = []
    with server(command) as (url, _):
        for body in bodies:
            start = time.perf_counter()
            with urllib.request.urlopen(f"{url}/v1/chat/completions", json.dumps(body).encode()) as reply:
                usage = json.load(reply)["usage"]
            seconds.append(time.perf_counter() - start)
            print(f"{seconds[-1]:.3f} s", usage, flush=True)
    return seconds


def turns(arguments: argparse.Namespace) -> None:
    commands = {"no cache": REAL_MODEL, "--prefix-cache": [*REAL_MODEL, "--prefix-cache"]}
    if arguments.gguf:
        commands["llama.cpp"] = llama(arguments, "--cache-prompt -np 1 -c 8192")
    bodies = conversation()
    means = {name: statistics.mean(first_tokens(bodies, command)) for name, command in commands.items()}
    print("Mean TTFT:", ", ".join(f"{name} {mean:.3f} s" for name, mean in means.items()))


def schema(_: argparse.Namespace) -> None:
    fields = {"name": {"type": "string"}, "length_km": {"type": "integer"}, "course": {"type": "string"}}
    river = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    shape = {
        "type": "json_schema",
        "json_schema": {"schema": {"type": "array", "items": river, "minItems": 99}},
    }
    body = {"prompt": "The world's longest rivers, as JSON:\n", "max_tokens": 200}
    bodies = body | {"ignore_eos": True}, body | {"response_format": shape}
    with server(REAL_MODEL) as (url, _process):
        for streams in (1, 16):
            rounds = [
                [asyncio.run(load(url, [each] * streams, streams))[0] for each in bodies] for _ in range(3)
            ]
            plain, shaped = map(statistics.median, zip(*rounds, strict=True))
            print(f"{streams} streams: {plain:.0f} tokens/s, and {shaped / plain:.1%} of it with a schema")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    parsers = {
        each: commands.add_parser(each.__name__)
        for each in (overhead, memory, pressure, offline, guidellm, turns, schema)
    }
    for measure, own in parsers.items():
        own.set_defaults(measure=measure)
    for measure, requests in ((memory, 100_000), (offline, 256), (guidellm, 64)):
        parsers[measure].add_argument("--requests", type=int, default=requests)
    parsers[offline].add_argument("--rounds", type=int, default=1)
    for measure, count in ((guidellm, None), (turns, "?")):
        parsers[measure].add_argument("gguf", type=Path, nargs=count, help="the demo's model, in Q8_0")
        parsers[measure].add_argument("--llama-server", default="llama-server")
        parsers[measure].add_argument("--llama-flags", default="")
    peer = parsers[guidellm]
    peer.add_argument("--concurrency", type=int, default=16)
    peer.add_argument("--guidellm", default="guidellm")
    peer.add_argument("--only", action="append", choices=["llm-sut", "llama.cpp"])
    arguments = parser.parse_args()
    arguments.measure(arguments)


if __name__ == "__main__":
    main()
