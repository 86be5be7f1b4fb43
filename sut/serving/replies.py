"""A reply as OpenAI's API lays it out, whole or as server-sent events."""

from __future__ import annotations

import secrets
import time
from collections.abc import Sequence
from typing import Any

from pydantic_core import to_json

from sut.serving.answers import message_of
from sut.serving.choices import Choice
from sut.serving.errors import ApiError
from sut.serving.fields import ChatRequest, GenerationRequest

Json = dict[str, Any]
# MLCommons' client counts a stream as a success even after an error event and a reset connection. Only text
# that is not UTF-8 makes it record a failure. Other clients have stopped reading by then.
_UNREADABLE = b'data: {"choices":[{"index":0,"text":"\xff","delta":{"content":"\xff"}}]}\n\n'


def _event(content: Json) -> bytes:
    return b"data: %b\n\n" % to_json(content)


def failure_events(error: ApiError) -> bytes:
    return _event(error.body) + _UNREADABLE


class Reply:
    def __init__(self, asked: GenerationRequest, model: str, choices: Sequence[Choice]) -> None:
        self.choices, self._asked, self._is_chat = choices, asked, isinstance(asked, ChatRequest)
        self.prompt_tokens = sum(len(choice.prompt) for choice in choices[:: asked.n])
        chat_object = "chat.completion.chunk" if asked.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": chat_object if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._deltas: list[list[Json]] = [[] for _ in choices]  # of a whole reply
        self._begun: set[int] = set()

    @property
    def output_tokens(self) -> int:
        return sum(choice.token_count for choice in self.choices)

    @property
    def cached_tokens(self) -> int | None:
        """Like `prompt_tokens`, it counts each prompt once: by the answer that had to compute most of it."""
        n, told = self._asked.n, dict[int, int]()
        for choice in self.choices:
            if (cached := choice.cached_tokens) is not None:
                told[choice.index // n] = min(cached, told.get(choice.index // n, cached))
        return sum(told.values()) if told else None

    def advance(self, choice: Choice, events: list[bytes]) -> None:
        """Reads the choice's new tokens. A stream gets an event for each that has something to tell."""
        asked = self._asked
        for text, tokens in choice.read():
            delta = choice.delta(text)
            if not asked.stream:
                self._deltas[choice.index].append(delta)
            elif delta or choice.finish_reason or asked.return_token_ids or choice.rules.logprobs is not None:
                if self._is_chat and asked.n > 1 and not self._begun:
                    # The `openai` package numbers the choices by their first events, whatever their index,
                    # and counts the logprobs of such an event twice.
                    for index in range(asked.n):
                        opening: Json = {"index": index, "delta": {}, "finish_reason": None}
                        events.append(_event(self._holding([opening])))
                event = self._holding([self._part(choice, delta or {"content": ""}, tokens)])
                if asked.stream_options.continuous_usage_stats:
                    event["usage"] = self._usage()
                events.append(_event(event))

    def last_events(self) -> bytes:
        usage = self._asked.stream_options.include_usage
        return (
            _event(self._head | {"choices": [], "usage": self._usage()}) if usage else b""
        ) + b"data: [DONE]\n\n"

    def whole(self) -> Json:
        parts = [self._part(each, message_of(self._deltas[each.index]), each.output) for each in self.choices]
        return self._holding(parts) | {"usage": self._usage()}

    def _holding(self, parts: list[Json]) -> Json:
        reply = self._head | {"choices": parts}
        if self._is_chat and "prompt_token_ids" in parts[0]:  # where vLLM puts a chat's
            reply["prompt_token_ids"] = [part.pop("prompt_token_ids") for part in parts][0]  # noqa: RUF015
        return reply

    def _part(self, choice: Choice, said: Json, tokens: list[int]) -> Json:
        part: Json = {"index": choice.index, "finish_reason": choice.finish_reason}
        part["logprobs"] = choice.new_logprobs()
        if is_first := choice.index not in self._begun:
            self._begun.add(choice.index)
        if self._is_chat:
            # The role has no event of its own, which some clients would time as the first token.
            message = {"role": "assistant"} | said if is_first else said
            part["delta" if self._asked.stream else "message"] = message
        else:
            part["text"] = choice.echo[0] * is_first + said["content"]
        if self._asked.return_token_ids:
            part["token_ids"] = tokens
            if is_first:
                part["prompt_token_ids"] = choice.prompt.tolist()
        return part

    def _usage(self) -> Json:
        prompt, output = self.prompt_tokens, self.output_tokens
        usage: Json = {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
        if (cached := self.cached_tokens) is not None:
            usage["prompt_tokens_details"] = {"cached_tokens": cached}
        return usage
