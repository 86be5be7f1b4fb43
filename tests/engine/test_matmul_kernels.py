"""The C++ matrix products, on each instruction set that this machine runs, against their reference."""

import math
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch

from qsl import InputError
from sut.engine.kernels import Chunk
from sut.engine.kernels.cpu import CpuKernels, supported_isas
from sut.engine.kernels.matrix import Matrix, QuantParams, StagedReader
from sut.engine.kernels.quantisers import rotate
from sut.engine.kernels.reference import ReferenceKernels
from tests.engine.operations import (
    TOLERANCE,
    assert_like_reference,
    each_dtype,
    each_weight_dtype,
    matrix,
    random_matrix,
    random_norm,
    run,
    whole,
)

pytestmark = [pytest.mark.parametrize("isa", supported_isas())]
emulated = pytest.mark.emulated


SHAPES = [(1, 1, 3), (1, 33, 64), (5, 17, 65), (13, 100, 191), (25, 64, 576), (230, 47, 1030)]
each_shape = pytest.mark.parametrize(("rows", "channels", "width"), SHAPES)


@each_weight_dtype
@each_shape
@emulated(rows=[1, 5, 13])
def test_linear(isa, dtype, rows, channels, width):
    parts, norm = [random_matrix(channels, width), random_matrix(5, width)], random_norm(width)

    def operation(kernels, ops, inputs):
        return ops.linear(inputs, kernels.pack(*parts), norm)

    assert_like_reference(isa, dtype, torch.randn(rows, width), operation, whole(rows))


@each_weight_dtype
@each_shape
@emulated(rows=[1, 5, 13])
def test_gated_linear_into_residual(isa, dtype, rows, channels, width):
    gate, up, norm = random_matrix(channels, width), random_matrix(channels, width), random_norm(width)
    down = random_matrix(width, channels)

    def gated(kernels, ops, inputs):
        return ops.gated_linear(inputs, kernels.pack_gated(gate, up), norm)

    def block(kernels, ops, inputs):
        ops.add_linear(inputs, gated(kernels, ops, inputs), kernels.pack(down))
        return inputs

    inputs = torch.randn(rows, width)
    assert_like_reference(isa, dtype, inputs, gated, whole(rows), tolerance=3 * TOLERANCE[dtype])
    assert_like_reference(isa, dtype, inputs, block, whole(rows), tolerance=3 * TOLERANCE[dtype])


def pruned_matrix(channels, width, share=0.6):
    values = torch.randn(channels, width) * (torch.rand(channels, width) > share)
    values[1:2], values[2:3] = 0, 1  # an empty channel and a full one
    return matrix(values / math.sqrt(width), torch.randn(channels))


def two_of_four(channels, width):
    """Which weights are kept: of every four mostly two, and sometimes fewer."""
    ranks = torch.rand(channels, -(-width // 4), 4).argsort().flatten(1)[:, :width]
    return (ranks < 2) & (torch.rand(channels, width) > 0.2)


def two_of_four_matrix(channels, width):
    values = torch.randn(channels, width) * two_of_four(channels, width)
    return matrix(values / math.sqrt(width), torch.randn(channels))


def sparse_format(isa):
    kernels = CpuKernels("int8", 1, isa)
    if not (kernels.expands_sparse or kernels.gathers_sparse):
        pytest.skip("sparse weights run dense")
    return "sparse_int8" if kernels.expands_sparse else "two_of_four"


@pytest.mark.parametrize(("rows", "channels", "width"), SHAPES[1:])
def test_pruned_weights_stay_compressed(isa, rows, channels, width):
    form, norm = sparse_format(isa), random_norm(width)
    weights = (pruned_matrix if form == "sparse_int8" else two_of_four_matrix)(channels, width)

    def operation(kernels, ops, inputs):
        return ops.linear(inputs, kernels.pack(weights), norm)

    packed = assert_like_reference(isa, "int8", torch.randn(rows, width), operation, whole(rows)).packed_bytes
    dense = -(-channels // 32) * 32 * -(-width // 64) * 64
    assert dense / 8 < packed[form] <= (0.6 if form == "sparse_int8" else 5 / 8) * dense


def test_the_largest_sparse_products_do_not_saturate(isa):
    sparse_format(isa)
    values = torch.tensor([[-128.0, -128, 0, 0], [0, 0, 127, 127], [0, -128, 0, 127]]).repeat(1, 32)
    quant = QuantParams("int8", 128, torch.ones(3, 1), torch.zeros(3, 1))
    inputs = torch.tensor([[1.0, 1, 1, 1], [-1, -1, -1, -1], [1, -1, -1, 1]]).repeat(1, 32)

    def operation(kernels, ops, rows):
        return ops.linear(rows, kernels.pack(replace(matrix(values), quant=quant)), None)

    found, _ = run(CpuKernels("int8", 1, isa), inputs, operation, whole(3))
    torch.testing.assert_close(found, inputs @ values.T)


@pytest.mark.parametrize("winograd", [False, True])
@emulated(winograd=[False])
def test_int7_gives_the_exact_integers_in_every_size_of_tile(isa, winograd):
    kernels = CpuKernels("int7", 2, isa, winograd=winograd)
    inputs, values = torch.randint(-63, 64, (19, 192)).float(), torch.randint(-28, 29, (37, 192)).float()
    inputs[::3] = 63 * inputs[::3].sign()
    if not kernels.short_sums:  # whose weights get fewer steps if many are large
        values[::2] = 63 * values[::2].sign()
    inputs[:, 0], values[:, 0] = 63, -63  # so that nothing is rounded
    weight = kernels.pack(matrix(rotate(values)))

    for rows in range(1, 20):
        some = inputs[:rows]
        found, _ = run(
            kernels, rotate(some), lambda _, ops, held: ops.linear(held, weight, None), whole(rows)
        )
        assert torch.equal(found.round(), some @ values.T)


@pytest.mark.parametrize("winograd", [False, True])
def test_the_largest_int7_products_do_not_overflow(isa, winograd):
    signs = torch.tensor([[1.0, 1], [1, -1], [-1, 1], [-1, -1]]).repeat_interleave(4, 1).repeat(1, 4096)

    def operation(kernels, ops, rows):
        return ops.linear(rows, kernels.pack(matrix(rotate(signs))), None)

    found, _ = run(CpuKernels("int7", 1, isa, winograd=winograd), rotate(signs), operation, whole(4))
    torch.testing.assert_close(found, signs @ signs.T, rtol=0.02, atol=0)


@pytest.mark.parametrize("group", [32, 64, 128])
def test_the_largest_int4_products_do_not_overflow(isa, group):
    ends = torch.tensor([[-8.0, -8, -8, -8], [7, 7, 7, 7], [-8, -8, 7, 7], [7, -8, -8, 7]]).repeat(3, 64)
    zero_points = torch.tensor([-8.0, 0, 7]).repeat_interleave(4)[:, None].repeat(1, 256 // group)
    quant = QuantParams("int4", group, torch.ones_like(zero_points), zero_points)
    values = quant.dequantise(ends, 0)
    signs = torch.tensor([[1.0, 1, 1, 1], [1, 1, 0, 0], [0, 0, 1, 1], [1, 1, -1, -1], [1, -1, -1, 1]])
    inputs = torch.cat([signs, -signs]).repeat(1, 64)

    def operation(kernels, ops, rows):
        return ops.linear(rows, kernels.pack(replace(matrix(values), quant=quant)), None)

    found, _ = run(CpuKernels("int4", 1, isa), inputs, operation, whole(10))
    torch.testing.assert_close(found, inputs @ values.T, rtol=0.01, atol=0)


@pytest.mark.parametrize("size", [1, 1e38])
def test_a_flat_group_of_inputs_to_int4_is_rounded_as_the_reference_says(isa, size):
    quant = QuantParams("int4", 128, torch.full((2, 1), 2.0**-12), torch.zeros(2, 1))
    weights = replace(
        matrix(quant.dequantise(torch.stack([torch.full((128,), -8.0), torch.eye(128)[0]]), 0)), quant=quant
    )
    inputs, kernels = size * (1 - torch.rand(6, 128) / 4), CpuKernels("int4", 1, isa)

    def operation(kernels, ops, rows):
        return ops.linear(rows, kernels.pack(weights), None)

    expected, _ = run(ReferenceKernels("int4", short_sums=kernels.short_sums), inputs, operation, whole(6))
    torch.testing.assert_close(run(kernels, inputs, operation, whole(6))[0], expected, rtol=1e-4, atol=0)


def stored_matrix(values):
    return Matrix(*values.shape, StagedReader(lambda first, end: values[first:end], "The weight", True))


@each_weight_dtype
@pytest.mark.parametrize("width", [3, 333])
@emulated(dtype=["int8"], width=[333])
def test_bfloat16_is_packed_as_its_float32_copy_is(isa, dtype, width, monkeypatch):
    monkeypatch.setattr("sut.engine.kernels.matrix.PIECE_VALUES", 12 * width)
    values, order = torch.randn(100, width).bfloat16(), np.arange(99, 0, -1)
    centre, columns, channels = torch.randn(width), 0.5 + torch.rand(width), 0.5 + torch.rand(99)
    stored = stored_matrix(values).take(order)
    centred = replace(stored, read=replace(stored.read, centre=centre))
    plain, inputs = values[order].float(), torch.randn(5, width)

    def product(*parts):
        def operation(kernels, ops, rows):
            return ops.linear(rows, kernels.pack(*parts), None)

        return run(CpuKernels(dtype, 2, isa), inputs, operation, whole(5))[0]

    found = product(stored.smoothed(columns, channels), centred, centred.smoothed(columns))
    copies = plain * columns * (1 / channels[:, None]), plain - centre, (plain - centre) * columns
    assert torch.equal(found, product(*map(matrix, copies)))


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("place", [(0, 0), (69, 332)])
def test_a_stored_value_that_is_no_number_is_refused(isa, value, place):
    values = torch.randn(70, 333).bfloat16()
    values[place] = value
    with pytest.raises(InputError, match="The weight holds values that are not numbers"):
        CpuKernels("bfloat16", 2, isa).pack(stored_matrix(values))


@pytest.mark.parametrize("width", [64, 67])
def test_one_weight_too_many_for_two_of_four_is_not_lost(isa, width, monkeypatch):
    monkeypatch.setattr("sut.engine.kernels.matrix.PIECE_VALUES", 1000)
    values = torch.randn(200, width) * two_of_four(200, width)
    values[-1, -3:] = 9

    def operation(kernels, ops, rows):
        return ops.linear(rows, kernels.pack(matrix(values)), None)

    found, _ = run(CpuKernels("int8", 2, isa), torch.eye(width), operation, whole(width))
    torch.testing.assert_close(found.T, values, rtol=0, atol=0.1)


@pytest.mark.parametrize(
    ("dtype", "group"), [("int4", 32), ("int4", 64), ("int4", 256), ("int4", 500), ("int8", 500)]
)
@emulated(dtype=["int4"], group=[32])
def test_a_checkpoints_own_integers_are_kept_exactly(isa, dtype, group):
    counts, top = (37, -(-500 // group)), 8 if dtype == "int4" else 128
    quant = QuantParams(
        dtype, group, torch.rand(counts).half().float() + 2**-10, torch.randint(-8, 8, counts).float()
    )
    stored = torch.randint(-top, top, (37, 500)).float()
    if dtype == "int8":
        kept = torch.rand(37, 500) > 0.5 if sparse_format(isa) == "sparse_int8" else two_of_four(37, 500)
        quant, stored = replace(quant, zero_points=0 * quant.zero_points), stored * kept
    values = quant.dequantise(stored, 0)

    def operation(kernels, ops, rows):
        return ops.linear(rows, kernels.pack(replace(matrix(values), quant=quant)), None)

    found, _ = run(CpuKernels(dtype, 2, isa), torch.eye(500), operation, whole(500))
    torch.testing.assert_close(found.T, values, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("odd_channel", [None, 0, 36])
@emulated
def test_int4_with_no_zero_point_or_a_lone_one_is_exact_in_every_size_of_tile(isa, odd_channel, monkeypatch):
    monkeypatch.setattr("sut.engine.kernels.matrix.PIECE_VALUES", 1000)
    quant = QuantParams("int4", 64, torch.ones(37, 2), torch.zeros(37, 2))
    if odd_channel is not None:
        quant.zero_points[odd_channel, 1] = 3
    values, kernels = quant.dequantise(torch.randint(-8, 8, (37, 128)).float(), 0), CpuKernels("int4", 1, isa)
    weight, inputs = kernels.pack(replace(matrix(values), quant=quant)), torch.randint(-119, 120, (13, 128))
    inputs[:, ::64] = 119  # so that no group is rounded

    for rows in range(1, 14):
        some = inputs[:rows].float()
        found, _ = run(kernels, some, lambda _, ops, held: ops.linear(held, weight, None), whole(rows))
        assert torch.equal(found, some @ values.T)


@pytest.mark.parametrize("zero_point", [0.5, 0.25, -9, 300])
def test_a_zero_point_that_is_no_int4_sends_its_matrix_to_int8(isa, zero_point):
    quant = QuantParams("int4", 64, torch.ones(5, 1), torch.full((5, 1), float(zero_point)))
    kernels = CpuKernels("int4", 1, isa, stored_int4=True)
    kernels.pack(replace(matrix(quant.dequantise(torch.randint(-8, 8, (5, 64)).float(), 0)), quant=quant))
    assert list(kernels.packed_bytes) == ["int8"]


def test_int4_keeps_a_lone_weight(isa):
    def operation(kernels, ops, rows):
        return ops.linear(rows, kernels.pack(matrix(torch.eye(64))), None)

    found, _ = run(kernels := CpuKernels("int4", 1, isa), torch.eye(64), operation, whole(64))
    torch.testing.assert_close(found, torch.eye(64), rtol=0, atol=0.08 if kernels.has_trellis else 0.02)


def test_the_trellis_errs_less_than_groups_and_holds_any_size_of_weight(isa):
    if not CpuKernels("int4", 1, isa).has_trellis:
        pytest.skip("these kernels have no trellis")
    sizes, values = torch.tensor([1e-15, 1e-3, 1, 1e25]).repeat(9)[:, None], torch.randn(36, 448)

    def held(values, has_trellis):
        (kernels := CpuKernels("int4", 2, isa)).has_trellis = has_trellis
        weight = kernels.pack(matrix(rotate(values)))
        assert kernels.describe().get("trellis", False) == has_trellis
        return run(
            kernels, rotate(torch.eye(448)), lambda _, ops, rows: ops.linear(rows, weight, None), whole(448)
        )[0].T

    trellis, groups = (
        (held(values * sizes, each) / sizes - values).square().mean() for each in (True, False)
    )
    assert trellis < 0.007 < 0.008 < groups
    zeros, nans = held(torch.tensor([[0.0], [math.nan]]).repeat(1, 448), True)
    assert (zeros == 0).all() and nans.isnan().all()


@pytest.mark.parametrize("dtype", ["int8", "int7", "int4"])
def test_a_row_that_overflows_in_the_rotation_gives_no_plausible_number(isa, dtype):
    inputs = torch.randn(2, 128)
    inputs[0, :64] = 1e37

    def operation(kernels, ops, rows):
        return ops.linear(rows, kernels.pack(random_matrix(9, 128)), None)

    found, _ = run(CpuKernels(dtype, 1, isa), inputs, operation, whole(2))
    assert found.isfinite().sum(dim=1).tolist() == [0, 9]


@each_dtype
@emulated
def test_silu_holds_at_extremes(isa, dtype):
    bias = torch.tensor([-1e30, -1e4, -200, -88, -20, -1, 0, 1, 20, 88, 200, 1e4, 1e30])
    gate, up = matrix(torch.zeros(13, 4), bias), matrix(torch.zeros(13, 4), torch.ones(13))

    def operation(kernels, ops, inputs):
        return ops.gated_linear(inputs, kernels.pack_gated(gate, up), random_norm(4))

    found, _ = run(CpuKernels(dtype, 1, isa), torch.zeros(1, 4), operation, whole(1))
    torch.testing.assert_close(found[0], torch.nn.functional.silu(bias), rtol=1e-3, atol=1e-6)


@emulated
def test_the_widest_int8_sums_do_not_overflow(isa):
    values = rotate(torch.ones(1, 53_248))  # Llama-3.1-405B's widest; rotated again, all take the top step

    def operation(kernels, ops, rows):
        return ops.linear(rows, kernels.pack(matrix(values)), None)

    assert_like_reference(isa, "int8", values, operation, whole(1))


@each_weight_dtype
@pytest.mark.parametrize("weights", [random_matrix, pruned_matrix, two_of_four_matrix])
@emulated(weights=[random_matrix])
def test_linear_is_the_same_bit_for_bit_in_any_batch(isa, dtype, weights):
    gate, up, norm, inputs = weights(70, 200), weights(70, 200), random_norm(200), torch.randn(300, 200)

    def operation(kernels, ops, rows):
        return ops.gated_linear(rows, kernels.pack_gated(gate, up), norm)

    together, _ = run(CpuKernels(dtype, 1, isa), inputs, operation, whole(300))
    starts = [row * (row + 1) // 2 for row in range(25)]
    steps = [[Chunk(list(range(a, b)), 0, [[0]], True, False)] for a, b in pairwise(starts)]
    assert torch.equal(run(CpuKernels(dtype, 7, isa), inputs, operation, steps)[0], together)


@pytest.mark.parametrize("width", [64, 576, 53_248])
def test_int8_products_of_a_vector_with_itself_do_not_overflow(isa, width):
    """The worst case for sums in 16 bits, with strands of every density and sign."""
    density = torch.tensor([0.03, 0.06, 0.12, 0.25, 0.5, 1]).repeat(4)[:, None]
    values = (torch.rand(24, width) < density).float()
    values[6:12] *= -1
    values[12:18] *= torch.randn(6, width).sign()
    values[18:] *= torch.randn(6, width)
    values[:, 0] = 1
    values = rotate(values)

    def operation(kernels, ops, rows):
        return ops.linear(rows, kernels.pack(matrix(values)), None)

    found, _ = run(CpuKernels("int8", 2, isa), values, operation, whole(24))
    lengths = values.norm(dim=1)
    assert ((found - values @ values.T).abs() / lengths / lengths[:, None]).max() < 0.02
