"""What any child may tell its parent. Each kind of job adds messages of its own."""

from __future__ import annotations

import traceback
from typing import NamedTuple

from qsl import InputError
from sut.progress import Watcher
from sut.redaction import redact_output

LOGGERS = ("sut", "qsl", "accuracy")  # ours. A child relays their records, and those of the loggers below


class ProgressUpdate(NamedTuple):
    name: str
    done: int = 0
    total: int | None = None


class Notice(NamedTuple):
    message: str
    warns: bool

    def tell(self, watcher: Watcher) -> None:
        (watcher.notice if self.warns else watcher.inform)(self.message)


class Failed(NamedTuple):
    """An exception as text, since the parent may be unable to import its class."""

    cause: str
    trace: str
    refusal: bool  # it was an InputError

    @classmethod
    def of(cls, error: BaseException) -> Failed:
        refusal = isinstance(error, InputError)
        cause = str(error) if refusal else f"{type(error).__name__}: {error}"
        return cls(redact_output(cause), redact_output("".join(traceback.format_exception(error))), refusal)
