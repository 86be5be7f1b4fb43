"""Qwen3.5 and 3.6, dense or with experts, and Qwen3-Next. Most of their layers are gated delta nets."""

from dataclasses import replace
from typing import Any, ClassVar

from pydantic import NonNegativeInt, PositiveInt

from qsl import InputError
from sut.engine.kernels import Routing
from sut.engine.models.config import DeltaNetConfig, ExpertsConfig, ModelConfig, MtpLayout, Unsupported
from sut.engine.models.family import Family
from sut.engine.models.llama import LLAMA_NAMES, SEPARATE_EXPERTS, STACKED_EXPERTS

MTP_NAMES = "mtp.layers.{}.", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"

MAX_TAPS = 4


class Qwen35(Family):
    partial_rope = True
    known_layers = ("full_attention", "linear_attention")
    by_key_head: ClassVar[bool] = False

    vocab_size: PositiveInt = 248320
    intermediate_size: PositiveInt = 12288
    num_attention_heads: PositiveInt = 16
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    max_position_embeddings: PositiveInt = 32768
    partial_rotary_factor: float | None = 0.25
    attention_bias: bool = False
    full_attention_interval: PositiveInt = 4
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    linear_conv_kernel_dim: PositiveInt = 4
    attn_output_gate: bool = True
    output_gate_type: str | None = None
    mtp_num_hidden_layers: NonNegativeInt = 1
    mtp_use_dedicated_embeddings: bool = False

    def to_config(self, **own: Any) -> ModelConfig:
        if not self.attn_output_gate:
            raise Unsupported("it needs attn_output_gate in this family")
        if self.output_gate_type not in (None, "silu", "swish"):
            raise Unsupported(f"it lacks the output_gate_type {self.output_gate_type}")
        if self.linear_conv_kernel_dim > MAX_TAPS:
            raise Unsupported(f"its linear_conv_kernel_dim is at most {MAX_TAPS}")
        heads, bias = (self.linear_num_key_heads, self.linear_num_value_heads), self.attention_bias
        if heads[1] % heads[0]:
            raise InputError(
                "In the model's config, linear_num_key_heads must divide linear_num_value_heads."
            )
        sizes = self.linear_key_head_dim, self.linear_value_head_dim, self.linear_conv_kernel_dim
        usual = [(layer + 1) % self.full_attention_interval > 0 for layer in range(self.num_hidden_layers)]
        config = self._config(
            LLAMA_NAMES,
            qkv_bias=bias,
            out_bias=bias,
            head_norms=True,
            gain_offset=1,
            attention_gate=True,
            delta_net=DeltaNetConfig(*heads, *sizes, self.by_key_head),
            mtp=MtpLayout(self.mtp_num_hidden_layers, *MTP_NAMES, self.mtp_use_dedicated_embeddings),
            **own,
        )
        kinds = zip(config.layer_kinds, self._of_type("linear_attention", usual), strict=True)
        return replace(config, layer_kinds=tuple(replace(kind, recurrent=linear) for kind, linear in kinds))


class Qwen35Moe(Qwen35):
    hidden_size: PositiveInt = 2048
    num_hidden_layers: PositiveInt = 40
    num_key_value_heads: PositiveInt | None = 2
    moe_intermediate_size: PositiveInt = 512
    shared_expert_intermediate_size: PositiveInt = 512
    num_experts: PositiveInt = 256
    num_experts_per_tok: PositiveInt = 8

    def to_config(self, **own: Any) -> ModelConfig:
        return super().to_config(experts=self._experts(set(range(self.num_hidden_layers)), True))

    def _experts(self, layers: set[int], normalised: bool) -> ExpertsConfig:
        return ExpertsConfig(
            self.num_experts,
            self.moe_intermediate_size,
            Routing(self.num_experts_per_tok, normalised),
            frozenset(layers),
            (SEPARATE_EXPERTS, STACKED_EXPERTS),
            shared=self.shared_expert_intermediate_size,
            shared_name="mlp.shared_expert",
            shared_gate=True,
        )


class Qwen3Next(Qwen35Moe):
    by_key_head = True

    vocab_size: PositiveInt = 151936
    intermediate_size: PositiveInt = 5632
    num_hidden_layers: PositiveInt = 48
    num_experts: PositiveInt = 512
    num_experts_per_tok: PositiveInt = 10
    norm_topk_prob: bool = True
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None

    def to_config(self, **own: Any) -> ModelConfig:
        step = self.decoder_sparse_step
        layers = set(range(step - 1, self.num_hidden_layers, step)) - set(self.mlp_only_layers or ())
        return Qwen35.to_config(self, experts=self._experts(layers, self.norm_topk_prob))
