"""Drawing tokens in PyTorch, on the logits' own device. The kernels give these tokens, but for rounding."""

from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from sut.engine.kernels import SamplingParams

BEST = SamplingParams(temperature=0, top_k=0, top_p=1, penalty=1, uniform=0)


def draw_tokens(
    logits: Tensor, draws: Sequence[SamplingParams], seen: Sequence[Tensor], banned: Sequence[Collection[int]]
) -> Tensor:
    """In transformers' order: penalties, bias, bans, temperature, top-k, top-p, min-p.

    Arguments have an entry for each row. A row with a NaN, or without a finite best logit, gives -1.
    """
    scores = logits.to(torch.float64, copy=True)
    for row, draw, tokens, bans in zip(scores, draws, seen, banned, strict=True):
        if draw.penalty != 1:
            row[tokens] = torch.where(row[tokens] < 0, row[tokens] * draw.penalty, row[tokens] / draw.penalty)
        if draw.presence or draw.frequency:
            answered, counts = tokens[draw.prompt_length :].unique(return_counts=True)
            row[answered] -= draw.presence + draw.frequency * counts
        if draw.bias:
            row[[token for token, _ in draw.bias]] += row.new_tensor([bias for _, bias in draw.bias])
        if draw.mask is not None:
            allowed = np.unpackbits(draw.mask.view(np.uint8), count=len(row), bitorder="little")
            row[torch.from_numpy(allowed == 0)] = -torch.inf
        if bans:
            row[[token for token in bans if token < len(row)]] -= torch.inf
    best, chosen = scores.max(dim=1)
    if rows := [row for row, draw in enumerate(draws) if draw.temperature]:
        gaps = (scores[rows] - best[rows, None]).nan_to_num(nan=0, neginf=-torch.inf)
        chosen[rows] = _look_up(gaps, [draws[row] for row in rows])
    return chosen.where(best.isfinite(), -1)


def _look_up(gaps: Tensor, draws: Sequence[SamplingParams]) -> Tensor:
    """One uniform number for each row is looked up in its cumulative weights, in token order."""
    vocab = gaps.shape[1]
    settings = [(draw.temperature, draw.top_p, draw.min_p, draw.uniform) for draw in draws]
    temperature, top_p, min_p, uniform = gaps.new_tensor(settings).T[..., None]
    weights = (gaps / temperature).exp()
    if any(counts := [draw.top_k * (draw.top_k < vocab) for draw in draws]):
        top_k = torch.tensor(counts, device=gaps.device)[:, None]
        least = weights.topk(max(counts)).values.gather(1, (top_k - 1).clamp(min=0))
        weights *= (weights >= least) | (top_k == 0)
    if any(draw.top_p < 1 for draw in draws):
        total = weights.sum(1, keepdim=True)
        # Those below this weigh too little together to be kept, so only the rest are sorted.
        candidates = (weights >= ((1 - top_p) * total / vocab).clamp(max=1)) & (top_p < 1)
        highest = weights.topk(int(candidates.sum(1).max())).values
        last = (highest.cumsum(1) < top_p * total).sum(1, keepdim=True).clamp(max=highest.shape[1] - 1)
        weights *= (weights >= highest.gather(1, last)) | (top_p == 1)
    cumulative = (weights * (weights >= min_p)).cumsum(1)
    return torch.searchsorted(cumulative, uniform * cumulative[:, -1:], right=True)[:, 0]
