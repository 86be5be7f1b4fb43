"""Qwen2 and Qwen3, whose later layers may have a sliding window."""

from pydantic import PositiveInt

from qsl import InputError
from sut.engine.models.config import ModelConfig
from sut.engine.models.family import Family
from sut.engine.models.llama import LLAMA_NAMES


class Qwen2(Family):
    vocab_size: PositiveInt = 151936
    intermediate_size: PositiveInt = 22016
    num_key_value_heads: PositiveInt | None = 32
    max_position_embeddings: PositiveInt = 32768
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: int = 28  # the first layer with a window
    layer_types: list[str] | None = None

    def to_config(self) -> ModelConfig:
        return self._config(LLAMA_NAMES, self._windows(), qkv_bias=True)

    def _windows(self) -> tuple[int | None, ...]:
        sliding = [layer >= self.max_window_layers for layer in range(self.num_hidden_layers)]
        if self.layer_types is not None:
            if len(self.layer_types) != self.num_hidden_layers:
                raise InputError("In the model's config, layer_types must list num_hidden_layers layers.")
            sliding = [kind == "sliding_attention" for kind in self.layer_types]
        window = self.sliding_window if self.use_sliding_window else None
        return tuple(window if slides else None for slides in sliding)


class Qwen3(Qwen2):
    head_dim: PositiveInt | None = 128
    attention_bias: bool = False

    def to_config(self) -> ModelConfig:
        bias = self.attention_bias
        return self._config(LLAMA_NAMES, self._windows(), qkv_bias=bias, out_bias=bias, head_norms=True)
