"""Prompts as token ids."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from qsl.chats import Chat, ChatMessage
from qsl.errors import InputError

_BATCH = 256
_WORD = re.compile(r"(?<![/\w])\w+")  # not a switch such as /no_think, which a template may take out
_TEMPLATE_ADVICE = "Mend the template, or leave it out with --raw in `sut prepare` or `sut generate`."


class Tokenizer(Protocol):
    """The part of a transformers tokenizer that datasets and scoring use."""

    bos_token_id: int | None
    chat_template: Any

    def __len__(self) -> int: ...

    def __call__(self, text: list[str], **options: Any) -> Any: ...

    def apply_chat_template(self, conversation: list[dict[str, str]], **options: Any) -> Any: ...

    def batch_decode(self, sequences: list[list[int]], **options: Any) -> list[str]: ...


def tokenise(
    texts: Sequence[str | Chat],
    tokenizer: Tokenizer,
    *,
    chat_template: bool,
    progress: Callable[[int, int], None] | None = None,
    thinking: bool | None = None,
) -> list[list[int]]:
    """With `chat_template`, each text becomes one user turn followed by the generation prompt."""
    chats = [text if isinstance(text, Chat) else Chat.of(text) for text in texts]
    require_spaces(tokenizer)
    if chat_template:
        _try_template(chats, tokenizer, thinking)
    elif any(len(chat.messages) > 1 for chat in chats):
        raise InputError(
            "Chats of several messages need a chat template, which the model lacks or --raw leaves out."
        )
    prompts: list[list[int]] = []
    for start in range(0, len(chats), _BATCH):
        batch = [
            render_chat(_messages(chat), tokenizer, _switches(thinking)) if chat_template else chat.turns[0]
            for chat in chats[start : start + _BATCH]
        ]
        # A template writes its own special tokens. Lengths are checked later, against the model itself.
        encoded = tokenizer(batch, add_special_tokens=not chat_template, verbose=False)["input_ids"]
        # Text that spells out its BOS, as Llama 2's "<s>[INST]" does, has just been given a second.
        prompts += [ids[1:] if ids[:2] == [tokenizer.bos_token_id] * 2 else ids for ids in encoded]
        if progress:
            progress(len(prompts), len(chats))
    return prompts


def require_spaces(tokenizer: Tokenizer) -> None:
    """transformers 5.3 builds DeepSeek's tokenizer so that it drops them."""
    spaced, joined = tokenizer(["of the", "ofthe"], add_special_tokens=False, verbose=False)["input_ids"]
    if spaced and spaced == joined:
        raise InputError(
            "The model's tokenizer drops the spaces between words, as this version of transformers loads it. "
            "Install another version, or give a dataset that holds tokens."
        )


def _try_template(chats: Sequence[Chat], tokenizer: Tokenizer, thinking: bool | None) -> None:
    """On made-up messages in each order of roles, since a real one may also be in the template's own text."""
    if not tokenizer.chat_template:
        raise InputError("the model has no chat template; use its instruct version, or raw prompts (--raw)")
    for roles in dict.fromkeys(tuple(role for role, _ in chat.messages) for chat in chats):
        trial = Chat(tuple(ChatMessage(role, f"trial{index}message") for index, role in enumerate(roles)))
        text = _render(_messages(trial), tokenizer, _switches(thinking))
        for role, content in trial.messages:
            if content not in text.casefold():
                which = "the prompt's text" if len(roles) == 1 else f"a message of the {role}"
                raise InputError(f"The model's chat template leaves out {which}. {_TEMPLATE_ADVICE}")
        if thinking is not None and text == _render(_messages(trial), tokenizer, _switches(not thinking)):
            raise InputError("The model's chat template has no thinking switch.")


def _messages(chat: Chat) -> list[dict[str, Any]]:
    return [message._asdict() for message in chat.messages]


def _switches(thinking: bool | None) -> dict[str, bool]:
    return {} if thinking is None else {"enable_thinking": thinking}


def render_chat(messages: list[dict[str, Any]], tokenizer: Tokenizer, variables: Mapping[str, Any]) -> str:
    """With the generation prompt. A template that loses a part of a message is refused."""
    text = _render(messages, tokenizer, variables)
    for message in messages:
        role, content = message["role"], message["content"]
        # Templates rightly take the reasoning out of earlier answers, and trim or escape the rest.
        if role == "assistant" or content.strip() in text or json.dumps(content, ensure_ascii=False) in text:
            continue
        folded = text.casefold()
        if lost := next((word for word in _WORD.findall(content) if word.casefold() not in folded), None):
            raise InputError(
                f"The model's chat template leaves {lost!r} out of the message that starts {content[:40]!r}. "
                f"{_TEMPLATE_ADVICE}"
            )
    return text


def _render(messages: list[dict[str, Any]], tokenizer: Tokenizer, variables: Mapping[str, Any]) -> str:
    try:
        # Rendered as text, since what tokenize=True returns differs between transformers 4 and 5.
        text = tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, **variables
        )
        text.encode()  # a tokenizer rejects half a surrogate pair
    except Exception as error:  # a template is a program, and may raise anything
        cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        line = f" on its line {number}" if (number := getattr(error, "lineno", None)) else ""
        raise InputError(f"The model's chat template fails{line}: {cause}. {_TEMPLATE_ADVICE}") from error
    return text
