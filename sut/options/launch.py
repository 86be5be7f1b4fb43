"""Reading the command of `--launch` and the words of `--engine-args`. No shell ever sees them."""

import os
import re
import shlex
from itertools import takewhile

from qsl import InputError

PORT = "{port}"
SERVER_ENGINES = ("vllm", "sglang", "llama.cpp")
_SHELLS_OWN = re.compile(r"\|\|?|&&?|;|<|\d?>.*|&>.*")
_VARIABLE = re.compile(r"[A-Za-z_]\w*=")


def split_command(text: str | None, flag: str) -> list[str]:
    try:
        # A command copied from a page may have continued lines and no-break spaces.
        words = shlex.split(re.sub(r"\\\r?\n|\xa0", " ", text or ""))
    except ValueError as error:
        raise InputError(f"{flag} cannot be split into words: {str(error).lower()}.") from None
    for word in words:
        if _SHELLS_OWN.fullmatch(word):
            raise InputError(f"{flag} is given to no shell, so {word} has no meaning. Put it in a script.")
    return [os.path.expanduser(word) if word.startswith("~/") else word for word in words]  # noqa: PTH111


def split_variables(words: list[str]) -> tuple[dict[str, str], list[str]]:
    """The leading words that set variables, as NAME=VALUE does in a shell, and the others."""
    leading = list(takewhile(_VARIABLE.match, words))
    return dict(word.split("=", 1) for word in leading), words[len(leading) :]


def check_launch(engine: str, launch: str | None, engine_args: str | None, has_urls: bool) -> None:
    words = split_command(launch, "--launch")
    split_command(engine_args, "--engine-args")
    if launch is not None and not split_variables(words)[1]:
        raise InputError("--launch names no program.")
    if engine in SERVER_ENGINES:
        if has_urls:
            raise InputError(f"--engine {engine} starts a server. For one that is running, drop --engine.")
    elif engine_args:
        raise InputError(f"--engine-args needs --engine, with one of {', '.join(SERVER_ENGINES)}.")
    elif launch and has_urls == (PORT in launch):
        raise InputError(
            f"--launch needs either {PORT} in its command, which becomes a free port, or else --endpoint "
            "with the URL at which the server will listen."
        )
