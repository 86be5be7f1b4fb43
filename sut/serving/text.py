"""Tokens to text as they come. The pieces add up to what decoding the whole answer gives."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from sut.model_files import ModelFiles

UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # what the first bytes of a character decode to
LONGEST_CHARACTER = 4  # bytes, and so tokens
# Some tokenizers take the space out of " .", " n't" and the like. These are the starts of such a match.
_MAY_BE_TIDIED = re.compile(r" [ 'nvr]*\Z")


class Vocabulary:
    """What is worked out once about a model's tokenizer. A model that has none gives no text."""

    def __init__(self, model: ModelFiles) -> None:
        self.size = model.vocab_size
        self.tokenizer: Any = model.tokenizer if model.has_tokenizer else None
        self.decode: Callable[[list[int]], str] = lambda _: ""
        self.tidy: Callable[[str], str] | None = None
        self.special = self.bytes = self.textless = frozenset[int]()
        self.spell = cache(self._spell)
        self.word: list[int] = []  # stands for the text before a completion
        if (tokenizer := self.tokenizer) is None:
            return
        added = {token for token, kind in tokenizer.added_tokens_decoder.items() if kind.special}
        self.special = frozenset(added if tokenizer.is_fast else tokenizer.all_special_ids)
        names = tokenizer.get_vocab()
        self.bytes = frozenset(names[name] for byte in range(256) if (name := f"<0x{byte:02X}>") in names)
        self.textless = frozenset(range(self.size)).difference(names.values())  # they pad the embedding
        self.decode = (
            partial(tokenizer.backend_tokenizer.decode, skip_special_tokens=False)  # several times quicker
            if tokenizer.is_fast
            else partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        )
        spaced = tokenizer.encode("a . b", add_special_tokens=False)
        self.word = spaced[:1]
        if tokenizer.decode(spaced) != self.decode(spaced):
            self.tidy = tokenizer.clean_up_tokenization

    def _spell(self, token: int) -> tuple[str, bytes | None]:
        """One token's name and bytes. A part of a character is named by escapes, so that no two are alike."""
        if self.tokenizer is None or token in self.textless:
            return f"token_id:{token}", None
        spelling = self.decode([*self.word, token])[len(self.decode(self.word)) :].encode()
        if UNFINISHED.encode() in spelling:
            from transformers.convert_slow_tokenizer import bytes_to_unicode

            name = self.tokenizer.convert_ids_to_tokens(token)
            values = {character: byte for byte, character in bytes_to_unicode().items()}
            if token in self.bytes:
                spelling = bytes.fromhex(name[3:5])
            elif values.keys() >= set(name):
                spelling = bytes(values[character] for character in name)
        return spelling.decode(errors="backslashreplace"), spelling


class TextStream:
    def __init__(self, vocabulary: Vocabulary, skipped: frozenset[int], continues: bool = False) -> None:
        """If it `continues` a text, it keeps the space that some tokenizers take off a text's start."""
        self._vocabulary, self._skipped = vocabulary, skipped
        # A token's text depends on the one before it, so the last piece's tokens are decoded again.
        self._window = vocabulary.word[:] if continues else []
        self._given_tokens, self._given_characters = len(self._window), len(vocabulary.decode(self._window))
        self._untidy = ""
        self._length = self._offset = 0

    def offset(self) -> int:
        """Where the next token begins in the text, or the character that it is a part of."""
        held = self._vocabulary.decode(self._window)[self._given_characters :].rstrip(UNFINISHED)
        self._offset = max(self._offset, self._length + len(self._untidy + held))
        return self._offset

    def add(self, token: int) -> str:
        """The text that is now settled. It never ends inside a character."""
        vocabulary = self._vocabulary
        if token in self._skipped or token in vocabulary.textless:
            return ""
        self._window.append(token)
        if token in vocabulary.bytes:  # one stray byte spoils its whole run, so the run must end first
            return ""
        text = vocabulary.decode(self._window)
        unsettled = text.endswith(UNFINISHED)  # only the last character can still change
        if not (piece := text[self._given_characters : len(text) - unsettled]):
            return ""
        del self._window[: -LONGEST_CHARACTER if unsettled else self._given_tokens]
        self._given_tokens = 0 if unsettled else len(self._window)
        self._given_characters = len(vocabulary.decode(self._window)) - unsettled
        if vocabulary.tidy:
            piece = self._untidy + piece
            end = held.start() if (held := _MAY_BE_TIDIED.search(piece)) else len(piece)
            piece, self._untidy = vocabulary.tidy(piece[:end]), piece[end:]
        self._length += len(piece)
        return piece

    def rest(self) -> str:
        """What was held back, once no more tokens will come."""
        vocabulary = self._vocabulary
        text = self._untidy + vocabulary.decode(self._window)[self._given_characters :]
        return vocabulary.tidy(text) if vocabulary.tidy else text


class StopStrings:
    """Holds back text that may turn out to be the start of a stop string."""

    def __init__(self, stops: Sequence[str], keeps_stop: bool) -> None:
        self._stops, self._keeps_stop = stops, keeps_stop
        self.held = ""
        self.found = False

    def add(self, piece: str, may_stop: bool) -> str:
        text = self.held + piece
        matches = [(text.find(stop) + len(stop), text.find(stop)) for stop in self._stops if stop in text]
        if matches and may_stop:
            end, start = min(matches)  # the first to be complete, however the text was split into tokens
            self.found, self.held = True, ""
            return text[: end if self._keeps_stop else start]
        start = min(_start_of_part(text, stop) for stop in self._stops)
        self.held = text[start:]
        return text[:start]


def _start_of_part(text: str, stop: str) -> int:
    """Where the longest end of `text` begins that is a start of `stop`, but not all of it."""
    place = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while place >= 0 and not stop.startswith(text[place:]):
        place = text.find(stop[0], place + 1)
    return len(text) if place < 0 else place
