"""Lines of JSON to and from another process."""

import json
import os
from typing import Any, NoReturn

_dumps, _write, _exit = json.dumps, os.write, os._exit  # a program may replace them


class Channel:
    def __init__(self, descriptor: int = 0) -> None:
        """It takes the descriptor's place, and leaves an empty file there."""
        self.descriptor = os.dup(descriptor)
        self.lines = os.fdopen(self.descriptor, "rb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), descriptor)

    def receive(self) -> Any:
        return json.loads(self.lines.readline())

    def send(self, **message: object) -> None:
        self.write(message)

    def write(self, value: object) -> None:
        rest = memoryview(_dumps(value).encode() + b"\n")
        while rest:  # a signal cuts a long write short
            rest = rest[_write(self.descriptor, rest) :]

    def fail(self, why: str) -> NoReturn:
        self.send(failed=why)
        _exit(0)


def abridged(value: object) -> str:
    try:
        text = f"{type(value).__name__}: {value}" if isinstance(value, BaseException) else repr(value)
    except Exception:
        text = type(value).__name__
    return text.removesuffix(": ") if len(text) <= 200 else f"{text[:200]}..."
