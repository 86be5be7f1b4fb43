"""A server that the run starts: starting it, waiting for it, and telling when it has died."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shlex
import shutil
import socket
from typing import NoReturn

import aiohttp

from qsl import InputError
from sut.backends.base import Setup
from sut.backends.endpoint.access import base_url
from sut.backends.endpoint.commands import HOST, server_command
from sut.backends.endpoint.http_client import BadStatus, HttpClient
from sut.backends.endpoint.protocols import ServerFailure
from sut.options.launch import PORT, split_variables
from sut.redaction import redact
from sut.system.host import cause_of_death
from sut.system.programs import KeptProgram

POLL_SECONDS = 0.1
DYING_SECONDS = 2  # a server's connections close before its process has ended
LOG_START_BYTES = 2**22
_UNREACHED = (aiohttp.ClientError, OSError, asyncio.TimeoutError)


def check_command(setup: Setup) -> None:
    variables, (program, *_) = split_variables(server_command(setup))
    if not shutil.which(program, path=variables.get("PATH")):
        remedy = (
            "Check its spelling, and that it may be executed."
            if setup.options.launch
            else "Install it in an environment of its own. Then put it on PATH, or give the command's start, "
            f"as in --launch '/path/to/{program}{'' if program == 'llama-server' else ' serve'}'."
        )
        raise InputError(f"The server cannot be started: there is no program {program}. {remedy}")


class LaunchedServer:
    def __init__(self, setup: Setup) -> None:
        """Returns once it listens and has loaded its model. The supervisor limits that wait."""
        self._timeout = setup.options.timeout
        check_command(setup)
        words, port = server_command(setup), _free_port()
        self.command = redact(shlex.join(words))  # with {port}, so that it is the same in each run
        self.urls = list(dict.fromkeys(map(base_url, setup.options.endpoint))) or [f"http://{HOST}:{port}"]
        if taken := asyncio.run(self._listening()):
            raise InputError(
                f"A server already listens at {taken}, and would be measured in place of the new one. "
                "End it, or drop --launch."
            )
        variables, words = split_variables([word.replace(PORT, str(port)) for word in words])
        setup.watcher.inform(f"Starting the server: {self.command}")
        self._program = KeptProgram(words, {**os.environ, "PYTHONUNBUFFERED": "1", **variables})
        setup.watcher.keep_log(self._program.log)
        setup.watcher.inform(f"Until the run ends, its log is {self._program.log}")
        setup.watcher.progress("Waiting for the server")
        asyncio.run(self._wait())

    async def _listening(self) -> str | None:
        for url in self.urls:
            with contextlib.suppress(*_UNREACHED):
                async with HttpClient(url) as http:
                    with contextlib.suppress(BadStatus):
                        await asyncio.wait_for(http.read("/health"), DYING_SECONDS)
                return url
        return None

    async def _wait(self) -> None:
        for url in self.urls:
            async with HttpClient(url) as http:
                while not await self._is_ready(http):
                    self.require_alive()
                    await asyncio.sleep(POLL_SECONDS)

    async def _is_ready(self, http: HttpClient) -> bool:
        """While loading, llama.cpp and SGLang answer 503, and Dynamo and Ollama list no model."""
        for path, ask in (("/health", http.read), ("/v1/models", http.fetch)):
            try:
                page = await asyncio.wait_for(ask(path), self._timeout)
            except _UNREACHED:
                return False
            except ServerFailure as error:  # the preflight names any other error
                if isinstance(error, BadStatus) and error.status in (500, 502, 503, 504):
                    return False
            else:
                if isinstance(page, dict) and "data" in page and not page["data"]:
                    return False
        return True

    def require_alive(self, wait_seconds: float = 0) -> None:
        if (code := self._program.exit_code(wait_seconds)) is not None:
            hint = " Its command must stay in the foreground." if code == 0 else ""
            raise ServerFailure(f"The server died: {cause_of_death(code)}.{hint}") from None

    async def watch(self) -> NoReturn:
        while True:
            self.require_alive()
            await asyncio.sleep(1)

    def log_start(self) -> str:
        with self._program.log.open("rb") as log:
            return log.read(LOG_START_BYTES).decode(errors="replace")

    def end(self) -> None:
        self._program.end()


def _free_port() -> int:
    """SGLang takes further ports above its own, and refuses one that leaves no room for them."""
    while True:
        with socket.create_server((HOST, 0)) as listener:
            if (port := listener.getsockname()[1]) < 55_000:
                return port
