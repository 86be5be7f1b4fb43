"""The Triton kernels as the model sees them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton

from sut.engine.kernels import CacheSpec, Kernels, NotOnThisDevice, Operations, plain_dtype
from sut.engine.kernels.cuda.attention import Attention
from sut.engine.kernels.cuda.gpu import Gpu
from sut.engine.kernels.cuda.graphs import STEPS_AHEAD, CudaPass
from sut.engine.kernels.cuda.metadata import PAGE_TOKENS
from sut.engine.kernels.cuda.operations import CudaWeight
from sut.engine.kernels.cuda.rows import FP8, FP8_MAX
from sut.engine.kernels.cuda.support import require_supported
from sut.engine.kernels.cuda.switches import NO_SWITCHES, Switches
from sut.engine.kernels.matrix import Matrix

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16, "fp8": FP8}


class CudaKernels(Kernels):
    page_tokens = PAGE_TOKENS
    steps_ahead = STEPS_AHEAD

    def __init__(
        self,
        gpu: Gpu,
        dtype: str,
        kv_dtype: str | None = None,
        greedy: bool = True,
        switches: Switches = NO_SWITCHES,
    ) -> None:
        """Unless `greedy`, steps may hold draws."""
        self.gpu, self.dtype, self.greedy = gpu, dtype, greedy
        self.kv_dtype = kv_dtype or plain_dtype(dtype)
        self.switches = switches.applying_to(dtype, self.kv_dtype)
        self._activations = DTYPES[plain_dtype(dtype)]
        self.errors: dict[str, float] = {}  # of each operation against the reference, once checked

    def with_dtype(self, dtype: str, kv_dtype: str, stored_int4: bool = False) -> Kernels:
        return CudaKernels(self.gpu, dtype, kv_dtype, self.greedy, self.switches)

    def pack(self, *matrices: Matrix) -> CudaWeight:
        return self._pack(matrices, DTYPES[self.dtype])

    def pack_gated(self, gate: Matrix, up: Matrix) -> CudaWeight:
        return self.pack(gate, up)

    def pack_vocabulary(self, matrix: Matrix, is_head: bool) -> CudaWeight:
        return self._pack([matrix], self._activations)

    def _pack(self, matrices: Sequence[Matrix], dtype: torch.dtype) -> CudaWeight:
        require_supported(*matrices)
        device, channels, width = self.gpu.device, sum(each.channels for each in matrices), matrices[0].width
        values = torch.empty((channels, width), dtype=dtype, device=device)
        scales = torch.empty((1, channels), dtype=torch.float32, device=device) if dtype == FP8 else None
        end = 0
        for matrix in matrices:
            # With the checkpoint's own scales, rounding gives its own values again.
            quant = (
                matrix.quant
                if matrix.quant and matrix.quant.dtype == "fp8" and matrix.quant.by_channel
                else None
            )
            for channel, piece in matrix.pieces():
                first, end, piece = end, end + len(piece), piece.to(device)
                if scales is not None:
                    own = piece.abs().amax(1).clamp(min=1e-30) / FP8_MAX.value
                    scales[0, first:end] = (
                        quant.scales[channel : channel + len(piece), 0].to(device) if quant else own
                    )
                    piece = piece / scales[0, first:end, None]
                values[first:end] = piece
        if all(matrix.bias is None for matrix in matrices):
            return CudaWeight(values, scales, None)
        biases = [torch.zeros(matrix.channels) if matrix.bias is None else matrix.bias for matrix in matrices]
        return CudaWeight(values, scales, torch.cat(biases).to(device, self._activations))

    def build(self, forward: Callable[[Operations], None], cache: CacheSpec, max_rows: int) -> CudaPass:
        """The pass runs once it has been prepared, which is also when the cache is allocated."""
        require_supported(cache)
        require_supported(*cache.groups)
        gpu, (late_scales, transposed), (group, *others) = self.gpu, self.switches, cache.groups
        if others or group.rotary.shape[1] != group.head_dim:
            raise NotOnThisDevice("the GPU's kernels need one group of layers, and RoPE on whole heads")
        dtype = DTYPES[self.kv_dtype]
        attention = Attention(group, cache.causal, dtype, gpu.device, gpu.processors, transposed)
        return CudaPass(gpu, forward, attention, max_rows, group.pages, self.greedy, late_scales)

    def describe(self) -> dict[str, Any]:
        errors = {name: float(f"{error:.2g}") for name, error in self.errors.items()}
        return {"triton": triton.__version__, "kernel_errors": errors, "switches": self.switches.names}
