"""Splitting a text into sentences as the official scorers do, which takes data that NLTK downloads apart."""

from __future__ import annotations

import os
from typing import Protocol

from qsl.files import downloads_folder, md5_of

NEED = "NLTK's sentence data, which `sut fetch demo` or `python -m nltk.downloader punkt_tab` installs"
_PLACE = "raw.githubusercontent.com/nltk/nltk_data/gh-pages"
INDEX_URL, PACKAGE_URL = f"https://{_PLACE}/index.xml", f"https://{_PLACE}/packages/tokenizers/punkt_tab.zip"


class Splitter(Protocol):
    def tokenize(self, text: str) -> list[str]: ...


def _fetched_folder() -> str | None:
    """None unless the package has the checksum that was fetched with it."""
    index, package = (downloads_folder() / url.removeprefix("https://") for url in (INDEX_URL, PACKAGE_URL))
    if not (index.is_file() and package.is_file()):
        return None
    return str(package.parents[1]) if md5_of(package).encode() in index.read_bytes().lower() else None


def nltk_environment() -> dict[str, str]:
    """Lets MLCommons' own scorers find what `sut fetch` got."""
    return {"NLTK_DATA": os.pathsep.join(filter(None, [os.environ.get("NLTK_DATA"), _fetched_folder()]))}


def sentence_splitter() -> Splitter | None:
    """None without the data. An untrained splitter would take "Dr." for the end of a sentence."""
    from nltk.data import path
    from nltk.tokenize.punkt import PunktTokenizer

    if (fetched := _fetched_folder()) and fetched not in path:
        path.append(fetched)
    try:
        return PunktTokenizer("english")
    except LookupError:
        return None
