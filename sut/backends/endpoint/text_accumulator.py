"""One sample's answer from a server that gives only text."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from sut.backends.endpoint import evidence
from sut.backends.endpoint.accumulator import Accumulator
from sut.backends.endpoint.protocols import ReplyChunk, ServerFailure, Text
from sut.request import Request

OPEN, CLOSE = "<think>", "</think>"


class TextAccumulator(Accumulator):
    """Its ids come from tokenising the text again. Their number need not be what the model generated.

    So an answer that is only timed is cut or filled to the count that the evidence allows. One that is read,
    as in an accuracy run, has the ids of its text, however many they are, and an EOS unless it was cut off.
    One that is passed on is tokenised as it comes.
    """

    _protocol: Text

    def __init__(self, request: Request, protocol: Text, is_read: bool) -> None:
        super().__init__(request, protocol, needs_ids=False)
        self._is_read = is_read
        self._reasoning = self._content = self._unspelt = ""
        self._events, self._is_reasoning = 0, False

    def take(self, chunk: ReplyChunk) -> bool:
        self._hear(chunk)
        if chunk.text or chunk.reasoning:
            self._reasoning += chunk.reasoning
            self._content += chunk.text
            self._events += 1
            if self.is_passed_on:
                self._pass_on(chunk)
            elif not self.request.output and self._rules.max_new_tokens > 1:
                # It is timed now. `settle` corrects it if the text that follows splits otherwise.
                self.request.add([*self._ids_of(self._marked()), self._filler()][0])
        return True

    def _pass_on(self, chunk: ReplyChunk) -> None:
        """The first token goes at once. Later the last one waits, since an event may end inside a token."""
        text, speller = self._unspelt, self._protocol.speller
        for piece, reasons in ((chunk.reasoning, True), (chunk.text, False)):
            if piece:
                text += (OPEN if reasons else CLOSE) * (reasons != self._is_reasoning) + piece
                self._is_reasoning = reasons
        ids = self._without_eos(speller.ids(text))
        last = speller.text(ids[-1]) if ids and len(self._ids) + len(ids) > 1 else ""
        self._unspelt = last if text.endswith(last) and "\ufffd" not in last else ""  # or it is a byte
        self._ids += ids[:-1] if self._unspelt else ids
        # Only the server can tell that the limit is reached.
        self.request.extend(self._ids[len(self.request.output) : self._rules.max_new_tokens - 1])

    def _marked(self) -> str:
        """The text, in which a scorer can tell the reasoning from the answer."""
        if not (self._reasoning and self._is_read):
            return self._reasoning + self._content
        return f"{OPEN}{self._reasoning}{self._content and CLOSE}{self._content}"

    def _ids_of(self, text: str) -> list[int]:
        return self._without_eos(self._protocol.model.tokenizer.encode(text, add_special_tokens=False))

    def _without_eos(self, ids: list[int]) -> list[int]:
        return [token for token in ids if token not in self._rules.eos]  # the text may spell one out

    def settle(self) -> None:
        told, rules, request, prompt = self.told, self._rules, self.request, self._completion.prompt
        if self.is_passed_on and rules.is_warm_up:  # its prompt is made up, so a model may say nothing
            rules = replace(rules, min_new_tokens=0)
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
            if self.is_passed_on:
                ids = self._ids + self._protocol.speller.ids(self._unspelt)
            elif self._reasoning:
                ids = self._ids_of(self._marked())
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
            request.counted = count if told.generated or is_cut_off else None
            request.rules = replace(rules, max_new_tokens=len(ids + eos))
        request.in_one_piece = self._events == 1 and len(ids) > 1  # a lone word's end is timed apart
        handed = len(request.output)
        request.output[:] = (ids + eos)[:handed]
        request.extend((ids + eos)[handed:])
        request.cancel()  # if its only token went ahead, no other can end it
