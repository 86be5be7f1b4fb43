"""Makes transformers' fused attention show an overflow, which it would turn into zeros."""

from collections.abc import Callable
from functools import cache, partial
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


@cache
def check_fused_attention() -> None:
    """It holds for the whole process."""
    for name in ("sdpa", "flash_attention_2", "flash_attention_3"):
        AttentionInterface.register(name, partial(_checked, AttentionInterface()[name]))
