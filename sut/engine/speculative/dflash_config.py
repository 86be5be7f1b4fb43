"""A DFlash draft's config.json, checked against the model that it is to draft for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from sut.engine.models import read_config
from sut.engine.models.config import ModelConfig, Unsupported
from sut.engine.speculative.config import DraftConfig


@dataclass(frozen=True, kw_only=True)
class DFlashConfig(DraftConfig):
    model: ModelConfig
    target_layers: tuple[int, ...]  # whose outputs it reads
    mask_token: int

    @classmethod
    def of(cls, settings: Mapping[str, Any], target: ModelConfig) -> DFlashConfig:
        def field(key: str, default: Any = None) -> Any:
            return (settings.get("dflash_config") or {}).get(key, settings.get(key, default))

        model = read_config(settings)
        if any(model.windows) or field("is_causal"):
            raise Unsupported("sliding_attention and is_causal are not implemented")
        # It reads the model's embedding without the model's own scale, so a draft for Gemma states that.
        if not isinstance(scale := field("input_embedding_scale", 1), int | float):
            raise Unsupported(f"its input_embedding_scale is {scale!r}, which is no number")
        if model.latent or model.delta_net:
            raise Unsupported("a draft with latent attention or recurrent layers is not implemented")
        made_for = field("num_target_layers", target.layers), model.hidden, model.vocab
        if made_for != (sizes := (target.layers, target.hidden, target.vocab)):
            raise Unsupported(f"its target's layers, width and vocabulary are {made_for}, not {sizes}")
        layers = field("target_layer_ids") or _spread(model.layers, target.layers)
        block_size = field("block_size", 16)
        if not (isinstance(layers, list) and all(layer in range(target.layers - 1) for layer in layers)):
            raise Unsupported(f"its target_layer_ids {layers} must list layers before the model's last")
        if block_size not in range(2, 65):
            raise Unsupported(f"its block_size is {block_size}, and must be from 2 to 64")
        if field("mask_token_id") not in range(target.vocab):
            raise Unsupported("it has no mask_token_id within the vocabulary")
        names = replace(model.names, layer="layers.{}.", final_norm="norm")
        return cls(
            model=replace(model, names=names, embedding_scale=scale),
            target_layers=tuple(layers),
            mask_token=field("mask_token_id"),
            block_size=int(block_size),
        )


def _spread(count: int, target_layers: int) -> list[int]:
    """The layers that a draft reads when its config lists none."""
    if count == 1:
        return [target_layers // 2]
    return [round(1 + index * (target_layers - 4) / (count - 1)) for index in range(count)]
