"""The job of `sut serve` in the supervised process: requests in, tokens out."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any, cast

from sut.backends import find_sut, is_ours
from sut.backends.masks import prepare_masks
from sut.backends.occupancy import Occupancy, keep_reporting
from sut.backends.relay import Relay
from sut.harness.dispatcher import Dispatcher, Query
from sut.harness.supervisor.counters import Counter
from sut.harness.supervisor.messages import Phase
from sut.records.declarations import Declarations
from sut.request import Request
from sut.serving.messages import NewRequests, ServerLimits
from sut.system.parent import send
from sut.workloads.served import Served

if TYPE_CHECKING:
    from sut.harness.session import Session


class _WatchedRelay(Relay):
    """Keeps the dispatcher's counts too, by which the supervisor tells a hang."""

    def __init__(self, send: Callable[[object], None], dispatcher: Dispatcher) -> None:
        super().__init__(send, streams=True)
        self._dispatcher = dispatcher

    def tokens(self, count: int) -> None:
        self._dispatcher.tokens(count)
        super().tokens(count)

    def alive(self) -> None:
        self._dispatcher.alive()

    def finished(self, request: Request) -> None:
        if request.output:  # its last token, which the watchdog has not heard of
            self._dispatcher.tokens(1)
        self._dispatcher.retire(request)
        super().finished(request)

    def failed(self, request: Request, error: BaseException) -> None:
        self._dispatcher.retire(request)
        super().failed(request, error)


def answer_requests(descriptor: int, session: Session) -> None:
    os.set_blocking(descriptor, True)
    front, dispatcher = Connection(descriptor), session.dispatcher
    relay = _WatchedRelay(partial(send, front), dispatcher)
    session.claim_folder()
    prepare_masks(session.sut.decodings, session.workload.model, session.workload.rules.eos)
    session.reporter.enter(Phase.RUNNING, "Serving")
    start = time.perf_counter()
    send(front, _limits(session))
    threading.Thread(target=relay.keep_flushing, name="flush", daemon=True).start()
    reporting = session.sut, lambda: Occupancy(dispatcher.counters[Counter.IN_FLIGHT]), relay.tell
    threading.Thread(target=keep_reporting, args=reporting, name="report", daemon=True).start()
    with suppress(EOFError):
        for message in iter(front.recv, None):
            if isinstance(message, NewRequests):
                queries = [Query(row, prompt, rules, relay) for _, row, prompt, rules in message.requests]
                for query, (request_id, *_) in zip(queries, message.requests, strict=True):
                    relay.expect(query, request_id)
                dispatcher.submit(queries)
            elif request := relay.find(message.request_id):  # a Cancel
                dispatcher.cancel(request)
    result = session.result
    result.seconds = round(time.perf_counter() - start, 3)
    session.close()
    result.status, result.reasons = "trial", []


def _limits(session: Session) -> ServerLimits:
    workload = cast(Served, session.workload)
    context, answer = workload.context, workload.rules.max_new_tokens
    prompt = context - answer
    if session.shares_context:
        prompt, answer = context - 1, session.options.max_new_tokens or context - 1
    decodings, dtype = tuple(session.sut.decodings), str(session.result.dtype)
    return ServerLimits(workload.rules, decodings, context, prompt, answer, dtype, _declarations(session))


def _declarations(session: Session) -> dict[str, Any]:
    """A user's SUT describes itself only after its run, so until then it may be doing anything."""
    if session.result.device == "endpoint":
        return {key: value for key, value in vars(Declarations.of(session.sut.describe())).items() if value}
    return {} if is_ours(find_sut(session.result.device)[1]) else {"speculation_is_unseen": True}
