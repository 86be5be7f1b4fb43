"""A model as the decoder needs to know it, whichever family it is of."""

from __future__ import annotations

from dataclasses import dataclass

from sut.engine.models.rope import Rope


class Unsupported(Exception):
    """Why the native engine cannot run a model. transformers still may."""


@dataclass(frozen=True)
class WeightNames:
    """A checkpoint's names, without `.weight` or `.bias`."""

    embedding: str
    final_norm: str
    lm_head: str
    layer: str  # with {} for its number. The names below follow it
    attention_norm: str
    qkv: tuple[str, str, str]
    query_norm: str
    key_norm: str
    out: str
    mlp_norm: str
    gate: str
    up: str
    down: str


@dataclass(frozen=True)
class ModelConfig:
    vocab: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # for each layer: the keys that a query sees, its own included
    epsilon: float
    tied: bool  # whether lm_head is the embedding
    rope: Rope
    names: WeightNames
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False  # RMSNorm on each query and key

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim

    @property
    def layer_matrices(self) -> list[tuple[int, int]]:
        """The channels and width of a layer's matmuls: QKV, out, gate with up, and down."""
        return [
            (self.qkv_width, self.hidden),
            (self.hidden, self.heads * self.head_dim),
            (2 * self.intermediate, self.hidden),
            (self.hidden, self.intermediate),
        ]

    @property
    def layer_parameters(self) -> int:
        """Weights in the matmuls of all the layers."""
        return self.layers * sum(channels * width for channels, width in self.layer_matrices)

    @property
    def parameters(self) -> int:
        return self.layer_parameters + (1 if self.tied else 2) * self.vocab * self.hidden
