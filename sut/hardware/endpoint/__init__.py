"""Servers that are already running: vLLM, SGLang and llama.cpp's, with token ids in and out."""

from __future__ import annotations

import asyncio
import resource
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import aiohttp

from qsl import InputError
from sut.hardware.base import SUT, Setup
from sut.hardware.endpoint.access import Credentials, base_url
from sut.hardware.endpoint.answer import AnswerBuilder
from sut.hardware.endpoint.link import Link, open_session
from sut.hardware.endpoint.preflight import Preflight
from sut.hardware.endpoint.protocols import ServerFailure
from sut.hardware.endpoint.server import Server
from sut.options import RunOptions, flags_of
from sut.request import Inbox, Request

__all__ = ["EndpointSUT"]

ROOM = 1024  # requests in flight to a server that names no limit: vLLM's largest default batch
SPARE_FILES = 256
LONGEST_WHOLE_ANSWER = 1024  # tokens; the wait for a longer one could pass for silence


class EndpointSUT(SUT):
    sorts_by_length = False  # there is no padding to save
    decodings = ("greedy", "sampling")

    @classmethod
    def probe_setup(cls, setup: Setup) -> None:
        try:
            cls(setup)._connect(sends_prompts=False)
        except ServerFailure as failure:  # it may yet be started before the run
            setup.watcher.notice(f"The servers were not checked. {failure}")

    def load(self) -> None:
        self._connect(sends_prompts=True)

    def _connect(self, sends_prompts: bool) -> None:
        options, watcher = self.setup.options, self.setup.watcher
        urls = dict.fromkeys(map(base_url, options.endpoint))
        if not urls:
            raise InputError("--device endpoint needs the server's URL: add --endpoint.")
        self._credentials = Credentials.from_environment()
        self._needs_ids = self.setup.logs_answers or options.accuracy or options.audit_conf is not None
        self._unseen = 0
        self._reusing: set[str] = set()
        self._servers = asyncio.run(self._preflight(list(urls), sends_prompts))
        for server in self._servers:
            server.room = server.facts.slots or options.batch_size or ROOM
            self._report_reuse(server)
        room = sum(server.room for server in self._servers)
        self.batch_size = min(options.batch_size or room, room)
        _allow_open_files(self.batch_size + SPARE_FILES)
        self.engine = "+".join(sorted({server.protocol.name for server in self._servers}))
        if options.dtype != "auto":
            self.dtype = options.dtype
            watcher.notice(f"--dtype {options.dtype} is only recorded. The server sets its own precision.")
        for flag in flags_of(RunOptions):
            if flag.local and getattr(options, flag.name) != flag.default:
                watcher.notice(f"{flag.spelling} has no effect on a server.")

    async def _preflight(self, urls: list[str], sends_prompts: bool) -> list[Server]:
        servers: list[Server] = []
        if self.setup.model.has_tokenizer:
            self.setup.model.tokenizer  # noqa: B018  Loading it must not count as a server's silence.
        async with open_session(self._credentials) as session:
            for url in urls:
                self.setup.watcher.progress("Checking the servers", len(servers), len(urls))
                preflight = Preflight(session, Link(url, self._credentials), self.setup, sends_prompts)
                servers.append(await preflight.server())
        return servers

    def serve(self, inbox: Inbox) -> None:
        # Not asyncio's own threads: after a failure it would wait for the one that waits on the inbox.
        waiter = ThreadPoolExecutor(1, "inbox")
        try:
            asyncio.run(self._serve(inbox, waiter))
        finally:
            waiter.shutdown(wait=False)

    async def _serve(self, inbox: Inbox, waiter: ThreadPoolExecutor) -> None:
        loop, room = asyncio.get_running_loop(), asyncio.Semaphore(self.batch_size)
        ended: asyncio.Future[None] = loop.create_future()
        tasks: set[asyncio.Task[None]] = set()

        def start(work: Coroutine[Any, Any, None]) -> None:
            tasks.add(task := loop.create_task(work))
            task.add_done_callback(reap)

        def reap(task: asyncio.Task[None]) -> None:
            tasks.remove(task)
            if not task.cancelled() and (error := task.exception()) and not ended.done():
                ended.set_exception(error)

        async def feed(session: aiohttp.ClientSession) -> None:
            while inbox.peek() is not None or await loop.run_in_executor(waiter, inbox.wait):
                await room.acquire()
                start(self._send(session, inbox.take(1)[0], room))
            for _ in range(self.batch_size):  # all the room is free once every answer is in
                await room.acquire()
            ended.set_result(None)

        async with open_session(self._credentials) as session:
            for server in self._servers:
                start(server.watch(session, self.setup.options.timeout))
            start(feed(session))
            try:
                await ended
            finally:
                for task in tasks:
                    task.cancel()

    async def _send(self, session: aiohttp.ClientSession, request: Request, room: asyncio.Semaphore) -> None:
        server = min(self._servers, key=lambda server: (len(server.in_flight) / server.room, server.answered))
        answer, stream = AnswerBuilder(request, self._needs_ids), self._streams(server, request)
        server.admit(answer, stream)
        with server.link.naming_failures(f"sample {request.index}"):
            await server.answer(session, answer, stream)
        server.release(answer)
        room.release()
        self._report_reuse(server)
        if answer.unseen and not self._unseen:
            self.setup.watcher.notice(
                f"The stream of {server.link.url} omits some token ids, so its own token counts are used. "
                "An accuracy or compliance run of this scenario would fail."
            )
        self._unseen += answer.unseen

    def _streams(self, server: Server, request: Request) -> bool:
        """Offline times no first token, and a whole reply costs both sides far less than a stream."""
        if self.setup.options.scenario != "Offline" or self.setup.options.mode == "bench":
            return True
        rules = request.rules  # only hanging up makes a server stop at a sequence of ids
        gains = bool(rules.stop_sequences) or rules.max_new_tokens > LONGEST_WHOLE_ANSWER
        return gains and server.protocol.streams_every_id

    def _report_reuse(self, server: Server) -> None:
        if server.cached_tokens and server.link.url not in self._reusing:
            self._reusing.add(server.link.url)
            self.setup.watcher.notice(
                f"{server.link.url} reuses KV across requests although asked not to, which MLPerf forbids. "
                f"Start it with {server.protocol.reuse_switch}."
            )

    def describe(self) -> dict[str, Any]:
        return super().describe() | {
            "servers": [server.describe() for server in self._servers],
            "kv_reuse": bool(self._reusing),
            "tokens_without_ids": self._unseen,
        }


def _allow_open_files(count: int) -> None:
    """Each request in flight holds a socket, and the usual limit is 1,024 files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard != resource.RLIM_INFINITY and hard < count:
        raise InputError(
            f"This run needs {count} open files, and the limit is {hard}. Lower --batch-size, "
            "or raise `ulimit -n`."
        )
    if soft != resource.RLIM_INFINITY and soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (count, hard))
