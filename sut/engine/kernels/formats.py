"""In which format the CPU holds a weight. The reference kernels follow the same choice."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sut.engine.kernels.matrix import MXFP4_GROUP, Matrix, QuantParams

INTEGERS = ("int8", "int4")
ROTATION = 64
LEAST_GROUP, MOST_GROUP = 32, 128
# The share of zeros from which the sparse kernels are used. With fewer, decode saves too few bytes to make
# up for what the groups cost prefill.
SPARSE_ZEROS = 0.4
SAMPLED_CHANNELS = 64
SPARSE_FORMATS = ("sparse_int8", "two_of_four")


class WeightFormat(NamedTuple):
    name: str  # a dtype, one of SPARSE_FORMATS, mxfp4, or mxfp4_floats where its inputs are not rounded
    group: int = 0  # of 4-bit and sparse weights: the columns that share a scale
    rotated: bool = False  # of int4
    keeps_quant: bool = False  # whether the checkpoint's own integers and scales are used


def choose_format(
    dtype: str,
    matrices: Sequence[Matrix],
    stored_int4: bool,
    expands_sparse: bool,
    gathers_sparse: bool = False,
) -> WeightFormat:
    """With `stored_int4`, what the checkpoint's authors kept out of int4 is kept out here too."""
    if all(matrix.read_mxfp4 for matrix in matrices):
        return WeightFormat("mxfp4" if dtype in INTEGERS else "mxfp4_floats", MXFP4_GROUP, keeps_quant=True)
    width, quants = matrices[0].width, [matrix.quant for matrix in matrices if matrix.quant]
    group = math.gcd(MOST_GROUP, width + -width % ROTATION)
    kinds = {quant.dtype for quant in quants} if len(quants) == len(matrices) else set()
    if dtype == "int4":
        shared = math.gcd(group, *(quant.group for quant in quants if quant.group < width))
        if kinds == {"int4"} and shared >= LEAST_GROUP and all(map(zero_points_are_int4, quants)):
            return WeightFormat("int4", shared, keeps_quant=True)
        return WeightFormat("int8") if stored_int4 else WeightFormat("int4", group, rotated=True)
    keeps_quant = kinds == {"int8"} and all(quant.by_channel for quant in quants)
    if dtype == "int8" and expands_sparse and all(map(is_sparse, matrices)):
        return WeightFormat("sparse_int8", group, keeps_quant=keeps_quant)
    if dtype == "int8" and gathers_sparse and all(map(is_two_of_four, matrices)):
        return WeightFormat("two_of_four", group, keeps_quant=keeps_quant)
    return WeightFormat(dtype)


def zero_points_are_int4(quant: QuantParams) -> bool:
    """A checkpoint may store them as any numbers."""
    return quant.zero_points.equal(quant.zero_points.round().clamp(-8, 7))


def is_sparse(matrix: Matrix) -> bool:
    sample = matrix.read(0, min(SAMPLED_CHANNELS, matrix.channels))
    return bool((sample == 0).float().mean() >= SPARSE_ZEROS)


def is_two_of_four(matrix: Matrix) -> bool:
    """Every channel is looked at, since the format has no room for a third weight among four columns."""

    def fits(piece: np.ndarray) -> bool:
        kept = np.pad(piece != 0, [(0, 0), (0, -matrix.width % 4)]).view(np.uint8).reshape(-1, 4)
        return bool(kept.sum(axis=1, dtype=np.uint8).max() <= 2)

    return is_sparse(matrix) and all(fits(piece.numpy()) for _, piece in matrix.pieces())


def stored_scales(matrix: Matrix, form: WeightFormat, channels: slice) -> np.ndarray | None:
    """[channel, group, (scale, zero point)], for weights that are stored without a sign."""
    if not (form.keeps_quant and (quant := matrix.quant)):
        return None
    starts = np.arange(0, matrix.width + -matrix.width % ROTATION, form.group)
    groups = starts.clip(max=matrix.width - 1) // quant.group if form.name == "int4" else [0]
    scales, zero_points = (part[channels].numpy()[:, groups] for part in (quant.scales, quant.zero_points))
    return np.stack([scales, zero_points + 8], axis=-1)
