"""Servers, running already or started here, with token ids in and out wherever they allow it."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import math
import resource
import shlex
from collections.abc import Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from qsl import InputError
from sut.backends.base import SUT, Setup
from sut.backends.endpoint.access import base_url
from sut.backends.endpoint.accumulator import Accumulator
from sut.backends.endpoint.commands import FOLLOWED, server_command
from sut.backends.endpoint.declarations import declarations, notes_on, reported_dtype
from sut.backends.endpoint.http_client import BadStatus
from sut.backends.endpoint.launcher import DYING_SECONDS, LaunchedServer, check_command
from sut.backends.endpoint.preflight import REFUSED, Preflight
from sut.backends.endpoint.protocols import ServerFailure
from sut.backends.endpoint.server import RemoteServer
from sut.options import RunOptions, flags_of
from sut.options.launch import SERVER_ENGINES
from sut.request import Inbox, Request

__all__ = ["EndpointSUT"]

ROOM = 1024  # requests in flight for each copy of the model: vLLM's largest default batch
SPARE_FILES = 256
FULL_COLLECTION_EVERY = 100  # collections of the middle generation; Python's default is 10
LONGEST_WHOLE_ANSWER = 1024  # tokens; the wait for a longer one could pass for silence


class EndpointSUT(SUT):
    sorts_by_length = False  # there is no padding to save
    decodings = ("greedy", "sampling")
    flags = ("tensor_parallel",)
    _launched: LaunchedServer | None = None

    @classmethod
    def check_setup(cls, setup: Setup) -> None:
        super().check_setup(setup)
        options = setup.options
        if options.tensor_parallel and options.engine not in SERVER_ENGINES:
            raise InputError(
                "--tensor-parallel does not apply to a server, unless --engine makes its command."
            )
        if options.starts_server:
            check_command(setup)

    @classmethod
    def probe_setup(cls, setup: Setup) -> None:
        if setup.options.starts_server:
            setup.watcher.inform(
                f"{setup.options.scenario} starts its server with: {shlex.join(server_command(setup))}"
            )
            return
        try:
            cls(setup)._connect(sends_prompts=False)
        except ServerFailure as failure:  # it may yet be started before the run
            setup.watcher.notice(f"The servers were not checked. {failure}")

    def load(self) -> None:
        with self._naming_death():
            self._connect(sends_prompts=True)

    def _connect(self, sends_prompts: bool) -> None:
        options = self.setup.options
        self._needs_ids = self.setup.logs_answers or options.accuracy or options.audit_conf is not None
        self._unseen = self._held_back = 0
        self._noted: set[tuple[str, str]] = set()
        if options.starts_server:
            self._launched = LaunchedServer(self.setup)
        urls = self._launched.urls if self._launched else list(dict.fromkeys(map(base_url, options.endpoint)))
        if not urls:
            raise InputError("--device endpoint needs a server: add --endpoint, --launch or --engine.")
        if self.setup.model.has_tokenizer:
            self.setup.model.tokenizer  # noqa: B018  Loading it must not count as a server's silence.
        log = self._launched.log_start() if self._launched else ""
        self._servers: list[RemoteServer] = []
        for url in urls:
            self.setup.watcher.progress("Checking the servers", len(self._servers), len(urls))
            self._servers.append(asyncio.run(Preflight(url, self.setup, log, sends_prompts).server()))
        for server in self._servers:
            facts = server.facts
            # A queue at the server lets it fill a place at once.
            usual = max(ROOM * facts.engines, (facts.capacity or 0) * 5 // 4)
            server.room = facts.slots or options.batch_size or usual
            self._report(server)
        room = sum(server.room for server in self._servers)
        self.batch_size = min(options.batch_size or room, room)
        _allow_open_files(self.batch_size + SPARE_FILES)
        self.engine = "+".join(sorted({server.protocol.name for server in self._servers}))
        self._settle_flags()

    def _settle_flags(self) -> None:
        options, watcher = self.setup.options, self.setup.watcher
        self.dtype = reported_dtype(self._servers, self.setup)
        if self.dtype == SUT.dtype and options.dtype != "auto":
            self.dtype = options.dtype
            if options.engine not in SERVER_ENGINES:
                watcher.notice(
                    f"--dtype {options.dtype} is only recorded. The server sets its own precision."
                )
        followed = ("engine", *FOLLOWED[options.engine]) if options.engine in SERVER_ENGINES else ()
        reported = declarations(self._servers).get("kv_dtype")
        if "kv_dtype" not in followed and options.kv_dtype not in ("auto", reported):
            raise InputError("This server sets its own KV precision. Drop --kv-dtype, and set it there.")
        for flag in flags_of(RunOptions):
            if flag.local and flag.name not in followed and getattr(options, flag.name) != flag.default:
                watcher.notice(f"{flag.spelling} has no effect on this server.")

    @contextlib.contextmanager
    def _naming_death(self) -> Iterator[None]:
        """A cut connection is only the sign of a server's death."""
        try:
            yield
        except ServerFailure:
            if self._launched:
                self._launched.require_alive(DYING_SECONDS)
            raise

    def serve(self, inbox: Inbox) -> None:
        # A full collection visits every token in flight, which holds up all streams. Make them rarer.
        gc.set_threshold(*gc.get_threshold()[:2], FULL_COLLECTION_EVERY)
        # Not asyncio's own threads: after a failure it would wait for the one that waits on the inbox.
        waiter = ThreadPoolExecutor(1, "inbox")
        try:
            with self._naming_death():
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

        async def feed() -> None:
            while inbox.peek() is not None or await loop.run_in_executor(waiter, inbox.wait):
                if room.locked():
                    self._hold_back()
                await room.acquire()
                start(self._send(inbox.take(1)[0], room))
            for _ in range(self.batch_size):  # all the room is free once every answer is in
                await room.acquire()
            ended.set_result(None)

        async with contextlib.AsyncExitStack() as clients:
            for server in self._servers:
                await clients.enter_async_context(server.http)
                start(server.watch(self.setup.options.timeout))
            if self._launched:
                start(self._launched.watch())
            start(feed())
            try:
                await ended
            finally:
                for task in tasks:
                    task.cancel()

    async def _send(self, request: Request, room: asyncio.Semaphore) -> None:
        server = min(self._servers, key=lambda server: (len(server.in_flight) / server.room, server.answered))
        is_read = self._needs_ids or self.setup.needs.reads_answers
        answer, stream = server.accumulator(request, is_read, self._needs_ids), self._streams(server, request)
        answer.is_passed_on = self.setup.needs.streams
        server.admit(answer)
        with server.http.naming_failures(f"sample {request.index}"):
            try:
                await server.answer(answer, stream)
            except asyncio.CancelledError:
                if not request.done:
                    raise
            except ServerFailure as error:
                if not answer.is_passed_on:
                    raise
                is_refusal = isinstance(error, BadStatus) and error.status in REFUSED
                cause = f"the server {server.http.quote(error)}"
                request.fail(InputError(cause) if is_refusal else cause)  # our other clients are not at fault
        server.release(answer)
        room.release()
        self._unseen += answer.unseen
        self._report(server, answer)

    def _streams(self, server: RemoteServer, request: Request) -> bool:
        """Offline times no first token, and a whole reply costs both sides far less than a stream."""
        if self.setup.needs.streams:
            return True
        if self.setup.needs.reads_answers and not server.protocol.streams_every_id:
            return False  # the omitted tokens would garble the text
        if self.setup.options.scenario != "Offline" or self.setup.needs.prefill_apart:
            return True
        rules = request.rules  # only hanging up makes a server stop at a sequence of ids
        gains = bool(rules.stop_sequences) or rules.max_new_tokens > LONGEST_WHOLE_ANSWER
        # A server of text may be slow, and has no page that shows it at work.
        return (gains and server.protocol.streams_every_id) or not server.protocol.gives_ids

    def _report(self, server: RemoteServer, answer: Accumulator | None = None) -> None:
        if self.setup.needs.other_client:  # the notes are about what this client measures
            return
        options = self.setup.options  # the workload has already judged a --draft
        if server.facts.speculation and (options.input_tokens or options.output_tokens) and not options.draft:
            raise InputError(
                f"{server.http.url} speculates. Random prompts, or answers that run past their end, would "
                "show a false gain. Switch that off, or give `sut run` or `sut sweep` a --dataset, without "
                "--input-tokens and --output-tokens."
            )
        for kind, note in notes_on(server, answer):
            if (kind, server.http.url) not in self._noted:
                self._noted.add((kind, server.http.url))
                self.setup.watcher.notice(note)

    def _hold_back(self) -> None:
        """A request has to wait here. That limits the figures unless the servers are full anyway."""
        options, self._held_back = self.setup.options, self._held_back + 1
        is_wanted = options.batch_size and (options.scenario == "Offline" or options.engine in SERVER_ENGINES)
        capacity = sum(server.facts.capacity or math.inf for server in self._servers)
        if self._held_back == 1 and not is_wanted and capacity > self.batch_size:
            self.setup.watcher.notice(
                f"Requests are waiting in the client, which keeps at most {self.batch_size:,} in flight. "
                "If the server can run more at once, raise --batch-size."
            )

    def describe(self) -> dict[str, Any]:
        return {
            **super().describe(),
            **({"command": self._launched.command} if self._launched else {}),
            "servers": [server.describe() for server in self._servers],
            "tokens_without_ids": self._unseen,
            "requests_held_back": self._held_back,
            **declarations(self._servers),
        }

    def close(self) -> None:
        if self._launched:
            self._launched.end()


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
