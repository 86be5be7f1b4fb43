"""Gemma 3 and 4: norms after attention and the MLP too, GELU, and a RoPE for each of two kinds of layer."""

from dataclasses import replace
from typing import Any

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveFloat, PositiveInt

from qsl import InputError
from sut.engine.kernels import Routing
from sut.engine.models.config import (
    ExpertsConfig,
    LayerKind,
    ModelConfig,
    SeparateExperts,
    StackedExperts,
    Unsupported,
)
from sut.engine.models.family import LAYER_TYPES, Family
from sut.engine.models.llama import LLAMA_NAMES
from sut.engine.models.rope import Rope

FULL, SLIDING = LAYER_TYPES[:2]
MAX_OWN_HEAD_DIM = 512
NAMES = replace(LLAMA_NAMES, mlp_norm="pre_feedforward_layernorm")
LAYOUTS = (
    StackedExperts("router.proj", "experts.gate_up_proj", "experts.down_proj"),
    SeparateExperts("router.proj", *(f"experts.{{}}.{name}_proj" for name in ("gate", "up", "down"))),
)
ROPES: dict[str, dict[str, Any]] = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


class Gemma(Family):
    activation = "gelu_pytorch_tanh"

    hidden_size: PositiveInt = 2304
    intermediate_size: PositiveInt = 9216
    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    hidden_activation: str = "gelu_pytorch_tanh"
    bos_token_id: Any = 2
    max_position_embeddings: PositiveInt = 131072
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    sliding_window: int | None = 512
    final_logit_softcapping: PositiveFloat | None = None
    attn_logit_softcapping: float | None = None
    use_bidirectional_attention: bool | str | None = None

    def _gemma(self, types: list[str], ropes: dict[str, Rope], **own: Any) -> ModelConfig:
        if self.attn_logit_softcapping:
            raise Unsupported("it lacks attn_logit_softcapping")
        if self.use_bidirectional_attention not in (None, False, "vision"):
            raise Unsupported("it lacks use_bidirectional_attention for text")
        if any(rope.longest_short for rope in ropes.values()):
            raise Unsupported("it lacks longrope in this family's rope_parameters or rope_scaling")
        self.hidden_act, self.layer_types = self.hidden_activation, types
        config = self._config(
            NAMES,
            self._windows_by_type([], self.sliding_window),
            ropes[SLIDING],
            qkv_bias=self.attention_bias,
            out_bias=self.attention_bias,
            head_norms=True,
            post_norms=True,
            gelu=True,
            embedding_scale=self.hidden_size**0.5,
            logit_cap=self.final_logit_softcapping or 0,
            **own,
        )
        kinds = zip(config.layer_kinds, types, strict=True)
        return replace(config, layer_kinds=tuple(replace(kind, rope=ropes[name]) for kind, name in kinds))

    def _types(self, period: int) -> list[str]:
        usual = [SLIDING if (layer + 1) % period else FULL for layer in range(self.num_hidden_layers)]
        return self.layer_types or usual

    def _stated_ropes(self) -> dict[str, dict[str, Any]]:
        stated = self.rope_parameters or {}
        if not all(key in LAYER_TYPES and isinstance(each, dict | None) for key, each in stated.items()):
            raise Unsupported(f"it needs this model's rope_parameters for each kind of layer ({stated})")
        return {name: stated.get(name) or {} for name in (FULL, SLIDING)}


class Gemma3(Gemma):
    vocab_size: PositiveInt = 262208
    num_hidden_layers: PositiveInt = 26
    sliding_window: int | None = 4096
    sliding_window_pattern: PositiveInt = 6
    query_pre_attn_scalar: PositiveFloat = 256
    rope_theta: float | None = 1e6
    rope_local_base_freq: float = 1e4

    def to_config(self) -> ModelConfig:
        stated = self._stated_ropes()
        ropes = {
            FULL: self._rope(stated[FULL] | (self.rope_scaling or {})),
            SLIDING: self._rope({"rope_theta": self.rope_local_base_freq} | stated[SLIDING]),
        }
        types, scale = self._types(self.sliding_window_pattern), self.query_pre_attn_scalar**-0.5
        return self._gemma(types, ropes, attention_scale=scale, gain_offset=1)


class Heads(BaseModel):
    """An entry of per_layer_config, which transformers saves in place of the keys with `global`."""

    model_config = ConfigDict(extra="allow")

    head_dim: PositiveInt | None = None
    num_key_value_heads: PositiveInt | None = None


class Gemma4(Gemma):
    reads_per_layer_config = True

    vocab_size: PositiveInt = 262144
    num_hidden_layers: PositiveInt = 30
    global_head_dim: PositiveInt = 512
    num_global_key_value_heads: PositiveInt | None = None
    per_layer_config: dict[int, Heads] | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False
    vocab_size_per_layer_input: NonNegativeInt = 262144
    hidden_size_per_layer_input: NonNegativeInt | None = 256
    enable_moe_block: bool = False
    num_experts: PositiveInt | None = None
    top_k_experts: PositiveInt | None = None
    moe_intermediate_size: PositiveInt | None = None

    def to_config(self) -> ModelConfig:
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input != self.vocab_size:
            raise Unsupported("it lacks a vocab_size_per_layer_input that differs from vocab_size")
        types = [*self._types(6)[:-1], FULL]
        stated = self._stated_ropes() if self.rope_parameters else ROPES
        config = self._gemma(
            types,
            {name: self._rope(each) for name, each in stated.items()},
            attention_scale=1,
            value_norm=True,
            layer_scalars=True,
            layer_embedding=self.hidden_size_per_layer_input or 0,
            experts=self._experts() if self.enable_moe_block else None,
        )
        kinds = [self._own_heads(kind, layer, types[layer]) for layer, kind in enumerate(config.layer_kinds)]
        first = max(len(types) - self.num_kv_shared_layers, 0)
        sources = {name: layer for layer, name in enumerate(types[:first])}  # the last of each kind
        for layer in range(first, len(types)):
            if (source := sources.get(types[layer])) is None or kinds[source] != kinds[layer]:
                raise InputError("In the model's config, num_kv_shared_layers leaves a layer no KV to share.")
            wide = 2 * self.intermediate_size if self.use_double_wide_mlp else None
            kinds[layer] = replace(kinds[layer], source=source, intermediate=wide)
        return replace(config, layer_kinds=tuple(kinds))

    def _own_heads(self, kind: LayerKind, layer: int, name: str) -> LayerKind:
        heads, same = Heads(), self.attention_k_eq_v and name == FULL
        if self.per_layer_config is not None:
            heads = self.per_layer_config.get(layer, heads)
        elif name == FULL:
            kv_heads = self.num_global_key_value_heads if same else None
            heads = Heads(head_dim=self.global_head_dim, num_key_value_heads=kv_heads)
        if heads.model_extra:
            raise Unsupported(f"it lacks {', '.join(heads.model_extra)} in per_layer_config")
        self._check_heads(heads.num_key_value_heads or 1, heads.head_dim or 2, MAX_OWN_HEAD_DIM)
        return replace(
            kind, head_dim=heads.head_dim, kv_heads=heads.num_key_value_heads, keys_are_values=same
        )

    def _experts(self) -> ExpertsConfig:
        if not (self.num_experts and self.top_k_experts and self.moe_intermediate_size):
            raise InputError(
                "In the model's config, enable_moe_block needs num_experts, top_k_experts and "
                "moe_intermediate_size."
            )
        layers, routing = frozenset(range(self.num_hidden_layers)), Routing(self.top_k_experts)
        return ExpertsConfig(
            self.num_experts, self.moe_intermediate_size, routing, layers, LAYOUTS, beside_mlp=True
        )


class Gemma4Unified(Gemma4):
    max_position_embeddings: PositiveInt = 262144
    sliding_window: int | None = 1024

    def model_post_init(self, _: Any) -> None:
        self.hidden_size_per_layer_input, self.enable_moe_block = 0, False  # whatever the file says
