"""An answer's text as reasoning, content and calls, by transformers' response parser."""

from __future__ import annotations

import json
import secrets
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from sut.serving.chats import ChatTemplate
from sut.serving.families import CALLS, CONTENT, REASONING, Family, Json
from sut.serving.fields import ChatRequest, GenerationRequest
from sut.serving.schemas import with_plain_types
from sut.serving.text import Vocabulary

PROMPT_END_TOKENS = 16  # hold any mark that opens or closes the reasoning


class Form(NamedTuple):
    """What is compiled once for all answers that may hold the same things."""

    family: Family
    reasons: bool
    answer: Any
    call: Any
    marks: frozenset[int]  # the special tokens that the parser must see
    handover: frozenset[int]


class Readers:
    def __init__(self, vocabulary: Vocabulary, template: ChatTemplate) -> None:
        self._vocabulary, self._template = vocabulary, template
        self._forms: dict[tuple[bool, bool], Form] = {}  # by whether an answer may reason, and may call
        if not (family := template.family):
            return
        # Imported late, since older versions of transformers lack it.
        from transformers.utils.chat_parsing.response_templates import load_response_template as load

        special = sorted(vocabulary.special)
        names = dict(zip(special, vocabulary.tokenizer.convert_ids_to_tokens(special), strict=True))
        for reasons, calls in ((True, False), (False, True), (True, True)):
            spelling = family.spelling(reasons, calls)
            self._forms[reasons, calls] = Form(
                family,
                reasons,
                load(family.answer_template(reasons, calls)),
                load(family.call_template()),
                frozenset(token for token in special if names[token] in spelling),
                frozenset(token for token in special if calls and names[token] in family.handover),
            )

    def reader(self, asked: GenerationRequest, prompt: np.ndarray) -> AnswerReader | None:
        """None where the text is all content, and so needs no parser."""
        if not isinstance(asked, ChatRequest):
            return None
        family, calls = self._template.family, bool(asked.offered_tools)
        # A client that asks for the special tokens wants the text as the model wrote it.
        reasons = self._template.reasons and (
            calls or asked.skip_special_tokens or bool(asked.response_format)
        )
        if not (family and (reasons or calls)):
            return None
        opening = ""
        if reasons and family.thought:
            end = self._vocabulary.decode(prompt[-PROMPT_END_TOKENS:].tolist()).rstrip()
            reasons = not end.endswith(family.fields[REASONING]["close"])
            opening = family.thought if end.endswith(family.thought) else ""
        return AnswerReader(self._forms[reasons, calls], opening, asked) if reasons or calls else None


class AnswerReader:
    """Gives OpenAI's deltas. A call's name goes out once it is known, since clients time the first delta.

    Its arguments begin with it, as "{". So those of a call that is cut short or malformed are never JSON.
    """

    def __init__(self, form: Form, opening: str, asked: ChatRequest) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        self.form, self._asked, self.is_thinking = form, asked, bool(opening)
        self._parser = ResponseParser(form.answer, prefix=opening)
        self.calls = 0  # those that have been named
        self.has_broken_call = False
        self.is_done = False  # it has made the one call that was allowed
        self._call, self._head = "", 0  # the open call's text, and where its arguments start
        # Newlines beside a mark are markup. None until the open field has had other text.
        self._newlines: str | None = None

    def add(self, text: str) -> Json:
        return self._delta(self._parser.feed(text), {}, is_last=False)

    def end(self, text: str) -> Json:
        delta = self.add(text)
        return self._delta(self._parser.finalize()[1], delta, is_last=True)

    def _delta(self, events: list[Json], delta: Json, is_last: bool) -> Json:
        for event in events:
            if self.is_done:
                break
            field, text = event["field"], event.get("text")
            if field == CALLS:
                if text:
                    _merge(delta, self._grow_call(text))
                elif event["type"] == "region_close":
                    _merge(delta, self._close_call(is_closed=not is_last))
            elif text:
                _merge(delta, {field: self._without_markup(text)})
            else:
                if is_last and self._newlines and event is events[-1]:
                    _merge(delta, {field: self._newlines})
                self._newlines = None
        return delta

    def _without_markup(self, text: str) -> str:
        text = text.lstrip("\n") if self._newlines is None else self._newlines + text
        kept = text.rstrip("\n")
        if text:
            self._newlines = text[len(kept) :]
        return kept

    def _grow_call(self, text: str) -> Json:
        self._call += text
        if self._head or not (head := self.form.family.call_head(self._call)):
            return {}
        self._head, self.calls = head.end(), self.calls + 1
        named = {"index": self.calls - 1, "id": f"call_{secrets.token_hex(12)}", "type": "function"}
        return {CALLS: [named | {"function": {"name": head["name"], "arguments": "{"}}]}

    def _close_call(self, is_closed: bool) -> Json:
        text, head, self._call, self._head = self._call, self._head, "", 0
        if not head:
            self.has_broken_call = True
            return {CONTENT: text}
        self.is_done = not self._asked.parallel_tool_calls
        arguments = None
        if self.form.family.has_whole_markup(text[head:], is_closed):
            arguments = self._arguments(text)
        self.has_broken_call |= not arguments
        rest = arguments[1:] if arguments else _never_json(text[head:])
        return {CALLS: [{"index": self.calls - 1, "function": {"arguments": rest}}]}

    def _arguments(self, call: str) -> str | None:
        from transformers.utils.chat_parsing import parse_response

        with suppress(ValueError, TypeError, RecursionError):  # of the model's text, or of a client's schema
            tools = [with_plain_types(tool["function"]) for tool in self._asked.offered_tools]
            parsed = parse_response(call, self.form.call, prefix="", tools=tools)
            if isinstance(arguments := parsed["call"]["function"]["arguments"], dict):
                return json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode().decode()
        return None


def _never_json(written: str) -> str:
    """What the model wrote, to follow a "{" that it must not close."""
    return written.strip().removeprefix("{").rstrip("} \t\r\n")


def _merge(delta: Json, more: Json) -> None:
    for field, value in more.items():
        if field != CALLS:
            if value:
                delta[field] = delta.get(field, "") + value
            continue
        calls = delta.setdefault(CALLS, [])
        for call in value:
            if calls and calls[-1]["index"] == call["index"]:
                calls[-1]["function"]["arguments"] += call["function"]["arguments"]
            else:
                calls.append(call)


def message_of(deltas: Iterable[Json]) -> Json:
    """The whole message that a stream of these would give."""
    message: Json = {}
    for delta in deltas:
        _merge(message, delta)
    for call in message.get(CALLS, ()):
        del call["index"]
    return {CONTENT: None if CALLS in message else ""} | message
