"""HTTP to one server: JSON replies and server-sent events, with every failure named."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import aiohttp
from pydantic_core import from_json, to_json

from sut.backends.endpoint.access import authorization
from sut.backends.endpoint.protocols import Json, ServerFailure, WrongProtocol
from sut.redaction import redact_output

# Servers close a connection that idles for 5 s, and a request sent at that moment would be lost.
IDLE_SECONDS = 2
LINGER_SECONDS = 0.25  # for a stream to close after its [DONE], so that its connection serves again
MOST_QUOTED = 400  # characters


class BadStatus(ServerFailure):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class _Response(aiohttp.ClientResponse):
    async def start(self, connection: Any) -> aiohttp.ClientResponse:
        """aiohttp would use the connection again unless the server repeats our `Connection: close`."""
        if self.request_info.headers.get("Connection") == "close":
            connection.protocol.force_close()
        return await super().start(connection)


class HttpClient:
    """It sends only inside `async with`, which may be entered again, on another event loop."""

    def __init__(self, url: str) -> None:
        self.url, self.authorization = url, authorization()
        self.keeps_connections = False
        self.heard_at = 0.0  # when it last sent an event. Keep-alive pings do not count
        self._lingering: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> HttpClient:
        """It has no limits of its own: the caller bounds both the requests in flight and the silence."""
        key = {"Authorization": self.authorization} if self.authorization else {}
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_SECONDS),
            timeout=aiohttp.ClientTimeout(),
            response_class=_Response,
            # A proxy that compresses a stream holds its events back.
            headers={"Content-Type": "application/json", "Accept-Encoding": "identity", **key},
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def fetch(self, path: str, body: Json | None = None) -> Any:
        """A whole reply. Without a body this is a GET."""
        async with self._send(path, body) as response:
            await _check_status(response)
            return _parse(await response.read())

    async def read(self, path: str, body: Json | None = None) -> str:
        """A page that is no JSON."""
        async with self._send(path, body) as response:
            await _check_status(response)
            return _text(await response.read())

    async def stream(self, path: str, body: Json, take: Callable[[Json], bool]) -> None:
        """Hands over each event. If `take` returns False it hangs up, which makes the server stop."""
        response, is_done = await self._send(path, body), False
        try:
            await _check_status(response)
            is_done = await self._read_events(response, take)
        finally:
            if is_done and self.keeps_connections and not response.content.is_eof():
                self._lingering.add(task := asyncio.create_task(_linger(response)))
                task.add_done_callback(self._lingering.remove)
            else:
                response.close()  # one that was read to its end has given its connection back already

    async def _read_events(self, response: aiohttp.ClientResponse, take: Callable[[Json], bool]) -> bool:
        """True at [DONE]. A gateway may hold the stream open after that, which is no time of the answer's."""
        rest, streams = b"", False  # judged by the body, since a proxy may label a stream as JSON
        opening = bytearray()  # all before the first event
        while (block := await response.content.readany()) or rest:
            if not streams:
                opening += block
            *lines, rest = (rest + (block or b"\n")).split(b"\n")  # the last line may lack its end
            for line in lines:
                if line.startswith(b"data:") and (data := line[5:].strip()):
                    self.heard_at, streams = time.monotonic(), True
                    if data == b"[DONE]" or not take(_parse(data)):
                        return data == b"[DONE]"
                elif line.startswith(b"error:"):  # older llama.cpp
                    raise ServerFailure(f"reported an error: {_text(line[6:])}")
        if not streams and opening.strip():
            raise ServerFailure(f"did not stream: {_text(bytes(opening))}")
        return False

    def _send(self, path: str, body: Json | None) -> Any:
        return self._session.request(
            "GET" if body is None else "POST",
            self.url + path,
            data=None if body is None else to_json(body),
            headers=None if self.keeps_connections else {"Connection": "close"},
            allow_redirects=False,  # prompts and keys go only where the user said
        )

    @contextlib.contextmanager
    def naming_failures(self, subject: str) -> Iterator[None]:
        """Adds the URL and the subject to an error, and hides the key in it.

        The original is not chained, since a traceback would print it with the key.
        """
        try:
            yield
        except (ServerFailure, aiohttp.ClientError, OSError) as error:
            raise ServerFailure(f"{self.url}, asked for {subject}, {self.quote(error)}") from None

    def quote(self, error: Exception) -> str:
        return " ".join(redact_output(_cause(error)).split())[:MOST_QUOTED]


async def _linger(response: aiohttp.ClientResponse) -> None:
    with contextlib.closing(response), contextlib.suppress(aiohttp.ClientError, asyncio.TimeoutError):
        await asyncio.wait_for(response.content.read(), LINGER_SECONDS)


def _cause(error: Exception) -> str:
    if isinstance(error, ServerFailure):
        return str(error)
    if isinstance(error, aiohttp.ClientConnectorError):
        # For a refused connection asyncio's own text is only "Connect call failed".
        refused = isinstance(error.os_error, ConnectionError) and error.errno
        return f"could not be reached: {os.strerror(refused) if refused else error.os_error}"
    if isinstance(error, aiohttp.ClientResponseError):
        return f"did not answer in HTTP: {error.message}"
    return f"cut the connection before its answer was complete: {error}"


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        text = _text(await response.read())
        raise BadStatus(f"answered HTTP {response.status} {response.reason}: {text}", response.status)


def _parse(data: bytes) -> Any:
    try:
        reply = from_json(data)
    except ValueError:
        raise WrongProtocol(f"sent something other than JSON: {_text(data)}") from None
    if isinstance(reply, dict) and (reply.get("error") or reply.get("object") == "error"):
        raise ServerFailure(f"reported an error: {_text(data)}")
    return reply


def _text(data: bytes) -> str:
    return data.decode(errors="replace")
