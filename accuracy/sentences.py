"""Splitting a text into sentences as the official scorers do, which takes data that NLTK downloads apart."""

from __future__ import annotations

from typing import Protocol

NEED = "NLTK's sentence data, which `python -m nltk.downloader punkt_tab` installs"


class Splitter(Protocol):
    def tokenize(self, text: str) -> list[str]: ...


def sentence_splitter() -> Splitter | None:
    """None without the data. An untrained splitter would take "Dr." for the end of a sentence."""
    from nltk.tokenize.punkt import PunktTokenizer

    try:
        return PunktTokenizer("english")
    except LookupError:
        return None
