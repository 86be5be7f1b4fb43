"""Mistral: Llama with a sliding window in every layer."""

from pydantic import PositiveInt

from sut.engine.models.config import ModelConfig, Unsupported
from sut.engine.models.family import Family
from sut.engine.models.llama import LLAMA_NAMES


class Mistral(Family):
    intermediate_size: PositiveInt = 14336
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131072
    sliding_window: int | None = 4096
    layer_types: list[str] | None = None

    def to_config(self) -> ModelConfig:
        if self.layer_types:  # transformers reads such a file as that family
            raise Unsupported("it lacks Ministral, which is what a mistral model with layer_types is")
        return self._config(LLAMA_NAMES, (self.sliding_window,) * self.num_hidden_layers)
