"""gpt-oss: experts with a clamped gate, attention sinks, and a short window in every other layer."""

from typing import Any

from pydantic import AliasChoices, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from qsl import InputError
from sut.engine.kernels import Clamp, Routing
from sut.engine.kernels.matrix import MXFP4_GROUP
from sut.engine.models.config import ExpertsConfig, ModelConfig, StackedExperts
from sut.engine.models.family import Family
from sut.engine.models.llama import LLAMA_NAMES
from sut.engine.weights.compression import MXFP4

LAYOUT = StackedExperts(
    "mlp.router", "mlp.experts.gate_up_proj", "mlp.experts.down_proj", transposed=True, interleaved=True
)
YARN = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}


class GptOss(Family):
    vocab_size: PositiveInt = 201088
    hidden_size: PositiveInt = 2880
    intermediate_size: PositiveInt = 2880
    num_hidden_layers: PositiveInt = 36
    num_attention_heads: PositiveInt = 64
    num_key_value_heads: PositiveInt | None = 8
    head_dim: PositiveInt | None = 64
    rms_norm_eps: NonNegativeFloat = 1e-5
    max_position_embeddings: PositiveInt = 131072
    rope_theta: float | None = 150000
    sliding_window: int | None = 128
    attention_bias: bool = True
    num_local_experts: PositiveInt = Field(
        128, validation_alias=AliasChoices("num_experts", "num_local_experts")
    )
    num_experts_per_tok: PositiveInt = 4
    swiglu_limit: PositiveFloat = 7
    swiglu_alpha: PositiveFloat = 1.702
    quantization_config: dict[str, Any] | None = None

    def model_post_init(self, _: Any) -> None:
        self.hidden_act = "silu"  # its gate is its own, whatever the file says
        self.rope_parameters = self.rope_parameters or YARN

    def to_config(self) -> ModelConfig:
        layers, bias = range(self.num_hidden_layers), self.attention_bias
        mxfp4 = (self.quantization_config or {}).get("quant_method") == MXFP4
        if mxfp4 and (self.hidden_size % MXFP4_GROUP or self.intermediate_size % MXFP4_GROUP):
            raise InputError(
                f"In MXFP4, hidden_size and intermediate_size must be multiples of {MXFP4_GROUP}."
            )
        experts = ExpertsConfig(
            self.num_local_experts,
            self.intermediate_size,
            Routing(self.num_experts_per_tok),
            frozenset(layers),
            (LAYOUT,),
            bias=True,
            clamp=Clamp(self.swiglu_limit, self.swiglu_alpha),
            mxfp4=mxfp4,
        )
        windows = self._windows_by_type([layer % 2 == 0 for layer in layers], self.sliding_window)
        return self._config(LLAMA_NAMES, windows, qkv_bias=bias, out_bias=bias, sinks=True, experts=experts)
