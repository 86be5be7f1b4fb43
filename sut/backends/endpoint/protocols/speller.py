"""Ids for a text that goes on from an earlier one."""

from __future__ import annotations

from functools import partial
from typing import Any

_BEFORE = "\n"  # stands for the earlier text, since some tokenizers put a space before a text's start


class Speller:
    def __init__(self, tokenizer: Any) -> None:
        self._encode = partial(tokenizer.encode, add_special_tokens=False)
        self._decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        self._before: list[int] = self._encode(_BEFORE)
        self._skipped = len(self._decode(self._before))

    def ids(self, text: str) -> list[int]:
        ids, count = self._encode(_BEFORE + text), len(self._before)
        return ids[count:] if ids[:count] == self._before else self._encode(text)

    def text(self, token: int) -> str:
        return self._decode([*self._before, token])[self._skipped :]
