"""The formats of weights, and which of them the CPU and the reference kernels choose for a matrix.

A format of the CPU has its panel and its kernels under the same name in cpu/isa/formats.inl.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from sut.engine.kernels.matrix import MXFP4_GROUP, Matrix, QuantParams

ROTATION, MOST_ROTATION = 64, 512
LEAST_GROUP, MOST_GROUP = 32, 128
# The share of zeros from which the sparse kernels are used. With fewer, decode saves too few bytes to make
# up for what the groups cost prefill.
SPARSE_ZEROS = 0.4
SAMPLED_CHANNELS = 64


class Rounding(NamedTuple):
    """The constants that one instruction set's kernels use for a format. kernels.h explains them."""

    rotation: int
    int4_scales: list[int]  # in percent
    input_bits: int
    input_group: int
    short_sums: bool


def _by_channel(used: Rounding) -> str:
    weights = " The scale grows where a sum of products could overflow 16 bits." * used.short_sums
    inputs = f", times a whole-number factor for every {used.input_group} values" * bool(used.input_group)
    return (
        f"each row is rotated by Hadamard transforms of up to {used.rotation} points and rounded to "
        f"nearest, with one scale per output channel.{weights} Their activations get the same rotation, and "
        f"are rounded to at most {used.input_bits} bits, with one scale per token{inputs}."
    )


def _int4(used: Rounding) -> str:
    scales = used.int4_scales
    return (
        f"each row is rotated by Hadamard transforms of up to {used.rotation} points and rounded to 16 "
        f"levels, from -8 to 7, in groups of up to {MOST_GROUP} columns. A group's scale is the one with the "
        f"least squared error, of {len(scales)} that put level -8 at {scales[0]}% to {scales[-1]}% of its "
        "value of largest magnitude. "
        f"Their activations get the same rotation, and {_inputs(used, used.input_group)}"
    ) + _fewer_steps(used)


def _trellis(used: Rounding) -> str:
    return (
        f"each row is rotated by Hadamard transforms of up to {used.rotation} points and rounded by "
        "trellis-coded quantisation, with one scale per output channel. A weight's 4 bits and one bit of "
        "each of two earlier weights choose one of 32 fixed levels, for the least squared error. "
        f"Their activations get the same rotation, and {_inputs(used, used.input_group)}"
    )


def _stored_int4(used: Rounding) -> str:
    return (
        "The matrices keep the checkpoint's own 4-bit values, and are not rotated. Their activations "
        f"{_inputs(used, MOST_GROUP)}{_fewer_steps(used)}"
    )


def _sparse(used: Rounding) -> str:
    return (
        "Pruned matrices are not rotated, so that their zeros stay. They keep the checkpoint's own int8 "
        f"values where it has one scale per channel, and their activations {_inputs(used, MOST_GROUP)}"
    )


def _mxfp4(used: Rounding) -> str:
    inputs = _inputs(used, MXFP4_GROUP) if used.input_bits else "are not rounded."
    return f"The experts keep the checkpoint's own MXFP4 values, and their activations {inputs}"


def _inputs(used: Rounding, group: int) -> str:
    scales = f"a scale for each group of up to {group} columns" if group else "one scale per token"
    return f"are {used.input_bits}-bit, with {scales}."


def _fewer_steps(used: Rounding) -> str:
    return " A group gets fewer steps if its sum could overflow 16 bits." * used.short_sums


class WeightFormat(NamedTuple):
    value_bytes: float  # with its share of the scales
    rest: str | None = None  # of a quantised --dtype: the precision of all but the layers' matmuls
    sparse: bool = False
    # What a submission says of weights that the CPU rounds, and of those that keep a checkpoint's values.
    rounded: Callable[[Rounding], str] | None = None
    kept: Callable[[Rounding], str] | None = None


FORMATS = {
    "float32": WeightFormat(4),
    "bfloat16": WeightFormat(2),
    "float16": WeightFormat(2),
    "fp8": WeightFormat(1, "bfloat16"),
    "int8": WeightFormat(1, "int8", rounded=_by_channel),
    "int7": WeightFormat(1, "int8", rounded=_by_channel),
    "int4": WeightFormat(4.25 / 8, "int8", rounded=_int4, kept=_stored_int4),
    "int4_trellis": WeightFormat(4 / 8, rounded=_trellis),
    "sparse_int8": WeightFormat(1, sparse=True, kept=_sparse),
    "two_of_four": WeightFormat(5 / 8, sparse=True, kept=_sparse),
    "mxfp4": WeightFormat(4.25 / 8, kept=_mxfp4),
    "mxfp4_floats": WeightFormat(4.25 / 8, kept=_mxfp4),  # its activations are not rounded
}
VALUE_BYTES = {name: each.value_bytes for name, each in FORMATS.items()}
INTEGERS = tuple(name for name, each in FORMATS.items() if each.rest == "int8")


def plain_dtype(dtype: str) -> str:
    """The precision of all but the layers' matmuls, the KV cache included."""
    return FORMATS[dtype].rest or dtype


def mxfp4_format(dtype: str) -> str:
    return "mxfp4" if dtype in INTEGERS else "mxfp4_floats"


class Packing(NamedTuple):
    """How one matrix is held."""

    name: str  # of its format
    group: int = 0  # of 4-bit and sparse weights: the columns that share a scale
    rotated: bool = False  # of int4
    keeps_quant: bool = False  # whether the checkpoint's own integers and scales are used


def choose_format(
    dtype: str,
    matrices: Sequence[Matrix],
    stored_int4: bool,
    expands_sparse: bool,
    gathers_sparse: bool = False,
    has_trellis: bool = False,
) -> Packing:
    """With `stored_int4`, what the checkpoint's authors kept out of int4 is kept out here too."""
    if all(matrix.read_mxfp4 for matrix in matrices):
        return Packing(mxfp4_format(dtype), MXFP4_GROUP, keeps_quant=True)
    width, quants = matrices[0].width, [matrix.quant for matrix in matrices if matrix.quant]
    group = math.gcd(MOST_GROUP, width + -width % ROTATION)
    kinds = {quant.dtype for quant in quants} if len(quants) == len(matrices) else set()
    if dtype == "int4":
        shared = math.gcd(group, *(quant.group for quant in quants if quant.group < width))
        if kinds == {"int4"} and shared >= LEAST_GROUP and all(map(zero_points_are_int4, quants)):
            return Packing("int4", shared, keeps_quant=True)
        if stored_int4:
            return Packing("int8")
        return Packing("int4_trellis") if has_trellis else Packing("int4", group, rotated=True)
    if dtype == "int7" and all(matrix.sensitive for matrix in matrices):
        return Packing("int8")
    keeps_quant = kinds == {"int8"} and all(quant.by_channel for quant in quants)
    if dtype == "int8" and expands_sparse and all(map(is_sparse, matrices)):
        return Packing("sparse_int8", group, keeps_quant=keeps_quant)
    if dtype == "int8" and gathers_sparse and all(map(is_two_of_four, matrices)):
        return Packing("two_of_four", group, keeps_quant=keeps_quant)
    return Packing(dtype)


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


def stored_scales(matrix: Matrix, form: Packing, channels: slice) -> np.ndarray | None:
    """[channel, group, (scale, zero point)], for weights that are stored without a sign."""
    if not (form.keeps_quant and (quant := matrix.quant)):
        return None
    starts = np.arange(0, matrix.width + -matrix.width % ROTATION, form.group)
    groups = starts.clip(max=matrix.width - 1) // quant.group if form.name == "int4" else [0]
    scales, zero_points = (part[channels].numpy()[:, groups] for part in (quant.scales, quant.zero_points))
    return np.stack([scales, zero_points + 8], axis=-1)
