"""Where weights come from: safetensors files, or a random generator."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open

from qsl import InputError
from sut.engine.architecture import Architecture

# Matrices are read in pieces this large, so that loading needs little more memory than the packed model.
PIECE_VALUES = 1 << 21


@dataclass(frozen=True)
class Grid:
    """How a checkpoint has quantised a matrix: a weight is (stored value - zero) * scale."""

    dtype: str
    group: int  # the columns that share a scale
    scales: torch.Tensor  # [channel, group]
    zeros: torch.Tensor

    @property
    def by_channel(self) -> bool:
        return self.scales.shape[1] == 1 and not self.zeros.any()

    def restore(self, stored: torch.Tensor, first_channel: int) -> torch.Tensor:
        rows, width = slice(first_channel, first_channel + len(stored)), stored.shape[1]
        scales, zeros = (
            part[rows].repeat_interleave(self.group, 1)[:, :width] for part in (self.scales, self.zeros)
        )
        return (stored - zeros) * scales


@dataclass(frozen=True)
class Matrix:
    """A linear layer's weights, not yet read."""

    channels: int
    width: int
    read: Callable[[int, int], torch.Tensor]  # float32 rows [first, end)
    bias: torch.Tensor | None = None
    grid: Grid | None = None

    def pieces(self) -> Iterator[tuple[int, torch.Tensor]]:
        step = max(1, PIECE_VALUES // self.width)
        for first in range(0, self.channels, step):
            yield first, self.read(first, min(first + step, self.channels))


class Checkpoint(Protocol):
    def reader(self, name: str, shape: tuple[int, ...]) -> Callable[[int, int], torch.Tensor]:
        """Reads float32 rows [first, end) of a tensor that must have this shape."""

    def grid(self, name: str, shape: tuple[int, ...]) -> Grid | None:
        return None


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
        rows = self._slicer(name, shape, self.FLOATS)
        return lambda first, end: self._finite(name, rows(first, end).to(torch.float32, copy=True))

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
        """Gives rows [first, end) as they are stored."""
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

    def _finite(self, name: str, rows: torch.Tensor) -> torch.Tensor:
        if not rows.sum().isfinite():  # quantising would hide it
            raise InputError(f"{name} in {self._folder} holds values that are not numbers.")
        return rows

    def reconcile(self, shape: Architecture) -> Architecture:
        """The shape as stored. As in transformers, a distinct lm_head outweighs a config that says tied."""
        if any(name.startswith(f"model.layers.{shape.layers}.") for name in self._tensors):
            raise InputError(
                f"The checkpoint in {self._folder} has more layers than config.json's {shape.layers}."
            )
        if not shape.tied or "lm_head.weight" not in self._tensors:
            return shape
        size = (shape.vocab, shape.hidden)
        head, table = (
            Matrix(*size, self.reader(f"{name}.weight", size)) for name in ("lm_head", "model.embed_tokens")
        )
        pieces = zip(head.pieces(), table.pieces(), strict=True)
        return replace(shape, tied=all(torch.equal(a, b) for (_, a), (_, b) in pieces))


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
