"""A prompt's ids as the text, or the messages, from which a server makes those ids again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jinja2

from sut.backends.endpoint.protocols.base import ServerFailure

MOST_TURNS = 16
_MARK = "\ue000"  # a character for private use, which no template holds


class PromptText:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        bos = tokenizer.bos_token_id
        self._added = [bos] if bos is not None and tokenizer.encode("a")[:1] == [bos] else []
        self._special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self.may_reason = "think" in str(tokenizer.chat_template)
        self._frames = [
            (roles, thinking, frame)
            for thinking in (None, False, True)  # the template's own choice comes first
            for roles in _conversations()
            if (frame := self._frame(roles, thinking))
        ]
        shortest = self._frames[0][2] if self._frames else [""]
        self.template_tokens, self._ending = self.count("".join(shortest)), shortest[-1]

    def count(self, text: str) -> int:
        return len(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def text(self, ids: Sequence[int], special: bool = True) -> str:
        return self._tokenizer.decode(
            list(ids), skip_special_tokens=not special, clean_up_tokenization_spaces=False
        )

    def completion(self, ids: list[int]) -> str:
        """Without the BOS, if the server's tokenizer will add one."""
        return self.text(ids[1:] if ids[:1] == self._added else ids)

    def chat(self, ids: list[int]) -> tuple[list[dict[str, str]], bool | None]:
        """The messages and the thinking switch that the template made it from. Plain text is the user's."""
        text = self.text(ids)
        for roles, thinking, frame in self._frames:
            contents = _between(text, frame)
            if contents and not any(map(self._has_special, contents)):
                pairs = zip(roles, contents, strict=True)
                return [{"role": role, "content": content} for role, content in pairs], thinking
        if self._ending in text and self._has_special(self._ending):
            raise ServerFailure(
                "takes messages, and this prompt's chat template cannot be taken off again. "
                "Use --protocol text, or a dataset of plain text."
            )
        return [{"role": "user", "content": self.text(ids, special=False)}], None

    def _has_special(self, text: str) -> bool:
        return any(token in text for token in self._special)

    def _frame(self, roles: list[str], thinking: bool | None) -> list[str] | None:
        """What the template writes before, between and after such messages."""
        if not self._tokenizer.chat_template:
            return None
        marked = [{"role": role, "content": _MARK} for role in roles]
        switches = {} if thinking is None else {"enable_thinking": thinking}
        try:
            text = self._tokenizer.apply_chat_template(
                marked, tokenize=False, add_generation_prompt=True, **switches
            )
        except jinja2.TemplateError:  # some have no system role
            return None
        frame = text.split(_MARK)
        return frame if len(frame) == len(roles) + 1 and all(frame[1:-1]) else None


def _conversations() -> list[list[str]]:
    turns = [["user", "assistant"] * earlier + ["user"] for earlier in range(MOST_TURNS)]
    return [system + roles for roles in turns for system in ([], ["system"])]


def _between(text: str, frame: list[str]) -> list[str] | None:
    first, *separators, last = frame
    if not (text.startswith(first) and text[len(first) :].endswith(last)):
        return None
    rest, contents = text[len(first) : len(text) - len(last)], []
    for separator in separators:
        content, found, rest = rest.partition(separator)
        if not found:
            return None
        contents.append(content)
    return [*contents, rest]
