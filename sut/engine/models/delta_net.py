"""The gated delta net, which takes attention's place in a recurrent layer."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from sut.engine.kernels import DeltaNetSpec, Norm, Operations, Rows
from sut.engine.kernels.matrix import Matrix
from sut.engine.models.config import DeltaNetConfig, ModelConfig
from sut.engine.weights.loader import Loader


class DeltaNet:
    def __init__(self, config: ModelConfig, net: DeltaNetConfig, loader: Loader, layer: int) -> None:
        outer, kernels = config.names.layer.format(layer), loader.kernels
        prefix = f"{outer}linear_attn."
        *wide, strengths, steps = _projections(net, config.hidden, loader, prefix)
        steps = replace(steps, bias=loader.vector(prefix + "dt_bias", net.heads))
        out = loader.matrix(prefix + "out_proj", config.hidden, net.values)
        inputs, outputs = (
            loader.smoothing(f"{layer} attention", *wide),
            loader.smoothing(f"{layer} outputs", out),
        )
        self._norm = config.norm(loader, outer + config.names.attention_norm, inputs)
        self._qkvz = kernels.pack(*(matrix.smoothed(inputs) for matrix in wide))
        # An error in a decay adds up over all later tokens.
        self._gates = kernels.pack_exact(strengths.smoothed(inputs), steps.smoothed(inputs))
        self._out = kernels.pack(out.smoothed(outputs))
        filters = loader.checkpoint.reader(prefix + "conv1d.weight", (net.channels, 1, net.taps))
        gain = loader.vector(prefix + "norm.weight", net.value_dim).tile(net.heads)  # with no 1 added
        self._spec = DeltaNetSpec(
            layer,
            net.key_heads,
            net.heads,
            net.key_dim,
            net.value_dim,
            filters(0, net.channels).flatten(1),
            loader.vector(prefix + "A_log", net.heads).exp(),
            Norm(gain if outputs is None else gain / outputs, config.epsilon),
        )

    def forward(self, ops: Operations, hidden: Rows, last: bool) -> Rows:
        qkvz, gates = (ops.linear(hidden, weight, self._norm) for weight in (self._qkvz, self._gates))
        mixed = ops.delta_net(qkvz, gates, self._spec)
        if last:
            hidden, mixed = ops.sampled_rows(hidden), ops.sampled_rows(mixed)
        ops.add_linear(hidden, mixed, self._out)
        return hidden


def _projections(net: DeltaNetConfig, hidden: int, loader: Loader, prefix: str) -> list[Matrix]:
    """Those of the queries, keys, values and output gates, then of the strengths and of the steps."""
    if not net.by_key_head:
        sizes = {"qkv": net.channels, "z": net.values, "b": net.heads, "a": net.heads}
        return [loader.matrix(f"{prefix}in_proj_{name}", size, hidden) for name, size in sizes.items()]
    keys, matrices = net.key_heads * net.key_dim, []
    for name, parts in {"qkvz": [keys, keys, net.values, net.values], "ba": [net.heads] * 2}.items():
        fused = loader.matrix(f"{prefix}in_proj_{name}", sum(parts), hidden)
        channels = np.arange(fused.channels).reshape(net.key_heads, -1)
        matrices += [
            fused.take(own.ravel()) for own in np.hsplit(channels, np.cumsum(parts[:-1]) // net.key_heads)
        ]
    return matrices
