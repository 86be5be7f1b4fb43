"""OpenAI's own API, as any compatible server speaks it: text goes in, and text comes out."""

from __future__ import annotations

from functools import cached_property

from sut.backends.endpoint.protocols.base import (
    UNADJUSTED,
    CompletionRequest,
    Json,
    Protocol,
    ReplyChunk,
    choices,
    naming,
    streaming,
    with_usage,
)
from sut.backends.endpoint.protocols.prompt_text import PromptText

MOST_STOPS = 4
_ENDS = {"eos_token": "stop", "stop_sequence": "stop"}  # TGI's


class Text(Protocol):
    name = "text"
    reuse_remedy = "Switch off its prompt cache. `sut sweep --input-tokens` needs no such switch."
    gives_ids = False
    keeps_connections = False  # it may be llama.cpp, whose threads each hold one
    surplus = 0.0  # tokens that it has counted beyond what its text explains
    _dialects = 2  # how many groups of fields beyond OpenAI's it is sent

    @cached_property
    def prompts(self) -> PromptText:
        return PromptText(self.model.tokenizer)

    def encode(self, completion: CompletionRequest, stream: bool, model: str | None) -> Json:
        decoding = completion.decoding
        body = naming(model or self.model.name) | self._question(completion) | streaming(stream)
        body["temperature"] = decoding.temperature
        if decoding.top_p < 1:  # TGI refuses 1
            body["top_p"] = decoding.top_p
        if decoding.temperature:
            body["seed"] = completion.seed % (2**31 - 1)
            if decoding.top_k:  # not OpenAI's, but without it the answers would be of another distribution
                body["top_k"] = decoding.top_k
        if completion.stop_sequences:
            body["stop"] = [self.prompts.text(stop) for stop in completion.stop_sequences[:MOST_STOPS]]
        if self._dialects > 0:
            body |= _extensions(completion) | self.salt("cache_salt", completion)
        if self._dialects > 1:  # llama.cpp's alone
            body |= {"repeat_penalty": 1} | ({"cache_prompt": False} if self.avoids_reuse else {})
        return body

    def _question(self, completion: CompletionRequest) -> Json:
        return {"prompt": self.prompts.completion(completion.prompt), "max_tokens": completion.max_tokens}

    def measure(self, prompt: list[int]) -> tuple[int, int]:
        """The tokens of the text that is sent for a prompt, without and with a template around it."""
        count = self.prompts.count(self._sent(prompt))
        return count, count + self.prompts.template_tokens

    def _sent(self, prompt: list[int]) -> str:
        return self.prompts.completion(prompt)

    def forbids_reasoning(self, prompt: list[int]) -> bool:
        return False

    def simplify(self) -> bool:
        self._dialects -= 1
        return self._dialects >= 0

    def decode(self, reply: Json, received: int) -> ReplyChunk:
        chunk = ReplyChunk([], None)
        for choice in choices(reply):
            end = choice.get("finish_reason") or None
            (chunk.reasoning, chunk.text), chunk.end = self._said(choice), _ENDS.get(end or "", end)
        return with_usage(chunk, reply)

    def _said(self, choice: Json) -> tuple[str, str]:
        """The reasoning and the answer."""
        return "", choice.get("text") or ""


def _extensions(completion: CompletionRequest) -> Json:
    """Fields of vLLM, SGLang and llama.cpp. Other servers ignore them, or refuse them in the preflight."""
    return {
        "top_p": completion.decoding.top_p,
        **UNADJUSTED,
        "min_tokens": completion.min_tokens,
        "ignore_eos": completion.bans_eos,
        "skip_special_tokens": False,  # they are counted, so they must arrive
    }


class ChatText(Text):
    name, path = "chat", "/v1/chat/completions"
    _limit = "max_tokens"

    def _question(self, completion: CompletionRequest) -> Json:
        messages, thinking = self.prompts.chat(completion.prompt)
        switches = {} if thinking is None else {"chat_template_kwargs": {"enable_thinking": thinking}}
        return {"messages": messages, self._limit: completion.max_tokens} | switches

    def _sent(self, prompt: list[int]) -> str:
        return "\n".join(message["content"] for message in self.prompts.chat(prompt)[0])

    def forbids_reasoning(self, prompt: list[int]) -> bool:
        return self.prompts.chat(prompt)[1] is False

    def simplify(self) -> bool:
        if super().simplify():
            return True
        earlier, self._limit = self._limit, "max_completion_tokens"  # OpenAI's newer models take no other
        return earlier != self._limit

    def _said(self, choice: Json) -> tuple[str, str]:
        said = choice.get("delta") or choice.get("message") or {}
        return said.get("reasoning_content") or said.get("reasoning") or "", said.get("content") or ""
