"""A process for each card, all making the same calls in step.

Even a single card gets its own process, for three reasons. Intel's PyTorch bridge reads its mode when torch
is imported. optimum-habana patches transformers for the whole process. And lazy mode's work on the host would
keep the GIL from LoadGen.
"""

from __future__ import annotations

import logging
import pkgutil
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import wait
from typing import Any, NoReturn

from qsl import InputError
from sut.system.child import Parent
from sut.system.host import cause_of_death
from sut.system.messages import Failed
from sut.system.parent import receive, send, start
from sut.system.streams import print_error

EXIT_SECONDS = 30  # for a rank to give its card back
DEATH_SECONDS = 0.5  # a rank's death can make another's collective fail before the death itself shows
POLL_SECONDS = 0.1


class RankFailed(RuntimeError):
    pass


@dataclass(frozen=True)
class _Question:
    value: Any


class Ranks:
    def __init__(self, target: str, environments: Sequence[dict[str, str]]) -> None:
        """Starts a rank for each environment. `target` names a class as module:Class, and each makes one.

        The class is given one argument: a function `ask`, by which its methods put questions to this process.
        """
        started = [start(partial(_serve, target), environment=each) for each in environments]
        self._children, self._connections = zip(*started, strict=True)

    def call(self, method: str, *arguments: Any, answer: Callable[[Any], Any] | None = None) -> list[Any]:
        """What the method returns on each rank. They must all `ask` the same, which `answer` answers."""
        try:
            replies = self._exchange((method, arguments))
            while answer and any(isinstance(reply, _Question) for reply in replies):
                if strays := [rank for rank, reply in enumerate(replies) if reply != replies[0]]:
                    raise RankFailed(f"{self._name(strays[0])} and rank 0 chose different tokens")
                replies = self._exchange(answer(replies[0].value))
            return replies
        except BaseException:
            self._kill()  # the others would wait in a collective, holding their cards
            raise

    def close(self) -> None:
        for connection in self._connections:
            connection.close()
        for child in self._children:
            child.exit_code(EXIT_SECONDS)
        self._kill()

    def _kill(self) -> None:
        for child in self._children:
            child.kill()

    def _name(self, rank: int) -> str:
        return f"tensor-parallel rank {rank}" if len(self._children) > 1 else "the card's process"

    def _exchange(self, message: Any) -> list[Any]:
        for connection in self._connections:
            send(connection, message)
        replies: dict[int, Any] = {}
        while len(replies) < len(self._children):
            self._raise_if_any_died()
            for rank in map(self._connections.index, wait(self._connections, POLL_SECONDS)):
                try:
                    reply = receive(self._connections[rank])
                except EOFError:
                    self._children[rank].exit_code(EXIT_SECONDS)
                    self._fail(f"{self._name(rank)} hung up")
                if isinstance(reply, Failed):
                    if reply.refusal:
                        raise InputError(reply.cause)
                    print_error(reply.trace)
                    self._fail(f"{self._name(rank)} raised {reply.cause}")
                if not isinstance(reply, logging.LogRecord):
                    replies[rank] = reply
        return [replies[rank] for rank in sorted(replies)]

    def _fail(self, symptom: str) -> NoReturn:
        """If a rank has died, that is the cause, and is reported in place of the symptom."""
        time.sleep(DEATH_SECONDS)
        self._raise_if_any_died()
        raise RankFailed(symptom)

    def _raise_if_any_died(self) -> None:
        for rank, child in enumerate(self._children):
            if (code := child.exit_code()) is not None:
                raise RankFailed(f"{self._name(rank)} died: {cause_of_death(code)}")


def _serve(target: str, parent: Parent) -> None:
    """A rank's job. It returns when the connection closes, so that Intel's libraries release the card."""
    # Every other thread here is a library's own, and the library decides whether its error matters.
    threading.excepthook = threading.__excepthook__

    def ask(value: Any) -> Any:
        parent.send(_Question(value))
        return parent.receive()

    served = pkgutil.resolve_name(target)(ask)
    while True:
        try:
            method, arguments = parent.receive()
        except (EOFError, OSError):
            return
        parent.send(getattr(served, method)(*arguments))
