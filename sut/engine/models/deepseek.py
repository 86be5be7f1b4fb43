"""DeepSeek-V3 and R1: latent attention, experts that are routed by group, and a shared one."""

from dataclasses import replace
from typing import Any

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt

from sut.engine.kernels import Routing
from sut.engine.models.config import ExpertsConfig, LatentConfig, ModelConfig, MtpLayout, Unsupported
from sut.engine.models.family import Family
from sut.engine.models.llama import LLAMA_NAMES, SEPARATE_EXPERTS, STACKED_EXPERTS

MAX_LATENT = 576  # with its rotary key


class DeepseekV3(Family):
    vocab_size: PositiveInt = 129280
    hidden_size: PositiveInt = 7168
    intermediate_size: PositiveInt = 18432
    num_hidden_layers: PositiveInt = 61
    num_attention_heads: PositiveInt = 128
    max_position_embeddings: PositiveInt = 4096
    attention_bias: bool = False
    q_lora_rank: PositiveInt | None = 1536
    kv_lora_rank: PositiveInt = 512
    qk_nope_head_dim: PositiveInt = 128
    qk_rope_head_dim: PositiveInt = 64
    v_head_dim: PositiveInt = 128
    rope_interleave: bool | None = True
    first_k_dense_replace: NonNegativeInt = 3
    moe_intermediate_size: PositiveInt = 2048
    n_routed_experts: PositiveInt = Field(
        256, validation_alias=AliasChoices("num_local_experts", "n_routed_experts")
    )
    n_shared_experts: NonNegativeInt = 1
    num_experts_per_tok: PositiveInt = 8
    n_group: PositiveInt = 8
    topk_group: PositiveInt = 4
    norm_topk_prob: bool | None = True
    routed_scaling_factor: float = 2.5
    num_nextn_predict_layers: NonNegativeInt = 1

    def model_post_init(self, _: Any) -> None:
        self.head_dim, self.num_key_value_heads = self.qk_rope_head_dim, 1

    def to_config(self) -> ModelConfig:
        if (cached := self.kv_lora_rank + self.qk_rope_head_dim) > MAX_LATENT:
            raise Unsupported(f"a latent with its rotary key holds at most {MAX_LATENT} values")
        routing = Routing(
            self.num_experts_per_tok,
            bool(self.norm_topk_prob),
            sigmoid=True,
            groups=self.n_group,
            kept_groups=self.topk_group,
            scale=self.routed_scaling_factor,
        )
        experts = ExpertsConfig(
            self.n_routed_experts,
            self.moe_intermediate_size,
            routing,
            frozenset(range(self.first_k_dense_replace, self.num_hidden_layers)),
            (SEPARATE_EXPERTS, STACKED_EXPERTS),
            shared=self.moe_intermediate_size * self.n_shared_experts,
        )
        latent = LatentConfig(
            self.kv_lora_rank,
            self.q_lora_rank,
            self.qk_nope_head_dim,
            self.v_head_dim,
            bool(self.rope_interleave),
        )
        head = LLAMA_NAMES.layer.format(self.num_hidden_layers)
        head_names = f"{head}enorm", f"{head}hnorm", f"{head}eh_proj", f"{head}shared_head.norm"
        config = self._config(
            LLAMA_NAMES,
            qkv_bias=self.attention_bias,
            out_bias=self.attention_bias,
            experts=experts,
            latent=latent,
            spare_layers=self.num_nextn_predict_layers,
            mtp=MtpLayout(self.num_nextn_predict_layers, head, *head_names),
        )
        scale = (self.qk_nope_head_dim + self.qk_rope_head_dim) ** -0.5 * config.rope.score_gain
        return replace(config, head_dim=cached, attention_scale=scale)
