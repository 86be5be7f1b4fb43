"""Phi-3 and Phi-4: Llama with fused tensors, and RoPE that may be partial or LongRoPE."""

from dataclasses import replace
from typing import Any

from pydantic import NonNegativeFloat, PositiveInt

from sut.engine.models.config import ModelConfig
from sut.engine.models.family import Family
from sut.engine.models.llama import LLAMA_NAMES

NAMES = replace(LLAMA_NAMES, qkv=("self_attn.qkv_proj",) * 3, gate="mlp.gate_up_proj", up="mlp.gate_up_proj")


class Phi3(Family):
    partial_rope = True

    bos_token_id: Any = 1
    vocab_size: PositiveInt = 32064
    hidden_size: PositiveInt = 3072
    intermediate_size: PositiveInt = 8192
    rms_norm_eps: NonNegativeFloat = 1e-5
    max_position_embeddings: PositiveInt = 4096
    original_max_position_embeddings: int | None = 4096
    sliding_window: int | None = None

    def model_post_init(self, _: Any) -> None:
        stated = self.rope_scaling or self.rope_parameters or {}
        if stated.get("rope_type", stated.get("type")) in ("su", "yarn"):  # its older names in this family
            self.rope_scaling = stated | {"rope_type": "longrope"}

    def to_config(self) -> ModelConfig:
        return self._config(NAMES, (self.sliding_window,) * self.num_hidden_layers, fused=True)
