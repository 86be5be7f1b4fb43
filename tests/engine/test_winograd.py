"""int4 takes the Winograd tile only for many rows, so it must give the plain tile's bits."""

from dataclasses import replace

import pytest
import torch

from sut.engine.kernels.cpu import CpuKernels, supported_isas
from sut.engine.kernels.matrix import QuantParams
from tests.engine.operations import matrix, run, whole

pytestmark = pytest.mark.skipif("avx512" not in supported_isas(), reason="only avx512 has the tile")


@pytest.mark.parametrize(("group", "zero_point"), [(None, 0), (32, 0), (64, 7), (128, 0), (128, -8)])
def test_int4_is_the_same_on_either_tile_of_any_size(group, zero_point):
    torch.manual_seed(0)
    inputs, weights = torch.randn(60, 384), matrix(torch.randn(37, 384))
    inputs[::2] = inputs[::2].sign()  # the largest activations, which meet every weight
    if group:
        scales = torch.rand(37, 384 // group) + 0.1
        quant = QuantParams("int4", group, scales, torch.full_like(scales, zero_point))
        weights = replace(matrix(quant.dequantise(torch.randint(-8, 8, (37, 384)).float(), 0)), quant=quant)

    def operation(kernels, ops, rows):
        return ops.linear(rows, kernels.pack(weights), None)

    steps = [step for rows in range(48, 61) for step in whole(rows)]
    plain, winograd = (CpuKernels("int4", 1, "avx512", winograd=each) for each in (False, True))
    plain.has_trellis = winograd.has_trellis = False
    assert torch.equal(run(winograd, inputs, operation, steps)[0], run(plain, inputs, operation, steps)[0])
