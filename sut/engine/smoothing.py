"""Smoothing: a scale for each input column of a matmul, which evens out activations and weights.

The weights' column is multiplied by it, and whatever makes the column, a norm's gain or the matrix before, is
divided. That is the same model in exact arithmetic, and one that loses less to rounding.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
import safetensors.numpy
import torch

from sut.engine.cache import LayerGroup
from sut.engine.kernels import (
    AttentionSpec,
    Chunk,
    DeltaNetSpec,
    Experts,
    Norm,
    Operations,
    Rows,
    StateSlots,
    Weight,
    cpu,
)
from sut.engine.kernels.formats import is_sparse
from sut.engine.kernels.matrix import SMOOTHING_TOKENS as TOKENS
from sut.engine.kernels.matrix import Matrix
from sut.engine.kernels.reference import normed
from sut.engine.models.attention import SelfAttention
from sut.engine.models.config import ModelConfig
from sut.engine.models.decoder import Layer, Model, cache_spec
from sut.engine.models.layer_embedding import layer_table
from sut.engine.models.mlp import BESIDE_NORM
from sut.engine.own_tokens import own_tokens
from sut.engine.query_mean import query_mean
from sut.engine.weights.checkpoint import Checkpoint
from sut.engine.weights.loader import Loader
from sut.progress import Watcher

EXPERT_TOKENS = 128  # every expert takes these, since its router might give it none
FIRST_TOKEN = 0.2  # its extra weight: it has outliers of its own, and all others attend to it
FLOOR = 0.2  # of the mean size, added to each, so that a dead column gets no extreme scale
MOST_READERS = 8  # threads, each of which holds a piece of a matrix
CHECKSUM_BYTES = hashlib.sha256().digest_size

Scales = dict[str, np.ndarray]  # by the site that the model's parts ask the Loader for


def cached_scales(
    config: ModelConfig,
    checkpoint: Checkpoint,
    files: Sequence[Path],
    dtype: str,
    threads: int,
    watcher: Watcher,
) -> Scales:
    """Measuring takes longer than a load. The key has all that the scales depend on, code included."""
    paths = [*files, *sorted(Path(__file__).parent.rglob("*.py")), Path(cpu.extension().__file__)]
    stamps = [(path.resolve(), path.stat().st_size, path.stat().st_ctime_ns) for path in paths]
    kernels = cpu.CpuKernels(dtype, 1)  # processors with one instruction set may differ in their formats
    rounding = dtype, kernels.isa, kernels.has_trellis, kernels.expands_sparse
    key = hashlib.sha256(repr((stamps, config, rounding)).encode()).hexdigest()
    path = platformdirs.user_cache_path("llm-sut") / "smoothing" / key[:32]
    with suppress(OSError):
        stored = path.read_bytes()
        if stored == _with_checksum(content := stored[CHECKSUM_BYTES:]):  # damaged scales would change tokens
            return safetensors.numpy.load(content)
    scales = measure_scales(config, checkpoint, dtype, threads, watcher)
    with suppress(OSError):  # a cache that cannot be written costs only time
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(_with_checksum(safetensors.numpy.save(scales)))
    return scales


def _with_checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).digest() + content


def measure_scales(
    config: ModelConfig, checkpoint: Checkpoint, dtype: str, threads: int, watcher: Watcher
) -> Scales:
    """The model samples tokens in `dtype`, in which it fits. They then pass each layer alone, in int8."""
    kernels = cpu.CpuKernels(dtype, threads, kv_dtype="float32")
    packing = partial(watcher.progress, "Packing layers without smoothing")
    model = Model(config, checkpoint, kernels, packing)
    tokens, embedding_mean = own_tokens(model, TOKENS, watcher), model.embedding_offset.numpy()
    del model, kernels  # the kernels hold a block of the weights' memory

    def embedded(table: Matrix, scale: float) -> np.ndarray:
        vectors = [table.read(token, token + 1).numpy()[0] for token in tokens]
        return np.stack(vectors) * np.float32(scale)

    loader, scales = Loader(checkpoint, cpu.CpuKernels("float32", 1)), Scales()
    states = embedded(
        loader.matrix(config.names.embedding, config.vocab, config.hidden), config.embedding_scale
    )
    inputs = [states, embedded(*layer_table(config, loader))] if config.layer_embedding else []
    sources = {kind.source: states for kind in config.layer_kinds}  # what the layers that share their KV read
    for layer, kind in enumerate(config.layer_kinds):
        if layer in sources:
            sources[layer] = states
        probe = _LayerProbe(config, checkpoint, threads, layer)
        states = probe.run(states, sources[kind.source], inputs)
        with ThreadPoolExecutor(min(threads, MOST_READERS)) as pool:
            scales |= probe.scales(pool)
        watcher.progress("Measuring the scales for smoothing", layer + 1, config.layers)
    if scales:  # the tokens that are likely matter most in lm_head
        name = config.names.embedding if config.tied else config.names.lm_head
        likely = embedded(loader.matrix(name, config.vocab, config.hidden), 1)
        gain = config.norm(loader, config.names.final_norm).gain.numpy()
        scales["lm_head mean"] = mean = likely.mean(0)
        scales["lm_head"] = _balance(_shares(states * gain), _shares(likely - mean))
        scales["embedding mean"] = embedding_mean  # spares later loads a pass over the table
    return scales


@dataclass(frozen=True)
class _SiteLoader(Loader):
    readers: dict[str, Sequence[Matrix]] = field(default_factory=dict)

    def smoothing(self, site: str, *readers: Matrix) -> None:
        self.readers[site] = readers


class _Recorder:
    """Passes a part's operations on, and keeps the rows between its matmuls."""

    def __init__(self, ops: Operations) -> None:
        self._ops, self.rows = ops, dict[str, Rows]()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def attention(self, qkv: Rows, spec: AttentionSpec) -> Rows:
        self.rows |= {"qkv": qkv, "values": self._ops.attention(qkv, spec)}
        return self.rows["values"]

    def delta_net(self, qkvz: Rows, gates: Rows, spec: DeltaNetSpec) -> Rows:
        self.rows["outputs"] = self._ops.delta_net(qkvz, gates, spec)
        return self.rows["outputs"]

    def gated_linear(self, rows: Rows, weight: Weight, norm: Norm, gelu: bool) -> Rows:
        self.rows["gated"] = self._ops.gated_linear(rows, weight, norm, gelu)
        return self.rows["gated"]

    def add_experts(self, residual: Rows, experts: Experts, norm: Norm) -> Rows:
        some = self._ops.sampled_rows(residual)
        for expert, weight in enumerate(experts.gate_ups):
            self.rows[f"expert {expert}"] = self._ops.gated_linear(some, weight, norm, experts.gelu)
        return self._ops.add_experts(residual, experts, norm)


class _LayerProbe:
    def __init__(self, config: ModelConfig, checkpoint: Checkpoint, threads: int, layer: int) -> None:
        self._config, self._number = config, layer
        self._kernels = cpu.CpuKernels("int8", threads, kv_dtype="float32")
        self._loader = _SiteLoader(checkpoint, self._kernels)
        self._layer = Layer.load(config, self._loader, layer)
        self._squares: dict[str, np.ndarray] = {}  # of each column of activations
        self._qkv = np.empty(0)

    def run(self, states: np.ndarray, source_states: np.ndarray, inputs: list[np.ndarray]) -> np.ndarray:
        """The last two are for a layer that shares another's KV, and one that has an embedding."""
        names, layer = self._config.names, self._layer
        self._note("attention", names.attention_norm, states)
        states = self._run_part(self._attend, states, source_states)
        self._note("mlp", names.mlp_norm, states)
        if f"{self._number} experts" in self._loader.readers:
            self._note("experts", BESIDE_NORM, states)
        states = self._run_part(layer.mlp.forward, states)
        return self._run_part(layer.embedding.forward, states, *inputs) if layer.embedding else states

    def _note(self, site: str, norm: str, states: np.ndarray) -> None:
        gain = self._config.norm(self._loader, self._config.names.layer.format(self._number) + norm).gain
        self._squares[site] = _input_shares(states * gain.numpy())

    def _attend(self, ops: Operations, hidden: Rows, source_hidden: Rows) -> Rows:
        if (source := self._config.layer_kinds[self._number].source) is not None:
            loader = Loader(self._loader.checkpoint, self._kernels)
            writer = SelfAttention(self._config.of_layer(source), loader, source)
            writer.forward(ops, source_hidden, last=False)
        return self._layer.attention.forward(ops, hidden, last=False)

    def _run_part(self, forward: Callable[..., Rows], *inputs: np.ndarray) -> np.ndarray:
        def given(values: np.ndarray) -> Rows:  # as the table of an embedding
            matrix = Matrix(TOKENS, values.shape[1], lambda first, end: torch.from_numpy(values[first:end]))
            return ops.embed(cpu.CpuKernels("float32", 1).pack(matrix), torch.zeros(matrix.width))

        kernels, pages = self._kernels, TOKENS // self._kernels.page_tokens
        whole = forward == self._attend  # a step cannot hold two chunks of one state
        groups = [LayerGroup(pages), LayerGroup(int(whole), recurrent=True)]
        ops = kernels.build(lambda _: None, cache_spec(self._config, groups, TOKENS), TOKENS)
        recorder = _Recorder(ops)
        hidden = forward(recorder, *map(given, inputs))
        tables, some, rest = [range(pages)], list(range(EXPERT_TOKENS)), list(range(EXPERT_TOKENS, TOKENS))
        cut = [Chunk(some, 0, tables, len(some), False), Chunk(rest, len(some), tables, 0, False)]
        ops([Chunk(some + rest, 0, tables, 0, False, slots=StateSlots(0))] if whole else cut)
        if qkv := recorder.rows.pop("qkv", None):
            self._qkv = ops.read(qkv)
        self._squares |= {site: _input_shares(ops.read(rows)) for site, rows in recorder.rows.items()}
        return ops.read(hidden)

    def scales(self, pool: ThreadPoolExecutor) -> Scales:
        config, readers, scales = self._config.of_layer(self._number), self._loader.readers, Scales()
        if any(is_sparse(matrix) for matrices in readers.values() for matrix in matrices):
            return scales

        def by_kv_head(squares: np.ndarray) -> np.ndarray:
            return squares.reshape(config.kv_heads, -1, config.head_dim).mean(1)

        for site, matrices in readers.items():
            name = site.partition(" ")[2]
            if matrices and name != "keys":
                pieces = [(matrix, span) for matrix in matrices for span in matrix.spans()]
                inputs = self._squares["values" if name == "heads" else name]
                pair = [inputs, np.sum(list(pool.map(_piece_shares, *zip(*pieces, strict=True))), 0)]
                scales[site] = _balance(*(map(by_kv_head, pair) if name == "values" else pair)).ravel()
            if name == "heads":  # those that share values are alike, and the rotation would pile them up
                scales[site] *= np.random.RandomState(0).choice([-1, 1], len(scales[site]))
        if isinstance(attention := self._layer.attention, SelfAttention):
            scales |= self._query_and_key_scales(config, attention.spec)
        return scales

    def _query_and_key_scales(self, config: ModelConfig, spec: AttentionSpec) -> Scales:
        """Queries take the place of weights. RoPE mixes a head's two halves, so they get one scale."""
        layer, shape = self._number, (TOKENS, config.kv_heads, -1, config.head_dim)
        if any(kind.source == spec.layer for kind in self._config.layer_kinds):
            return {}  # keys that layers share could hold the score of only one's mean
        heads = self._qkv.reshape(TOKENS, -1, config.head_dim)
        queries = normed(torch.from_numpy(heads[:, : config.heads]), spec.query_norm).numpy()
        with np.errstate(all="ignore"):
            mean, squares = query_mean(queries.reshape(shape), config.rope)
            keys = np.square(heads[:, config.heads :][:, : config.kv_heads]).mean(0)
            scales = np.stack(list(map(_balance, np.tile(sum(np.hsplit(keys, 2)), 2), squares)))
        mean = np.nan_to_num(mean, posinf=0, neginf=0)
        if f"{layer} keys" not in self._loader.readers:
            return {f"{layer} query means": mean}
        return {f"{layer} query means": mean * scales, f"{layer} keys": scales.ravel()}


def _piece_shares(matrix: Matrix, span: tuple[int, int]) -> np.ndarray:
    piece = matrix.read(*span).numpy()  # a checkpoint on disk gives a copy
    return _shares(piece, piece)


def _shares(rows: np.ndarray, room: np.ndarray | None = None) -> np.ndarray:
    """Each column's share of a row's squares, summed. Rows count alike, since each has its own int8 scale.

    numpy adds in order, so the sum does not depend on the number of threads.
    """
    with np.errstate(all="ignore"):
        squares = np.square(rows, out=room)
        return np.einsum("ij,i->j", squares, np.nan_to_num(1 / squares.sum(1), posinf=0))


def _input_shares(rows: np.ndarray) -> np.ndarray:
    return _shares(rows) / len(rows) + FIRST_TOKEN * _shares(rows[:1])


def _balance(inputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """From their squares. After a rotation the error goes as the product of the two vectors' lengths."""
    with np.errstate(all="ignore"):
        a, w = (np.sqrt(each) / np.sqrt(each).mean() + FLOOR for each in (inputs, weights))
        return np.nan_to_num(np.sqrt(a / w), nan=1).astype(np.float32)
