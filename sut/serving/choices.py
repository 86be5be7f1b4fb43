"""One answer to one prompt: the backend's tokens become text, counts and a reason for its end."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from sut.request import Logprobs, StopRules
from sut.serving import logprobs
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
        self.counted: int | None = None  # as a Request's
        self.logprobs: list[Logprobs] = []  # as a Request's
        self.in_one_piece = False
        self.finish_reason: str | None = None
        self.error: ApiError | None = None
        self._unread: list[int] = []
        self._vocabulary, self._asked = vocabulary, asked
        self._offsets: list[int] = []  # where each token of the output begins in its text
        self._told = 0  # how many tokens, the prompt's included, `new_logprobs` has covered
        skipped = vocabulary.special if asked.skip_special_tokens else frozenset[int]()
        continues = isinstance(asked, PromptRequest) and not vocabulary.special.issuperset(prompt)
        self._text = TextStream(vocabulary, skipped - reader.form.marks if reader else skipped, continues)
        self._handover = reader.form.handover if reader and not asked.ignore_eos else frozenset[int]()
        self._stops = StopStrings(asked.stop, asked.include_stop_str_in_output) if asked.stop else None
        # As in vLLM, the token that ends an answer is counted, but is no part of its text.
        self._unspoken = {*asked.stop_token_ids, *self._handover, *(rules.eos & vocabulary.special)}
        if asked.include_stop_str_in_output:
            self._unspoken.clear()

    def extend(self, tokens: list[int]) -> None:
        self._unread += tokens

    def read(self) -> Iterator[tuple[str, list[int]]]:
        """Each new token's text, with that token. `finish_reason` is set before the last is given."""
        unread, self._unread = self._unread, []
        output, rules = self.output, self.rules
        for token in unread:
            if self.finish_reason:
                return
            if not 0 <= token < self._vocabulary.size:
                raise _broken(f"gave a token outside the vocabulary of {self._vocabulary.size}")
            if self._asked.max_tokens == 0:
                self.finish_reason = "length"
                yield "", []
                return
            output.append(token)
            if rules.logprobs is not None:
                self._offsets.append(self._text.offset())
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
        if len(output) >= rules.max_new_tokens and not self.finish_reason:  # a server of text lowered it
            yield self._end("", "length"), []

    @property
    def token_count(self) -> int:
        """A server of text has counted the whole answer, which a stop string may have cut here."""
        is_whole = self.finish_reason and len(self.output) == self.rules.max_new_tokens
        return self.counted if self.counted and is_whole else len(self.output)

    def delta(self, text: str) -> dict[str, Any]:
        """What a text that `read` has just given adds to a chat's message."""
        if reader := self.reader:
            delta = reader.end(text) if self.finish_reason else reader.add(text)
        else:
            delta = {"content": text} if text else {}
        if reader and (reader.is_done or (self.finish_reason == "stop" and reader.calls)):
            # A client runs the calls if it is given this reason, so none of them may be broken.
            self.finish_reason = (self.finish_reason or "stop") if reader.has_broken_call else "tool_calls"
        elif self.finish_reason == "stop" and self._asked.has_form and self.output[-1] not in self.rules.eos:
            self.finish_reason = "length"  # by which clients know that it is cut
        return delta

    @cached_property
    def echo(self) -> tuple[str, list[int]]:
        """What comes before the answer's text, and where each of the prompt's tokens begins in that."""
        asked = self._asked
        if not (isinstance(asked, PromptRequest) and asked.echo):
            return "", []
        given = asked.prompt[self.index // asked.n] if isinstance(asked.prompt, list) else asked.prompt
        return logprobs.echo(self._vocabulary, self.prompt.tolist(), given)

    def new_logprobs(self) -> dict[str, Any] | None:
        """Of the tokens that were read since the last call. The first call has an echoed prompt's too."""
        if self.rules.logprobs is None:
            return None
        (text, offsets), told = self.echo, self._told
        echoed = len(offsets)
        self._told, first, unscored = echoed + len(self.output), max(told - echoed, 0), bool(echoed)
        tokens = self.prompt[told:echoed].tolist() + self.output[first:]
        scores = self.logprobs[max(told - unscored, 0) : self._told - unscored]
        if len(self.logprobs) < self._told - unscored or any(math.isnan(each.logprob) for each in scores):
            raise _broken("gave a token without its log-probability")
        if not isinstance(self._asked, PromptRequest):
            return logprobs.of_chat(self._vocabulary, tokens, scores)
        offsets = offsets[told:] + [len(text) + offset for offset in self._offsets[first:]]
        return logprobs.of_completion(self._vocabulary, tokens, scores, offsets)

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
