"""Where a server is, and the key to it. Results record URLs, so secrets come from the environment alone."""

from __future__ import annotations

import base64
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from html.entities import html5
from urllib.parse import urlsplit

from qsl import InputError

KEY_VARIABLE = "SUT_API_KEY"  # not OPENAI_API_KEY, which would hand that account's key to any server
USER_VARIABLE = "SUT_API_USER"
_SHORTEST_ENCODED = 8  # characters. The encoding of a shorter key would match ordinary text
_API_PATH = re.compile(r"(/v1(/chat)?(/completions)?|/generate|/completions?)?/*$")


def base_url(given: str) -> str:
    """Also accepts `host:port`, and drops a final API path such as /v1.

    No error quotes `given`, which may hold a password.
    """
    try:
        parts = urlsplit(given.strip() if "://" in given else f"http://{given.strip()}")
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        sound = False
    if not sound:
        raise InputError("--endpoint must be an http or https URL, such as http://localhost:8000.")
    return f"{parts.scheme}://{parts.netloc}{_API_PATH.sub('', parts.path)}"


@dataclass(frozen=True)
class Credentials:
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    secrets: tuple[str, ...] = field(default=(), repr=False)

    @classmethod
    def from_environment(cls) -> Credentials:
        if not (key := os.environ.get(KEY_VARIABLE, "").strip()):
            return cls()
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"{KEY_VARIABLE} holds a character that an HTTP header cannot carry.")
        if user := os.environ.get(USER_VARIABLE):
            pair = base64.b64encode(os.fsencode(f"{user}:{key}")).decode()
            return cls({"Authorization": f"Basic {pair}"}, (pair, key))
        return cls({"Authorization": f"Bearer {key}"}, (key,))

    def hide(self, text: str) -> str:
        """A server may quote a request's headers in its error, escaped or encoded."""
        for secret in self.secrets:
            for form in (secret, *_encodings(secret)):
                text = re.sub(_however_escaped(form), "[key]", text)
        return text


def _encodings(secret: str) -> Iterator[str]:
    """Its hex and its base64. The latter depends on where in a longer text it starts."""
    if len(secret) < _SHORTEST_ENCODED:
        return
    data = secret.encode()
    yield from (data.hex(), data.hex().upper())
    for start in range(3):
        groups = data[start : len(data) - (len(data) - start) % 3]  # those that hold no neighbour's bits
        yield from (encode(groups).decode() for encode in (base64.b64encode, base64.urlsafe_b64encode))


def _however_escaped(secret: str) -> str:
    """A pattern. Each layer of quoting adds backslashes, so any number may stand between two characters."""
    characters = secret.replace("\\", "")
    backslashes = _spellings("\\") + "*"
    return backslashes.join(map(_spellings, characters)) or re.escape(secret)


@cache
def _spellings(character: str) -> str:
    """A pattern for one character, as JSON, Python, a URL or HTML may write it."""
    code = ord(character)
    digits = f"(?i:{code:02x})"
    names = [name for name, meaning in html5.items() if meaning == character and name.endswith(";")]
    entities = "|".join([f"#0*{code};", f"#[xX]0*{digits};", *names])
    forms = [rf"\\(?:u00|x){digits}", f"%(?:25)*{digits}", f"&(?:amp;)*(?:{entities})", re.escape(character)]
    return "(?:" + "|".join([*forms, r"\+"] if character == " " else forms) + ")"
