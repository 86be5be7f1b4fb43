"""One answer to one prompt: the backend's tokens become text, counts and a reason for its end."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from sut.request import Logprobs, StopRules
from sut.serving.answers import AnswerReader
from sut.serving.errors import ApiError
from sut.serving.fields import GenerationRequest, PromptRequest
from sut.serving.text import StopStrings, TextStream, Vocabulary


class Choice:
    def __init__(
        self,
        index: int,
        prompt: np.ndarray,
        rules: StopRules,
        asked: GenerationRequest,
        vocabulary: Vocabulary,
        reader: AnswerReader | None,
    ) -> None:
        self.index, self.prompt, self.rules, self.reader = index, prompt, rules, reader
        self.id = -1  # the backend's
        self.output: list[int] = []  # as far as it is read. What follows a stop string never is
        self.cached_tokens: int | None = None  # of the prompt, if the backend tells
        self.logprobs: list[Logprobs] = []  # as a Request's
        self.finish_reason: str | None = None
        self.error: ApiError | None = None
        self._unread: list[int] = []
        self._vocab_size, self._asked = vocabulary.size, asked
        skipped = vocabulary.special if asked.skip_special_tokens else frozenset[int]()
        continues = isinstance(asked, PromptRequest) and not vocabulary.special.issuperset(prompt)
        self._text = TextStream(vocabulary, skipped - reader.form.marks if reader else skipped, continues)
        self._handover = reader.form.handover if reader and not asked.ignore_eos else frozenset[int]()
        self._stops = StopStrings(asked.stop, asked.include_stop_str_in_output) if asked.stop else None
        # As in vLLM, the token that ends an answer is counted, but is no part of its text.
        self._unspoken = {*asked.stop_token_ids, *self._handover, *(rules.eos & vocabulary.special)}
        if asked.include_stop_str_in_output:
            self._unspoken.clear()

    def receive(self, tokens: list[int]) -> None:
        self._unread += tokens

    def read(self) -> Iterator[tuple[str, list[int]]]:
        """Each new token's text, with that token. `finish_reason` is set before the last is given."""
        unread, self._unread = self._unread, []
        output, rules = self.output, self.rules
        for token in unread:
            if self.finish_reason:
                return
            if not 0 <= token < self._vocab_size:
                raise _broken(f"gave a token outside the vocabulary of {self._vocab_size}")
            output.append(token)
            hands_over = token in self._handover and len(output) > rules.min_new_tokens
            if not (hands_over or rules.ends(output)):
                yield self._until_stop(self._text.add(token)), [token]
                continue
            if token in rules.eos and len(output) <= rules.min_new_tokens:
                raise _broken(f"gave an EOS before the minimum of {rules.min_new_tokens} tokens")
            stopped = hands_over or token in rules.eos or token in self._asked.stop_token_ids
            piece = "" if token in self._unspoken else self._text.add(token)
            yield (
                self._end(piece, "stop" if stopped or len(output) < rules.max_new_tokens else "length"),
                [token],
            )
        if self.error and not self.finish_reason:
            raise self.error

    def delta(self, text: str) -> dict[str, Any]:
        """What a text that `read` has just given adds to a chat's message."""
        if not (reader := self.reader):
            return {"content": text} if text else {}
        delta = reader.end(text) if self.finish_reason else reader.add(text)
        if reader.is_done or (self.finish_reason == "stop" and reader.calls):
            # A client runs the calls if it is given this reason, so none of them may be broken.
            self.finish_reason = (self.finish_reason or "stop") if reader.has_broken_call else "tool_calls"
        return delta

    def _until_stop(self, piece: str) -> str:
        if not (self._stops and piece):
            return piece
        piece = self._stops.add(piece, len(self.output) > (self._asked.min_tokens or 0))
        if self._stops.found:
            self.finish_reason = "stop"
        return piece

    def _end(self, piece: str, reason: str) -> str:
        self.finish_reason = reason
        piece = self._until_stop(piece + self._text.rest())
        return piece + self._stops.held if self._stops else piece


def _broken(problem: str) -> ApiError:
    return ApiError(f"The backend {problem}.", status=500)
