"""Between a load and the SUT: queues requests, checks answers, and keeps the counts that show a hang."""

from __future__ import annotations

import secrets
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from sut.backends import SUT
from sut.backends.coroutines import serve_until_closed
from sut.harness.supervisor.counters import Counter
from sut.request import BrokenAnswer, Inbox, Listener, Request, StopRules
from sut.system.failure import RunFailure
from sut.system.messages import Failed
from sut.system.streams import print_error
from sut.workloads.workload import Workload

Callback = Callable[["Query"], object]
LEAST_STEP = 1e-4  # seconds. No model decodes so fast
LEAST_WAIT = 0.01


class Query(Request):
    __slots__ = ("finished_at", "issued_at", "on_done", "on_first_token", "response_id", "taken_at")
    on_done: Callback | None
    on_first_token: Callback | None
    response_id: int  # LoadGen's
    issued_at: float
    taken_at: float
    finished_at: float  # 0 until then

    @property
    def was_held_back(self) -> bool:
        """Its tokens came in a burst after a wait, as from a proxy that buffers or a loop over an answer."""
        burst, wait = self.finished_at - self.first_token_at, self.first_token_at - self.taken_at
        return burst < LEAST_STEP * (len(self.output) - 1) and wait > max(10 * burst, LEAST_WAIT)

    def latencies(self, now: float = 0) -> dict[str, float]:
        """In seconds. For a query still open `now`, the least that each can turn out to be.

        For an answer that came in one piece, the TPOT is the most that it can have been.
        """
        end, first = self.finished_at or now, self.first_token_at or now
        tokens = len(self.output) if self.finished_at else self.rules.max_new_tokens
        start = self.taken_at if self.finished_at and self.in_one_piece else first
        return {
            "ttft": first - self.issued_at,
            "tpot": max(end - start, 0) / max(tokens - 1, 1),
            "latency": end - self.issued_at,
        }


class Dispatcher(Listener):
    def __init__(
        self,
        sut: SUT,
        workload: Workload,
        counters: memoryview,
        fail: Callable[[BaseException], None],
        prefix_cache: bool = False,
    ):
        """`fail` must end the process: LoadGen cannot be stopped, and crashes if a callback raises."""
        self._sut, self.workload, self.counters, self.fail = sut, workload, counters, fail
        self._vocab_size = workload.model.vocab_size
        self._inbox = Inbox(self)
        self._lock = threading.RLock()  # taken directly, since a Condition enters through Python
        self._drained = threading.Condition(self._lock)
        self._in_flight: OrderedDict[Request, None] = OrderedDict()  # oldest first
        self._cancelled: set[Request] = set()  # but still in the inbox
        self._delivered = 0  # answers whose `on_done` has returned
        self.cached_tokens: int | None = None  # of the prompts, if the SUT tells
        self._prefix_cache = prefix_cache
        self._cache_salt: str | None = None
        self._server = threading.Thread(target=self._serve, name="serve", daemon=True)
        self._server.start()

    def _serve(self) -> None:
        try:
            serve_until_closed(self._sut.serve, self._inbox)
        except BaseException as error:
            self.fail(error)

    def close(self) -> None:
        self._inbox.close()
        self._server.join()

    def empty_cache(self) -> None:
        """Hides all that a prefix cache holds from later queries. A new salt does that in any replica."""
        if self._prefix_cache:
            self._cache_salt = secrets.token_hex(16)

    def end_warm_up(self) -> None:
        """What has run so far must neither speed up what follows, nor count with it."""
        self.empty_cache()
        self.cached_tokens = None

    def query(
        self, row: int, at: float, prompt: np.ndarray | None = None, rules: StopRules | None = None
    ) -> Query:
        """One that counts as issued at that time. It has the row's prompt and rules, unless given others."""
        prompt = self.workload.dataset.prompt(row) if prompt is None else prompt
        rules = rules or self.workload.rules_for(row)
        if self._cache_salt:
            rules = replace(rules, cache_salt=self._cache_salt)
        query = Query(row, prompt, rules, self)
        query.issued_at, query.finished_at = at, 0.0
        return query

    def submit(
        self,
        requests: Iterable[Query],
        on_done: Callback | None = None,
        on_first_token: Callback | None = None,
        pass_rows: int | None = None,
    ) -> None:
        """The one way to the SUT. The callbacks run on the backend's threads, and may submit more.

        The rules allow sorting within one pass over the dataset, of `pass_rows`, but never across passes.
        A request with another listener gets no callback, and that listener calls `retire` at its end.
        """
        rest = iter(requests)
        while queries := list(islice(rest, pass_rows)):
            for query in queries:
                query.on_done, query.on_first_token = on_done, on_first_token
            if self._sut.sorts_by_length:
                queries.sort(key=lambda query: -len(query.prompt))
            with self._lock:
                self.counters[Counter.ISSUED] += len(queries)
                self._inbox.put(queries)
                self._post()

    def drain(self) -> None:
        with self._lock:
            self._drained.wait_for(lambda: self._delivered == self.counters[Counter.ISSUED])

    def retire(self, request: Request) -> None:
        with self._lock:
            del self._in_flight[request]
            self._post()
            self.counters[Counter.FINISHED] += 1
            if request.cached_tokens is not None:
                self.cached_tokens = (self.cached_tokens or 0) + request.cached_tokens

    def cancel(self, request: Request) -> None:
        """Ends a request that nobody waits for. The SUT sees that it is done, if it sees it at all."""
        with self._lock:
            if self._inbox.withdraw(request):
                self._in_flight[request] = None
            elif not (request.done or request in self._in_flight):
                self._cancelled.add(request)  # until it is taken, it must still count as waiting
                return
        request.cancel()

    def _post(self) -> None:
        oldest = next(iter(self._in_flight), None) or self._inbox.peek()
        if oldest:
            self.counters[Counter.OLDEST_ROW] = oldest.index
        self.counters[Counter.IN_FLIGHT] = len(self._in_flight)

    def taken(self, request: Any) -> None:
        request.taken_at = time.perf_counter()
        with self._lock:
            self._in_flight[request] = None
            self._post()
        if request in self._cancelled:
            self._cancelled.remove(request)
            request.cancel()

    def alive(self) -> None:
        self.counters[Counter.ACTIVITY] += 1

    def tokens(self, count: int) -> None:
        self.counters[Counter.TOKENS] += count

    def first_token(self, request: Any) -> None:
        if request.on_first_token:
            self._check(request)
            request.on_first_token(request)

    def finished(self, request: Any) -> None:
        request.finished_at = time.perf_counter()
        request.in_one_piece |= request.was_held_back
        self._check(request)
        with self._lock:
            self.counters[Counter.TOKENS] += 1
            self.retire(request)
        if request.on_done:
            request.on_done(request)
        with self._lock:
            self._delivered += 1
            if self._delivered == self.counters[Counter.ISSUED]:
                self._drained.notify_all()

    def failed(self, request: Request, error: BaseException) -> None:
        if not isinstance(error, RunFailure):  # as a replica's is, which names the sample already
            failed = Failed.of(error)
            print_error(failed.trace)
            error = RunFailure(f"The run failed on sample {request.index}: {failed.cause}")
        self.fail(error)

    def _check(self, request: Request) -> None:
        """A broken output ends the run here, where no backend can catch it."""
        output, rules = request.output, request.rules
        problem = None
        count = len(output) - bool(output and output[-1] in rules.eos)
        if request.done and count < rules.min_new_tokens and len(output) < rules.max_new_tokens:
            problem = f"ended after {count} tokens, and the minimum is {rules.min_new_tokens}"
        elif min(output) < 0 or max(output) >= self._vocab_size:
            problem = f"holds a token outside the vocabulary of {self._vocab_size}"
        if problem:
            self.fail(BrokenAnswer(f"the answer to sample {request.index} {problem}"))
