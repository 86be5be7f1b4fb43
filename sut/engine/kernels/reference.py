"""Every operation in plain PyTorch: the definition that the fast kernels are tested against."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import functional

from sut.engine.kernels import (
    AttentionSpec,
    CacheGroup,
    CacheSpec,
    Chunk,
    DeltaNetSpec,
    Experts,
    ForwardPass,
    Kernels,
    Norm,
    Operations,
    Routing,
    StepOutput,
)
from sut.engine.kernels.formats import INTEGERS, Packing, choose_format
from sut.engine.kernels.matrix import Matrix
from sut.engine.kernels.quantisers import (
    MOST_STEPS,
    group_for_short_sums,
    in_groups,
    inputs_in_strands,
    rounded,
    to_int4,
    to_int8,
    to_trellis,
    weights_in_strands,
)
from sut.engine.kernels.sampler import draw_tokens


def normed(values: Tensor, norm: Norm | None) -> Tensor:
    """A row whose squares overflow becomes NaN, where the formula would make it plausible zeros."""
    if norm is None:
        return values
    result = functional.rms_norm(values, norm.gain.shape, norm.gain, norm.epsilon)
    return result.where(values.square().sum(-1, keepdim=True).isfinite(), math.nan)


def _gelu(values: Tensor) -> Tensor:
    return functional.gelu(values, approximate="tanh")


def _rope(heads: Tensor, angles: Tensor, group: CacheGroup) -> Tensor:
    cos, sin = angles[:, None].chunk(2, dim=-1)
    low, high = heads[..., group.latent :].chunk(2, dim=-1)
    return torch.cat([heads[..., : group.latent], low * cos - high * sin, high * cos + low * sin], dim=-1)


def route(logits: Tensor, routing: Routing, choice_bias: Tensor | None) -> Tensor:
    """Each row's weight for every expert: 0 for those that it does not choose."""

    def among_best(scores: Tensor, count: int) -> Tensor:
        return scores.argsort(dim=1, descending=True, stable=True).argsort(dim=1) < count

    weights = logits.sigmoid() if routing.sigmoid else logits.softmax(dim=1)
    scores = logits if choice_bias is None else weights + choice_bias
    if routing.kept_groups < routing.groups:
        groups = scores.unflatten(1, (routing.groups, -1))
        kept = among_best(groups.topk(2).values.sum(dim=2), routing.kept_groups)
        scores = groups.where(kept[..., None], -math.inf).flatten(1)
    weights = weights * among_best(scores, routing.top_k)
    return routing.scale * weights / (weights.sum(dim=1, keepdim=True) if routing.normalised else 1)


def delta_net(rows: Tensor, spec: DeltaNetSpec) -> Tensor:
    """Of a whole sequence."""
    (channels, taps), keys, heads = spec.filters.shape, spec.key_heads * spec.key_dim, spec.heads
    qkv, gates, strengths, steps = rows.split([channels, heads * spec.value_dim, heads, heads], dim=1)
    qkv = functional.silu(
        (functional.pad(qkv.T, (taps - 1, 0)).unfold(1, taps, 1).transpose(0, 1) * spec.filters).sum(2)
    )
    pairs = (
        qkv[:, : 2 * keys].unflatten(1, (2, spec.key_heads, -1)).repeat_interleave(heads // spec.key_heads, 2)
    )
    pairs = pairs / (pairs.square().sum(3, keepdim=True) + 1e-6).sqrt()
    values, decays = (
        qkv[:, 2 * keys :].unflatten(1, (heads, -1)),
        (-spec.rates * functional.softplus(steps)).exp(),
    )
    state, outputs = torch.zeros(heads, spec.key_dim, spec.value_dim), []
    for (query, key), value, strength, decay in zip(pairs, values, strengths.sigmoid(), decays, strict=True):
        state = state * decay[:, None, None]
        delta = strength[:, None] * (value - torch.einsum("hk,hkv->hv", key, state))
        state = state + key[..., None] * delta[:, None]
        outputs.append(torch.einsum("hk,hkv->hv", query, state) * spec.key_dim**-0.5)
    unit = normed(torch.stack(outputs), spec.norm._replace(gain=torch.ones(spec.value_dim)))
    return unit.flatten(1) * spec.norm.gain * functional.silu(gates)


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
        short_sums: bool = False,
        has_trellis: bool = False,
    ) -> None:
        """With `wide_inputs`, activations that meet int8 have so many steps that they count as exact.

        With `short_sums`, linear layers round int8, and the inputs of int4, as x86 without VNNI does.
        """
        self._short_sums, self._has_trellis = short_sums, has_trellis
        self.dtype, self._plain_dtype = dtype, "int8" if dtype in INTEGERS else dtype
        self.kv_dtype = kv_dtype or self._plain_dtype
        self._wide_inputs, self._sparse_kernels = wide_inputs, (expands_sparse, gathers_sparse)

    def with_dtype(self, dtype: str, kv_dtype: str, stored_int4: bool = False) -> Kernels:
        rest = *self._sparse_kernels, self._short_sums, self._has_trellis
        return ReferenceKernels(dtype, kv_dtype, self._wide_inputs, *rest)

    def input_dtype(self, stored: str) -> str:
        return "float32" if stored == "int8" and self._wide_inputs else stored

    def pack(self, *matrices: Matrix) -> ReferenceWeight:
        form = choose_format(self.dtype, matrices, False, *self._sparse_kernels, self._has_trellis)
        if form in (Packing(self.dtype), Packing("int8")):
            return self._pack(matrices, form.name, self.input_dtype(form.name))
        exact = values, bias, _ = self._pack(matrices, "float32", "float32")
        if form.name == "mxfp4_floats":
            return exact
        if form.name == "int4_trellis":
            return ReferenceWeight(to_trellis(values), bias, partial(rounded, dtype="int7"))
        if not form.keeps_quant:
            values = in_groups(values, form, to_int4) if form.name == "int4" else to_int8(values)
        if form.rotated and not self._short_sums:
            return ReferenceWeight(values, bias, partial(rounded, dtype=form.name))
        plain = partial(to_int8, steps=MOST_STEPS.get(form.name, 127))
        rounding = group_for_short_sums if self._short_sums and form.name == "int4" else plain
        return ReferenceWeight(values, bias, partial(in_groups, form=form, rounding=rounding))

    def pack_gated(self, gate: Matrix, up: Matrix) -> ReferenceWeight:
        return self.pack(gate, up)

    def pack_vocabulary(self, matrix: Matrix, is_head: bool) -> ReferenceWeight:
        if is_head and self._plain_dtype == "int8":
            return self._pack([matrix], "bfloat16", "float32")
        if self.dtype == "fp8":
            return self._pack([matrix], "bfloat16", "bfloat16")
        return self._pack([matrix], self._plain_dtype, self.input_dtype(self._plain_dtype))

    def pack_experts(
        self, router: Matrix, gates: Sequence[Matrix], ups: Sequence[Matrix], downs: Sequence[Matrix]
    ) -> tuple[ReferenceWeight, list[ReferenceWeight], list[ReferenceWeight]]:
        return self.pack_exact(router), list(map(self.pack_gated, gates, ups)), list(map(self.pack, downs))

    def pack_exact(self, *matrices: Matrix) -> ReferenceWeight:
        return self._pack(matrices, "float32", "float32")

    def pack_heads(self, matrices: Sequence[Matrix]) -> list[ReferenceWeight]:
        dtypes = self._plain_dtype, self.input_dtype(self._plain_dtype)
        return [self._pack([matrix], *dtypes) for matrix in matrices]

    def _pack(self, matrices: Sequence[Matrix], dtype: str, input_dtype: str) -> ReferenceWeight:
        values = torch.cat([piece for matrix in matrices for _, piece in matrix.pieces()])
        biases = [torch.zeros(matrix.channels) if matrix.bias is None else matrix.bias for matrix in matrices]
        factors = torch.cat([torch.full((matrix.channels,), matrix.factor) for matrix in matrices])
        bias = torch.cat(biases) * factors
        in_strands = self._short_sums and dtype in INTEGERS
        values = (weights_in_strands if in_strands else rounded)(values, dtype) * factors[:, None]
        if in_strands and dtype == "int8":
            return ReferenceWeight(values, bias, inputs_in_strands)
        return ReferenceWeight(values, bias, partial(rounded, dtype=input_dtype))

    def build(self, forward: Callable[[Operations], None], cache: CacheSpec, max_rows: int) -> ReferencePass:
        return ReferencePass(self, forward, cache)


class ReferencePass(ForwardPass):
    def __init__(
        self, kernels: ReferenceKernels, forward: Callable[[Operations], None], cache: CacheSpec
    ) -> None:
        self._page_tokens, self._kv_dtype = kernels.page_tokens, kernels.kv_dtype
        self._query_dtype = "float16" if kernels.kv_dtype == "fp8" else kernels.input_dtype(kernels.kv_dtype)
        self._forward, self._cache = forward, cache
        self._logits: Callable[[], Any] | None = None
        self._states: Callable[[], Tensor] | None = None
        self._layers: dict[int, Tensor] = {}  # [key or value, slot, KV head, dimension]
        self._inputs: dict[tuple[int, int], Tensor] = {}  # a delta net's so far, by layer and slot
        self._cached_tokens = torch.zeros(cache.groups[0].pages * self._page_tokens, dtype=torch.long)

    def __call__(self, chunks: Sequence[Chunk]) -> StepOutput:
        self._chunks = chunks
        self._tokens: list[int] = []
        self._forward(self)
        return StepOutput(self._tokens, self._logits, states=self._states)

    def _layer(self, layer: int) -> tuple[int, CacheGroup, Tensor]:
        """Its block table's number, its group, and its keys and values."""
        groups = self._cache.groups
        number = next((number for number, group in enumerate(groups) if layer in group.layers), 0)
        group = groups[number]
        if layer not in self._layers:
            slots = group.pages * self._page_tokens
            self._layers[layer] = torch.zeros(2, slots, group.kv_heads, group.head_dim)
        return number if group.table is None else group.table, group, self._layers[layer]

    def embed(self, table: ReferenceWeight, offset: Tensor, scale: float = 1) -> Tensor:
        return (table.values[[token for chunk in self._chunks for token in chunk.tokens]] + offset) * scale

    def given_states(self, width: int) -> Tensor:
        return torch.cat([torch.as_tensor(chunk.states) for chunk in self._chunks])

    def keep_states(self, rows: Tensor) -> None:
        self._states = rows.clone

    def join(self, *parts: tuple[Tensor, Norm | None]) -> Tensor:
        return torch.cat([normed(*part) for part in parts], dim=1)

    def linear(self, rows: Tensor, weight: ReferenceWeight, norm: Norm | None) -> Tensor:
        return functional.linear(weight.round_inputs(normed(rows, norm)), weight.values, weight.bias)

    def gated_linear(self, rows: Tensor, weight: ReferenceWeight, norm: Norm, gelu: bool = False) -> Tensor:
        gate, up = self.linear(rows, weight, norm).chunk(2, dim=1)
        return (_gelu(gate) if gelu else functional.silu(gate)) * up

    def add_normed(self, residual: Tensor, rows: Tensor, norm: Norm, kept: float = 1) -> None:
        residual.copy_(kept * residual + normed(rows, norm))

    def gelu_gate(self, gates: Tensor, ups: Tensor) -> None:
        gates.copy_(_gelu(gates) * ups)

    def columns(self, rows: Tensor, first: int, width: int) -> Tensor:
        return rows[:, first : first + width].clone()

    def add_linear(self, residual: Tensor, rows: Tensor, weight: ReferenceWeight) -> None:
        residual += self.linear(rows, weight, None)

    def add_experts(self, residual: Tensor, experts: Experts, norm: Norm) -> Tensor:
        logits = self.linear(residual, experts.router, experts.router_norm or norm)
        weights = route(logits, experts.routing, experts.choice_bias)
        outputs = []
        for gate_up, down in zip(experts.gate_ups, experts.downs, strict=True):
            gate, up = self.linear(residual, gate_up, norm).chunk(2, dim=1)
            limit, alpha = experts.clamp or (math.inf, 1)
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + bool(experts.clamp)
            gate = _gelu(gate) if experts.gelu else gate * (alpha * gate).sigmoid()
            outputs.append(self.linear(gate * up, down, None))
        total = (torch.stack(outputs, dim=1) * weights[..., None]).sum(dim=1)
        return total if experts.apart else residual.add_(total)

    def delta_net(self, qkvz: Tensor, gates: Tensor, spec: DeltaNetSpec) -> Tensor:
        """A slot holds a sequence's inputs, from which each step computes the state afresh."""
        outputs, sizes = [], [len(chunk.tokens) for chunk in self._chunks]
        for chunk, rows in zip(self._chunks, torch.cat([qkvz, gates], dim=1).split(sizes), strict=True):
            assert chunk.slots
            own, source, saves, _ = chunk.slots
            if chunk.start:
                earlier = self._inputs[spec.layer, own if source is None else source]
                rows = torch.cat([earlier[: chunk.start], rows])
            self._inputs |= {(spec.layer, slot): rows[:end] for end, slot in [*saves, (len(rows), own)]}
            outputs.append(delta_net(rows, spec)[chunk.start :])
        return torch.cat(outputs)

    def sigmoid_gate(self, rows: Tensor, gates: Tensor) -> None:
        rows *= gates.sigmoid()

    def head_linear(self, rows: Tensor, weights: Sequence[ReferenceWeight]) -> Tensor:
        heads = zip(rows.chunk(len(weights), dim=1), weights, strict=True)
        return torch.cat([self.linear(head, weight, None) for head, weight in heads], dim=1)

    def attention(self, qkv: Tensor, spec: AttentionSpec) -> Tensor:
        _, group, _ = self._layer(spec.layer)
        queries, kv = qkv.tensor_split([group.heads * group.head_dim], dim=1)
        if not spec.shares_kv:
            self.write_kv(kv, self, spec)
        return self._attend(queries, spec).flatten(1)

    def latent_attention(
        self, queries: Tensor, rotary_queries: Tensor, kv: Tensor, spec: AttentionSpec
    ) -> Tensor:
        _, group, _ = self._layer(spec.layer)
        heads, latent = group.heads, group.latent
        key = torch.cat([normed(kv[:, :latent], spec.key_norm), kv[:, latent:]], dim=1)
        self.write_kv(key.repeat(1, 2), self, AttentionSpec(spec.layer))
        joined = torch.cat([part.unflatten(1, (heads, -1)) for part in (queries, rotary_queries)], dim=2)
        return self._attend(joined.flatten(1), spec)[..., :latent].flatten(1)

    def _attend(self, queries: Tensor, spec: AttentionSpec) -> Tensor:
        """[row, head, dimension]"""
        (table, cache, stored), outputs = self._layer(spec.layer), []
        sinks = torch.full((cache.heads,), -math.inf) if spec.sinks is None else spec.sinks
        for heads, seen, new, slots, angles in self._by_chunk(queries, cache, table):
            heads = rounded(_rope(normed(heads, spec.query_norm), angles, cache), self._query_dtype)
            keys, values = stored[:, slots]
            scores = torch.einsum("rkgd,tkd->rkgt", heads.unflatten(1, (cache.kv_heads, -1)), keys)
            scores *= spec.scale or cache.head_dim**-0.5
            if self._cache.causal:
                age = (new[:, None] - seen)[:, None, None]
                scores = scores.where((age >= 0) & (age < (spec.window or len(seen))), -math.inf)
            total = scores.logsumexp(dim=3).logaddexp(sinks.view(cache.kv_heads, -1))
            outputs.append(
                torch.einsum("rkgt,tkd->rkgd", (scores - total[..., None]).exp(), values).flatten(1, 2)
            )
        return torch.cat(outputs)

    def write_kv(self, kv: Tensor, owner: ForwardPass, spec: AttentionSpec) -> None:
        table, group, stored = cast(ReferencePass, owner)._layer(spec.layer)
        for heads, _, new, slots, angles in self._by_chunk(kv, group, table):
            keys, values = heads.chunk(2, dim=1)
            keys, values = _rope(normed(keys, spec.key_norm), angles, group), normed(values, spec.value_norm)
            stored[:, slots[new]] = rounded(torch.stack([keys, values]), self._kv_dtype)

    def _by_chunk(self, rows: Tensor, group: CacheGroup, table: int) -> Iterator[tuple[Tensor, ...]]:
        """Each chunk's rows as heads, its sequence's positions, its own, the former's slots, and its RoPE."""
        counts = [len(chunk.tokens) for chunk in self._chunks]
        if len(rows) < sum(counts):
            counts = [int(chunk.samples) for chunk in self._chunks]
        for chunk, own in zip(self._chunks, rows.split(counts), strict=True):
            seen = torch.arange(chunk.start + len(chunk.tokens))
            new = seen[len(seen) - len(own) :]
            rotary = group.long_rotary if chunk.long_rope and group.long_rotary is not None else group.rotary
            yield own.unflatten(1, (-1, group.head_dim)), seen, new, self._slots(chunk, table), rotary[new]

    def _slots(self, chunk: Chunk, table: int = 0) -> Tensor:
        seen = torch.arange(chunk.start + len(chunk.tokens))
        return (
            torch.tensor(chunk.tables[table])[seen // self._page_tokens] * self._page_tokens
            + seen % self._page_tokens
        )

    def sampled_rows(self, rows: Tensor) -> Tensor:
        return rows[
            [back <= chunk.samples for chunk in self._chunks for back in range(len(chunk.tokens), 0, -1)]
        ]

    def _head(
        self, rows: Tensor, weight: ReferenceWeight, norm: Norm, offset: Tensor | None, cap: float
    ) -> Tensor:
        logits = self.linear(rows, weight, norm)
        if offset is not None:
            logits += (normed(rows, norm) @ offset)[:, None]
        return cap * (logits / cap).tanh() if cap else logits

    def keep_logits(
        self, rows: Tensor, weight: ReferenceWeight, norm: Norm, offset: Tensor, cap: float
    ) -> None:
        self._logits = self._head(rows, weight, norm, offset, cap).numpy

    def sample_linear(
        self,
        rows: Tensor,
        weight: ReferenceWeight,
        norm: Norm,
        eos: Sequence[int],
        offset: Tensor | None = None,
        cap: float = 0,
    ) -> None:
        logits = self._head(rows, weight, norm, offset, cap)
        for chunk in self._chunks:
            self._cached_tokens[self._slots(chunk)[chunk.start :]] = torch.tensor(chunk.tokens)
        for chunk, own in zip(
            self._chunks, logits.split([int(c.samples) for c in self._chunks]), strict=True
        ):
            banned = list(eos) if chunk.bans_eos else []
            if chunk.sampling:
                tokens = self._cached_tokens[self._slots(chunk)]
                seen = [tokens[: len(tokens) - back] for back in reversed(range(chunk.samples))]
                self._tokens += draw_tokens(own, chunk.sampling, seen, [banned] * chunk.samples).tolist()
            else:
                own = own.nan_to_num(nan=-math.inf, posinf=math.inf, neginf=-math.inf)
                own[:, banned] = -math.inf
                self._tokens += [int(row.argmax()) if row.max().isfinite() else -1 for row in own]
