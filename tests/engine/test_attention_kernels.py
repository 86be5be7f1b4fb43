"""The C++ attention, on each instruction set that this machine runs, against its reference."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from sut.engine.kernels import AttentionSpec, CacheSpec, Chunk
from sut.engine.kernels.cpu import CpuKernels, supported_isas
from tests.engine.operations import (
    TOLERANCE,
    assert_like_reference,
    cache_spec,
    each_dtype,
    matrix,
    random_norm,
    run,
)

pytestmark = [pytest.mark.parametrize("isa", supported_isas())]
emulated = pytest.mark.emulated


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


@emulated
def test_a_mean_query_is_not_rounded(isa):
    means, inputs = 10 * torch.randn(2, 20), torch.randn(340, 10 * 20)
    inputs[:, :120] += means.repeat_interleave(3, 0).flatten()
    shape = cache_spec(6, 2, 20)
    shape.groups[0].rotary[:] = torch.arange(20) < 10  # nothing turns

    def attended(dtype, means):
        spec, steps = AttentionSpec(0, scale=0.2, query_means=means), attention_steps([130, 299, 300])
        kernels = CpuKernels(dtype, 2, isa)
        return run(kernels, inputs, lambda _, ops, rows: ops.attention(rows, spec), steps, shape)[0]

    true = attended("float32", None)
    assert torch.equal(attended("float32", means), true)
    assert (attended("int8", means) - true).norm() < 0.4 * (attended("int8", None) - true).norm()
    with pytest.raises(ValueError, match="each KV head needs a mean query"):
        attended("int8", means[:1])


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
    for threads, cuts in [(2, [1, *range(2, 301)]), (5, [1, 38, 131, 257, 258, 261, 265, 300])]:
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
