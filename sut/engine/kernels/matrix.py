"""A weight as a checkpoint hands it to the kernels, which pack it into their own layout."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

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

    def spans(self) -> Iterator[tuple[int, int]]:
        step = max(1, PIECE_VALUES // self.width)
        return ((first, min(first + step, self.channels)) for first in range(0, self.channels, step))

    def pieces(self) -> Iterator[tuple[int, torch.Tensor]]:
        return ((first, self.read(first, end)) for first, end in self.spans())

    def smoothed(self, columns: torch.Tensor | None, channels: torch.Tensor | None = None) -> Matrix:
        """Its columns multiplied by these scales, and its channels divided by those."""

        def read(first: int, end: int) -> torch.Tensor:
            piece = self.read(first, end)  # a checkpoint on disk gives a copy
            if columns is not None:
                piece *= columns
            if channels is not None:
                piece *= 1 / channels[first:end, None]
            return piece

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
        whole, quant = self.read_mxfp4, self.quant

        def around(first: int, end: int) -> tuple[int, int, np.ndarray]:
            wanted = channels[first:end]
            return int(wanted.min()), int(wanted.max()) + 1, wanted - wanted.min()

        def read(first: int, end: int) -> torch.Tensor:
            low, high, wanted = around(first, end)
            return self.read(low, high)[wanted]

        def read_mxfp4(first: int, end: int) -> tuple[torch.Tensor, torch.Tensor]:
            assert whole
            low, high, wanted = around(first, end)
            pairs, exponents = whole(low, high)
            return pairs[wanted], exponents[wanted]

        return replace(
            self,
            channels=len(channels),
            read=read,
            bias=None if self.bias is None else self.bias[channels],
            quant=quant
            and replace(quant, scales=quant.scales[channels], zero_points=quant.zero_points[channels]),
            read_mxfp4=whole and read_mxfp4,
        )
