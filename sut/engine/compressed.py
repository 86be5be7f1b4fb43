"""Checkpoints in the compressed-tensors format, which llm-compressor writes: quantised, pruned or both."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qsl import InputError
from sut.engine.architecture import COMPRESSED_TENSORS
from sut.engine.checkpoint import Grid, Safetensors

SPARSE_FORMATS = ("dense", "sparse-bitmask", "sparse-24-bitmask")
PRUNED_SHARE = 0.3  # of zeros. Rounding to 4 bits leaves about half as many
STRATEGIES = ("tensor", "channel", "group", "block")
# By the weights' type and bits and the activations' bits: the name, our dtype, and the formats that hold it.
_FP8 = ("FP8", "fp8", ("float-quantized", "naive-quantized"))
SCHEMES = {
    ("int", 8, 8): ("W8A8", "int8", ("int-quantized", "naive-quantized")),
    ("int", 4, 16): ("W4A16", "int4", ("pack-quantized",)),
    ("float", 8, 8): _FP8,
    ("float", 8, 16): _FP8,
}


def stated_compression(config: Any) -> dict[str, Any]:
    return dict(
        getattr(config, "quantization_config", None) or getattr(config, "compression_config", None) or {}
    )


def _share_of_zeros(pruning: Mapping[str, Any]) -> float:
    stated = float(pruning.get("global_sparsity") or 0)
    return stated / 100 if stated > 1 else stated  # older files give a percentage


def states_pruning(pruning: Mapping[str, Any]) -> bool:
    """llm-compressor has also written a sparsity_config for the zeros that rounding leaves."""
    return pruning.get("format", "dense") != "dense" or _share_of_zeros(pruning) >= PRUNED_SHARE


def _refusal(what: str) -> InputError:
    return InputError(
        f"The checkpoint uses {what}, which the native engine lacks. Of {COMPRESSED_TENSORS} it reads W8A8, "
        "W4A16, FP8 and the two bitmask formats. With that library, --engine transformers may run it."
    )


@dataclass(frozen=True)
class Scheme:
    name: str
    dtype: str | None  # None if the weights are only pruned
    sparsity: float  # the share of zeros that the config states
    symmetric: bool
    blocks: tuple[tuple[int | None, int | None], ...]  # rows and columns that may share a scale; None: all
    two_of_four: bool = False  # whether it states that at most two of every four columns hold a weight

    @classmethod
    def of(cls, config: Any) -> Scheme | None:
        stated = stated_compression(config)
        if not stated or stated.get("quant_method", COMPRESSED_TENSORS) != COMPRESSED_TENSORS:
            return None
        try:
            return cls._read(stated)
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            if isinstance(error, InputError):
                raise
            raise InputError(f"The quantization_config in config.json is malformed: {error!r}.") from error

    @classmethod
    def _read(cls, stated: Mapping[str, Any]) -> Scheme:
        pruning, groups = stated.get("sparsity_config") or {}, (stated.get("config_groups") or {}).values()
        if stated.get("transform_config"):
            raise _refusal("a transform_config")
        if pruning.get("format", "dense") not in SPARSE_FORMATS:
            raise _refusal(f"the format {pruning['format']}")
        groups = [{**group, "format": group.get("format") or stated.get("format")} for group in groups]
        groups = [group for group in groups if group.get("weights")]
        kinds = set(map(_kind, groups))
        if len(kinds) > 1:
            raise _refusal(f"mixed-precision ({' with '.join(sorted(name for name, _ in kinds))})")
        name, dtype = kinds.pop() if kinds else ("", None)
        return cls(
            name=" and ".join(filter(None, [name, "pruned" if states_pruning(pruning) else ""])),
            dtype=dtype,
            sparsity=_share_of_zeros(pruning),
            symmetric=all(group["weights"].get("symmetric", True) for group in groups),
            blocks=tuple(_block(group["weights"]) for group in groups),
            two_of_four=pruning.get("sparsity_structure") == "2:4",
        )


def _kind(group: Mapping[str, Any]) -> tuple[str, str]:
    weights = group["weights"]
    key = weights["type"], weights["num_bits"], (group.get("input_activations") or {}).get("num_bits", 16)
    name, dtype, formats = SCHEMES.get(key, ("", "", ()))
    if group["format"] not in formats:
        raise _refusal("W{1}A{2} {0} in the format {3}".format(*key, group["format"]))
    if weights["strategy"] not in STRATEGIES:
        raise _refusal(f"scales by {weights['strategy']}")
    if weights.get("actorder") in ("group", "dynamic", True):
        raise _refusal("actorder by group (weight_g_idx)")
    return name, dtype


def _block(weights: Mapping[str, Any]) -> tuple[int | None, int | None]:
    if weights["strategy"] == "block":
        rows, columns = weights["block_structure"]
        return int(rows), int(columns)
    if weights["strategy"] == "group":
        return 1, int(weights["group_size"])
    return (1 if weights["strategy"] == "channel" else None), None


def _nibbles(words: Tensor, count: int) -> Tensor:
    """The signed values in each row of 32-bit words, lowest bits first."""
    pairs = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(1)[:, :count].float() - 8


class CompressedTensors(Safetensors):
    """Reads each weight as the float32 values that it stands for."""

    def __init__(self, files: Sequence[Path], scheme: Scheme) -> None:
        super().__init__(files)
        self._scheme = scheme

    def reader(self, name: str, shape: tuple[int, ...]) -> Callable[[int, int], Tensor]:
        module, grid = name.removesuffix(".weight"), self.grid(name, shape)
        if f"{module}.bitmask" in self._tensors:
            stored = self._unmasker(module, shape, quantised=grid is not None)
        elif grid is None:
            return super().reader(name, shape)
        elif grid.dtype == "int4":
            words = self._slicer(f"{name}_packed", (shape[0], -(-shape[1] // 8)), ("I32",))
            stored = lambda first, end: _nibbles(words(first, end), shape[1])  # noqa: E731
        else:
            stored = self._slicer(name, shape, self._types(quantised=True))

        def read(first: int, end: int) -> Tensor:
            rows = stored(first, end).float()
            return self._finite(name, grid.restore(rows, first) if grid else rows)

        return read

    def grid(self, name: str, shape: tuple[int, ...]) -> Grid | None:
        if f"{name}_scale" not in self._tensors or not self._scheme.dtype or len(shape) != 2:
            return None
        if f"{name}_g_idx" in self._tensors:
            raise _refusal("actorder by group (weight_g_idx)")
        scales = self._whole(f"{name}_scale").float()
        for block in self._scheme.blocks:
            rows, columns = (part or whole for part, whole in zip(block, shape, strict=True))
            counts = -(-shape[0] // rows), -(-shape[1] // columns)
            if scales.numel() == counts[0] * counts[1]:
                break
        else:
            raise InputError(
                f"{name}_scale has the shape {tuple(scales.shape)}, which config.json does not imply."
            )
        if not (scales.abs() > 0).all():  # AutoRound writes negative ones
            raise InputError(f"{name}_scale holds a zero, or a value that is not a number.")
        zeros = torch.zeros(counts)
        if not self._scheme.symmetric:
            stored = self._whole(f"{name}_zero_point")
            zeros = _nibbles(stored.T, counts[0]).T if stored.dtype == torch.int32 else stored.float()
            if zeros.numel() != scales.numel():
                raise InputError(f"{name}_zero_point does not have the shape of {name}_scale.")
        each_channel = torch.arange(shape[0]) // rows
        return Grid(
            self._scheme.dtype, columns, *(part.reshape(counts)[each_channel] for part in (scales, zeros))
        )

    def _types(self, quantised: bool) -> tuple[str, ...]:
        if not quantised:
            return self.FLOATS
        return ("F8_E4M3",) if self._scheme.dtype == "fp8" else ("I8",)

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
