"""The model's chat template: what it can take, and a request's messages and tools as its text."""

from __future__ import annotations

import inspect
import json
from functools import cached_property
from importlib import metadata
from typing import Any

from qsl import InputError, render_chat
from sut.serving.errors import ApiError
from sut.serving.families import CALLS, REASONING, Json, Spelling, families, family_of
from sut.serving.fields import Conversation, Message

PARSER_SINCE = (5, 27)  # of transformers
_EFFORTS = ("low", "medium", "high")  # a template that takes others names them
_TRIAL = [{"role": "user", "content": "trial"}]
_TRIAL_TOOL = {"name": "trial", "description": "", "parameters": {"type": "object", "properties": {}}}


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, source = tokenizer, getattr(tokenizer, "chat_template", None) or ""
        self._source = "".join(source.values()) if isinstance(source, dict) else source
        family = family_of(self._source)
        end = family.fields.get(REASONING, {}).get("close") if family else None
        self.reasons = (end or "</think>") in self._source
        self._has_parser = tuple(map(int, metadata.version("transformers").split(".")[:2])) >= PARSER_SINCE
        self.family = family if self._has_parser else None

    def variables(self, asked: Conversation) -> Json:
        """What a template is given, be it the model's or the request's."""
        knows_developer = "developer" in (asked.chat_template or self._source)
        variables: Json = {"reasoning_effort": asked.reasoning_effort} if asked.reasoning_effort else {}
        variables |= asked.chat_template_kwargs
        messages = [self._message(each, knows_developer) for each in asked.messages]
        if asked.offered_tools:
            self._require_family()
            variables["tools"] = asked.offered_tools
        if self.family and not (self.family.lists_tools or asked.chat_template or self._takes_tools):
            _write_tools(messages, variables.pop("tools", []), self.family.writes)
        return variables | {"messages": messages}

    def render(self, asked: Conversation) -> str:
        if not self._source:
            raise ApiError("the model has no chat template. Use /v1/completions.", "messages")
        if taken := self._reserved.intersection(asked.chat_template_kwargs):
            raise ApiError(f"{min(taken)} is no variable that a request may set.", "chat_template_kwargs")
        variables = self.variables(asked)
        self._require_effects(asked)
        if (thinking := variables.get("enable_thinking")) is not None and self._switch:
            variables.setdefault(self._switch, thinking)
        try:
            text = render_chat(variables.pop("messages"), self._tokenizer, variables)
        except InputError as error:
            cause = str(error).partition(" Mend the template")[0]  # that advice names flags of other commands
            raise ApiError(cause, "messages") from None
        for index, message in enumerate(asked.messages):
            too_many = len(message.tool_calls) > 1 and self.family and self.family.one_call
            if too_many or any(call.function.name not in text for call in message.tool_calls):
                cause = "takes one call in a message" if too_many else "leaves these out"
                raise ApiError(f"the model's chat template {cause}.", f"messages.{index}.tool_calls")
        return text

    def _message(self, message: Message, knows_developer: bool) -> Json:
        """Without the keys that it does not need, since templates ask whether a key is there."""
        given = message.model_dump(exclude_defaults=True) | {"content": message.content}
        if message.role == "developer" and not knows_developer:
            given["role"] = "system"
        if message.tool_calls:
            given[CALLS] = [call.model_dump() for call in message.tool_calls]
        reasoning = given.pop("reasoning", None) or given.get(REASONING)
        key = self.family.history if self.family else REASONING
        # gpt-oss's template has one place for the text before a call, and refuses to be given two.
        if reasoning and not (key != REASONING and message.tool_calls and message.content):
            given[key] = reasoning
        return given

    def _require_family(self) -> None:
        if not self._has_parser:
            raise ApiError("the server needs transformers {}.{} or later.".format(*PARSER_SINCE), "tools")
        if not self.family:
            known = "; ".join(family.name for family in families())
            raise ApiError(f"this server cannot read this model's calls. It reads those of {known}.", "tools")

    def _require_effects(self, asked: Conversation) -> None:
        """A template passes over what it does not know, and the answer would not be what was asked for."""
        if asked.offered_tools and self.family and self.family.lists_tools and not self._takes_tools:
            raise ApiError(
                "the model's chat template leaves them out. Give the model a template that lists them.",
                "tools",
            )
        effort, source = asked.reasoning_effort, self._source.replace("'", '"')
        is_known = "reasoning_effort" in source and (effort in _EFFORTS or f'"{effort}"' in source)
        if effort and self.reasons and not is_known:
            raise ApiError("the model's chat template has no such setting. Leave it out.", "reasoning_effort")
        thinking = asked.chat_template_kwargs.get("enable_thinking")
        if not isinstance(thinking, bool | None):
            raise ApiError("enable_thinking must be true or false.", "chat_template_kwargs")
        if thinking not in (None, self.reasons) and not self._switch:
            raise ApiError("The model's chat template has no thinking switch.", "chat_template_kwargs")

    @cached_property
    def _reserved(self) -> set[str]:
        """transformers would take these as its own options, and one of them is a template to run."""
        options = inspect.signature(self._tokenizer.apply_chat_template).parameters
        return {"self", "messages", "conversations", *options} - {"documents"}

    @cached_property
    def _takes_tools(self) -> bool:
        return self._differ({}, {"tools": [{"type": "function", "function": _TRIAL_TOOL}]})

    @cached_property
    def _switch(self) -> str | None:
        """The variable that turns thinking on and off. DeepSeek has its own name for it."""
        names = ("enable_thinking", "thinking")
        return next((name for name in names if self._differ({name: True}, {name: False})), None)

    def _differ(self, one: Json, other: Json) -> bool:
        try:
            return render_chat(_TRIAL, self._tokenizer, one) != render_chat(_TRIAL, self._tokenizer, other)
        except InputError:  # the request's own messages will show whether the template works
            return True


def _write_tools(messages: list[Json], tools: list[Json], writes: Spelling) -> None:
    """Into the messages' text. DeepSeek's templates list no tools, and lose or garble some earlier calls."""
    for message in messages:
        if calls := [
            (each["function"]["name"], each["function"]["arguments"]) for each in message.pop(CALLS, ())
        ]:
            message["content"] += writes.written(calls)
    if not tools:
        return
    # The headings are those that DeepSeek-V3.1 was trained with.
    listing = "## Tools\nYou have access to the following tools:\n"
    for function in (tool["function"] for tool in tools):
        listing += f"\n### {function['name']}\nDescription: {function['description']}\n\n"
        listing += f"Parameters: {json.dumps(function['parameters'], ensure_ascii=False)}\n"
    example = writes.written([("tool_name", {"parameter": "value"})])
    listing += f"\nCall tools in exactly this form, with arguments that fit their parameters:\n{example}"
    if system := [message for message in messages if message["role"] == "system"]:
        system[-1]["content"] += f"\n\n{listing}"
    else:
        messages.insert(0, {"role": "system", "content": listing})
