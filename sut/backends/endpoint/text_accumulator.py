"""One sample's answer from a server that gives only text."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from sut.backends.endpoint import evidence
from sut.backends.endpoint.accumulator import Accumulator
from sut.backends.endpoint.protocols import Protocol, ReplyChunk, ServerFailure, Text
from sut.request import Request


class TextAccumulator(Accumulator):
    """Its ids come from tokenising the text again. Their number need not be what the model generated.

    So an answer that is only timed is cut or filled to the count that the evidence allows. One that is read,
    as in an accuracy run, has the ids of its text, however many they are, and an EOS unless it was cut off.
    """

    def __init__(self, request: Request, protocol: Text, is_read: bool) -> None:
        super().__init__(request, needs_ids=False)
        self._protocol, self._is_read = protocol, is_read
        self._reasoning = self._content = ""
        self._events = 0

    def take(self, chunk: ReplyChunk) -> bool:
        self._hear(chunk)
        if chunk.text or chunk.reasoning:
            self._reasoning += chunk.reasoning
            self._content += chunk.text
            self._events += 1
            if not (self.request.output or self.is_passed_on) and self._rules.max_new_tokens > 1:
                # It is timed now. `settle` corrects it if the text that follows splits otherwise.
                self.request.add([*self._ids_of(self._marked()), self._filler()][0])
        return True

    def _marked(self) -> str:
        """The text, in which a scorer can tell the reasoning from the answer."""
        if not (self._reasoning and self._is_read):
            return self._reasoning + self._content
        return f"<think>{self._reasoning}{self._content and '</think>'}{self._content}"

    def _ids_of(self, text: str) -> list[int]:
        ids = self._protocol.model.tokenizer.encode(text, add_special_tokens=False)
        return [token for token in ids if token not in self._rules.eos]  # the text may spell one out

    def settle(self, protocol: Protocol) -> None:
        told, rules, request, prompt = self.told, self._rules, self.request, self._completion.prompt
        ids = self._ids_of(text := self._reasoning + self._content)
        empty = evidence.EMPTY_REASONING * self._protocol.prompts.may_reason
        removed = evidence.REASONING_MARKS if self._reasoning else empty
        removed += max(map(len, rules.stop_sequences), default=0) if told.end == "stop" else 0
        arrived = evidence.Arrived(
            len(ids), self._events, text.count("\ufffd"), bool(self._reasoning), removed
        )
        count, self.hidden = evidence.count_of_text(told, arrived, rules.max_new_tokens)
        if not self._is_read:
            self._protocol.surplus = arrived.add_surplus(count, self._protocol.surplus)
        evidence.check_prompt_of_text(told, len(prompt), partial(self._protocol.measure, prompt))
        if (self._reasoning or self.hidden) and self._protocol.forbids_reasoning(prompt):
            raise ServerFailure(
                "reasoned, although told not to. Switch its thinking off where it is started."
            )
        self.by_usage = bool(told.generated) and not self._is_read
        is_cut_off = told.end == "length"
        eos = [] if is_cut_off else sorted(rules.eos)[:1]
        if self._is_read:
            ids = self._ids_of(self._marked()) if self._reasoning else ids
            if is_cut_off and not ids:  # all that it generated is the start of a character
                ids = self._ids_of("\ufffd")
        else:
            if told.generated:
                count = max(count - len(eos), min(len(ids), 1))  # not every server counts the EOS
            ids = (ids + [self._filler()] * count)[:count]
        least = min(rules.min_new_tokens, rules.max_new_tokens) if eos else rules.max_new_tokens
        if len(ids) < least and not is_cut_off:
            raise ServerFailure(
                f"ended its answer after {len(ids)} tokens, and the minimum is {least}. "
                "It follows neither min_tokens nor ignore_eos, so it cannot be held to a length."
            )
        if self._is_read:  # the server has kept the limit, in the tokens that it generated
            request.rules = replace(rules, max_new_tokens=len(ids + eos))
        request.in_one_piece = self._events == 1 and len(ids) > 1  # a lone word's end is timed apart
        handed = len(request.output)
        request.output[:] = (ids + eos)[:handed]
        request.extend((ids + eos)[handed:])
        request.cancel()  # if its only token went ahead, no other can end it
