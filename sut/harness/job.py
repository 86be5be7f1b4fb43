"""The way in which every command hands its work to a supervised Session."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING

from sut.harness.supervisor.messages import Fail, Reporter
from sut.harness.supervisor.parent import supervise
from sut.options import RunOptions
from sut.progress import Watcher
from sut.records.claim import Claim
from sut.records.fingerprint import Fingerprint
from sut.records.result import RunResult
from sut.system import host

if TYPE_CHECKING:
    from sut.harness.session import Session

Work = Callable[["Session"], None]


def run_in_session(
    work: Work,
    options: RunOptions,
    watcher: Watcher,
    descriptors: Sequence[int] = (),
    claim: Claim | None = None,
) -> AbstractContextManager[RunResult]:
    """`work` is a module's function. The supervised process calls it once the SUT is loaded and warm.

    Whatever else reads or writes the run's folder belongs in the block, where the folder is still locked.
    The process inherits the open `descriptors`.
    """
    # Here, since a vendor's module may narrow the cores of the process that imports it.
    begun = Fingerprint(hardware=host.identity())
    return supervise(
        partial(_open_session, work, begun), options, claim or Claim.of(options), watcher, descriptors
    )


def _open_session(
    work: Work, begun: Fingerprint, options: RunOptions, result: RunResult, reporter: Reporter, fail: Fail
) -> None:
    from sut.harness.session import Session  # here, since only the supervised process needs it

    result.fingerprint = begun
    work(session := Session(options, result, reporter, fail))
    session.release()


def one_test(session: Session) -> None:
    if session.settings.needs_rate:
        log = session.sized_test()
    else:
        session.claim_folder()
        log = session.test()
    session.conclude(log)
