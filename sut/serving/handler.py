"""A request for text, from its parsed body to its last byte."""

from __future__ import annotations

import time
from contextlib import ExitStack

from aiohttp import web
from pydantic_core import to_json

from sut.serving.backend import Backend
from sut.serving.errors import ApiError
from sut.serving.metrics import Metrics
from sut.serving.replies import Reply, failure_events

# The last two keep a proxy from holding events back.
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


def json_response(content: object, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(
        body=to_json(content), status=status, headers=headers, content_type="application/json"
    )


class Exchange:
    """One request. Its headers wait for its first event, so that a failure until then has its own status."""

    def __init__(self, request: web.Request, backend: Backend, metrics: Metrics) -> None:
        self._request, self._backend, self._metrics = request, backend, metrics
        self._arrived = time.perf_counter()
        self.stream: web.StreamResponse | None = None  # once it has begun

    async def answer(self, reply: Reply, streams: bool) -> web.StreamResponse:
        backend, metrics, unfinished, first_at = self._backend, self._metrics, list(reply.choices), 0.0
        events: list[bytes] = []
        with backend.answering(unfinished[:]) as news, ExitStack() as at_end:
            metrics.prompt_tokens.inc(reply.prompt_tokens)
            at_end.callback(lambda: metrics.cached_tokens.inc(reply.cached_tokens or 0))
            at_end.callback(lambda: metrics.cache_hits.inc(bool(reply.cached_tokens)))
            if is_recounted := backend.limits.result().text_only:  # perhaps lower, and a counter cannot fall
                at_end.callback(lambda: metrics.output_tokens.inc(reply.output_tokens))
            while unfinished:
                if events:
                    await (await self._begun()).write(b"".join(events))
                    events.clear()
                await news.wait()
                news.clear()
                counted = reply.output_tokens
                for choice in unfinished:
                    reply.advance(choice, events)
                    if choice.finish_reason:
                        backend.cancel(choice)  # it knows nothing of stop strings
                unfinished = [choice for choice in unfinished if not choice.finish_reason]
                if not is_recounted:
                    metrics.output_tokens.inc(reply.output_tokens - counted)
                if not first_at:
                    metrics.ttft.observe((first_at := time.perf_counter()) - self._arrived)
        now, longest = time.perf_counter(), max(len(choice.output) for choice in reply.choices)
        metrics.latency.observe(now - self._arrived)
        if longest > 1 and not any(choice.in_one_piece for choice in reply.choices):
            metrics.tpot.observe((now - first_at) / (longest - 1))
        if not streams:
            return json_response(reply.whole())
        stream = await self._begun()
        await stream.write_eof(b"".join(events) + reply.last_events())
        return stream

    async def _begun(self) -> web.StreamResponse:
        if self.stream is None:
            self.stream = web.StreamResponse(headers=_STREAM_HEADERS)
            await self.stream.prepare(self._request)
        return self.stream

    async def cut(self, error: ApiError) -> None:
        """Ends a stream without the last chunk that HTTP asks for, so that it cannot pass for whole."""
        assert self.stream is not None
        try:
            await self.stream.write(failure_events(error))
        finally:
            if transport := self._request.transport:
                transport.abort()
