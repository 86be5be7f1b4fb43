"""A request's stop rules and decoding, within the server's limits."""

from __future__ import annotations

import random
from dataclasses import replace

from sut.backends.masks import HeldBack
from sut.request import ADJUSTMENTS, EXTRAS, Decoding, StopRules
from sut.serving.errors import ApiError
from sut.serving.fields import ChatRequest, GenerationRequest
from sut.serving.messages import ServerLimits

COMPLETION_TOKENS = 16  # OpenAI's default. A chat's answer may fill the context
COLDEST = 1e-5  # a lower temperature is greedy
SEED_BITS = 31  # a SUT is promised no larger seed
ANY_SEED = -1  # as in vLLM and llama.cpp
# For each thing that a SUT may lack: the field that asks for it, and what to do instead.
_REMEDIES = {
    "greedy": ("temperature", "Give one above 0"),
    "sampling": ("temperature", "Give 0"),
    **{need: (name, "Give 0") for name, need in ADJUSTMENTS.items()},
    "a repetition penalty": ("repetition_penalty", "Give 1"),
    "a logit bias": ("logit_bias", "Leave it out"),
    "log-probabilities": ("logprobs", "Leave it out"),
    "prompt log-probabilities": ("echo", "Leave out either this or logprobs"),
}


def rules_for(
    asked: GenerationRequest, prompt_tokens: int, decoding: Decoding, limits: ServerLimits
) -> StopRules:
    defaults, most = limits.defaults, _most_tokens(asked, prompt_tokens, limits)
    eos, sequences = (frozenset[int](), ()) if asked.ignore_eos else (defaults.eos, defaults.stop_sequences)
    own = tuple((token,) for token in asked.stop_token_ids if token not in eos)
    if (least := asked.min_tokens) is None:
        least = 0 if asked.ignore_eos or own else min(defaults.min_new_tokens, most)
    elif least > most:
        raise ApiError(f"{least} is more than the most tokens of this answer, {most}.", "min_tokens")
    if field := asked.constrained_by:  # only the grammar may say where the answer ends
        if asked.ignore_eos or (asked.min_tokens or 0) > 1:
            name = "ignore_eos" if asked.ignore_eos else "min_tokens"
            raise ApiError(f"it cannot go with {field}, which ends an answer once that is whole.", name)
        least, sequences = 0, ()
    # A SUT gives at least one token. If none is wanted, that one is dropped.
    rules = StopRules(max(most, 1), least, eos, sequences + own, decoding, logprobs=asked.likeliest)
    return replace(rules, scores_prompt=True) if asked.echoes and rules.logprobs is not None else rules


def held_back(asked: GenerationRequest, limits: ServerLimits, vocab_size: int) -> HeldBack | None:
    """As in vLLM, no stop token comes before `min_tokens`. A SUT holds back only the EOS by itself."""
    own = set(asked.stop_token_ids).difference(() if asked.ignore_eos else limits.defaults.eos)
    if not (own and asked.min_tokens):
        return None
    require_masks(limits, "stop_token_ids", "Leave out either this or min_tokens")
    return HeldBack(tuple(own), asked.min_tokens, vocab_size)


def require_masks(limits: ServerLimits, field: str, remedy: str) -> None:
    if (need := EXTRAS["constraint"]) not in limits.decodings:
        raise ApiError(f"this backend does not decode with {need}. {remedy}.", field)


def _most_tokens(asked: GenerationRequest, prompt_tokens: int, limits: ServerLimits) -> int:
    name, wanted, is_chat = "max_tokens", asked.max_tokens, isinstance(asked, ChatRequest)
    if isinstance(asked, ChatRequest) and asked.max_completion_tokens:
        if wanted not in (None, asked.max_completion_tokens):
            raise ApiError("it differs from max_completion_tokens. Give one of the two.", name)
        name, wanted = "max_completion_tokens", asked.max_completion_tokens
    if wanted == 0 and not asked.echoes:
        raise ApiError("0 would give an empty reply. Give more, or echo: true.", name)
    split = " The server's --max-new-tokens divides the context between prompt and answer."
    if prompt_tokens > limits.longest_prompt:
        raise ApiError(
            f"{prompt_tokens} tokens are too many: a prompt may have {limits.longest_prompt}."
            + split * (limits.longest_prompt < limits.context - 1),
            "messages" if is_chat else "prompt",
        )
    room = min(limits.context - prompt_tokens, limits.longest_answer)
    if wanted is None:
        return room if is_chat else min(room, COMPLETION_TOKENS)
    if prompt_tokens + wanted > limits.context:
        raise ApiError(
            f"{wanted} tokens and the prompt's {prompt_tokens} exceed the context of {limits.context}.", name
        )
    if wanted > room:
        raise ApiError(f"{wanted} is above this server's limit of {room}, its --max-new-tokens.", name)
    return wanted


def decoding_for(asked: GenerationRequest, limits: ServerLimits) -> Decoding:
    """What a request leaves out is the benchmark's, as in `sut generate`, but for the seed."""
    default = limits.defaults.decoding
    top_p, min_p, presence, frequency = (
        getattr(default if getattr(asked, name) is None else asked, name)
        for name in ("top_p", "min_p", "presence_penalty", "frequency_penalty")
    )
    top_k = default.top_k if asked.top_k is None else max(asked.top_k, 0) or None
    temperature = asked.temperature
    if temperature is None:
        temperature = default.temperature or float(top_p < 1 or bool(top_k or min_p))
    decoding = Decoding(
        repetition_penalty=asked.repetition_penalty,
        presence_penalty=presence,
        frequency_penalty=frequency,
        logit_bias=tuple((int(token), bias) for token, bias in asked.logit_bias.items() if bias),
    )
    if temperature < COLDEST:
        return decoding
    return replace(
        decoding, temperature=temperature, top_p=top_p, top_k=top_k, min_p=min_p, seed=_seed(asked.seed)
    )


def require_support(rules: StopRules, limits: ServerLimits) -> None:
    for need in rules.needs:
        if need not in limits.decodings:
            name, remedy = _REMEDIES[need]
            problem = "only samples" if need == "greedy" else f"does not decode with {need}"
            raise ApiError(f"this backend {problem}. {remedy}.", name)


def _seed(given: int | None) -> int:
    if given is not None and 0 <= given < 2**SEED_BITS:
        return given
    # Cutting a larger seed short would give many of them the same answer.
    return random.Random(None if given in (None, ANY_SEED) else str(given)).getrandbits(SEED_BITS)
