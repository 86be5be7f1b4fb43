"""Gemma 4's per-layer embeddings: after its MLP, each layer reads a vector of its own for the token."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from sut.engine.kernels import Operations, Rows
from sut.engine.kernels.matrix import Matrix
from sut.engine.models.config import ModelConfig
from sut.engine.models.output import Output
from sut.engine.weights.loader import Loader


def layer_table(config: ModelConfig, loader: Loader) -> tuple[Matrix, float]:
    """Each token's vectors for all the layers, side by side, and what they are multiplied by."""
    name, width = config.names.base + "embed_tokens_per_layer", config.layer_embedding
    return loader.matrix(name, config.vocab, config.layers * width), (width / 2) ** 0.5


class LayerEmbedding:
    def __init__(self, config: ModelConfig, loader: Loader, layer: int) -> None:
        base, prefix, kernels = config.names.base, config.names.layer.format(layer), loader.kernels
        width, hidden = config.layer_embedding, config.hidden
        self._columns = layer * width, width
        projections = loader.matrix(base + "per_layer_model_projection", config.layers * width, hidden)
        own = projections.take(layer * width + np.arange(width))
        self._projection = kernels.pack(replace(own, factor=hidden**-0.5))
        norm = config.norm(loader, base + "per_layer_projection_norm", width=width)
        self._norm = norm._replace(gain=norm.gain * 0.5**0.5)
        # No norm comes before the gate, so nothing could smooth the hidden state's outliers.
        self._gate = kernels.pack_exact(loader.matrix(prefix + "per_layer_input_gate", width, hidden))
        out = loader.matrix(prefix + "per_layer_projection", hidden, width)
        self._out = Output(config, loader, layer, out, "post_per_layer_input_norm", last=True)

    def forward(self, ops: Operations, hidden: Rows, embedded: Rows, vectors: Rows) -> Rows:
        """`embedded` is what the first layer was given, and `vectors` come from the `layer_table`."""
        own, gates = ops.columns(vectors, *self._columns), ops.linear(hidden, self._gate, None)
        ops.add_normed(own, ops.linear(embedded, self._projection, None), self._norm)
        ops.gelu_gate(gates, own)
        self._out.forward(ops, hidden, gates)
        return hidden
