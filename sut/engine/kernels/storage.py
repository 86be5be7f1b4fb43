"""In which form the CPU holds a weight. The twin follows the same choice."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.nn import functional

from sut.engine.checkpoint import Matrix

ROTATION = 64
LEAST_GROUP, MOST_GROUP = 32, 128
# With fewer zeros, decode saves too few bytes to make up for what the groups cost prefill.
SPARSE_SHARE = 0.4
SAMPLED_ROWS = 64
SPARSE_STORAGE = ("sparse_int8", "two_of_four")


class Storage(NamedTuple):
    format: str  # a dtype, or one of SPARSE_STORAGE
    group: int = 0  # of int4 and sparse weights: the columns that share a scale
    rotated: bool = False  # of int4
    keeps_grid: bool = False  # whether the checkpoint's own integers and scales are used


def choose_storage(
    dtype: str,
    matrices: Sequence[Matrix],
    stored_int4: bool,
    expands_sparse: bool,
    gathers_sparse: bool = False,
) -> Storage:
    """With `stored_int4`, what the checkpoint's authors kept out of int4 is kept out here too."""
    width, grids = matrices[0].width, [matrix.grid for matrix in matrices if matrix.grid]
    group = math.gcd(MOST_GROUP, width + -width % ROTATION)
    kinds = {grid.dtype for grid in grids} if len(grids) == len(matrices) else set()
    if dtype == "int4":
        shared = math.gcd(group, *(grid.group for grid in grids if grid.group < width))
        if kinds == {"int4"} and shared >= LEAST_GROUP:
            return Storage("int4", shared, keeps_grid=True)
        return Storage("int8") if stored_int4 else Storage("int4", group, rotated=True)
    keeps_grid = kinds == {"int8"} and all(grid.by_channel for grid in grids)
    if dtype == "int8" and expands_sparse and all(map(is_pruned, matrices)):
        return Storage("sparse_int8", group, keeps_grid=keeps_grid)
    if dtype == "int8" and gathers_sparse and all(map(is_two_of_four, matrices)):
        return Storage("two_of_four", group, keeps_grid=keeps_grid)
    return Storage(dtype)


def is_pruned(matrix: Matrix) -> bool:
    rows = matrix.read(0, min(SAMPLED_ROWS, matrix.channels))
    return bool((rows == 0).float().mean() >= SPARSE_SHARE)


def is_two_of_four(matrix: Matrix) -> bool:
    """Every row is looked at, since the format has no room for a third weight among four columns."""

    def fits(rows: torch.Tensor) -> bool:
        kept = functional.pad(rows.bool(), (0, -matrix.width % 4)).reshape(-1, 4)
        return bool(kept.sum(1, dtype=torch.uint8).max() <= 2)

    return is_pruned(matrix) and all(fits(rows) for _, rows in matrix.pieces())


def stored_levels(matrix: Matrix, storage: Storage, rows: slice) -> torch.Tensor | None:
    """[row, group, (scale, zero)], for weights that are stored without a sign."""
    if not (storage.keeps_grid and (grid := matrix.grid)):
        return None
    starts = torch.arange(0, matrix.width + -matrix.width % ROTATION, storage.group)
    groups = starts.clamp(max=matrix.width - 1) // grid.group if storage.format == "int4" else [0]
    return torch.stack([grid.scales[rows, groups], grid.zeros[rows, groups] + 8], dim=-1)
