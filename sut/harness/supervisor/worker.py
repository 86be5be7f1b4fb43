"""The supervised process. However its job ends, it tells the supervisor, which then kills it."""

from __future__ import annotations

import threading
import time
import traceback
from functools import partial
from typing import NoReturn

from qsl import InputError
from sut.harness.supervisor.counters import Counter, open_counters
from sut.harness.supervisor.messages import Ending, Job, Phase, Reporter
from sut.options import RunOptions
from sut.records.claim import Claim
from sut.records.folder import FolderError
from sut.records.result import RunResult
from sut.redaction import redact_output, remember
from sut.system.child import Parent
from sut.system.failure import RunFailure, is_out_of_room
from sut.system.streams import print_error

HEARTBEAT_SECONDS = 0.05


def work(
    job: Job, options: RunOptions, result: RunResult, claim: Claim, counters_file: int, supervisor: Parent
) -> None:
    remember(vars(options))
    reporter = Reporter(supervisor, open_counters(counters_file), result, claim)
    supervisor.describe_error = partial(_ending_for, reporter)
    threading.Thread(target=_heartbeat, args=[reporter.counters], name="heartbeat", daemon=True).start()
    job(options, result, reporter, supervisor.fail)
    reporter.send_result()
    supervisor.end(Ending())


def _heartbeat(counters: memoryview) -> NoReturn:
    while True:
        counters[Counter.HEARTBEAT] += 1
        time.sleep(HEARTBEAT_SECONDS)


def _ending_for(reporter: Reporter, error: BaseException) -> Ending:
    """Bad input is a refusal until the run has claimed its folder, and a failure of the run after that."""
    reporter.send_result()
    if isinstance(error, InputError) and not reporter.claimed:
        return Ending(str(error), in_folder=isinstance(error, FolderError) or is_out_of_room(error.__cause__))
    if isinstance(error, RunFailure):
        return Ending(failure=redact_output(str(error)))
    if is_out_of_room(error):
        cause = f"There is no room for the run's files: {error}."
        return Ending(failure=cause) if reporter.claimed else Ending(cause, in_folder=True)
    if not isinstance(error, InputError):
        print_error(redact_output("".join(traceback.format_exception(error))))
    place = reporter.phase.place(reporter.counters)
    subject = "The backend" if reporter.phase is Phase.RELEASING else "The run"
    return Ending(failure=redact_output(f"{subject} failed {place}: {type(error).__name__}: {error}"))
