"""Makes transformers' fused attention show an overflow, which it would turn into zeros.

In a continuous batch, SDPA would also multiply each query by the keys of every other sequence.
"""

from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise
from typing import Any

import torch
from transformers import AttentionInterface


def _checked(
    attend: Callable[..., Any], module: Any, query: torch.Tensor, key: torch.Tensor, *rest: Any, **named: Any
) -> Any:
    """No score can overflow while the squares of its query and key are finite. Other rows become NaN.

    The check of the logits then names the sample, so no layer waits for the device.
    """
    output, weights = attend(module, query, key, *rest, **named)
    length = partial(torch.linalg.vector_norm, dim=(1, 2, 3), keepdim=True, dtype=torch.float32)
    bound = length(query) * length(key[:, :, -query.shape[2] :])  # earlier steps saw the older keys
    return output + (0 * bound).to(output.dtype), weights


def _by_sequence(
    attend: Callable[..., Any], module: Any, query: Any, key: Any, value: Any, *rest: Any, **named: Any
) -> Any:
    if "write_index" not in named or not rest or rest[0] is None:
        return attend(module, query, key, value, *rest, **named)
    (mask, *others), outputs = rest, []
    spans = (pairwise(named[name].tolist()) for name in ("cu_seq_lens_q", "cu_seq_lens_k"))
    for (first, end), (first_key, end_key) in zip(*spans, strict=True):
        rows, keys = slice(first, end), slice(first_key, end_key)
        own = query[:, :, rows], key[:, :, keys], value[:, :, keys], mask[..., rows, keys]
        outputs.append(attend(module, *own, *others, **named)[0])
    return torch.cat(outputs, dim=1), None


@cache
def check_fused_attention() -> None:
    """It holds for the whole process."""
    for name in ("sdpa", "flash_attention_2", "flash_attention_3"):
        attend = partial(_checked, AttentionInterface()[name])
        AttentionInterface.register(name, partial(_by_sequence, attend) if name == "sdpa" else attend)
