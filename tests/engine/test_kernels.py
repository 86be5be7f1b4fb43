"""Each C++ kernel, on each instruction set that this machine runs, against its PyTorch reference."""

import math
import time
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from qsl import InputError
from sut.engine.kernels import AttentionSpec, CacheSpec, Chunk, Norm
from sut.engine.kernels.cpu import CpuKernels, chosen_isa, supported_isas
from sut.engine.kernels.matrix import QuantParams
from sut.engine.kernels.quantisers import rotate
from sut.engine.kernels.reference import ReferenceKernels
from tests.engine.operations import (
    TOLERANCE,
    assert_like_reference,
    cache_spec,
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


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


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

    found, _ = run(CpuKernels("int4", 1, isa), torch.eye(64), operation, whole(64))
    torch.testing.assert_close(found, torch.eye(64), rtol=0, atol=0.02)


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


@each_weight_dtype
@pytest.mark.parametrize("width", [3, 64, 130])
@pytest.mark.parametrize("is_head", [False, True])
@emulated(width=[130])
def test_embed(isa, dtype, width, is_head):
    table, offset = matrix(torch.randn(70, width)), torch.randn(width)

    def operation(kernels, ops, _):
        return ops.embed(kernels.pack_vocabulary(table, is_head), offset)

    steps = [[Chunk([69, 0, 33, 33, 16], 0, [[0]], True, False)]]
    assert_like_reference(isa, dtype, torch.zeros(70, 1), operation, steps)


def test_sampled_rows(isa):
    chunks = [
        Chunk([0, 1, 2], 0, [[0]], 2, False),
        Chunk([3], 0, [[1]], False, False),
        Chunk([4], 0, [[2]], True, False),
    ]
    inputs = torch.randn(5, 9)
    for kernels in (CpuKernels("float32", 2, isa), ReferenceKernels("float32")):
        found, _ = run(kernels, inputs, lambda _, ops, rows: ops.sampled_rows(rows), [chunks])
        assert torch.equal(found, inputs[[1, 2, 4]])


def argmax(kernels, inputs, head, eos=(), bans=None):
    chunks = [Chunk([row], 0, [[0]], True, bool(bans and bans[row])) for row in range(len(inputs))]

    def operation(kernels, ops, rows):
        weight, norm = kernels.pack_vocabulary(head, is_head=True), Norm(torch.ones(head.width), 1e-5)
        ops.sample_linear(ops.sampled_rows(rows), weight, norm, eos)

    return run(kernels, inputs, operation, [chunks])[1]


@each_weight_dtype
@emulated
def test_argmax_takes_the_lowest_of_ties_and_honours_bans(isa, dtype):
    head = torch.randn(1001, 70)
    head[[500, 999]] = head[40].clone()
    inputs = head[[1000, 999, 40, 0, 7]]
    for kernels in (CpuKernels(dtype, 3, isa), ReferenceKernels(dtype)):
        assert argmax(kernels, inputs, matrix(head), eos=[40], bans=[1, 0, 1, 0, 0]) == [1000, 40, 500, 0, 7]


@emulated
def test_int8_argmax_tells_apart_logits_closer_than_its_steps(isa):
    head = torch.randn(300, 70).bfloat16().float()
    head[1::2] = head[::2]
    head[::2, 0], head[1::2, 0] = 1, 1 + 2**-7  # pairs that differ in one value's last bit
    inputs = head[:40].clone()
    inputs[::3, 0] = -1
    expected = (inputs.double() @ head.double().T).argmax(dim=1).tolist()
    assert argmax(CpuKernels("int8", 3, isa), inputs, matrix(head)) == expected


@emulated
def test_the_widest_int8_sums_do_not_overflow(isa):
    values = rotate(torch.ones(1, 53_248))  # Llama-3.1-405B's widest; rotated again, all take the top step

    def operation(kernels, ops, rows):
        return ops.linear(rows, kernels.pack(matrix(values)), None)

    assert_like_reference(isa, "int8", values, operation, whole(1))


@each_weight_dtype
@emulated
def test_argmax_never_picks_padding_and_reports_nan(isa, dtype):
    head = matrix(torch.zeros(3, 8), torch.tensor([-3.0, -1.0, -2.0]))
    inputs = torch.ones(2, 8)
    inputs[1, 5] = math.nan
    for kernels in (CpuKernels(dtype, 2, isa), ReferenceKernels(dtype)):
        assert argmax(kernels, inputs, head) == [1, -1]


def attention_steps(cuts):
    """Two interleaved sequences on scattered pages. The first is cut at `cuts`."""
    tables = [[9, 2, 14, 5, 0, 11, 7, 3, 12, 1], [4, 13]]
    steps = [[Chunk(list(range(a, b)), a, [tables[0]], True, False)] for a, b in pairwise([0, *cuts])]
    return [[*steps[0], Chunk(list(range(300, 340)), 0, [tables[1]], True, False)], *steps[1:]]


def attention_case(heads, kv_heads, head_dim, window, norms):
    query_norm, key_norm = (random_norm(head_dim), random_norm(head_dim)) if norms else (None, None)
    inputs = torch.randn(340, (heads + 2 * kv_heads) * head_dim)
    inputs[::7, -head_dim:] *= 0.01  # like the values of an attention sink
    inputs[5] = 0

    def operation(kernels, ops, rows):
        return ops.attention(rows, AttentionSpec(0, window, query_norm, key_norm))

    return inputs, operation, cache_spec(heads, kv_heads, head_dim)


ODD_HEADS, MANY_HEADS = (2, 2, 6, None, True), (16, 1, 32, 1, False)
each_attention = pytest.mark.parametrize(
    "case", [(9, 3, 64, None, False), ODD_HEADS, (7, 1, 80, 50, True), MANY_HEADS, (2, 1, 256, 130, False)]
)


@each_dtype
@each_attention
@emulated(case=[ODD_HEADS, MANY_HEADS])
def test_attention(isa, dtype, case):
    inputs, operation, shape = attention_case(*case)
    steps = attention_steps([127, 128, 129, 170, 298, 299, 300])
    assert_like_reference(isa, dtype, inputs, operation, steps, shape, tolerance=3 * TOLERANCE[dtype])


@each_dtype
def test_attention_with_sinks_and_a_scale(isa, dtype):
    inputs, _, shape = attention_case(6, 2, 20, None, False)
    spec = AttentionSpec(0, 150, scale=0.1, sinks=torch.tensor([-200.0, -1, 0, 2, 6, 200]))
    steps, operation = attention_steps([1, 130, 299, 300]), lambda _, ops, rows: ops.attention(rows, spec)
    assert_like_reference(isa, dtype, inputs, operation, steps, shape, tolerance=3 * TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("heads", "latent", "rotary"), [(5, 37, 10), (14, 512, 64)])
@emulated(heads=[5])
def test_latent_attention(isa, dtype, heads, latent, rotary):
    shape = cache_spec(heads, 1, latent + rotary, latent=latent)
    spec = AttentionSpec(0, key_norm=random_norm(latent), scale=latent**-0.5)
    tables = [matrix(torch.randn(340, width)) for width in (heads * latent, heads * rotary)]

    def operation(kernels, ops, kv):
        queries = [ops.embed(kernels.pack(table), torch.zeros(table.width)) for table in tables]
        return ops.latent_attention(*queries, kv, spec)

    inputs, steps = torch.randn(340, latent + rotary), attention_steps([127, 129, 130, 161])
    assert_like_reference(isa, dtype, inputs, operation, steps, shape, tolerance=3 * TOLERANCE[dtype])


@each_dtype
def test_each_group_of_layers_has_its_own_shape_rope_and_pages(isa, dtype):
    (first,), (second,) = cache_spec(6, 2, 16).groups, cache_spec(3, 1, 32, pages=40).groups
    shape = CacheSpec([first, replace(second, layers=(1,))])
    steps = [
        [chunk._replace(tables=[*chunk.tables, [39 - page for page in chunk.tables[0]]]) for chunk in chunks]
        for chunks in attention_steps([130, 299, 300])
    ]
    inputs = torch.randn(340, 160)
    for shown in range(3):

        def operation(kernels, ops, rows, shown=shown):
            return [ops.attention(rows, AttentionSpec(layer)) for layer in range(3)][shown]

        assert_like_reference(isa, dtype, inputs, operation, steps, shape, tolerance=3 * TOLERANCE[dtype])


@each_dtype
def test_attention_that_is_not_causal(isa, dtype):
    inputs, operation, shape = attention_case(6, 2, 16, None, True)
    steps, shape = attention_steps([120, 136, 300]), replace(shape, causal=False)
    assert_like_reference(isa, dtype, inputs, operation, steps, shape, tolerance=3 * TOLERANCE[dtype])


@each_dtype
@each_attention
@emulated(isa=["neon-i8mm"], case=[ODD_HEADS])
def test_attention_is_the_same_bit_for_bit_however_it_is_cut(isa, dtype, case):
    inputs, operation, shape = attention_case(*case)
    at_once, _ = run(CpuKernels(dtype, 1, isa), inputs, operation, attention_steps([300]), shape)
    for threads, cuts in [(2, [1, *range(2, 301)]), (5, [1, 38, 131, 257, 258, 300])]:
        stale = [[Chunk(list(range(20, 340)), 0, [list(range(10))], True, False)]]
        pieces, _ = run(
            CpuKernels(dtype, threads, isa), inputs, operation, stale + attention_steps(cuts), shape
        )
        assert torch.equal(torch.cat([pieces[320:321], pieces[361:]]), at_once[:300])


def long_steps(cuts):
    table = [7 * page % 40 for page in range(40)]
    return [[Chunk(list(range(a, b)), a, [table], True, False)] for a, b in pairwise([0, *cuts])]


@pytest.mark.parametrize(("dtype", "window"), [("int8", None), ("int8", 700), ("float32", None)])
@emulated(isa=["amx"], dtype=["int8"], window=[700])
def test_long_attention_is_like_the_reference_and_the_same_however_it_is_cut(isa, dtype, window):
    """Far segments may have weights of 8 bits, and a task joins tiles."""
    inputs, shape = torch.randn(1250, 5 * 16), cache_spec(3, 1, 16, pages=40, positions=1250)
    inputs[600:, 48:64] *= torch.linspace(1, 4, 650)[:, None]  # so that later keys raise the largest score

    def operation(kernels, ops, rows):
        return ops.attention(rows, AttentionSpec(0, window))

    steps = long_steps([300, 750, 1250])
    joined, _ = run(CpuKernels(dtype, 1, isa), inputs, operation, steps, shape)
    cuts = [319, 320, 321, 449, 900, 1215, 1216, 1217, 1250]
    assert torch.equal(run(CpuKernels(dtype, 5, isa), inputs, operation, long_steps(cuts), shape)[0], joined)
    assert_like_reference(isa, dtype, inputs, operation, steps, shape, tolerance=3 * TOLERANCE[dtype])


@each_dtype
@emulated(dtype=["int8"])
def test_attention_for_the_sampled_rows_alone_gives_them_the_same(isa, dtype):
    inputs, _, shape = attention_case(6, 2, 16, None, False)
    steps = [
        [chunk._replace(samples=samples) for chunk in chunks]
        for chunks, samples in zip(attention_steps([50, 130, 140]), [1, 0, 5], strict=True)
    ]

    def sampled_rows(sampled_only):
        def operation(kernels, ops, rows):
            ops.attention(rows, AttentionSpec(0))
            return ops.sampled_rows(ops.attention(rows, AttentionSpec(1, 40, sampled_only=sampled_only)))

        return run(CpuKernels(dtype, 2, isa), inputs, operation, steps, shape)[0]

    assert torch.equal(sampled_rows(True), sampled_rows(False))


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


@pytest.mark.parametrize(
    ("chunk", "message"),
    [
        (Chunk([4], 0, [[0]], True, False), "vocabulary"),
        (Chunk([-1], 0, [[0]], True, False), "vocabulary"),
        (Chunk([0], 0, [[16]], True, False), "outside the KV cache"),
        (Chunk([0], 32, [[0]], True, False), "block table"),
        (Chunk([0], 512, [[0] * 17], True, False), "RoPE table"),
        (Chunk([0], 0, [[0]], 2, False), "rows that it lacks"),
        (Chunk([0], 0, [], True, False), "each group"),
        (Chunk([], 0, [[0]], True, False), "empty"),
        (Chunk([0] * 513, 0, [[0] * 17], True, False), "more rows"),
    ],
)
def test_steps_are_checked_before_memory_is_touched(isa, chunk, message):
    with pytest.raises(ValueError, match=message):
        run(CpuKernels("int8", 1, isa), torch.zeros(4, 6), lambda _, ops, rows: rows, [[chunk]])


def test_a_weight_of_another_width_is_refused(isa):
    def operation(kernels, ops, rows):
        return ops.linear(rows, kernels.pack(random_matrix(4, 7)), random_norm(7))

    with pytest.raises(ValueError, match="width differs"):
        run(CpuKernels("int8", 1, isa), torch.zeros(4, 6), operation, whole(1))


def test_sut_isa_forces_the_instruction_set(isa, monkeypatch):
    monkeypatch.setenv("SUT_ISA", isa.upper())
    assert CpuKernels("int8", 1).isa == isa
    monkeypatch.setenv("SUT_ISA", "sse9")
    with pytest.raises(InputError, match=isa):
        chosen_isa()


def test_idle_threads_sleep(isa):
    kernels = CpuKernels("int8", 4, isa)
    kernels.pack(random_matrix(256, 64))
    time.sleep(0.3)  # torch's own threads spin for a while too
    before = time.process_time()
    time.sleep(0.2)
    assert time.process_time() - before < 0.1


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
