"""Runs a test in a child process and watches it. LoadGen cannot be aborted, and a kernel can crash."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from datetime import datetime
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path

from qsl import InputError
from sut.harness.supervisor.counters import SIZE, TEST_TOTALS, Counter, open_counters
from sut.harness.supervisor.messages import Claimed, Ending, Job, PartialResult, Phase, ServerStarted, Stage
from sut.harness.supervisor.server_log import end_of, move_into
from sut.harness.supervisor.worker import work
from sut.options import RunOptions
from sut.progress import Watcher
from sut.records.claim import Claim
from sut.records.folder import Folder, FolderError, FolderLock
from sut.records.result import INTERRUPTED, RunResult
from sut.redaction import redact_file, remember
from sut.system.host import cause_of_death
from sut.system.messages import Notice, ProgressUpdate
from sut.system.parent import Child, end, receive, start
from sut.system.programs import wait_for_end
from sut.system.streams import fill_closed_descriptors

POLL_SECONDS = 0.1
TOKENLESS_TIMEOUTS = 10  # a backend that has lost a sample may go on saying that it is at work
_ENDING_PHASES = (Phase.CLOSING, Phase.RELEASING)  # each of their stages may take --timeout


@contextmanager
def supervise(
    job: Job, options: RunOptions, claim: Claim, watcher: Watcher, descriptors: Sequence[int] = ()
) -> Iterator[RunResult]:
    """Calls `job` in a child process, and keeps other commands out of its folder until the block ends.

    A failed job gives the status "failed". Bad input raises InputError.
    """
    fill_closed_descriptors()
    remember(vars(options))
    claim.check()
    result = RunResult(
        benchmark=options.benchmark,
        scenario=options.scenario,
        mode=options.mode,
        device=options.device,
        random_weights=options.random_weights,
        out=str(claim.path),
        started=datetime.now().astimezone().isoformat(timespec="seconds"),
        options={
            key: str(value) if isinstance(value, Path) else value for key, value in asdict(options).items()
        },
    )
    supervisor = _Supervisor(options, result, claim, watcher)
    try:
        yield supervisor.result_of(job, descriptors)
    finally:
        if supervisor.lock:
            with supervisor.lock:
                Folder(claim.path).seal()


class _Supervisor:
    def __init__(self, options: RunOptions, result: RunResult, claim: Claim, watcher: Watcher) -> None:
        self.options, self.result, self.claim, self.watcher = options, result, claim, watcher
        self.lock: FolderLock | None = None  # None until the output folder is this run's
        self._server_log: Path | None = None  # of a server that the worker has started
        self._stage = Stage(Phase.PREPARING, "Starting")
        self._phase_start = time.monotonic()
        # Each counter's last value, and when it took that value.
        self._ticks = dict.fromkeys((Counter.HEARTBEAT, Counter.ACTIVITY, Counter.TOKENS), (0, 0.0))

    def result_of(self, job: Job, descriptors: Sequence[int]) -> RunResult:
        try:
            ending = self._run(job, descriptors)
        except (KeyboardInterrupt, SystemExit):  # the command line makes SIGTERM and SIGHUP the latter
            if self.lock or (self.claim.overwrite and self.result.dataset):  # its inputs were accepted
                self._conclude(INTERRUPTED)
            raise
        else:
            if ending.refusal:
                raise (FolderError if ending.in_folder else InputError)(ending.refusal)
            return self._conclude(ending.failure)
        finally:
            self._keep_server_log()

    def _run(self, job: Job, descriptors: Sequence[int]) -> Ending:
        with tempfile.TemporaryFile(buffering=0) as shared:
            shared.write(bytes(SIZE))  # real bytes: on a full disk, writing to a mapped hole raises SIGBUS
            self._counters = open_counters(shared.fileno())
            child, connection = start(
                partial(work, job, self.options, self.result, self.claim, shared.fileno()),
                descriptors=[shared.fileno(), *descriptors],
            )
            try:
                ending = self._watch(child, connection)
                if ending.failure and self._server_log:  # now, before its ending adds to the log
                    return Ending(failure=f"{ending.failure}\n{end_of(self._server_log)}")
                return ending
            finally:
                end(child, connection)
                if self._server_log:  # the next run may need its GPUs
                    self.watcher.progress("Ending the server")
                    wait_for_end(self._server_log)

    def _keep_server_log(self) -> None:
        if not self._server_log:
            return
        if self.lock:
            with suppress(OSError):
                return move_into(self._server_log, Path(self.result.out))
        with suppress(OSError):
            redact_file(self._server_log)
        self.watcher.inform(f"The server's log stays at {self._server_log}")

    def _watch(self, child: Child, connection: Connection) -> Ending:
        while True:
            # The pipe may stay open after the worker dies, since processes that it started can hold it. So we
            # ask whether it is dead, and do so first: all that it sent before dying is then read below.
            code = child.exit_code()
            try:
                if connection.poll(POLL_SECONDS):
                    if ending := self._handle(connection):
                        return ending
                    if silence := self._silence():  # reporting progress does not extend --load-timeout
                        return Ending(failure=silence)
                    continue
            except (EOFError, OSError):
                time.sleep(POLL_SECONDS)
            if code is not None:
                return Ending(failure=f"The backend died {self._place()}: {cause_of_death(code)}.")
            if silence := self._silence():
                return Ending(failure=silence)
            self._show()

    def _handle(self, connection: Connection) -> Ending | None:
        message = receive(connection)
        if isinstance(message, Claimed):
            self.lock = FolderLock(recv_handle(connection))
            os.set_inheritable(self.lock.descriptor, False)  # the caller's own children must not keep it
        self._show()
        if isinstance(message, ProgressUpdate):
            message = Stage(self._stage.phase, *message)
        if isinstance(message, PartialResult):
            self.result = message.result
            remember(self.result.backend)
        elif isinstance(message, ServerStarted):
            self._server_log = message.log
        elif isinstance(message, Notice):
            message.tell(self.watcher)
        elif isinstance(message, Stage):
            if message.phase is not self._stage.phase or message.phase in _ENDING_PHASES:
                self._phase_start = time.monotonic()
            self._stage = message
            self._show()
        return message if isinstance(message, Ending) else None

    def _show(self) -> None:
        stage, counters = self._stage, self._counters
        if stage.phase is not Phase.RUNNING:
            self.watcher.progress(stage.name, stage.done, stage.total)
            return
        done = counters[Counter.FINISHED] - stage.samples_before
        tokens = counters[Counter.TOKENS] - stage.tokens_before
        self.watcher.progress(stage.name, done, stage.total and max(stage.total, done), f"{tokens:,} tokens")

    def _silence(self) -> str | None:
        """Why the worker counts as hung, if it does. With no sample outstanding, only heartbeats count."""
        now, counters = time.monotonic(), self._counters
        timeout, phase = self.options.timeout, self._stage.phase
        idle = counters[Counter.ISSUED] == counters[Counter.FINISHED]
        for counter, (value, _) in self._ticks.items():
            if counters[counter] != value or (idle and counter is not Counter.HEARTBEAT):
                self._ticks[counter] = counters[counter], now
        quiet = {counter: now - max(when, self._phase_start) for counter, (_, when) in self._ticks.items()}
        if phase is Phase.LOADING and now - self._phase_start > self.options.load_timeout:
            limit = f"{self.options.load_timeout:g} s (--load-timeout)"
            return f'The backend did not load within {limit}. It stopped at "{self._stage.name}".'
        no_work = min(quiet[Counter.ACTIVITY], quiet[Counter.TOKENS])
        silent = {
            Phase.RUNNING: max(quiet[Counter.HEARTBEAT], no_work),
            **dict.fromkeys(_ENDING_PHASES, now - self._phase_start),
        }
        if silent.get(phase, 0) > timeout:
            return f"The backend was silent for {timeout:g} s (--timeout) {self._place()}."
        if phase is Phase.RUNNING and quiet[Counter.TOKENS] > TOKENLESS_TIMEOUTS * timeout:
            return f"The backend gave no token for {TOKENLESS_TIMEOUTS} times --timeout {self._place()}."
        return None

    def _place(self) -> str:
        return self._stage.phase.place(self._counters)

    def _conclude(self, failure: str | None) -> RunResult:
        result = self.result
        if failure and self._stage.phase is Phase.RELEASING:  # the result was whole before that
            result.notes.append(note := f"{failure.rstrip('.')}. The result stands.")
            self.watcher.notice(note)
        elif failure and self._stage.phase is Phase.SCORING and result.status != "failed":
            result.reasons.insert(0, failure)  # the worker has recorded that its log is whole
        elif failure:
            result.status, result.reasons, result.submittable = "failed", [failure], False
            result.tokens_per_second = result.samples_per_second = None
            result.latency_ms, result.division = {}, None
            if self.options.uses_loadgen:
                result.samples, result.input_tokens, result.output_tokens = self._counters[TEST_TOTALS]
                result.seconds = None  # an earlier test of the same run may have set it
        try:
            if self.lock:
                result.save()
            elif not self.claim.resumes:  # or a failure to load would cost what was measured
                self.lock = self.claim.take(result, self.watcher)
        except (OSError, InputError) as error:
            if not failure:
                raise FolderError(
                    f"The run finished and its other files are whole, but its result cannot be saved: {error}"
                ) from error
            self.watcher.notice(f"This failure is not recorded: {error}")
        return result
