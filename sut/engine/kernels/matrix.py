"""A weight as a checkpoint hands it to the kernels, which pack it into their own layout."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from qsl import InputError

if TYPE_CHECKING:
    import torch

# Matrices are read in pieces this large, so that loading needs little more memory than the packed model.
PIECE_VALUES = 1 << 21
MXFP4_GROUP = 32  # the values that share an exponent
SMOOTHING_TOKENS = 512  # whose activations give the scales of smoothing


@dataclass(frozen=True)
class QuantParams:
    """How a checkpoint has quantised a matrix: a weight is (stored value - zero point) * scale."""

    dtype: str
    group: int  # the columns that share a scale
    scales: torch.Tensor  # [channel, group]
    zero_points: torch.Tensor

    @property
    def by_channel(self) -> bool:
        return self.scales.shape[1] == 1 and not self.zero_points.any()

    def dequantise(self, stored: torch.Tensor, first_channel: int) -> torch.Tensor:
        channels, width = slice(first_channel, first_channel + len(stored)), stored.shape[1]
        scales, zero_points = (
            part[channels].repeat_interleave(self.group, 1)[:, :width]
            for part in (self.scales, self.zero_points)
        )
        return (stored - zero_points) * scales


def finite(channels: torch.Tensor, origin: str) -> torch.Tensor:
    if not channels.sum().isfinite():  # quantising would hide it
        raise InputError(f"{origin} holds values that are not numbers.")
    return channels


@dataclass(frozen=True)
class StagedReader:
    """Reads channels as (stored - centre) * columns * factors. The CPU's packing does so from bfloat16."""

    stored: Callable[[int, int], torch.Tensor]  # in any type of float
    origin: str | None = None  # of values that have yet to be checked, and may be a view of a file
    is_bfloat16: bool = False
    centre: torch.Tensor | None = None
    columns: torch.Tensor | None = None
    factors: torch.Tensor | None = None  # of the channels

    @classmethod
    def of(cls, read: Callable[[int, int], torch.Tensor]) -> StagedReader:
        """The same values, with no stage taken."""
        if isinstance(read, cls) and read.centre is read.columns is read.factors is None:
            return read
        return cls(read)

    def __call__(self, first: int, end: int) -> torch.Tensor:
        stored = self.stored(first, end)
        piece = stored.clone() if stored.element_size() == 4 else stored.float()
        if self.origin:
            finite(piece, self.origin)
        if self.centre is not None:
            piece -= self.centre
        if self.columns is not None:
            piece *= self.columns
        if self.factors is not None:
            piece *= self.factors[first:end, None]
        return piece


@dataclass(frozen=True)
class Matrix:
    """A linear layer's weights, not yet read."""

    channels: int
    width: int
    read: Callable[[int, int], torch.Tensor]  # channels [first, end), in float32
    bias: torch.Tensor | None = None
    quant: QuantParams | None = None
    factor: float = 1  # of its outputs. Kept apart, so that the weights are rounded only as they are stored
    # Of MXFP4 weights: those channels' bytes, each with two values, and their groups' exponents.
    read_mxfp4: Callable[[int, int], tuple[torch.Tensor, torch.Tensor]] | None = None
    sensitive: bool = False  # whether int7 leaves it its eighth bit
    # These two change only how a matrix that is packed alone gets rounded.
    centre: torch.Tensor | None = None  # what has been taken off each of the checkpoint's channels
    input_scales: torch.Tensor | None = None  # for smoothing by the matmul itself, as it prepares its rows

    def spans(self, pieces: int = 1) -> Iterator[tuple[int, int]]:
        step = max(1, pieces * PIECE_VALUES // self.width)
        return ((first, min(first + step, self.channels)) for first in range(0, self.channels, step))

    def pieces(self) -> Iterator[tuple[int, torch.Tensor]]:
        return ((first, self.read(first, end)) for first, end in self.spans())

    def smoothed(self, columns: torch.Tensor | None, channels: torch.Tensor | None = None) -> Matrix:
        """Its columns multiplied by these scales, and its channels divided by those."""
        if columns is None and channels is None:
            return self
        factors = None if channels is None else 1 / channels
        read = replace(StagedReader.of(self.read), columns=columns, factors=factors)
        bias = self.bias if self.bias is None or channels is None else self.bias / channels
        return replace(self, read=read, bias=bias)

    def split(self, parts: int) -> list[Matrix]:
        """Into blocks of columns. A matmul with joined rows is the sum of each part's with its own block."""
        width = self.width // parts

        def block(start: int) -> Matrix:
            return Matrix(self.channels, width, lambda *span: self.read(*span)[:, start : start + width])

        return list(map(block, range(0, self.width, width)))

    def take(self, channels: np.ndarray) -> Matrix:
        """Some of its channels, in this order."""
        reader, whole, quant = StagedReader.of(self.read), self.read_mxfp4, self.quant

        def around(first: int, end: int) -> tuple[int, int, np.ndarray]:
            wanted = channels[first:end]
            return int(wanted.min()), int(wanted.max()) + 1, wanted - wanted.min()

        def read(first: int, end: int) -> torch.Tensor:
            low, high, wanted = around(first, end)
            return reader.stored(low, high)[wanted]

        def read_mxfp4(first: int, end: int) -> tuple[torch.Tensor, torch.Tensor]:
            assert whole
            low, high, wanted = around(first, end)
            pairs, exponents = whole(low, high)
            return pairs[wanted], exponents[wanted]

        return replace(
            self,
            channels=len(channels),
            read=replace(reader, stored=read),
            bias=None if self.bias is None else self.bias[channels],
            quant=quant
            and replace(quant, scales=quant.scales[channels], zero_points=quant.zero_points[channels]),
            read_mxfp4=whole and read_mxfp4,
        )
