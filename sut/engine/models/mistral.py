"""Mistral, which is Llama with a sliding window in every layer, and Mixtral, which adds experts."""

from pydantic import AliasChoices, Field, NonNegativeFloat, PositiveInt

from sut.engine.kernels import Routing
from sut.engine.models.config import ExpertsConfig, ModelConfig, SeparateExperts, Unsupported
from sut.engine.models.family import Family
from sut.engine.models.llama import LLAMA_NAMES, STACKED_EXPERTS

MIXTRAL_EXPERTS = SeparateExperts(
    "block_sparse_moe.gate", *(f"block_sparse_moe.experts.{{}}.{name}" for name in ("w1", "w3", "w2"))
)


class Mistral(Family):
    intermediate_size: PositiveInt = 14336
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131072
    sliding_window: int | None = 4096

    def to_config(self) -> ModelConfig:
        if self.layer_types:  # transformers reads such a file as that family
            raise Unsupported("it lacks Ministral, which is what a mistral model with layer_types is")
        return self._config(LLAMA_NAMES, (self.sliding_window,) * self.num_hidden_layers)


class Mixtral(Mistral):
    rms_norm_eps: NonNegativeFloat = 1e-5
    rope_theta: float | None = 1e6
    sliding_window: int | None = None
    num_local_experts: PositiveInt = Field(
        8, validation_alias=AliasChoices("num_experts", "num_local_experts")
    )
    num_experts_per_tok: PositiveInt = 2

    def to_config(self) -> ModelConfig:
        layers, routing = self.num_hidden_layers, Routing(self.num_experts_per_tok)
        experts = ExpertsConfig(
            self.num_local_experts,
            self.intermediate_size,
            routing,
            frozenset(range(layers)),
            (MIXTRAL_EXPERTS, STACKED_EXPERTS),
        )
        return self._config(LLAMA_NAMES, (self.sliding_window,) * layers, experts=experts)
