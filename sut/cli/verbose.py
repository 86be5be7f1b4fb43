"""`--verbose`. Only the command line sets up logging: a program that imports `sut` keeps its own."""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Annotated, Any

from typer import Option

from sut.cli import flags
from sut.system.messages import LOGGERS
from sut.system.streams import inert

Verbose = Annotated[bool, Option("--verbose", help="Log each step on stderr.")]


class _StderrHandler(logging.StreamHandler):
    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stderr  # a progress bar replaces it for a while, to keep lines above itself
        super().emit(record)

    def format(self, record: logging.LogRecord) -> str:
        return inert(super().format(record))


# There is only one, so that --verbose both before and after a command's name prints each record once.
_HANDLER = _StderrHandler()
_HANDLER.setFormatter(
    logging.Formatter("%(asctime)s.%(msecs)03d %(levelname)s %(name)s: %(message)s", "%H:%M:%S")
)


@contextmanager
def debug_logging() -> Iterator[None]:
    with ExitStack() as undo:
        for logger in map(logging.getLogger, LOGGERS):
            undo.callback(logger.setLevel, logger.level)
            undo.callback(setattr, logger, "propagate", logger.propagate)
            undo.callback(logger.removeHandler, _HANDLER)
            logger.setLevel(logging.DEBUG)
            logger.propagate = False  # a library may give the root logger a handler, which would print it too
            logger.addHandler(_HANDLER)
        yield


def with_verbose(command: flags.Command) -> flags.Command:
    def invoke(verbose: bool, **given: Any) -> None:
        with debug_logging() if verbose else nullcontext():
            command(**given)

    signature = [*flags.parameters(command), flags.keyword("verbose", Verbose, False)]
    return flags.standing_for(command, invoke, signature)
