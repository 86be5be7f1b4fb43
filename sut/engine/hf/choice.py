"""Choosing tokens from transformers' logits, by each request's own rules."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from sut.engine.kernels.sampler import BEST, draw_tokens
from sut.engine.sampling_params import NOTHING_ALLOWED, sampling_params
from sut.request import Logprobs, Request


def refuse_broken_logits(batch: Sequence[Request], logits: torch.Tensor) -> None:
    """argmax would turn a NaN into a token. An overflowed norm gives zeros, and so equal logits."""
    highest = logits.amax(dim=1)
    sound = (highest.isfinite() & (highest > logits.amin(dim=1))).view(len(batch), -1)  # [request, beam]
    for request, is_sound in zip(batch, sound.all(dim=1).tolist(), strict=True):
        if not (is_sound or request.done):
            raise FloatingPointError(f"the logits of sample {request.index} are not numbers, or overflowed")


def choose(batch: Sequence[Request], logits: torch.Tensor) -> torch.Tensor:
    """Logits that leave argmax the right token for each request.

    transformers has one set of rules. Its draws would depend on the batch, and its penalty on padding.
    """
    draws, banned = [], []
    for request in batch:
        length = len(request.prompt) + len(request.output)
        draws.append(BEST if request.done else next(iter(sampling_params(request, length)), BEST))
        banned.append(frozenset() if request.may_stop else request.rules.eos)
    scored = any(request.rules.logprobs is not None for request in batch)
    if not (scored or any(banned)) and all(draw is BEST for draw in draws):
        return logits
    seen = [torch.tensor(tokens_of(request), device=logits.device) for request in batch]
    chosen = draw_tokens(logits, draws, seen, banned)
    for request, row, token in zip(batch, logits, chosen.tolist(), strict=True):
        if token < 0:
            request.fail(NOTHING_ALLOWED)
        elif (top := request.rules.logprobs) is not None and not request.done:
            logprobs = row.log_softmax(0)
            values, tokens = (part.tolist() for part in logprobs.topk(min(top, len(logprobs))))
            request.logprobs.append(Logprobs(logprobs[token].item(), [*zip(tokens, values, strict=True)]))
    return torch.full_like(logits, -torch.inf).scatter(1, chosen.clamp(min=0)[:, None], 0.0)


def tokens_of(request: Request) -> list[int]:
    return request.prompt.tolist() + request.output
