"""Quantised or pruned checkpoints: compressed-tensors, and DeepSeek's and ModelOpt's FP8."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from qsl import InputError
from sut.engine.kernels.matrix import QuantParams, finite
from sut.engine.weights.checkpoint import Safetensors
from sut.engine.weights.compression import Compression, refusal


def _nibbles(words: Tensor, count: int) -> Tensor:
    """The signed values in each row of 32-bit words, lowest bits first."""
    pairs = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(1)[:, :count].float() - 8


class CompressedTensors(Safetensors):
    """Reads each weight as the float32 values that it stands for."""

    def __init__(self, files: Sequence[Path], compression: Compression) -> None:
        super().__init__(files)
        self._compression = compression

    def reader(self, name: str, shape: tuple[int, ...]) -> Callable[[int, int], Tensor]:
        module, quant = name.removesuffix(".weight"), self._stored_params(name, shape)
        if f"{module}.bitmask" in self._tensors:
            stored = self._unmasker(module, shape, quantised=quant is not None)
        elif quant is None:
            return super().reader(name, shape)
        elif quant.dtype == "int4":
            words = self._slicer(f"{name}_packed", (shape[0], -(-shape[1] // 8)), ("I32",))
            stored = lambda first, end: _nibbles(words(first, end), shape[1])  # noqa: E731
        else:
            stored = self._slicer(name, shape, self._types(quantised=True))

        def read(first: int, end: int) -> Tensor:
            channels = stored(first, end).float()
            return finite(quant.dequantise(channels, first) if quant else channels, self._origin(name))

        return read

    def expert_reader(
        self, name: str, shape: tuple[int, int, int], expert: int, transposed: bool
    ) -> Callable[[int, int], Tensor]:
        if not (scale := self._scale_of(name)):
            return super().expert_reader(name, shape, expert, transposed)
        if transposed or self._compression.dtype != "fp8" or self._find(scale)[1][:1] != shape[:1]:
            raise refusal(f"{self._compression.name} for all experts in one tensor ({name})")
        stored = self._slicer(name, shape, self._types(quantised=True), expert)
        quant, origin = self._params(name, shape[1:], scale, self._scales(scale)[expert]), self._origin(name)
        return lambda first, end: finite(quant.dequantise(stored(first, end).float(), first), origin)

    def quant_params(self, name: str, shape: tuple[int, ...]) -> QuantParams | None:
        """The kernels divide by the scales. Where one is zero, so are its weights, and any scale will do."""
        quant = self._stored_params(name, shape)
        return quant and replace(quant, scales=quant.scales.masked_fill(quant.scales == 0, 1))

    def _stored_params(self, name: str, shape: tuple[int, ...]) -> QuantParams | None:
        if not (scale := self._scale_of(name)) or len(shape) != 2:
            return None
        if f"{name}_g_idx" in self._tensors:
            raise refusal("actorder by group (weight_g_idx)")
        return self._params(name, shape, scale, self._scales(scale))

    def _scales(self, scale: str) -> Tensor:
        stored = self._whole(scale)
        if stored.dtype == torch.uint8 and self._compression.dtype == "fp8":  # UE8M0: exponents alone
            stored = stored.view(torch.float8_e8m0fnu)
        if not stored.is_floating_point():
            raise refusal(f"scales that are stored as integers ({scale})")
        if not (scales := stored.float()).isfinite().all():
            raise InputError(f"{scale} holds a value that is not a number.")
        return scales

    def _scale_of(self, name: str) -> str | None:
        # DeepSeek's name notwithstanding, it too is multiplied by.
        scale = f"{name}_scale_inv" if f"{name}_scale_inv" in self._tensors else f"{name}_scale"
        return scale if scale in self._tensors and self._compression.dtype else None

    def _params(self, name: str, shape: tuple[int, ...], scale: str, scales: Tensor) -> QuantParams:
        assert self._compression.dtype
        module = name.removesuffix(".weight")
        for other in (f"{name}_scale_2", f"{name}_global_scale", f"{module}.pre_quant_scale"):
            if other in self._tensors:
                raise refusal(f"a second scale ({other})")
        # One scale for the matrix, or for each channel, can mean nothing else, whatever the config says.
        for block in (*self._compression.blocks, (None, None), (1, None)):
            channels, columns = (part or whole for part, whole in zip(block, shape, strict=True))
            counts = -(-shape[0] // channels), -(-shape[1] // columns)
            if scales.squeeze().shape == tuple(count for count in counts if count > 1):
                break
        else:
            raise InputError(
                f"{scale} has the shape {tuple(scales.shape)}, which config.json does not imply."
            )
        zeros = torch.zeros(counts)
        if f"{name}_zero_point" in self._tensors or not self._compression.symmetric:
            stored = self._whole(f"{name}_zero_point")
            zeros = _nibbles(stored.T, counts[0]).T if stored.dtype == torch.int32 else stored.float()
            if zeros.numel() != scales.numel():
                raise InputError(f"{name}_zero_point does not have the shape of {name}_scale.")
        each_channel = torch.arange(shape[0]) // channels
        return QuantParams(
            self._compression.dtype,
            columns,
            *(part.reshape(counts)[each_channel] for part in (scales, zeros)),
        )

    def _types(self, quantised: bool) -> tuple[str, ...]:
        if not quantised:
            return self.FLOATS
        return ("F8_E4M3",) if self._compression.dtype == "fp8" else ("I8",)

    def _unmasker(self, module: str, shape: tuple[int, ...], quantised: bool) -> Callable[[int, int], Tensor]:
        masks = self._slicer(f"{module}.bitmask", (shape[0], -(-shape[1] // 8)), ("U8",))
        flat = f"{module}.row_offsets" in self._tensors
        kept = self._slicer(f"{module}.compressed", None, self._types(quantised))
        starts = self._slicer(f"{module}.row_offsets", shape[:1], ("I64", "I32")) if flat else None

        def read(first: int, end: int) -> Tensor:
            bits = np.unpackbits(masks(first, end).numpy(), axis=1, count=shape[1], bitorder="little")
            mask, count = torch.from_numpy(bits).bool(), int(np.count_nonzero(bits))
            start = int(starts(first, first + 1)) if starts else first
            values = kept(start, start + count if starts else end).flatten().float()
            if len(values) != count:
                raise InputError(f"{module}.compressed does not hold the values that its bitmask marks.")
            return torch.zeros(mask.shape).masked_scatter_(mask, values)

        return read
