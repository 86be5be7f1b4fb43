"""SmolLM3, which is Llama without RoPE in some layers."""

from dataclasses import replace
from typing import Any

from pydantic import PositiveInt

from qsl import InputError
from sut.engine.models.config import ModelConfig
from sut.engine.models.llama import LLAMA_NAMES, Llama


class SmolLM3(Llama):
    bos_token_id: Any = 128000
    vocab_size: PositiveInt = 128256
    hidden_size: PositiveInt = 2048
    num_hidden_layers: PositiveInt = 36
    num_attention_heads: PositiveInt = 16
    num_key_value_heads: PositiveInt | None = 4
    max_position_embeddings: PositiveInt = 32768
    tie_word_embeddings: bool = True
    rope_theta: float | None = 2e6
    use_sliding_window: bool = False
    sliding_window: int | None = None
    no_rope_layers: list[int] | None = None  # 0 where a layer has none
    no_rope_layer_interval: PositiveInt = 4

    def to_config(self) -> ModelConfig:
        layers, bias = range(self.num_hidden_layers), self.attention_bias
        turns = self.no_rope_layers or [(layer + 1) % self.no_rope_layer_interval for layer in layers]
        if len(turns) < len(layers):
            raise InputError("In the model's config, no_rope_layers must list num_hidden_layers layers.")
        usual = [self.use_sliding_window and not turns[layer] for layer in layers]
        windows = self._windows_by_type(usual, self.sliding_window)
        config = self._config(LLAMA_NAMES, windows, qkv_bias=bias, out_bias=bias, mlp_bias=self.mlp_bias)
        still = config.rope.model_copy(update={"partial_rotary_factor": 0})
        kinds = zip(config.layer_kinds, turns, strict=False)
        return replace(
            config, layer_kinds=tuple(kind if on else replace(kind, rope=still) for kind, on in kinds)
        )
