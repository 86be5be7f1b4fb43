"""A published file, and its place in the cache. That follows the URL, so a cache can serve as a mirror."""

from __future__ import annotations

import time
from functools import cache
from pathlib import Path
from urllib.parse import unquote

from pydantic import Field, field_validator

from qsl.files import downloads_folder, md5_of
from sut.yaml_files import Section

CLOCK_STEP = 2  # seconds, on the file systems with the coarsest times


class Download(Section):
    url: str = Field(pattern=r"^https?://\w[\w.:-]*/[^?#\s]+$")
    md5: str = Field(pattern=r"^[0-9a-fA-F]{32}$")  # the only checksum that MLCommons publishes

    @field_validator("url")
    @classmethod
    def _names_a_file(cls, url: str) -> str:
        if {"", ".", ".."} & set(unquote(place_of(url)).split("/")):
            raise ValueError("it must name a file, with no . or .. on the way")
        return url

    @property
    def path(self) -> Path:
        return downloads_folder() / unquote(place_of(self.url))

    def matches(self, path: Path) -> bool:
        if not path.is_file():
            return False
        state = path.stat()
        is_recent = time.time() - state.st_ctime < CLOCK_STEP  # so a further change might not move its time
        found = md5_of(path) if is_recent else _md5_once(path, state.st_ino, state.st_size, state.st_ctime_ns)
        return found == self.md5.lower()


@cache
def _md5_once(path: Path, *state: int) -> str:
    """`state` changes whenever the file does."""
    return md5_of(path)


def place_of(url: str) -> str:
    """The host and the path."""
    return url.partition("://")[2]
