"""Where a server is, and the key to it."""

from __future__ import annotations

import base64
import os
import re
from urllib.parse import urlsplit

from qsl import InputError
from sut.redaction import remember

KEY_VARIABLE = "SUT_API_KEY"  # not OPENAI_API_KEY, which would hand that account's key to any server
USER_VARIABLE = "SUT_API_USER"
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


def authorization() -> str | None:
    """The HTTP header of that name, if the environment has a key."""
    if not (key := os.environ.get(KEY_VARIABLE, "").strip()):
        return None
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{KEY_VARIABLE} holds a character that an HTTP header cannot carry.")
    if user := os.environ.get(USER_VARIABLE):
        pair = base64.b64encode(os.fsencode(f"{user}:{key}")).decode()
        remember(f"Basic {pair}")
        return f"Basic {pair}"
    return f"Bearer {key}"
