"""The C++ kernels of experts, MXFP4 and drawing, on each instruction set, against their reference."""

import math
import random
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch

from sut.engine.kernels import (
    AttentionSpec,
    CacheGroup,
    CacheSpec,
    Chunk,
    Clamp,
    Experts,
    Norm,
    Routing,
    SamplingParams,
)
from sut.engine.kernels.cpu import CpuKernels, supported_isas
from sut.engine.kernels.matrix import Matrix
from sut.engine.kernels.reference import ReferenceKernels
from sut.engine.weights.loader import mxfp4_values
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


def mxfp4_matrix(channels, width, pairs=None):
    pairs = torch.randint(256, (channels, width // 2), dtype=torch.uint8) if pairs is None else pairs
    exponents = torch.randint(117, 124, (channels, width // 32), dtype=torch.uint8)
    values = matrix(mxfp4_values(pairs, exponents), torch.randn(channels))
    return replace(values, read_mxfp4=lambda first, end: (pairs[first:end], exponents[first:end]))


@each_weight_dtype
@emulated(dtype=["float32", "int8", "int4"])
def test_mxfp4_keeps_its_own_values_in_a_quarter_of_bfloat16s_bytes(isa, dtype):
    weights, kernels = replace(mxfp4_matrix(64, 192), bias=None), CpuKernels(dtype, 2, isa)
    found, _ = run(
        kernels,
        torch.eye(192),
        lambda _, ops, rows: ops.linear(rows, kernels.pack(weights), None),
        whole(192),
    )
    torch.testing.assert_close(found.T, weights.read(0, 64), rtol=1e-6, atol=0)
    assert kernels.packed_bytes.total() == 64 * 192 * 4.25 / 8


@emulated
def test_the_largest_mxfp4_products_do_not_overflow(isa):
    sixes = torch.tensor([[0x77, 0x77], [0xFF, 0xFF], [0x77, 0xFF], [0xF7, 0xF7]], dtype=torch.uint8)
    weights, kernels = (
        replace(mxfp4_matrix(4, 64, sixes.repeat(1, 16)), bias=None),
        CpuKernels("int8", 1, isa),
    )
    inputs = weights.read(0, 4).sign()
    found, _ = run(
        kernels, inputs, lambda _, ops, rows: ops.linear(rows, kernels.pack(weights), None), whole(4)
    )
    torch.testing.assert_close(found, inputs @ weights.read(0, 4).T)


@pytest.mark.parametrize("dtype", ["int8", "int7", "int4", "bfloat16"])
@pytest.mark.parametrize("make", [random_matrix, mxfp4_matrix])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
@emulated(bad=[math.nan])
def test_one_bad_input_spoils_its_whole_row_even_without_a_norm(isa, dtype, make, bad):
    weights, kernels, inputs = make(4, 256), CpuKernels(dtype, 1, isa), torch.randn(8, 256)
    inputs[range(7), [0, 5, 63, 64, 130, 200, 255]] = bad
    found, _ = run(
        kernels, inputs, lambda _, ops, rows: ops.linear(rows, kernels.pack(weights), None), whole(8)
    )
    assert not found[:7].isfinite().any() and found[7].isfinite().all()


def mixture(count, routing, hidden=96, width=160, weights=random_matrix, clamp=None, favour=None):
    router, norm = random_matrix(count, hidden), random_norm(hidden)
    if favour is not None:
        router.bias[favour] += 50
    bias = 0.1 * torch.randn(count) if routing.sigmoid else None
    parts = [
        [weights(*size) for _ in range(count)] for size in [(width, hidden), (width, hidden), (hidden, width)]
    ]

    def operation(kernels, ops, rows):
        ops.add_experts(rows, Experts(*kernels.pack_experts(router, *parts), routing, bias, clamp), norm)
        return rows

    return operation


MIXTURES = {
    "softmax of the best": lambda: mixture(7, Routing(3), width=45),
    "softmax of all": lambda: mixture(33, Routing(1, normalised=False, scale=9), width=17),
    "grouped": lambda: mixture(12, Routing(4, sigmoid=True, groups=4, kept_groups=2, scale=2.5), width=17),
    "clamped MXFP4": lambda: mixture(4, Routing(2), weights=mxfp4_matrix, clamp=Clamp(1, 1.702)),
    "one takes all": lambda: mixture(5, Routing(1), favour=3),
}
each_mixture = pytest.mark.parametrize("kind", MIXTURES)


@each_weight_dtype
@each_mixture
@emulated(kind=["clamped MXFP4"], dtype=["int8"])
def test_experts(isa, dtype, kind):
    steps = whole(1) + whole(230)
    assert_like_reference(
        isa, dtype, torch.randn(230, 96), MIXTURES[kind](), steps, tolerance=5 * TOLERANCE[dtype]
    )


@each_weight_dtype
@each_mixture
def test_experts_are_the_same_bit_for_bit_in_any_batch_and_on_either_tile(isa, dtype, kind):
    operation, inputs = MIXTURES[kind](), torch.randn(300, 96)
    together, _ = run(CpuKernels(dtype, 1, isa, winograd=False), inputs, operation, whole(300))
    starts = [row * (row + 1) // 2 for row in range(25)]
    steps = [[Chunk(list(range(a, b)), 0, [[0]], True, False)] for a, b in pairwise(starts)]
    assert torch.equal(run(CpuKernels(dtype, 3, isa, winograd=True), inputs, operation, steps)[0], together)


@pytest.mark.parametrize(("rows", "routing", "favour"), [(1, Routing(4), None), (400, Routing(1), 2)])
def test_every_thread_has_a_task_whether_experts_have_few_rows_or_one_has_all(isa, rows, routing, favour):
    kernels, operation = CpuKernels("int8", 12, isa), mixture(8, routing, favour=favour)
    table = kernels.pack(random_matrix(400, 96))
    step = kernels.build(
        lambda ops: operation(kernels, ops, ops.embed(table, torch.zeros(96))), cache_spec(), 400
    )
    step(whole(rows)[0])
    assert min(step.costs()[name][1] for name in ("gated experts", "down experts")) >= 12


def test_a_row_that_is_no_number_spoils_only_itself(isa):
    inputs = torch.randn(9, 96)
    inputs[4, 7] = math.nan
    found, _ = run(CpuKernels("int8", 2, isa), inputs, MIXTURES["grouped"](), whole(9))
    assert (
        found.isnan().all(dim=1).tolist()
        == found.isnan().any(dim=1).tolist()
        == [row == 4 for row in range(9)]
    )


@each_weight_dtype
def test_head_linear(isa, dtype):
    heads = [random_matrix(37, 13) for _ in range(5)]

    def operation(kernels, ops, rows):
        return ops.head_linear(rows, kernels.pack_heads(heads))

    assert_like_reference(isa, dtype, torch.randn(70, 65), operation, whole(1) + whole(70))


def drawn(kernels, logits, chunks, eos=()):
    """Token n's logits are row n."""
    head, norm = (
        Matrix(logits.shape[1], len(logits), lambda first, end: logits.T[first:end]),
        Norm(torch.ones(len(logits)), 0),
    )

    def operation(kernels, ops, rows):
        gain = norm._replace(gain=norm.gain / len(logits) ** 0.5)
        ops.sample_linear(ops.sampled_rows(rows), kernels.pack_vocabulary(head, is_head=True), gain, eos)

    return run(kernels, torch.eye(len(logits)), operation, [chunks])[1]


@pytest.mark.parametrize(("vocab", "spread"), [(5, 1), (1001, 3), (9000, 0.3), (9000, 6)])
@emulated(vocab=[5, 1001])
def test_draws_give_the_references_tokens(isa, vocab, spread):
    generator, logits = random.Random(vocab), spread * torch.randn(4, vocab)
    logits[1] = logits[1].round()  # many ties

    def chunk(page):
        settings = [[0, 1e-30, 0.5, 1, 1, 30], [0, 0, 1, 3, 4000], [1, 1, 0.95, 0.3, 1e-9], [1, 1, 0.7, 1.8]]
        mask = np.array([generator.choice([0, -1, 0x5A5A5A5A]) for _ in range(vocab // 40)] + [15], np.int32)
        rest = [[0, 0, 0.3, 1], [0, 1.5], [0, -0.75], [0, 3, 9], [(), ((1, 2), (vocab - 1, 4))], [None, mask]]
        draws = [
            SamplingParams(*map(generator.choice, settings), generator.random(), *map(generator.choice, rest))
            for _ in range(4)
        ]
        return Chunk(
            generator.choices(range(4), k=6), 0, [[page]], 4, page % 2 == 0, sampling=draws * (page > 0)
        )

    chunks = [chunk(page) for page in range(16)]
    found, expected = (
        drawn(each, logits, chunks, [2])
        for each in (CpuKernels("float32", 2, isa), ReferenceKernels("float32"))
    )
    assert found == expected


@pytest.mark.parametrize(("vocab", "top", "cap"), [(5, 20, 0), (9000, 3, 0), (1001, 20, 4)])
@emulated(vocab=[5, 1001])
def test_rows_are_scored_by_their_log_softmax(isa, vocab, top, cap):
    logits, kernels = 3 * torch.randn(4, vocab), CpuKernels("float32", 2, isa)
    norm, head = Norm(torch.full([4], 0.5), 0), matrix(logits.T.contiguous())
    table, head = (kernels.pack_vocabulary(each, is_head=False) for each in (matrix(torch.eye(4)), head))

    def forward(ops):
        rows = ops.sampled_rows(ops.embed(table, torch.zeros(4)))
        ops.sample_linear(rows, head, norm, [], torch.ones(4), cap)

    cache = CacheSpec([CacheGroup(1, 1, 16, 4, torch.zeros(128, 16))])
    chunk = Chunk([0, 1, 2, 3] * 30, 0, [[0, 1, 2, 3]], 1, False, logprobs=top, scored=[4] * 117)
    output = kernels.build(forward, cache, 128)([chunk])
    rows = (cap * ((logits + 1) / cap).tanh() if cap else logits).log_softmax(1)[chunk.tokens[2:]]
    for row, token, (logprob, best) in zip(
        rows, [*chunk.scored, *output.tokens], output.logprobs, strict=True
    ):
        assert [value for _, value in best] == pytest.approx(row.topk(min(top, vocab))[0].tolist(), abs=1e-5)
        assert [logprob, best[0][1]] == pytest.approx(row[[token, best[0][0]]].tolist(), abs=1e-5)


@pytest.mark.parametrize("uniform", [0, 1 - 2**-53])
@emulated
def test_the_outermost_draws_take_a_kept_token(isa, uniform):
    logits = torch.zeros(4, 3000)
    logits[0, [700, 2100]] = 1
    chunk = Chunk([0], 0, [[0]], 1, False, sampling=[SamplingParams(1, 2, 1, 1, uniform)])
    assert drawn(CpuKernels("float32", 1, isa), logits, [chunk]) == [2100 if uniform else 700]


@emulated
def test_a_nan_gives_no_token_even_where_it_is_banned(isa):
    logits = torch.zeros(4, 50)
    logits[:, 9] = math.nan
    chunks = [
        Chunk([0], 0, [[0]], 1, True, sampling=[SamplingParams(temperature, 0, 0.5, 2, 0.5)])
        for temperature in (0, 1)
    ]
    for kernels in (CpuKernels("float32", 1, isa), ReferenceKernels("float32")):
        assert drawn(kernels, logits, chunks, [9]) == [-1, -1]


@each_weight_dtype
@emulated(dtype=["int8"])
def test_gelu_experts_and_norms_after_them(isa, dtype):
    gates, ups, downs = ([random_matrix(*size) for _ in range(5)] for size in ((44, 75), (44, 75), (75, 44)))
    router, norms, inputs = random_matrix(5, 75), [random_norm(75) for _ in range(4)], torch.randn(30, 90)

    def operation(kernels, ops, wide):
        rows, weights = ops.columns(wide, 7, 75), kernels.pack_experts(router, gates, ups, downs)
        experts = Experts(*weights, Routing(2), gelu=True, router_norm=norms[0], apart=True)
        ops.add_normed(rows, ops.add_experts(rows, experts, norms[1]), norms[2], kept=0.7)
        ops.add_normed(rows, rows, norms[3], kept=0)
        gated = ops.gated_linear(rows, weights[1][0], norms[0], gelu=True)
        ops.gelu_gate(gated, ops.columns(wide, 46, 44))
        return gated

    assert_like_reference(
        isa, dtype, inputs, operation, whole(1) + whole(30), tolerance=15 * TOLERANCE[dtype]
    )


def test_gelu_holds_far_from_zero(isa):
    values = torch.tensor([[-1e20, -1e6, -40, -9, -1e-20, 0, 3, 9, 40, 1e6, 1e20] + [1] * 11])

    def operation(kernels, ops, rows):
        ops.gelu_gate(gates := ops.columns(rows, 0, 11), ops.columns(rows, 11, 11))
        return gates

    found, _ = run(CpuKernels("float32", 1, isa), values, operation, whole(1))
    torch.testing.assert_close(found, torch.nn.functional.gelu(values[:, :11], approximate="tanh"))


@each_dtype
@pytest.mark.parametrize(("head_dim", "sampled"), [(20, False), (20, True), (512, True)])
@emulated(dtype=["int8"], head_dim=[20], sampled=[True])
def test_attention_that_shares_normed_values_under_long_rope(isa, dtype, head_dim, sampled):
    (first,), (own,) = cache_spec().groups, cache_spec(4, 1, head_dim).groups
    shape = CacheSpec([first, replace(own, layers=(1,), table=0, long_rotary=own.rotary.flip(0))])
    spec = AttentionSpec(1, 100, *(random_norm(head_dim) for _ in "qk"), value_norm=random_norm(head_dim))
    tables = [[*range(8)]], [[*range(8, 16)]]
    steps = [
        [
            Chunk(list(range(140)), 0, tables[0], 2, False),
            Chunk(list(range(9, 50)), 0, tables[1], 0, False, long_rope=True),
        ],
        [Chunk([3, 4, 5], 41, tables[1], 3, False, long_rope=True), Chunk([7, 8], 140, tables[0], 1, False)],
    ]

    def operation(kernels, ops, rows):
        ops.attention(rows, spec)
        queries = ops.columns(ops.sampled_rows(rows) if sampled else rows, head_dim, 4 * head_dim)
        return ops.attention(queries, replace(spec, shares_kv=True))

    inputs = torch.randn(140, 6 * head_dim)
    assert_like_reference(isa, dtype, inputs, operation, steps, shape, tolerance=3 * TOLERANCE[dtype])
