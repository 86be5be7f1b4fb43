"""Every operation in plain PyTorch: the definition that the fast kernels are tested against."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import functional

from sut.engine.kernels import AttentionSpec, CacheSpec, Chunk, ForwardPass, Kernels, Norm, Operations
from sut.engine.kernels.formats import ROTATION, WeightFormat, choose_format
from sut.engine.kernels.matrix import Matrix


def rotate(values: Tensor) -> Tensor:
    """An orthogonal Hadamard transform of each group of 64 columns, padded with zeros. Its own inverse."""
    matrix = torch.ones(1, 1)
    while len(matrix) < ROTATION:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    padded = functional.pad(values, (0, -values.shape[-1] % ROTATION))
    return (padded.unflatten(-1, (-1, ROTATION)) @ matrix).flatten(-2) / math.sqrt(ROTATION)


def rounded(values: Tensor, dtype: str) -> Tensor:
    """What is left of each row once it is stored in `dtype`."""
    if dtype == "fp8":
        scale = values.abs().amax(-1, keepdim=True).clamp(min=1e-30) / torch.finfo(torch.float8_e4m3fn).max
        return (values / scale).to(torch.float8_e4m3fn).float() * scale
    if dtype != "int8":
        return values.to(getattr(torch, dtype)).float()
    return rotate(to_int8(rotate(values)))[..., : values.shape[-1]]


def in_groups(values: Tensor, form: WeightFormat, rounding: Callable[[Tensor], Tensor]) -> Tensor:
    """Applies `rounding` to each group of columns, where the format has them: rotated or not."""
    padded = rotate(values) if form.rotated else functional.pad(values, (0, -values.shape[-1] % ROTATION))
    result = rounding(padded.unflatten(-1, (-1, form.group))).flatten(-2)
    return (rotate(result) if form.rotated else result)[..., : values.shape[-1]]


def to_int8(values: Tensor) -> Tensor:
    scale = values.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return (values / scale).round() * scale


def to_int4(values: Tensor) -> Tensor:
    """Sixteen steps around zero, over the share of the range that leaves the least error."""
    largest = values.abs().amax(-1, keepdim=True).clamp(min=1e-30)
    scales = torch.stack([largest * twentieths / 150 for twentieths in range(20, 11, -1)])
    tries = ((values / scales + 7.5).clamp(0, 15).round() - 7.5) * scales
    best = (tries - values).square().sum(-1, keepdim=True).argmin(0, keepdim=True)
    return tries.take_along_dim(best, 0)[0]


def normed(values: Tensor, norm: Norm | None) -> Tensor:
    """A row whose squares overflow becomes NaN, where the formula would make it plausible zeros."""
    if norm is None:
        return values
    result = functional.rms_norm(values, norm.gain.shape, norm.gain, norm.epsilon)
    return result.where(values.square().sum(-1, keepdim=True).isfinite(), math.nan)


class ReferenceWeight(NamedTuple):
    values: Tensor
    bias: Tensor
    round_inputs: Callable[[Tensor], Tensor]


class ReferenceKernels(Kernels):
    page_tokens = 32
    steps_ahead = 0

    def __init__(
        self,
        dtype: str,
        kv_dtype: str | None = None,
        wide_inputs: bool = False,
        expands_sparse: bool = False,
        gathers_sparse: bool = False,
    ) -> None:
        """With `wide_inputs`, activations that meet int8 have so many steps that they count as exact."""
        self.dtype, self._plain_dtype = dtype, "int8" if dtype == "int4" else dtype
        self.kv_dtype = kv_dtype or self._plain_dtype
        self._wide_inputs, self._sparse_kernels = wide_inputs, (expands_sparse, gathers_sparse)

    def input_dtype(self, stored: str) -> str:
        return "float32" if stored == "int8" and self._wide_inputs else stored

    def pack(self, *matrices: Matrix) -> ReferenceWeight:
        form = choose_format(self.dtype, matrices, False, *self._sparse_kernels)
        if not form.group:
            return self._pack(matrices, self.dtype, self.input_dtype(self.dtype))
        values, bias, _ = self._pack(matrices, "float32", "float32")
        if not form.keeps_quant:
            values = in_groups(values, form, to_int4) if form.name == "int4" else to_int8(values)
        return ReferenceWeight(values, bias, partial(in_groups, form=form, rounding=to_int8))

    def pack_gated(self, gate: Matrix, up: Matrix) -> ReferenceWeight:
        return self.pack(gate, up)

    def pack_vocabulary(self, matrix: Matrix, is_head: bool) -> ReferenceWeight:
        if is_head and self._plain_dtype == "int8":
            return self._pack([matrix], "bfloat16", "float32")
        if self.dtype == "fp8":
            return self._pack([matrix], "bfloat16", "bfloat16")
        return self._pack([matrix], self._plain_dtype, self.input_dtype(self._plain_dtype))

    def _pack(self, matrices: Sequence[Matrix], dtype: str, input_dtype: str) -> ReferenceWeight:
        values = torch.cat([piece for matrix in matrices for _, piece in matrix.pieces()])
        biases = [torch.zeros(matrix.channels) if matrix.bias is None else matrix.bias for matrix in matrices]
        return ReferenceWeight(rounded(values, dtype), torch.cat(biases), partial(rounded, dtype=input_dtype))

    def build(self, forward: Callable[[Operations], None], cache: CacheSpec, max_rows: int) -> ReferencePass:
        return ReferencePass(self, forward, cache)


class ReferencePass(ForwardPass):
    def __init__(
        self, kernels: ReferenceKernels, forward: Callable[[Operations], None], cache: CacheSpec
    ) -> None:
        self._page_tokens, self._kv_dtype = kernels.page_tokens, kernels.kv_dtype
        self._query_dtype = "float16" if kernels.kv_dtype == "fp8" else kernels.input_dtype(kernels.kv_dtype)
        self._forward, self._cache = forward, cache
        size = (2, cache.pages * self._page_tokens, cache.kv_heads, cache.head_dim)
        # Per layer: [key or value, slot, KV head, dimension]
        self._layers: defaultdict[int, Tensor] = defaultdict(lambda: torch.zeros(size))

    def __call__(self, chunks: Sequence[Chunk]) -> list[int]:
        self._chunks = chunks
        self._tokens: list[int] = []
        self._forward(self)
        return self._tokens

    def embed(self, table: ReferenceWeight, offset: Tensor) -> Tensor:
        return table.values[[token for chunk in self._chunks for token in chunk.tokens]] + offset

    def linear(self, rows: Tensor, weight: ReferenceWeight, norm: Norm | None) -> Tensor:
        return functional.linear(weight.round_inputs(normed(rows, norm)), weight.values, weight.bias)

    def gated_linear(self, rows: Tensor, weight: ReferenceWeight, norm: Norm) -> Tensor:
        gate, up = self.linear(rows, weight, norm).chunk(2, dim=1)
        return functional.silu(gate) * up

    def add_linear(self, residual: Tensor, rows: Tensor, weight: ReferenceWeight) -> None:
        residual += self.linear(rows, weight, None)

    def attention(self, qkv: Tensor, spec: AttentionSpec) -> Tensor:
        cache, stored, outputs = self._cache, self._layers[spec.layer], []
        queries, kv = qkv.tensor_split([cache.heads * cache.head_dim], dim=1)
        self.write_kv(kv, self, spec)
        for heads, seen, new, slots in self._by_chunk(queries, cache.head_dim):
            age = new[:, None] - seen
            attended = functional.scaled_dot_product_attention(
                rounded(self._rope(normed(heads, spec.query_norm), new), self._query_dtype).transpose(0, 1),
                stored[0, slots].transpose(0, 1),
                stored[1, slots].transpose(0, 1),
                attn_mask=(age >= 0) & (age < (spec.window or len(seen))) if cache.causal else None,
                enable_gqa=True,
            )
            outputs.append(attended.transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def write_kv(self, kv: Tensor, owner: ForwardPass, spec: AttentionSpec) -> None:
        owner = cast(ReferencePass, owner)
        for heads, _, new, slots in self._by_chunk(kv, owner._cache.head_dim):
            keys, values = heads.chunk(2, dim=1)
            keys = owner._rope(normed(keys, spec.key_norm), new)
            owner._layers[spec.layer][:, slots[new]] = rounded(torch.stack([keys, values]), self._kv_dtype)

    def _by_chunk(self, rows: Tensor, head_dim: int) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
        """Each chunk's rows as heads, its sequence's positions, its own, and the slots of the former."""
        for chunk, own in zip(self._chunks, rows.split([len(c.tokens) for c in self._chunks]), strict=True):
            seen = torch.arange(chunk.start + len(own))
            pages = torch.tensor(chunk.block_table)[seen // self._page_tokens]
            slots = pages * self._page_tokens + seen % self._page_tokens
            yield own.unflatten(1, (-1, head_dim)), seen, seen[chunk.start :], slots

    def _rope(self, heads: Tensor, positions: Tensor) -> Tensor:
        cos, sin = self._cache.rotary[positions, None].chunk(2, dim=-1)
        low, high = heads.chunk(2, dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)

    def sampled_rows(self, rows: Tensor) -> Tensor:
        return rows[
            [back <= chunk.samples for chunk in self._chunks for back in range(len(chunk.tokens), 0, -1)]
        ]

    def output(self, rows: Tensor, shift: Tensor | None) -> None:
        self._tokens = list((rows if shift is None else rows + shift).numpy())

    def argmax_linear(self, rows: Tensor, weight: ReferenceWeight, norm: Norm, eos: Sequence[int]) -> None:
        logits = self.linear(rows, weight, norm).nan_to_num(nan=-math.inf, posinf=math.inf, neginf=-math.inf)
        bans = [chunk.bans_eos for chunk in self._chunks for _ in range(chunk.samples)]
        for row, bans_eos in zip(logits, bans, strict=True):
            if bans_eos:
                row[list(eos)] = -math.inf
            self._tokens.append(int(row.argmax()) if row.max().isfinite() else -1)
