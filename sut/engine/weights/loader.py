"""Takes named weights from a checkpoint, checked against the sizes that the config implies."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from sut.engine.kernels import Kernels, Norm, Weight
from sut.engine.kernels.formats import INTEGERS
from sut.engine.kernels.matrix import Matrix, StagedReader
from sut.engine.weights.checkpoint import Checkpoint


def mxfp4_values(pairs: torch.Tensor, exponents: torch.Tensor) -> torch.Tensor:
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = torch.stack([pairs & 15, pairs >> 4], dim=-1).view(*exponents.shape, -1)
    return (
        torch.cat([magnitudes, -magnitudes])[codes.long()].ldexp(exponents[..., None].int() - 127).flatten(1)
    )


@dataclass(frozen=True)
class Loader:
    checkpoint: Checkpoint
    kernels: Kernels
    scales: Mapping[str, np.ndarray] = field(default_factory=dict)  # see engine/smoothing.py

    def matrix(self, name: str, channels: int, width: int, bias: bool = False) -> Matrix:
        weight = f"{name}.weight", (channels, width)
        offsets = self.vector(f"{name}.bias", channels) if bias else None
        read, quant = self.checkpoint.reader(*weight), self.checkpoint.quant_params(*weight)
        return Matrix(channels, width, read, offsets, quant)

    def matrices(
        self, names: Sequence[str], channels: Sequence[int], width: int, bias: bool, fused: bool
    ) -> list[Matrix]:
        """If they are `fused`, the first name has them all, one after another."""
        if not fused:
            return [
                self.matrix(name, count, width, bias) for name, count in zip(names, channels, strict=True)
            ]
        whole = self.matrix(names[0], sum(channels), width, bias)
        return list(map(whole.take, np.split(np.arange(whole.channels), np.cumsum(channels)[:-1])))

    def expert(
        self, name: str, shape: tuple[int, int, int], expert: int, bias: bool, transposed: bool, mxfp4: bool
    ) -> Matrix:
        """One of a tensor's experts. `shape` is [expert, channel, column], however they are stored."""
        offsets = self.checkpoint.reader(f"{name}_bias", shape[:2])(expert, expert + 1)[0] if bias else None
        if not mxfp4:
            return Matrix(*shape[1:], self.checkpoint.expert_reader(name, shape, expert, transposed), offsets)
        stored = self.checkpoint.mxfp4_reader(name, shape, expert)
        return Matrix(*shape[1:], lambda *span: mxfp4_values(*stored(*span)), offsets, read_mxfp4=stored)

    def norm(
        self, name: str, width: int, epsilon: float, smoothing: torch.Tensor | None = None, offset: float = 0
    ) -> Norm:
        gain = self.vector(f"{name}.weight", width) + offset
        return Norm(gain if smoothing is None else gain / smoothing, epsilon)

    def smoothing(self, site: str, *readers: Matrix) -> torch.Tensor | None:
        """What was measured for a site, if it is smoothed: mostly the scales of these matrices' columns."""
        return torch.tensor(self.scales[site]) if site in self.scales else None

    def vocabulary(self, matrix: Matrix, is_head: bool, site: str = "") -> tuple[Weight, torch.Tensor]:
        """The embedding or lm_head, packed, and what to add to a token's vector to restore it.

        The vectors share a large mean, which shifts all logits alike. Integers are more exact without it.
        """
        mean, scales, site = torch.zeros(matrix.width), None, "lm_head" if is_head else site
        if self.kernels.dtype in INTEGERS and f"{site} mean" in self.scales:
            mean, scales = torch.tensor(self.scales[f"{site} mean"]), self.smoothing(site)
        elif self.kernels.dtype in INTEGERS:
            # numpy adds in order, so the sum does not depend on the number of threads.
            total = sum(piece.numpy().sum(0) for _, piece in matrix.pieces())
            mean += torch.from_numpy(total) / matrix.channels
        read = replace(StagedReader.of(matrix.read), centre=mean)
        centred = replace(matrix, read=read, quant=None, centre=mean, input_scales=scales)
        return self.kernels.pack_vocabulary(centred, is_head), mean

    def vector(self, name: str, width: int) -> torch.Tensor:
        return self.checkpoint.reader(name, (width,))(0, width)
