"""A published file, and its place in the cache. That follows the URL, so a cache can serve as a mirror."""

from __future__ import annotations

from pathlib import Path
from urllib.parse import unquote

from pydantic import Field, field_validator

from qsl.files import downloads_folder, md5_of
from sut.yaml_files import Section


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
        return path.is_file() and md5_of(path) == self.md5.lower()


def place_of(url: str) -> str:
    """The host and the path."""
    return url.partition("://")[2]
