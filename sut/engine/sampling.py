"""Choosing a token from logits, in transformers' order: penalty, temperature, top-k, top-p."""

import random
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from sut.request import Request


def choose_token(logits: NDArray[np.floating], request: Request, drafted: Sequence[int] = ()) -> int:
    """The token that follows the request's output and then `drafted`, or -1 if a logit is NaN or infinite.

    The draw depends only on the seed, the dataset's row and the position, so neither batching nor
    speculation moves it.
    """
    decoding, scores = request.rules.decoding, logits.astype(np.float64)
    if not np.isfinite(scores.max()):
        return -1
    if (penalty := decoding.repetition_penalty) != 1:
        seen = np.concatenate([request.prompt, np.array([*request.output, *drafted], dtype=np.int64)])
        scores[seen] *= np.where(scores[seen] < 0, penalty, 1 / penalty)
    answered = len(request.output) + len(drafted)
    if answered < request.rules.min_new_tokens:
        scores[list(request.rules.eos)] = -np.inf
    if not decoding.temperature:
        return int(scores.argmax())
    weights = np.exp((scores - scores.max()) / decoding.temperature)
    if decoding.top_k and decoding.top_k < len(scores):
        weights[scores < np.partition(scores, -decoding.top_k)[-decoding.top_k]] = 0
    if decoding.top_p < 1:
        ascending = np.sort(weights)
        below = ascending.cumsum()
        dropped = np.searchsorted(below[:-1], (1 - decoding.top_p) * below[-1], side="right")
        weights[weights < ascending[dropped]] = 0
    position = len(request.prompt) + answered
    draw = random.Random(decoding.seed_for(request.index) << 32 | position).random()
    cumulative = weights.cumsum()
    return int(np.searchsorted(cumulative, draw * cumulative[-1], side="right"))
