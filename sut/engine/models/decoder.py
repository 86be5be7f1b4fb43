"""The decoder, written once over the operations that every device provides."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch

from qsl import InputError
from sut.engine.kernels import AttentionSpec, CacheSpec, Kernels, Norm, Operations, Rows
from sut.engine.kernels.matrix import Matrix
from sut.engine.models.config import ModelConfig
from sut.engine.weights.checkpoint import Checkpoint
from sut.engine.weights.loader import Loader


def qkv_matrices(config: ModelConfig, loader: Loader, layer: int) -> list[Matrix]:
    prefix, heads = config.names.layer.format(layer), (config.heads, config.kv_heads, config.kv_heads)
    return [
        loader.matrix(prefix + name, count * config.head_dim, config.hidden, config.qkv_bias)
        for name, count in zip(config.names.qkv, heads, strict=True)
    ]


class SelfAttention:
    def __init__(self, config: ModelConfig, loader: Loader, layer: int) -> None:
        names, prefix, pack = config.names, config.names.layer.format(layer), loader.kernels.pack

        def head_norm(name: str) -> Norm | None:
            return loader.norm(prefix + name, config.head_dim, config.epsilon) if config.head_norms else None

        self.spec = AttentionSpec(
            layer, config.windows[layer], head_norm(names.query_norm), head_norm(names.key_norm)
        )
        self._norm = loader.norm(prefix + names.attention_norm, config.hidden, config.epsilon)
        self._qkv = pack(*qkv_matrices(config, loader, layer))
        attended = config.heads * config.head_dim
        self._out = pack(loader.matrix(prefix + names.out, config.hidden, attended, config.out_bias))

    def forward(self, ops: Operations, hidden: Rows, last: bool) -> Rows:
        attended = ops.attention(ops.linear(hidden, self._qkv, self._norm), self.spec)
        if last:  # every token's keys and values are written, and only lm_head reads what follows
            hidden, attended = ops.sampled_rows(hidden), ops.sampled_rows(attended)
        ops.add_linear(hidden, attended, self._out)
        return hidden


class GatedMlp:
    def __init__(self, config: ModelConfig, loader: Loader, layer: int) -> None:
        names, prefix = config.names, config.names.layer.format(layer)
        hidden, intermediate, bias = config.hidden, config.intermediate, config.mlp_bias
        gate, up = (
            loader.matrix(prefix + name, intermediate, hidden, bias) for name in (names.gate, names.up)
        )
        self._norm = loader.norm(prefix + names.mlp_norm, hidden, config.epsilon)
        self._gate_up = loader.kernels.pack_gated(gate, up)
        self._down = loader.kernels.pack(loader.matrix(prefix + names.down, hidden, intermediate, bias))

    def forward(self, ops: Operations, hidden: Rows) -> Rows:
        ops.add_linear(hidden, ops.gated_linear(hidden, self._gate_up, self._norm), self._down)
        return hidden


@dataclass(frozen=True)
class Layer:
    """Each part normalises the hidden state, and adds its own result to it."""

    attention: SelfAttention
    mlp: GatedMlp

    @classmethod
    def load(cls, config: ModelConfig, loader: Loader, layer: int) -> Layer:
        return cls(SelfAttention(config, loader, layer), GatedMlp(config, loader, layer))

    def forward(self, ops: Operations, hidden: Rows, last: bool) -> Rows:
        """Of the last layer, only the sampled rows come back."""
        return self.mlp.forward(ops, self.attention.forward(ops, hidden, last))


class DraftModel(Protocol):
    """A network that reads the model's hidden states during the model's own pass."""

    def read_state(self, ops: Operations, layer: int, hidden: Rows, context: Rows | None) -> Rows | None: ...

    def keep_context(self, ops: Operations, context: Rows) -> None: ...


class Model:
    def __init__(
        self,
        config: ModelConfig,
        checkpoint: Checkpoint,
        kernels: Kernels,
        progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> None:
        self.config, self.kernels = config, kernels
        loader, names, size = Loader(checkpoint, kernels), config.names, (config.vocab, config.hidden)
        embedding = loader.vocabulary(loader.matrix(names.embedding, *size), is_head=config.tied)
        self.embedding, self.embedding_offset = embedding
        self.layers = []
        for index in range(config.layers):
            self.layers.append(Layer.load(config, loader, index))
            progress(index + 1, config.layers)
        self.norm = loader.norm(names.final_norm, config.hidden, config.epsilon)
        self.lm_head, mean = (
            embedding if config.tied else loader.vocabulary(loader.matrix(names.lm_head, *size), is_head=True)
        )
        # A repetition penalty multiplies logits, so it needs the shift that lm_head was packed without.
        shift = Matrix(1, config.hidden, lambda *_: mean[None])
        self._shift = kernels.pack_vocabulary(shift, is_head=False) if mean.any() else None

    def forward(
        self, ops: Operations, eos: Sequence[int], greedy: bool = True, draft: DraftModel | None = None
    ) -> None:
        """The result is a token for each sampled row or, unless `greedy`, its logits."""
        hidden, context = ops.embed(self.embedding, self.embedding_offset), None
        for index, layer in enumerate(self.layers):
            hidden = layer.forward(ops, hidden, last=layer is self.layers[-1])
            if draft:
                context = draft.read_state(ops, index, hidden, context)
        if draft:
            draft.keep_context(ops, context)
        if greedy:
            ops.argmax_linear(hidden, self.lm_head, self.norm, eos)
        else:
            shift = self._shift and ops.linear(hidden, self._shift, self.norm)
            ops.output(ops.linear(hidden, self.lm_head, self.norm), shift)


def cache_spec(config: ModelConfig, pages: int, positions: int, causal: bool = True) -> CacheSpec:
    rotary = config.rope.table(config.head_dim, positions)
    return CacheSpec(config.heads, config.kv_heads, config.head_dim, pages, rotary, causal)


def as_stored(config: ModelConfig, checkpoint: Checkpoint) -> ModelConfig:
    """Follows the checkpoint where transformers would, though config.json or the family says otherwise."""
    names, stored = config.names, checkpoint.names()
    base, _, bare_norm = names.final_norm.partition(".")
    if f"{bare_norm}.weight" in stored:  # it was saved from the base model, which has no prefix
        prefixed = {key: getattr(names, key) for key in ("embedding", "final_norm", "layer")}
        names = replace(names, **{key: name.removeprefix(f"{base}.") for key, name in prefixed.items()})
    if any(name.startswith(names.layer.format(config.layers)) for name in stored):
        raise InputError(f"The model's checkpoint has more layers than config.json's {config.layers}.")
    if not config.tied or f"{names.lm_head}.weight" not in stored:
        return replace(config, names=names)
    if f"{names.embedding}.weight" not in stored:  # either of two tied weights may be the one that is stored
        return replace(config, names=replace(names, embedding=names.lm_head))
    size = (config.vocab, config.hidden)
    head, table = (
        Matrix(*size, checkpoint.reader(f"{name}.weight", size)) for name in (names.lm_head, names.embedding)
    )
    pieces = zip(head.pieces(), table.pieces(), strict=True)
    return replace(config, names=names, tied=all(torch.equal(a, b) for (_, a), (_, b) in pieces))
