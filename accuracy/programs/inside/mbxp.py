"""Runs one of MBXP's Python programs. It passes if it reaches its end."""

import builtins
import io
import os
import sys
from typing import NoReturn

from .channel import Channel, abridged
from .surroundings import limit_output, prepare


class _Unreadable(io.StringIO):
    def _refuse(self, *_: object) -> NoReturn:
        raise OSError("there is no input")

    read = readline = readlines = _refuse


def main() -> None:
    channel, stream = Channel(), _Unreadable()
    source, most_output = channel.receive()
    channel.send()
    prepare(source)
    vars(builtins)["exit"] = None
    sys.stdin = sys.stdout = sys.stderr = stream
    limit_output(channel, lambda: stream, most_output)
    try:
        # The proof is echoed only if nothing raises. Meanwhile no variable holds it for the program to find.
        os.write(channel.descriptor, (channel.lines.readline(), exec(source, {}))[0])  # type: ignore[func-returns-value]
    except BaseException as error:
        trace, line = error.__traceback__, ""
        while trace:  # a failed assert says nothing of itself
            if trace.tb_frame.f_code.co_filename == "<string>":
                line = "".join(source.split("\n")[trace.tb_lineno - 1 : trace.tb_lineno]).strip()
            trace = trace.tb_next
        channel.fail(abridged(error) + (f", at {abridged(line)}" if line else ""))
