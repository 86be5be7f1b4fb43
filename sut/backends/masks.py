"""The constraints that a server puts on an answer, and their token masks in the SUT's process."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from qsl import InputError
from sut.model_files import ModelFiles
from sut.request import EXTRAS

_tokenizers: dict[str, LLTokenizer] = {}  # by the model's name


def prepare_masks(decodings: Collection[str], model: ModelFiles, eos: Collection[int]) -> None:
    """Before the first request, since it takes a second, for which every stream would stand still."""
    if EXTRAS["constraint"] in decodings and eos and model.has_tokenizer:
        from llguidance.hf import from_tokenizer  # it imports transformers

        with suppress(ValueError, InputError):  # the server refuses grammars for such a tokenizer
            _tokenizers[model.name] = from_tokenizer(model.tokenizer, model.vocab_size, sorted(eos))


@lru_cache(16)
def compiled(lark: str, tokenizer: LLTokenizer) -> LLMatcher:
    """To be copied. The first mask shows a grammar that allows nothing."""
    matcher = LLMatcher(tokenizer, lark, log_level=0, limits=LLParserLimits(verbose_errors=False))
    _next_mask(matcher)
    return matcher


def _next_mask(matcher: LLMatcher) -> np.ndarray:
    words = np.frombuffer(matcher.compute_bitmask(), np.int32)
    if matcher.is_error():
        raise ValueError(matcher.get_error().partition("\n")[0][:300])
    return words


@dataclass(frozen=True)
class Grammar:
    model: str
    lark: str

    def start(self) -> GrammarMask:
        return GrammarMask(compiled(self.lark, _tokenizers[self.model]).deep_copy())


class GrammarMask:
    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher, self._consumed = matcher, 0

    def allowed(self, output: list[int]) -> np.ndarray:
        if unread := output[self._consumed :]:
            self._matcher.consume_tokens(unread)
            self._consumed = len(output)
        return _next_mask(self._matcher)


@dataclass(frozen=True)
class HeldBack:
    """Bans some tokens until the output has this `length`. It is its own mask."""

    tokens: tuple[int, ...]
    length: int
    vocab_size: int

    def start(self) -> HeldBack:
        return self

    def allowed(self, output: list[int]) -> np.ndarray:
        words = np.full(-(-self.vocab_size // 32), 2**32 - 1, np.uint32)
        for token in self.tokens if len(output) < self.length else ():
            words[token // 32 :][:1] &= ~np.uint32(1 << token % 32)
        return words.view(np.int32)
