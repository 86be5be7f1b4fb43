"""Qwen2 and Qwen3, whose later layers may have a sliding window, and Qwen3 with experts."""

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt

from sut.engine.kernels import Routing
from sut.engine.models.config import ExpertsConfig, ModelConfig
from sut.engine.models.family import Family
from sut.engine.models.llama import LLAMA_NAMES, SEPARATE_EXPERTS, STACKED_EXPERTS


class Qwen2(Family):
    vocab_size: PositiveInt = 151936
    intermediate_size: PositiveInt = 22016
    num_key_value_heads: PositiveInt | None = 32
    max_position_embeddings: PositiveInt = 32768
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: int = 28  # the first layer with a window

    def to_config(self) -> ModelConfig:
        return self._config(LLAMA_NAMES, self._windows(), qkv_bias=True)

    def _windows(self) -> tuple[int | None, ...]:
        usual = [layer >= self.max_window_layers for layer in range(self.num_hidden_layers)]
        return self._windows_by_type(usual, self.sliding_window if self.use_sliding_window else None)


class Qwen3(Qwen2):
    head_dim: PositiveInt | None = 128
    attention_bias: bool = False

    def to_config(self) -> ModelConfig:
        bias = self.attention_bias
        return self._config(LLAMA_NAMES, self._windows(), qkv_bias=bias, out_bias=bias, head_norms=True)


class Qwen3Moe(Qwen2):
    hidden_size: PositiveInt = 2048
    intermediate_size: PositiveInt = 6144
    num_hidden_layers: PositiveInt = 24
    num_key_value_heads: PositiveInt | None = 4
    attention_bias: bool = False
    moe_intermediate_size: PositiveInt = 768
    num_experts: NonNegativeInt = Field(
        128, validation_alias=AliasChoices("num_experts", "num_local_experts")
    )
    num_experts_per_tok: PositiveInt = 8
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None

    def to_config(self) -> ModelConfig:
        step, bias = self.decoder_sparse_step, self.attention_bias
        layers = frozenset(range(step - 1, self.num_hidden_layers, step)) - set(self.mlp_only_layers or ())
        routing = Routing(self.num_experts_per_tok, self.norm_topk_prob)
        experts = ExpertsConfig(
            self.num_experts, self.moe_intermediate_size, routing, layers, (SEPARATE_EXPERTS, STACKED_EXPERTS)
        )
        return self._config(
            LLAMA_NAMES,
            (self.sliding_window if self.use_sliding_window else None,) * self.num_hidden_layers,
            qkv_bias=bias,
            out_bias=bias,
            head_norms=True,
            experts=experts if self.num_experts else None,
        )
