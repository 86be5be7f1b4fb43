"""A weight as a checkpoint hands it to the kernels, which pack it into their own layout."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

# Matrices are read in pieces this large, so that loading needs little more memory than the packed model.
PIECE_VALUES = 1 << 21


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

    def pieces(self) -> Iterator[tuple[int, torch.Tensor]]:
        step = max(1, PIECE_VALUES // self.width)
        for first in range(0, self.channels, step):
            yield first, self.read(first, min(first + step, self.channels))
