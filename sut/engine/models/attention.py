"""The attention part of a layer."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch

from sut.engine.kernels import AttentionSpec, Norm, Operations, Rows
from sut.engine.kernels.matrix import Matrix
from sut.engine.models.config import LatentConfig, ModelConfig
from sut.engine.models.output import Output
from sut.engine.weights.loader import Loader

LATENT_EPSILON = 1e-6  # of the norms inside latent attention, whatever the model's own is


def qkv_matrices(config: ModelConfig, loader: Loader, layer: int, width: int = 0) -> list[Matrix]:
    """Only the first, of a layer that shares another's keys and values. Gates, if any, come last."""
    kind, prefix = config.layer_kinds[layer], config.names.layer.format(layer)
    parts = [0] if kind.source is not None else [0, 1, 1 if kind.keys_are_values else 2]
    names = [prefix + config.names.qkv[part] for part in parts]
    channels = [(config.kv_heads if part else config.heads) * config.head_dim for part in parts]
    channels[0] *= 1 + config.attention_gate
    matrices = loader.matrices(names, channels, width or config.hidden, config.qkv_bias, config.fused)
    if config.attention_gate:
        halves = np.hsplit(np.arange(channels[0]).reshape(config.heads, -1), 2)
        query, gates = (matrices[0].take(half.ravel()) for half in halves)
        matrices = [query, *matrices[1:], gates]
    return [in_rotary_order(matrix, config) for matrix in matrices[:2]] + matrices[2:]


def in_rotary_order(matrix: Matrix, config: ModelConfig) -> Matrix:
    """Of queries or keys. Their products stay the same."""
    if config.rope.turned(config.head_dim) in (0, config.head_dim):
        return matrix
    heads = np.arange(matrix.channels).reshape(-1, config.head_dim)
    return matrix.take(heads[:, config.rope.order(config.head_dim)].ravel())


class SelfAttention:
    def __init__(self, config: ModelConfig, loader: Loader, layer: int, width: int = 0) -> None:
        """With a `width`, it projects the inputs that `forward` is given, not the normed hidden state."""
        names, prefix, pack = config.names, config.names.layer.format(layer), loader.kernels.pack

        def head_norm(name: str) -> Norm | None:
            if not config.head_norms:
                return None
            norm = config.norm(loader, prefix + name, width=config.head_dim)
            return norm._replace(gain=norm.gain[config.rope.order(config.head_dim)])

        source = config.layer_kinds[layer].source
        self.spec = AttentionSpec(
            layer if source is None else source,
            config.layer_kinds[layer].window,
            head_norm(names.query_norm),
            head_norm(names.key_norm) if source is None else None,
            config.attention_scale,
            loader.vector(prefix + "self_attn.sinks", config.heads) if config.sinks else None,
            value_norm=Norm(torch.ones(config.head_dim), config.epsilon) if config.value_norm else None,
            shares_kv=source is not None,
            query_means=loader.smoothing(f"{layer} query means"),
        )
        query, *kv = qkv_matrices(config, loader, layer, width)
        out = loader.matrix(prefix + names.out, config.hidden, query.channels, config.out_bias)
        inputs = loader.smoothing(f"{layer} attention", query, *kv)
        keys = None if config.head_norms else loader.smoothing(f"{layer} keys", query, kv[0])
        values = None if config.value_norm else loader.smoothing(f"{layer} values", out)

        def by_query_head(scales: torch.Tensor) -> torch.Tensor:
            return scales.view(config.kv_heads, -1).tile(config.heads // config.kv_heads).flatten()

        query = query.smoothed(inputs, None if keys is None else 1 / by_query_head(keys))
        out = out.smoothed(None if values is None else by_query_head(values))
        if (heads := loader.smoothing(f"{layer} heads", out)) is not None:  # a scale for each query head
            out = replace(out, input_scales=heads if values is None else heads / by_query_head(values))
        self.norm = config.norm(loader, prefix + names.attention_norm, inputs)
        self._qkv = pack(
            query, *(each.smoothed(inputs, own) for each, own in zip(kv, (keys, values), strict=False))
        )
        self._gates = pack(kv[-1].smoothed(inputs)) if config.attention_gate else None
        self._out = Output(config, loader, layer, out, "post_attention_layernorm")

    def forward(self, ops: Operations, hidden: Rows, last: bool, inputs: Rows | None = None) -> Rows:
        source, norm = (hidden, self.norm) if inputs is None else (inputs, None)
        attended = ops.attention(ops.linear(source, self._qkv, norm), replace(self.spec, sampled_only=last))
        if last:  # every token's keys and values are written, and only sampled rows matter from here on
            hidden, attended = ops.sampled_rows(hidden), ops.sampled_rows(attended)
        if self._gates is not None:
            ops.sigmoid_gate(attended, ops.linear(hidden, self._gates, self.norm))
        self._out.forward(ops, hidden, attended)
        return hidden


class LatentAttention:
    """DeepSeek's. Only a small latent is cached, and no head's key or value is ever made from it.

    Instead a query goes through the transpose of its head's key weights, and the mean of the latents through
    its value weights. Prefill does the same, or its tokens would differ from decode's.
    """

    def __init__(self, config: ModelConfig, latent: LatentConfig, loader: Loader, layer: int) -> None:
        outer, pack = config.names.layer.format(layer), loader.kernels.pack
        prefix, hidden, heads, bias = f"{outer}self_attn.", config.hidden, config.heads, config.qkv_bias
        rotary = np.arange(config.rotary_dim)
        if latent.adjacent_pairs:  # the kernels pair the two halves
            rotary = np.concatenate([rotary[::2], rotary[1::2]])
        self._norm = self._query_norm = config.norm(loader, outer + config.names.attention_norm)

        self._to_query_rank, query_dim = None, latent.plain_dim + len(rotary)
        if rank := latent.query_rank:
            self._to_query_rank = pack(loader.matrix(prefix + "q_a_proj", rank, hidden, bias))
            self._query_norm = loader.norm(prefix + "q_a_layernorm", rank, LATENT_EPSILON)
        queries = loader.matrix(
            prefix + ("q_b_proj" if rank else "q_proj"), heads * query_dim, rank or hidden
        )
        starts = query_dim * np.arange(heads)[:, None]
        self._plain_queries = pack(queries.take((starts + np.arange(latent.plain_dim)).ravel()))
        self._rotary_queries = pack(queries.take((starts + latent.plain_dim + rotary).ravel()))

        kv = loader.matrix(prefix + "kv_a_proj_with_mqa", config.head_dim, hidden, bias)
        self._kv = pack(kv.take(np.concatenate([np.arange(latent.rank), latent.rank + rotary])))
        latent_norm = loader.norm(prefix + "kv_a_layernorm", latent.rank, LATENT_EPSILON)
        self.spec = AttentionSpec(layer, key_norm=latent_norm, scale=config.attention_scale)

        per_head = latent.plain_dim + latent.value_dim
        expanding = loader.matrix(prefix + "kv_b_proj", heads * per_head, latent.rank)
        channels = np.arange(expanding.channels).reshape(heads, per_head)
        keys, values = (
            [expanding.take(own) for own in part] for part in np.hsplit(channels, [latent.plain_dim])
        )
        self._keys = loader.kernels.pack_heads([_transposed(matrix) for matrix in keys])
        self._values = loader.kernels.pack_heads(values)
        self._out = pack(
            loader.matrix(outer + config.names.out, hidden, heads * latent.value_dim, config.out_bias)
        )

    def forward(self, ops: Operations, hidden: Rows, last: bool) -> Rows:
        source = ops.linear(hidden, self._to_query_rank, self._norm) if self._to_query_rank else hidden
        attended = ops.latent_attention(
            ops.head_linear(ops.linear(source, self._plain_queries, self._query_norm), self._keys),
            ops.linear(source, self._rotary_queries, self._query_norm),
            ops.linear(hidden, self._kv, self._norm),
            replace(self.spec, sampled_only=last),
        )
        if last:
            hidden, attended = ops.sampled_rows(hidden), ops.sampled_rows(attended)
        ops.add_linear(hidden, ops.head_linear(attended, self._values), self._out)
        return hidden


def _transposed(matrix: Matrix) -> Matrix:
    return Matrix(
        matrix.width, matrix.channels, lambda first, end: matrix.read(0, matrix.channels).T[first:end]
    )
