"""A request's grammar. It is tried in a sandbox first, since llguidance takes minutes over some schemas."""

from __future__ import annotations

import pickle
import re
from collections.abc import Callable, Collection
from functools import lru_cache, partial
from typing import Any

from llguidance import LLTokenizer

from sut.backends.masks import Grammar, compiled
from sut.model_files import ModelFiles
from sut.serving.answers import AnswerReader
from sut.serving.errors import ApiError
from sut.serving.fields import ChatRequest, GenerationRequest
from sut.serving.lark import LarkWriter, Wanted
from sut.serving.sandbox import Sandbox, Unfinished

CPU_SECONDS = 0.25  # the SUT takes as long again, between two steps
WAIT_SECONDS = 10


class Grammars:
    def __init__(self, model: ModelFiles, eos: Collection[int]) -> None:
        tokenizer, self._model = model.tokenizer if model.has_tokenizer else None, model.name
        inner: Any = getattr(tokenizer, "backend_tokenizer", None)
        self._is_possible = bool(eos and inner)
        load = partial(_load, inner, model.vocab_size, sorted(eos))
        self.sandbox = Sandbox(load, CPU_SECONDS)
        self._lark = lru_cache(64)(partial(self.sandbox.run, WAIT_SECONDS))

    def grammar(self, asked: GenerationRequest, reader: AnswerReader | None) -> Grammar:
        if not self._is_possible:
            raise ApiError("it needs a model with an EOS and a tokenizer.json.", asked.constrained_by)
        try:
            return Grammar(self._model, self._lark(pickle.dumps(_wanted(asked, reader))))
        except Unfinished as error:
            cause = re.sub(r"\bat \d\S+ (failed to compile JSON schema: )?", "", str(error), count=1)
            raise ApiError(f"the schema cannot be enforced, as {cause}.", asked.constrained_by) from None


def _wanted(asked: GenerationRequest, reader: AnswerReader | None) -> Wanted:
    wanted = Wanted(asked.response_format.json_schema if asked.response_format else None)
    if reader:
        form = reader.form
        wanted = wanted._replace(family=form.family, may_think=form.reasons, is_thinking=reader.is_thinking)
    if isinstance(asked, ChatRequest) and (asked.offered_tools or asked.must_call or asked.tool_choice.names):
        may_repeat = asked.parallel_tool_calls and not asked.tool_choice.is_single
        functions = tuple(asked.callable_functions)
        wanted = wanted._replace(functions=functions, must_call=asked.must_call, may_repeat=may_repeat)
    return wanted


def _load(inner: Any, vocab_size: int, eos: list[int]) -> Callable[[bytes], str]:
    try:
        tokenizer = LLTokenizer(inner.to_str(), vocab_size, eos)
    except ValueError:
        return _refuse
    added = inner.get_added_tokens_decoder().items()
    marks = {mark.content: token for token, mark in added if tokenizer.is_special_token(token)}

    def tried(wanted: bytes) -> str:
        compiled.__wrapped__(lark := LarkWriter(pickle.loads(wanted), marks, eos).lark(), tokenizer)
        return lark

    return tried


def _refuse(_: bytes) -> str:
    raise ValueError("llguidance cannot read this model's tokenizer")
