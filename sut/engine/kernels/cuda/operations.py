"""The model's operations on a GPU: torch's matmuls, with our kernels between them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sut.engine.kernels import AttentionSpec, Norm
from sut.engine.kernels.cuda.attention import Attention
from sut.engine.kernels.cuda.metadata import AttentionMetadata, Bucket, padded
from sut.engine.kernels.cuda.rows import Operand, argmax, prepare


class CudaWeight(NamedTuple):
    values: Tensor  # [channel, width]
    scales: Tensor | None  # [1, channel], in FP8
    bias: Tensor | None


@dataclass
class CudaRows:
    values: Tensor
    scales: Tensor | None = None  # once quantised
    addend: Tensor | None = None  # the residual's sum is left to the norm that reads it next

    def read(self) -> Tensor:
        """As float32 on the host."""
        values = self.values.float() * (1 if self.scales is None else self.scales)
        return (values + (0 if self.addend is None else self.addend)).cpu()


class CudaOperations:
    """A pass depends on nothing but its bucket and buffers that never move, so a graph can replay it."""

    def __init__(self, metadata: AttentionMetadata, attention: Attention) -> None:
        self._metadata, self._attention = metadata, attention
        self.logits: Tensor | None = None  # the result, where the host samples
        self.sampled = torch.zeros_like(metadata.tokens)  # stays on the GPU, for the next step to read
        self._constants: dict[Tensor | tuple[int, ...], Tensor] = {}

    def begin(self, bucket: Bucket) -> CudaOperations:
        self._bucket = bucket
        return self

    def embed(self, table: CudaWeight, offset: Tensor) -> CudaRows:
        tokens = self._metadata.tokens[: self._bucket.rows]
        # A NaN's -1 ends the run once the host has read it, and must index nothing until then.
        earlier = self.sampled.index_select(0, (~tokens).clamp(min=0)).clamp(min=0)
        rows = table.values.index_select(0, torch.where(tokens < 0, earlier, tokens))
        return CudaRows(rows.add_(self._constant(offset)))

    def linear(self, rows: CudaRows, weight: CudaWeight, norm: Norm | None) -> CudaRows:
        if not norm and rows.addend is None and rows.values.dtype == weight.values.dtype:
            return CudaRows(_matmul(Operand(rows.values, rows.scales), weight))
        gain, epsilon = self._on_gpu(norm) or (None, 0.0)
        operand, rows.values = prepare(
            rows.values, weight.values.dtype, addend=rows.addend, gain=gain, epsilon=epsilon
        )
        rows.addend = None
        return CudaRows(_matmul(operand, weight))

    def gated_linear(self, rows: CudaRows, weight: CudaWeight, norm: Norm) -> CudaRows:
        return CudaRows(*prepare(self.linear(rows, weight, norm).values, weight.values.dtype, gated=True)[0])

    def add_linear(self, residual: CudaRows, rows: CudaRows, weight: CudaWeight) -> None:
        addend = self.linear(rows, weight, None).values
        residual.addend = addend if residual.addend is None else residual.addend + addend

    def attention(self, qkv: CudaRows, spec: AttentionSpec) -> CudaRows:
        spec = replace(spec, query_norm=self._on_gpu(spec.query_norm), key_norm=self._on_gpu(spec.key_norm))
        return CudaRows(self._attention(qkv.values, self._metadata, self._bucket, spec))

    def write_kv(self, kv: CudaRows, owner: Any, spec: AttentionSpec) -> None:
        norm = self._on_gpu(spec.key_norm)
        owner.attention.write(spec.layer, kv.values, self._metadata, norm, norm)

    def sampled_rows(self, rows: CudaRows) -> CudaRows:
        chosen = self._metadata.sampled_rows[: padded(self._bucket.sequences)]
        addend = None if rows.addend is None else rows.addend.index_select(0, chosen)
        return CudaRows(rows.values.index_select(0, chosen), addend=addend)

    def argmax_linear(self, rows: CudaRows, weight: CudaWeight, norm: Norm, eos: Sequence[int]) -> None:
        key = (len(weight.values), *eos)
        if key not in self._constants:
            is_eos = torch.zeros(len(weight.values), dtype=torch.int8)
            is_eos[list(eos)] = 1
            self._constants[key] = is_eos.to(self.sampled.device)
        logits = self.linear(rows, weight, norm).values
        argmax(
            logits, self._constants[key], self._metadata.bans_eos, self._metadata.sample_count, self.sampled
        )

    def output(self, rows: CudaRows, shift: CudaRows | None) -> None:
        if self.logits is None or len(self.logits) < len(rows.values):  # only before the first, largest graph
            self.logits = torch.empty_like(rows.values)
        self.logits[: len(rows.values)] = rows.values if shift is None else rows.values + shift.values

    def _on_gpu(self, norm: Norm | None) -> Norm | None:
        return norm and Norm(self._constant(norm.gain), norm.epsilon)

    def _constant(self, tensor: Tensor) -> Tensor:
        """The GPU's copy of one of the model's vectors. It is made in the pass before the first capture."""
        if tensor not in self._constants:
            self._constants[tensor] = tensor.to(self.sampled.device)
        return self._constants[tensor]


def _matmul(rows: Operand, weight: CudaWeight) -> Tensor:
    if rows.scales is None or weight.scales is None:
        return functional.linear(rows.values, weight.values, weight.bias)
    return torch._scaled_mm(
        rows.values,
        weight.values.t(),
        rows.scales,
        weight.scales,
        bias=weight.bias,
        out_dtype=torch.bfloat16,
        use_fast_accum=True,
    )
