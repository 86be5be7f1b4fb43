"""The decoder, written once over the operations that every device provides."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Protocol

import numpy as np
import torch

from qsl import InputError
from sut.engine.cache import LayerGroup
from sut.engine.kernels import CacheGroup, CacheSpec, Kernels, Operations, Rows
from sut.engine.kernels.matrix import Matrix
from sut.engine.models.attention import LatentAttention, SelfAttention
from sut.engine.models.config import ModelConfig, SeparateExperts
from sut.engine.models.delta_net import DeltaNet
from sut.engine.models.layer_embedding import LayerEmbedding, layer_table
from sut.engine.models.mlp import ExpertMlp, GatedMlp, MlpWithExperts
from sut.engine.models.rope import Rope
from sut.engine.weights.checkpoint import Checkpoint
from sut.engine.weights.loader import Loader

# What a checkpoint may have in place of "model.", and then before lm_head. The first was saved from a base
# model, and the others from models that also read images.
PREFIXES = {"": "", "model.language_model.": "", "language_model.model.": "language_model."}


@dataclass(frozen=True)
class Layer:
    """Each part normalises the hidden state, and adds its own result to it."""

    attention: SelfAttention | LatentAttention | DeltaNet
    mlp: GatedMlp | ExpertMlp | MlpWithExperts
    embedding: LayerEmbedding | None

    @classmethod
    def load(cls, config: ModelConfig, loader: Loader, layer: int) -> Layer:
        config = config.of_layer(layer)
        latent, experts, place = config.latent, config.experts, (loader, layer)
        attention: SelfAttention | LatentAttention | DeltaNet
        if config.delta_net and config.layer_kinds[layer].recurrent:
            attention = DeltaNet(config, config.delta_net, *place)
        else:
            attention = LatentAttention(config, latent, *place) if latent else SelfAttention(config, *place)
        return cls(
            attention,
            (MlpWithExperts if experts.beside_mlp else ExpertMlp)(config, experts, *place)
            if experts and layer in experts.layers
            else GatedMlp(config, *place),
            LayerEmbedding(config, *place) if config.layer_embedding else None,
        )

    def forward(self, ops: Operations, hidden: Rows, last: bool) -> Rows:
        """Only the sampled rows come back from the `last` layer that must take them all."""
        return self.mlp.forward(ops, self.attention.forward(ops, hidden, last))


class StateReader(Protocol):
    """A network that reads the model's hidden states during the model's own pass."""

    reads_last: bool  # whether it needs every row of the last layer, and not only those that sample

    def read_state(self, ops: Operations, layer: int, hidden: Rows, context: Rows | None) -> Rows | None:
        """Sees each layer's output, and the embedding as that of layer -1."""

    def keep_context(self, ops: Operations, context: Rows) -> None: ...


class Model:
    def __init__(
        self,
        config: ModelConfig,
        checkpoint: Checkpoint,
        kernels: Kernels,
        progress: Callable[[int, int], None] = lambda done, total: None,
        scales: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        self.config, self.kernels, self.smoothed = config, kernels, bool(scales)
        loader = Loader(checkpoint, kernels, scales or {})
        names, size = config.names, (config.vocab, config.hidden)
        embedding = loader.vocabulary(loader.matrix(names.embedding, *size), config.tied, "embedding")
        self.embedding, self.embedding_offset = embedding
        if config.layer_embedding:
            table, scale = layer_table(config, loader)
            self._layer_table = *loader.vocabulary(table, is_head=False), scale
        self.layers = []
        for index in range(config.layers):
            self.layers.append(Layer.load(config, loader, index))
            progress(index + 1, config.layers)
        norm = config.norm(loader, names.final_norm)
        self.norm = norm._replace(gain=norm.gain / config.logit_divisor)
        self.lm_head, self._head_offset = (
            embedding if config.tied else loader.vocabulary(loader.matrix(names.lm_head, *size), is_head=True)
        )

    def forward(
        self, ops: Operations, eos: Sequence[int], reader: StateReader | None = None, logits: bool = False
    ) -> None:
        """The result is a token for each sampled row, and its `logits` if they are wanted."""
        states = self.final_states(ops, reader)
        if logits:
            ops.keep_logits(states, self.lm_head, self.norm, self._head_offset, self.config.logit_cap)
        ops.sample_linear(states, self.lm_head, self.norm, eos, self._head_offset, self.config.logit_cap)

    def final_states(self, ops: Operations, reader: StateReader | None = None) -> Rows:
        """Of the sampled rows, before the last norm."""
        config, table = self.config, (self.embedding, self.embedding_offset, self.config.embedding_scale)
        hidden = ops.embed(*table)
        context = reader.read_state(ops, -1, hidden, None) if reader else None
        inputs = [ops.embed(*table), ops.embed(*self._layer_table)] if config.layer_embedding else []
        # Later layers that share KV leave nothing in the cache, so they need only the sampled rows.
        shares = config.layer_kinds[-1].source is not None
        last = config.kv_layers[-1] if shares and not reader else config.layers - 1
        every_row = reader is not None and reader.reads_last
        for index, layer in enumerate(self.layers):
            hidden = layer.forward(ops, hidden, sampled := index == last and not every_row)
            if layer.embedding:
                inputs = list(map(ops.sampled_rows, inputs)) if sampled else inputs
                layer.embedding.forward(ops, hidden, *inputs)
            if reader:
                context = reader.read_state(ops, index, hidden, context)
        if reader:
            reader.keep_context(ops, context)
        return ops.sampled_rows(hidden) if every_row else hidden


def cache_spec(
    config: ModelConfig, groups: Sequence[LayerGroup], positions: int, causal: bool = True
) -> CacheSpec:
    """Layers that share pages may differ in their heads or RoPE. Each further sort is a group at the end."""
    listed, rotary = {layer for group in groups for layer in group.layers}, cache(Rope.table)
    owners, further = list[CacheGroup](), list[CacheGroup]()
    for table, group in enumerate(group for group in groups if not group.recurrent):
        sorts = defaultdict(list)
        for layer in group.layers or sorted(set(config.kv_layers) - listed):
            own = config.of_layer(layer)
            sorts[own.kv_heads, own.head_dim, own.rope].append(layer)
        usual = [((config.kv_heads, config.head_dim, config.rope), list[int]())]
        for index, ((kv_heads, head_dim, rope), layers) in enumerate(sorts.items() or usual):
            latent = config.head_dim - config.rotary_dim
            angles = partial(rotary, rope, head_dim - latent, positions)
            long = angles(True) if positions > (rope.longest_short or positions) else None
            shape = config.heads, kv_heads, head_dim, group.pages, angles(), latent, tuple(layers)
            (further if index else owners).append(CacheGroup(*shape, table if index else None, long))
    return CacheSpec(owners + further, causal, groups[-1].pages * groups[-1].recurrent, groups[-1].drafts)


def as_stored(config: ModelConfig, checkpoint: Checkpoint) -> ModelConfig:
    """Follows the checkpoint where transformers would, though config.json or the family says otherwise."""
    names, stored = config.names, checkpoint.names()
    bare = {key: getattr(names, key).removeprefix("model.") for key in ("embedding", "final_norm", "layer")}
    for base, outer in PREFIXES.items():
        if f"{base}{bare['final_norm']}.weight" in stored:
            moved = {key: base + name for key, name in bare.items()}
            names = replace(config.names, lm_head=outer + config.names.lm_head, **moved)
    config = with_stored_experts(replace(config, names=names), checkpoint)
    if any(name.startswith(names.layer.format(config.layers + config.spare_layers)) for name in stored):
        raise InputError(f"The model's checkpoint has more layers than config.json's {config.layers}.")
    if not config.tied or f"{names.lm_head}.weight" not in stored:
        return config
    if f"{names.embedding}.weight" not in stored:  # either of two tied weights may be the one that is stored
        return replace(config, names=replace(names, embedding=names.lm_head))
    size = (config.vocab, config.hidden)
    head, table = (
        Matrix(*size, checkpoint.reader(f"{name}.weight", size)) for name in (names.lm_head, names.embedding)
    )
    pieces = zip(head.pieces(), table.pieces(), strict=True)
    return replace(config, tied=all(torch.equal(a, b) for (_, a), (_, b) in pieces))


def with_stored_experts(config: ModelConfig, checkpoint: Checkpoint) -> ModelConfig:
    """With the layout in which the checkpoint has them."""
    if not ((experts := config.experts) and experts.layers):
        return config
    prefix, stored = config.names.layer.format(min(experts.layers)), checkpoint.names()
    found = tuple(
        layout
        for layout in experts.layouts
        if prefix
        + (f"{layout.down.format(0)}.weight" if isinstance(layout, SeparateExperts) else layout.down)
        in stored
        and f"{prefix}{layout.router}.weight" in stored
    )
    return replace(config, experts=replace(experts, layouts=found or experts.layouts))
