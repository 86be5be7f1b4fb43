"""Between LoadGen and the SUT: queues samples, checks answers, and alone makes LoadGen's completion calls."""

from __future__ import annotations

import os
import threading
import time
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TextIO

import mlperf_loadgen as loadgen
import numpy as np

from sut.backends import SUT
from sut.backends.coroutines import complete
from sut.harness.supervisor.counters import TEST_TOTALS, Counter
from sut.loadgen.logs.completeness import require_whole_logs
from sut.loadgen.settings.effective import Settings, conf_file
from sut.records.result import REQUESTS_FILE
from sut.records.samples import RequestRecord
from sut.request import BrokenAnswer, Inbox, Listener, Request, StopRules
from sut.system.failure import RunFailure
from sut.system.messages import Failed
from sut.system.streams import print_error
from sut.workloads.workload import Workload


class Query(Request):
    __slots__ = ("finished_at", "issued_at", "response_id", "taken_at")
    response_id: int | None  # None outside LoadGen, as in warm-up
    issued_at: float
    taken_at: float
    finished_at: float  # 0 until then

    def latencies(self, now: float) -> dict[str, float]:
        """In seconds. For a query still open, the least that each can turn out to be."""
        end, first = self.finished_at or now, self.first_token_at or now
        tokens = len(self.output) if self.finished_at else self.rules.max_new_tokens
        return {
            "ttft": first - self.issued_at,
            "tpot": max(end - first, 0) / max(tokens - 1, 1),
            "latency": end - self.issued_at,
        }


@dataclass
class Totals:
    samples: int
    input_tokens: int
    output_tokens: int


class Dispatcher(Listener):
    def __init__(
        self, sut: SUT, workload: Workload, counters: memoryview, fail: Callable[[BaseException], None]
    ):
        """`fail` must end the process: LoadGen cannot be stopped, and crashes if a callback raises."""
        self._sut, self._workload, self._counters, self._fail = sut, workload, counters, fail
        self._vocab_size = workload.model.vocab_size
        self._inbox = Inbox(self)
        self._changed = threading.Condition()
        self._in_flight: OrderedDict[Request, None] = OrderedDict()  # oldest first
        self._cancelled: set[Request] = set()  # but still in the inbox
        self._pass_rows = len(workload.dataset)
        self._reports_first_tokens = False
        self._log: TextIO | None = None
        self._start = 0.0
        self._closing = False
        # Hears of each answer outside LoadGen, on the backend's thread, and may `send` more.
        self.on_answer: Callable[[Query], None] | None = None
        self._server = threading.Thread(target=self._serve, name="serve", daemon=True)
        self._server.start()

    def _serve(self) -> None:
        try:
            complete(self._sut.serve, self._inbox)
            if not self._closing:
                raise RuntimeError("serve() returned while its inbox was open")
        except BaseException as error:
            self._fail(error)

    def close(self) -> None:
        self._closing = True
        self._inbox.close()
        self._server.join()

    def send(self, row: int, at: float, prompt: np.ndarray | None = None) -> Query:
        """Queue a row without LoadGen, as issued at that time."""
        return self._enqueue([(None, row)], at, prompt_of=None if prompt is None else lambda _: prompt)[0]

    def drain(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._counters[Counter.FINISHED] == self._counters[Counter.ISSUED])

    def rehearse(self, rows: Sequence[int], rules: StopRules | None = None) -> float:
        """Answer these rows without LoadGen. Returns the seconds it took."""
        start = time.perf_counter()
        self._enqueue([(None, row) for row in rows], start, rules)
        self.drain()
        return time.perf_counter() - start

    def answer(self, prompts: Mapping[int, np.ndarray]) -> Iterator[Query]:
        """Answer these rows' prompts without LoadGen. Gives each query as it finishes."""
        self.on_answer = (answered := SimpleQueue[Query]()).put
        self._enqueue([(None, row) for row in prompts], time.perf_counter(), prompt_of=prompts.__getitem__)
        return (answered.get() for _ in prompts)

    def run_test(self, settings: Settings, out: Path) -> Totals:
        """One LoadGen test, with its logs and requests.jsonl in `out`."""
        rows = len(self._workload.dataset)
        self._pass_rows = settings.loaded_rows(rows)
        self._reports_first_tokens = settings.token_latencies and settings.scenario != "Offline"
        self._start = time.perf_counter()
        self._counters[TEST_TOTALS] = array("q", [0, 0, 0])
        logs = loadgen.LogSettings()
        logs.enable_trace = False
        logs.log_output.outdir = os.fsencode(out)  # as text, LoadGen takes only UTF-8
        sut = loadgen.ConstructSUT(self._issue, lambda: None)
        qsl = loadgen.ConstructQSL(rows, rows, lambda _: None, lambda _: None)  # all rows are in memory
        # A line at a time, so that a killed process loses no finished sample.
        with (
            (out / REQUESTS_FILE).open("w", buffering=1) as self._log,
            conf_file(settings.audit or []) as audit,
        ):
            loadgen.StartTestWithLogSettings(
                sut, qsl, settings.test, logs, "" if settings.audit is None else audit
            )
        loadgen.DestroyQSL(qsl)
        loadgen.DestroySUT(sut)
        require_whole_logs(out)
        return Totals(*self._counters[TEST_TOTALS])

    def _issue(self, samples: Sequence[Any]) -> None:
        try:
            self._enqueue([(sample.id, sample.index) for sample in samples], time.perf_counter())
        except BaseException as error:
            self._fail(error)

    def _enqueue(
        self,
        samples: list[tuple[Any, int]],
        at: float,
        rules: StopRules | None = None,
        prompt_of: Callable[[int], np.ndarray] | None = None,
    ) -> list[Query]:
        """Returns the queries of the last pass."""
        workload, queries = self._workload, list[Query]()
        prompt_of = prompt_of or workload.dataset.prompt
        # Pass by pass: the rules allow sorting within one pass over the dataset, never across passes.
        for first in range(0, len(samples), self._pass_rows):
            queries = []
            for response_id, row in samples[first : first + self._pass_rows]:
                query = Query(row, prompt_of(row), rules or workload.rules_for(row), self)
                query.response_id, query.issued_at, query.finished_at = response_id, at, 0.0
                queries.append(query)
            if self._sut.sorts_by_length:
                queries.sort(key=lambda query: -len(query.prompt))
            self.put(queries)
        return queries

    def put(self, queries: Sequence[Query]) -> None:
        """Queues them. Where they have another listener, that one calls `retire` at the end of each."""
        with self._changed:
            self._counters[Counter.ISSUED] += len(queries)
            self._inbox.put(queries)
            self._post()

    def retire(self, request: Request) -> None:
        with self._changed:
            del self._in_flight[request]
            self._post()
            self._counters[Counter.FINISHED] += 1

    def cancel(self, request: Request) -> None:
        """Ends a request that nobody waits for. The SUT sees that it is done, if it sees it at all."""
        with self._changed:
            if self._inbox.withdraw(request):
                self._in_flight[request] = None
            elif not (request.done or request in self._in_flight):
                self._cancelled.add(request)  # until it is taken, it must still count as waiting
                return
        request.cancel()

    def _post(self) -> None:
        oldest = next(iter(self._in_flight), None) or self._inbox.peek()
        if oldest:
            self._counters[Counter.OLDEST_ROW] = oldest.index
        self._counters[Counter.IN_FLIGHT] = len(self._in_flight)

    def taken(self, request: Any) -> None:
        request.taken_at = time.perf_counter()
        with self._changed:
            self._in_flight[request] = None
            self._post()
        if request in self._cancelled:
            self._cancelled.remove(request)
            request.cancel()

    def alive(self) -> None:
        self._counters[Counter.ACTIVITY] += 1

    def tokens(self, count: int) -> None:
        self._counters[Counter.TOKENS] += count

    def first_token(self, request: Any) -> None:
        if self._reports_first_tokens and request.response_id is not None:
            token = self._encode(request)
            loadgen.FirstTokenComplete(
                [loadgen.QuerySampleResponse(request.response_id, token.buffer_info()[0], 4)]
            )

    def finished(self, request: Any) -> None:
        request.finished_at = time.perf_counter()
        tokens, count = self._encode(request), len(request.output)
        with self._changed:
            self.retire(request)
            self._counters[Counter.TOKENS] += 1
            if request.response_id is None:
                self._changed.notify_all()
                if self.on_answer:
                    self.on_answer(request)
                return
            try:
                self._record(request)
            except OSError as error:  # this is the backend's thread, which could catch it as its own error
                self._fail(error)
        # Last, because the test may end, and its files close, the moment LoadGen has this.
        response = loadgen.QuerySampleResponse(request.response_id, tokens.buffer_info()[0], 4 * count, count)
        loadgen.QuerySamplesComplete([response])

    def failed(self, request: Request, error: BaseException) -> None:
        if not isinstance(error, RunFailure):  # as a replica's is, which names the sample already
            failed = Failed.of(error)
            print_error(failed.trace)
            error = RunFailure(f"The run failed on sample {request.index}: {failed.cause}")
        self._fail(error)

    def _encode(self, request: Request) -> array[int]:
        """The output so far as int32. A broken one ends the run here, where no backend can catch it."""
        output, rules = request.output, request.rules
        fault = None
        count = len(output) - bool(output and output[-1] in rules.eos)
        if request.done and count < rules.min_new_tokens and len(output) < rules.max_new_tokens:
            fault = f"ended after {count} tokens, and the minimum is {rules.min_new_tokens}"
        elif min(output) < 0 or max(output) >= self._vocab_size:
            fault = f"holds a token outside the vocabulary of {self._vocab_size}"
        if fault:
            self._fail(BrokenAnswer(f"the answer to sample {request.index} {fault}"))
        return array("i", output)

    def _record(self, query: Query) -> None:
        count, latencies = len(query.output), query.latencies(0)
        is_whole = query.in_one_piece and count > 1
        lacks_first = is_whole and not self._reports_first_tokens  # or else LoadGen has timed it
        record = RequestRecord(
            qsl_idx=query.index,
            input_tokens=len(query.prompt),
            output_tokens=count,
            issued_s=query.issued_at - self._start,
            queue_ms=1000 * (query.taken_at - query.issued_at),
            ttft_ms=None if lacks_first else 1000 * latencies["ttft"],
            tpot_ms=None if is_whole or count == 1 else 1000 * latencies["tpot"],
            latency_ms=1000 * latencies["latency"] if lacks_first else None,
        )
        assert self._log
        self._log.write(record.to_line())
        self._counters[Counter.TEST_SAMPLES] += 1
        self._counters[Counter.TEST_INPUT_TOKENS] += record.input_tokens
        self._counters[Counter.TEST_OUTPUT_TOKENS] += count
