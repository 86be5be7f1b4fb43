"""Where weights come from: safetensors files, or a random generator."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open

from qsl import InputError
from sut.engine.kernels.matrix import PIECE_VALUES, QuantParams


class Checkpoint(Protocol):
    def reader(self, name: str, shape: tuple[int, ...]) -> Callable[[int, int], torch.Tensor]:
        """Reads float32 channels [first, end) of a tensor that must have this shape."""

    def quant_params(self, name: str, shape: tuple[int, ...]) -> QuantParams | None:
        return None

    def names(self) -> Collection[str]:
        """Of the tensors that are stored."""
        return ()


class Safetensors(Checkpoint):
    FLOATS = ("F64", "F32", "F16", "BF16")

    def __init__(self, files: Sequence[Path]) -> None:
        self._folder = files[0].parent
        self._tensors: dict[str, tuple[Path, tuple[int, ...], str]] = {}
        for path in files:
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118
                        tensor = file.get_slice(name)
                        self._tensors[name] = path, tuple(tensor.get_shape()), tensor.get_dtype()
            except (SafetensorError, OSError) as error:
                raise InputError(f"{path} is truncated or damaged: {error}") from error

    def reader(self, name: str, shape: tuple[int, ...]) -> Callable[[int, int], torch.Tensor]:
        channels = self._slicer(name, shape, self.FLOATS)
        return lambda first, end: self._finite(name, channels(first, end).to(torch.float32, copy=True))

    def names(self) -> Collection[str]:
        return self._tensors

    def _find(self, name: str) -> tuple[Path, tuple[int, ...], str]:
        if name not in self._tensors:
            raise InputError(f"The checkpoint in {self._folder} lacks the weight {name}.")
        return self._tensors[name]

    def _whole(self, name: str) -> torch.Tensor:
        with safe_open(self._find(name)[0], "pt") as file:
            return file.get_tensor(name).clone()

    def _slicer(
        self, name: str, shape: tuple[int, ...] | None, types: tuple[str, ...]
    ) -> Callable[[int, int], torch.Tensor]:
        """Gives channels [first, end) as they are stored."""
        path, stored, kind = self._find(name)
        if shape not in (None, stored):
            raise InputError(f"{name} in {path} has the shape {stored}, but config.json implies {shape}.")
        if kind not in types:
            raise InputError(f"{name} in {path} is stored as {kind}, which config.json does not account for.")

        def read(first: int, end: int) -> torch.Tensor:
            # Mapped anew for each piece, or the whole file would come to count as this process's memory.
            with safe_open(path, "pt") as file:
                return file.get_slice(name)[first:end]

        return read

    def _finite(self, name: str, channels: torch.Tensor) -> torch.Tensor:
        if not channels.sum().isfinite():  # quantising would hide it
            raise InputError(f"{name} in {self._folder} holds values that are not numbers.")
        return channels


class RandomWeights(Checkpoint):
    """Weights of any shape, the same on every run. Speed depends only on the zeros in the layers."""

    def __init__(self, sparsity: float = 0, two_of_four: bool = False) -> None:
        # Drawing billions of numbers would take minutes, so pieces are windows on one pool.
        self._pool = torch.randn(4 * PIECE_VALUES, generator=torch.Generator().manual_seed(0)) * 0.02
        self._pruned, self._alignment = self._pool, 4 if two_of_four else 1
        if two_of_four:
            fours = self._pool.view(-1, 4)
            self._pruned = fours.scatter(1, fours.abs().argsort()[:, :2], 0).flatten()
        if sparsity > (0.5 if two_of_four else 0):
            self._pruned = self._pruned * (self._pool.abs() > self._pool.abs().quantile(min(sparsity, 1)))

    def reader(self, name: str, shape: tuple[int, ...]) -> Callable[[int, int], torch.Tensor]:
        def read(first: int, end: int) -> torch.Tensor:
            if len(shape) == 1:
                return torch.full((end - first,), 0.0 if name.endswith("bias") else 1.0)
            count = (end - first) * shape[1]
            start = zlib.crc32(f"{name} {first}".encode()) % (len(self._pool) - count)
            start -= start % self._alignment
            pool = self._pruned if name.endswith("_proj.weight") else self._pool
            return pool[start : start + count].view(-1, shape[1])

        return read
