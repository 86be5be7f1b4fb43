"""`sut run`: one LoadGen test, and its report."""

from __future__ import annotations

from sut.harness.job import one_test, run_in_session
from sut.options import RunOptions
from sut.progress import Watcher
from sut.records.result import RunResult
from sut.report.html import add_report


def run(options: RunOptions | None = None, watcher: Watcher | None = None) -> RunResult:
    """One LoadGen test. A failed backend gives the status "failed". Bad input raises InputError."""
    watcher = watcher or Watcher()
    options = options or RunOptions()
    if options.accuracy:
        from sut.harness.scorability import require_sentence_data  # here, since it is slow to import

        require_sentence_data(options)
    with run_in_session(one_test, options, watcher) as result:
        add_report(result, watcher)
        return result
