"""LoadGen's own load: one test, with its logs and requests.jsonl. No other module calls into a test."""

from __future__ import annotations

import os
import threading
import time
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mlperf_loadgen as loadgen

from sut.harness.dispatcher import Dispatcher, Query
from sut.harness.supervisor.counters import TEST_TOTALS, Counter
from sut.loadgen.logs.files import require_whole_logs
from sut.loadgen.settings.effective import Settings, conf_file
from sut.records.result import REQUESTS_FILE
from sut.records.samples import RequestRecord
from sut.records.storage import read_json_lines

UNPROVEN_TPOT = (
    "The answers came in one piece, and too late to show that the TPOT limit was met. "
    "Have the backend, and any proxy, pass on each token as it comes."
)


def unobserved_tpots_ms(out: Path) -> list[float]:
    """If most answers came in one piece, LoadGen's TPOT is no time of the model's. These are upper bounds."""
    records = [each for each in read_json_lines(out / REQUESTS_FILE, RequestRecord) if each.output_tokens > 1]
    bounds = [
        (each.ttft_ms - each.queue_ms) / (each.output_tokens - 1)
        for each in records
        if each.tpot_ms is None and each.ttft_ms is not None
    ]
    return bounds if 2 * len(bounds) > len(records) else []


class LoadGenTest:
    def __init__(self, dispatcher: Dispatcher, settings: Settings) -> None:
        self._dispatcher, self._settings, self._rows = dispatcher, settings, len(dispatcher.workload.dataset)
        self._pass_rows = settings.loaded_rows(self._rows)
        self._reports_first_tokens = settings.token_latencies and settings.scenario != "Offline"
        self._recording = threading.Lock()

    def run(self, out: Path) -> None:
        """Its samples and tokens are counted in TEST_TOTALS, where they outlive a crash."""
        settings, self._start = self._settings, time.perf_counter()
        self._dispatcher.counters[TEST_TOTALS] = array("q", [0, 0, 0])
        self._dispatcher.end_warm_up()  # which sizing the run is too, and a test that ended early
        logs = loadgen.LogSettings()
        logs.enable_trace = False
        logs.log_output.outdir = os.fsencode(out)  # as text, LoadGen takes only UTF-8
        sut = loadgen.ConstructSUT(self._issue, lambda: None)
        # All rows are in memory, so there is nothing to load or unload.
        qsl = loadgen.ConstructQSL(self._rows, self._rows, lambda _: None, lambda _: None)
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

    def _issue(self, samples: Sequence[Any]) -> None:
        dispatcher, now = self._dispatcher, time.perf_counter()

        def query_of(sample: Any) -> Query:
            query = dispatcher.query(sample.index, now)
            query.response_id = sample.id
            return query

        try:
            on_first_token = self._first_token if self._reports_first_tokens else None
            dispatcher.submit(map(query_of, samples), self._complete, on_first_token, self._pass_rows)
        except BaseException as error:
            dispatcher.fail(error)

    def _first_token(self, query: Query) -> None:
        token = array("i", query.output)
        loadgen.FirstTokenComplete(
            [loadgen.QuerySampleResponse(query.response_id, token.buffer_info()[0], 4)]
        )

    def _complete(self, query: Query) -> None:
        try:
            with self._recording:
                self._record(query)
        except OSError as error:  # this is the backend's thread, which could catch it as its own error
            self._dispatcher.fail(error)
        # Last, because the test may end, and its files close, the moment LoadGen has this.
        tokens, count = array("i", query.output), len(query.output)
        response = loadgen.QuerySampleResponse(query.response_id, tokens.buffer_info()[0], 4 * count, count)
        loadgen.QuerySamplesComplete([response])

    def _record(self, query: Query) -> None:
        count, latencies, counters = len(query.output), query.latencies(), self._dispatcher.counters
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
        self._log.write(record.to_line())
        counters[Counter.TEST_SAMPLES] += 1
        counters[Counter.TEST_INPUT_TOKENS] += record.input_tokens
        counters[Counter.TEST_OUTPUT_TOKENS] += count
