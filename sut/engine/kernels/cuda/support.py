"""The fields that the GPU's kernels honour. Any other must have its default, so that none is ignored."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from functools import cache
from typing import Any

from sut.engine.kernels import NotOnThisDevice

SUPPORTED = {
    "ModelConfig": "vocab hidden intermediate heads kv_heads head_dim layer_kinds epsilon tied rope names "
    "qkv_bias out_bias mlp_bias head_norms embedding_scale logit_divisor spare_layers bos",
    "LayerKind": "window",
    "Matrix": "channels width read bias quant sensitive centre",  # the last two only guide integer rounding
    "Norm": "gain epsilon",
    "AttentionSpec": "layer window query_norm key_norm sampled_only",
    "CacheSpec": "groups causal",
    "CacheGroup": "heads kv_heads head_dim pages rotary layers",
    "Chunk": "tokens start tables samples bans_eos sampling states",
    "SamplingParams": "temperature top_k top_p penalty uniform min_p presence frequency prompt_length",
}


@cache
def _unlisted(kind: type) -> dict[str, Any]:
    """With their defaults."""
    listed, fields = SUPPORTED[kind.__name__].split(), inspect.signature(kind).parameters
    return {name: field.default for name, field in fields.items() if name not in listed}


def _differs(value: Any, default: Any) -> bool:
    return value is not default and (type(value) not in (int, float, str, tuple) or value != default)


def unsupported(values: Sequence[Any]) -> list[str]:
    """The unlisted fields that any of these, all of one class, sets."""
    fields = _unlisted(values[0].__class__).items() if values else ()
    return [name for name, default in fields if any(_differs(getattr(v, name), default) for v in values)]


def require_supported(*values: Any) -> None:
    if names := unsupported(values):
        raise NotOnThisDevice(f"the GPU's kernels lack {type(values[0]).__name__}'s {', '.join(names)}")
