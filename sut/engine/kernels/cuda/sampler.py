"""Drawing tokens on the GPU, inside a step's graph. `kernels/sampler.py` defines the result.

One program takes a row, and finds the thresholds of top-k and top-p four bits at a time, without sorting.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sut.engine.kernels.cuda.metadata import DRAW_FIELDS, PAGE_TOKENS, AttentionMetadata

COLUMNS = tl.constexpr(1024)


@triton.jit
def _threshold(
    weights: tl.tensor, least: tl.tensor, needed: tl.tensor, BY_MASS: tl.constexpr, VOCAB: tl.constexpr
) -> tl.tensor:
    """The highest weight that keeps `needed` of the count or mass of those from `least` up.

    Positive floats are ordered as their bits are, and those of a weight up to 1 fit in 30.
    """
    bits = tl.full([], 0, tl.int32)
    for digit in range(8):
        shift = tl.maximum(26 - 4 * digit, 0)
        pivots = (bits + (tl.arange(0, 16) << shift)).to(tl.float32, bitcast=True)
        pivots = tl.maximum(pivots, least)[:, None]
        kept = tl.zeros([16, COLUMNS], tl.float32)
        for first in range(0, VOCAB, COLUMNS):
            token = first + tl.arange(0, COLUMNS)
            weight = tl.load(weights + token, token < VOCAB, other=0.0)[None, :]
            kept += tl.where(weight >= pivots, weight if BY_MASS else 1.0, 0.0)
        enough = tl.sum((tl.sum(kept, 1) >= needed).to(tl.int32), 0)
        bits += tl.maximum(enough - 1, 0) << shift
    return tl.maximum(bits.to(tl.float32, bitcast=True), least)


@triton.jit
def _mass(weights: tl.tensor, least: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    sums = tl.zeros([COLUMNS], tl.float32)
    for first in range(0, VOCAB, COLUMNS):
        token = first + tl.arange(0, COLUMNS)
        weight = tl.load(weights + token, token < VOCAB, other=0.0)
        sums += tl.where(weight >= least, weight, 0.0)
    return tl.sum(sums, 0)


@triton.jit
def _look_up(weights: tl.tensor, least: tl.tensor, target: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    """The first kept token at which the weights add up to more than `target`, or else the last."""
    before = tl.full([], 0.0, tl.float32)
    found, last = tl.full([COLUMNS], VOCAB, tl.int32), tl.full([COLUMNS], -1, tl.int32)
    for first in range(0, VOCAB, COLUMNS):
        token = first + tl.arange(0, COLUMNS)
        weight = tl.load(weights + token, token < VOCAB, other=0.0)
        kept = weight >= least
        weight = tl.where(kept, weight, 0.0)
        found = tl.minimum(found, tl.where(kept & (before + tl.cumsum(weight, 0) > target), token, VOCAB))
        last = tl.where(kept, token, last)
        before += tl.sum(weight, 0)
    return tl.minimum(tl.min(found, 0), tl.max(last, 0))


@triton.jit
def _seen(
    cached_tokens: tl.tensor, block_table: tl.tensor, at: tl.tensor, length: tl.tensor, PAGE: tl.constexpr
) -> tl.tensor:
    slot = tl.load(block_table + at // PAGE, at < length, other=0) * PAGE + at % PAGE
    return tl.load(cached_tokens + 1 + slot, at < length, other=0)


@triton.jit
def _draw(
    all_logits: tl.tensor,
    all_scores: tl.tensor,
    is_eos: tl.tensor,
    bans_eos: tl.tensor,
    draws: tl.tensor,
    sampled_rows: tl.tensor,
    positions: tl.tensor,
    sampled_tables: tl.tensor,
    block_tables: tl.tensor,
    cached_tokens: tl.tensor,
    sampled: tl.tensor,
    VOCAB: tl.constexpr,
    FIELDS: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    draw = draws + row * FIELDS
    temperature, top_k, top_p = tl.load(draw), tl.load(draw + 1), tl.load(draw + 2)
    penalty, uniform = tl.load(draw + 3), tl.load(draw + 4)
    min_p, presence, frequency = tl.load(draw + 5), tl.load(draw + 6), tl.load(draw + 7)
    prompt_length = tl.load(draw + 8).to(tl.int32)
    if penalty > 0:  # other rows keep the token that argmax gave them
        logits, scores = all_logits + row.to(tl.int64) * VOCAB, all_scores + row.to(tl.int64) * VOCAB
        for first in range(0, VOCAB, COLUMNS):
            token = first + tl.arange(0, COLUMNS)
            tl.store(scores + token, tl.load(logits + token, token < VOCAB).to(tl.float32), token < VOCAB)
        tl.debug_barrier()
        length = tl.load(positions + tl.load(sampled_rows + row)) + 1
        block_table = block_tables + tl.load(sampled_tables + row)
        # From the logits and into the scores, so a token that came twice is penalised once. The prompt goes
        # first, so a token that the output has too keeps its presence penalty.
        for part in tl.static_range(2):
            start, end = prompt_length * part, length if part else tl.minimum(prompt_length, length)
            if (penalty != 1) | (presence * part != 0):
                for first in range(start, end, COLUMNS):
                    at = first + tl.arange(0, COLUMNS)
                    seen = _seen(cached_tokens, block_table, at, end, PAGE)
                    logit = tl.load(logits + seen).to(tl.float32)
                    logit = tl.where(logit < 0, logit * penalty, logit / penalty)
                    tl.store(scores + seen, logit - presence * part, at < end)
            tl.debug_barrier()
        if frequency != 0:  # the terms are equal, so their order changes no sum
            for first in range(prompt_length, length, COLUMNS):
                at = first + tl.arange(0, COLUMNS)
                seen = _seen(cached_tokens, block_table, at, length, PAGE)
                tl.atomic_add(scores + seen, tl.full([COLUMNS], -1.0, tl.float32) * frequency, at < length)
        tl.debug_barrier()

        bans = tl.load(bans_eos + row) != 0
        highest = tl.full([COLUMNS], -float("inf"), tl.float32)
        for first in range(0, VOCAB, COLUMNS):
            token = first + tl.arange(0, COLUMNS)
            score = tl.load(scores + token, token < VOCAB, other=-float("inf"))
            score -= tl.where(
                tl.load(is_eos + token, (token < VOCAB) & bans, other=0) != 0, float("inf"), 0.0
            )
            highest = tl.maximum(
                highest, tl.where(score == score, score, float("inf"))
            )  # a NaN gives no token
            tl.store(scores + token, score, token < VOCAB)
        best = tl.max(highest, 0)
        tl.debug_barrier()
        for first in range(0, VOCAB, COLUMNS):
            token = first + tl.arange(0, COLUMNS)
            gap = tl.load(scores + token, token < VOCAB, other=0.0) - best
            weight = tl.where(gap == 0, 1.0, tl.where(temperature > 0, tl.exp(gap / temperature), 0.0))
            tl.store(scores + token, weight, token < VOCAB)
        tl.debug_barrier()

        least = tl.full([], 1e-37, tl.float32)
        if (top_k > 0) & (top_k < VOCAB):
            least = _threshold(scores, least, top_k, False, VOCAB)
        if top_p < 1:
            least = _threshold(
                scores, least, tl.maximum(top_p * _mass(scores, least, VOCAB), 0.5), True, VOCAB
            )
        least = tl.maximum(least, min_p)
        target = tl.where(temperature > 0, uniform * _mass(scores, least, VOCAB), 0.0)
        tl.store(
            sampled + row, tl.where(tl.abs(best) < float("inf"), _look_up(scores, least, target, VOCAB), -1)
        )


def draw_tokens(
    logits: Tensor, is_eos: Tensor, metadata: AttentionMetadata, cached_tokens: Tensor, sampled: Tensor
) -> None:
    """Overwrites the entries of `sampled` whose rows have a draw."""
    rows, vocab = logits.shape
    _draw[(rows,)](
        *(logits, torch.empty_like(logits, dtype=torch.float32), is_eos, metadata.bans_eos, metadata.draws),
        *(metadata.sampled_rows, metadata.positions, metadata.sampled_tables, metadata.block_tables),
        *(cached_tokens, sampled),
        VOCAB=vocab,
        FIELDS=DRAW_FIELDS,
        PAGE=PAGE_TOKENS,
        num_warps=8,
    )
