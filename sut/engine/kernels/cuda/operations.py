"""The model's operations on a GPU: torch's matmuls, with our kernels between them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sut.engine.kernels import LOGIT_ROWS, AttentionSpec, Norm, NotOnThisDevice, Operations
from sut.engine.kernels.cuda.attention import Attention
from sut.engine.kernels.cuda.metadata import PAGE_TOKENS, AttentionMetadata, Bucket, padded
from sut.engine.kernels.cuda.rows import Operand, argmax, prepare
from sut.engine.kernels.cuda.sampler import draw_tokens
from sut.engine.kernels.cuda.support import require_supported


class CudaWeight(NamedTuple):
    values: Tensor  # [channel, width]
    scales: Tensor | None  # [1, channel], in FP8
    bias: Tensor | None


@dataclass
class CudaRows:
    operand: Operand
    addend: Operand | None = None  # the residual's sum is left to the norm that reads it next

    def read(self) -> Tensor:
        """As float32 on the host."""
        return (self.operand.scaled() + (self.addend.scaled() if self.addend else 0)).cpu()


class CudaOperations(Operations):
    """A pass depends on nothing but its bucket and buffers that never move, so a graph can replay it."""

    def __init__(
        self, metadata: AttentionMetadata, attention: Attention, drawing_pages: int, late_scales: bool
    ) -> None:
        """`drawing_pages` are those of the KV cache, or 0 if no step will hold a draw."""
        self._metadata, self._attention = metadata, attention
        self._unit_scale = metadata.draws.new_ones(()) if late_scales else None
        # The token in each slot of the KV cache, for the repetition penalty. The first entry takes padding.
        self._cached_tokens = (
            metadata.tokens.new_zeros(1 + drawing_pages * PAGE_TOKENS) if drawing_pages else None
        )
        self.sampled = torch.zeros_like(metadata.tokens)  # stays on the GPU, for the next step to read
        self._logits: Tensor | None = None
        self.states: dict[str, Tensor] = {}  # those that are given, and those that are kept
        self._constants: dict[Tensor | tuple[int, ...], Tensor] = {}

    def begin(self, bucket: Bucket) -> CudaOperations:
        self._bucket = bucket
        return self

    def embed(self, table: CudaWeight, offset: Tensor, scale: float = 1) -> CudaRows:
        tokens = self._metadata.tokens[: self._bucket.rows]
        # A NaN's -1 ends the run once the host has read it, and must index nothing until then.
        earlier = self.sampled.index_select(0, (~tokens).clamp(min=0)).clamp(min=0)
        tokens = torch.where(tokens < 0, earlier, tokens)
        if self._cached_tokens is not None:
            self._cached_tokens.scatter_(0, self._metadata.slots[: len(tokens)].long() + 1, tokens)
        rows = table.values.index_select(0, tokens).add_(self._constant(offset))
        return CudaRows(Operand(rows if scale == 1 else rows.mul_(scale)))

    def given_states(self, width: int) -> CudaRows:
        return CudaRows(Operand(self.state_buffer("given", width)[: self._bucket.rows]))

    def keep_states(self, rows: CudaRows) -> None:
        values = self.join((rows, None)).operand.values
        self.state_buffer("kept", values.shape[1])[: len(values)] = values

    def state_buffer(self, name: str, width: int) -> Tensor:
        if name not in self.states:  # in the pass before the first capture
            self.states[name] = self._metadata.draws.new_zeros(len(self.sampled), width)
        return self.states[name]

    def join(self, *parts: tuple[CudaRows, Norm | None]) -> CudaRows:
        joined = [self._prepared(rows, torch.float32, norm).values for rows, norm in parts]
        return CudaRows(Operand(torch.cat(joined, dim=1)))

    def _prepared(self, rows: CudaRows, dtype: torch.dtype, norm: Norm | None) -> Operand:
        operand = rows.operand
        if norm or rows.addend or operand.values.dtype != dtype or operand.channel_scales is not None:
            gain, epsilon = self._on_gpu(norm) or (None, 0.0)
            operand, rows.operand = prepare(operand, dtype, addend=rows.addend, gain=gain, epsilon=epsilon)
            rows.addend = None
        return operand

    def linear(self, rows: CudaRows, weight: CudaWeight, norm: Norm | None) -> CudaRows:
        operand = self._prepared(rows, weight.values.dtype, norm)
        if self._unit_scale is None or weight.scales is None or weight.bias is not None:
            return CudaRows(Operand(_matmul(operand, weight)))
        # With one scale for each whole tensor, torch calls other kernels than with one for each row.
        product = _matmul(operand._replace(scales=self._unit_scale), weight._replace(scales=self._unit_scale))
        return CudaRows(Operand(product, operand.scales, weight.scales))

    def gated_linear(self, rows: CudaRows, weight: CudaWeight, norm: Norm, gelu: bool = False) -> CudaRows:
        if gelu:
            raise NotOnThisDevice("the GPU's kernels lack GELU")
        return CudaRows(prepare(self.linear(rows, weight, norm).operand, weight.values.dtype, gated=True)[0])

    def add_linear(self, residual: CudaRows, rows: CudaRows, weight: CudaWeight) -> None:
        addend = self.linear(rows, weight, None).operand
        if residual.addend:
            addend = Operand((residual.addend.scaled() + addend.scaled()).to(addend.values.dtype))
        residual.addend = addend

    def attention(self, qkv: CudaRows, spec: AttentionSpec) -> CudaRows:
        require_supported(spec)
        spec = replace(spec, query_norm=self._on_gpu(spec.query_norm), key_norm=self._on_gpu(spec.key_norm))
        return CudaRows(Operand(self._attention(qkv.operand, self._metadata, self._bucket, spec)))

    def write_kv(self, kv: CudaRows, owner: Any, spec: AttentionSpec) -> None:
        require_supported(spec)
        norm = self._on_gpu(spec.key_norm)
        owner.attention.write(spec.layer, kv.operand, self._metadata, norm, norm)

    def sampled_rows(self, rows: CudaRows) -> CudaRows:
        chosen = self._metadata.sampled_rows[: padded(self._bucket.sequences)]
        return CudaRows(rows.operand.take(chosen), rows.addend.take(chosen) if rows.addend else None)

    def sample_linear(
        self,
        rows: CudaRows,
        weight: CudaWeight,
        norm: Norm,
        eos: Sequence[int],
        offset: Tensor | None = None,
        cap: float = 0,
    ) -> None:
        """A GPU packs lm_head whole, so its offset is zero."""
        if cap:
            raise NotOnThisDevice("the GPU's kernels lack a soft cap on logits")
        key = (len(weight.values), *eos)
        if key not in self._constants:
            is_eos = torch.zeros(len(weight.values), dtype=torch.int8)
            is_eos[list(eos)] = 1
            self._constants[key] = is_eos.to(self.sampled.device)
        logits = self.linear(rows, weight, norm).operand.values
        argmax(
            logits, self._constants[key], self._metadata.bans_eos, self._metadata.sample_count, self.sampled
        )
        if self._cached_tokens is not None:
            draw_tokens(logits, self._constants[key], self._metadata, self._cached_tokens, self.sampled)

    def keep_logits(self, rows: CudaRows, weight: CudaWeight, norm: Norm, offset: Tensor, cap: float) -> None:
        logits = self.linear(rows, weight, norm).operand.values[:LOGIT_ROWS]
        if self._logits is None:  # in the pass before the first capture
            self._logits = logits.new_zeros(LOGIT_ROWS, logits.shape[1])
        self._logits[: len(logits)] = logits

    def read_logits(self, count: int) -> np.ndarray:
        assert self._logits is not None, "the pass does not keep logits"
        return self._logits[:count].to("cpu", torch.float32, copy=True).numpy()

    def _on_gpu(self, norm: Norm | None) -> Norm | None:
        if norm:
            require_supported(norm)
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
