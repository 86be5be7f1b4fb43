"""A request's text, chat or token ids as prompts. Text is tokenised as `sut generate` does it."""

from __future__ import annotations

from typing import Any

import numpy as np

from qsl import require_spaces, tokenise
from sut.serving.chats import ChatTemplate
from sut.serving.errors import ApiError
from sut.serving.fields import ChatRequest, PromptRequest, TokenizeRequest
from sut.serving.templates import TemplateSandbox
from sut.serving.text import Vocabulary

Asked = PromptRequest | ChatRequest | TokenizeRequest


class Prompter:
    def __init__(
        self,
        vocabulary: Vocabulary,
        template: ChatTemplate,
        sandbox: TemplateSandbox | None,
        most_prompts: int,
    ) -> None:
        self._vocabulary, self._template = vocabulary, template
        self._sandbox, self._most_prompts = sandbox, most_prompts

    def prompts(self, asked: Asked) -> list[np.ndarray]:
        if isinstance(asked, TokenizeRequest) and (asked.prompt is None) == (not asked.messages):
            raise ApiError("give either this or messages.", "prompt")
        if isinstance(asked, ChatRequest) or (isinstance(asked, TokenizeRequest) and asked.messages):
            name, prompts = "messages", [self._chat(asked)]
        else:
            name, prompts = "prompt", [self._plain(each, asked) for each in self._listed(asked.prompt)]
        size = self._vocabulary.size
        for tokens in prompts:
            if not (tokens or isinstance(asked, TokenizeRequest)):
                raise ApiError("it has no tokens.", name)
            if tokens and not 0 <= min(tokens) <= max(tokens) < size:
                raise ApiError(f"it holds a token outside the vocabulary of {size}.", name)
        return [np.array(tokens, np.int32) for tokens in prompts]

    def _listed(self, prompt: Any) -> list[Any]:
        if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)):
            return [prompt]
        if len(prompt) > self._most_prompts:
            raise ApiError(f"this server takes at most {self._most_prompts} prompts at once.", "prompt")
        return prompt

    def _plain(self, prompt: Any, asked: Asked) -> list[int]:
        if isinstance(prompt, str):
            return self._encode(prompt, asked.add_special_tokens is not False)
        if not (isinstance(prompt, list) and set(map(type, prompt)) <= {int}):
            raise ApiError("it must be a text, a list of token ids, or a list of either.", "prompt")
        return prompt

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if add_special_tokens:
            return tokenise([text], self._tokenizer, chat_template=False)[0]
        require_spaces(self._tokenizer)
        return self._tokenizer([text], add_special_tokens=False, verbose=False)["input_ids"][0]

    @property
    def _tokenizer(self) -> Any:
        if self._vocabulary.tokenizer is None:
            raise ApiError("the model has no tokenizer, so give /v1/completions token ids.", "prompt")
        return self._vocabulary.tokenizer

    def _chat(self, asked: ChatRequest | TokenizeRequest) -> list[int]:
        tokenizer = self._tokenizer
        if asked.add_special_tokens:
            raise ApiError("a chat template writes its own special tokens.", "add_special_tokens")
        if asked.chat_template is None:
            return self._encode(self._template.render(asked), False)
        if not self._sandbox:
            raise ApiError("the server was not started with --allow-chat-template.", "chat_template")
        variables = {"add_generation_prompt": True, **tokenizer.special_tokens_map}
        variables |= self._template.variables(asked)
        return self._encode(self._sandbox.render(asked.chat_template, variables), False)
