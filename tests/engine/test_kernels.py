"""The ends of a C++ pass, on each instruction set: its checks, the embedding and the choice of tokens."""

import math
import time
from dataclasses import replace

import pytest
import torch

from qsl import InputError
from sut.engine.kernels import Chunk, Norm
from sut.engine.kernels.cpu import CpuKernels, chosen_isa, supported_isas
from sut.engine.kernels.reference import ReferenceKernels
from tests.engine.operations import (
    assert_like_reference,
    each_weight_dtype,
    matrix,
    random_matrix,
    random_norm,
    run,
    whole,
)

pytestmark = [pytest.mark.parametrize("isa", supported_isas())]
emulated = pytest.mark.emulated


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
    centre, scales = 0.3 * torch.randn(70), 0.5 + torch.rand(70)
    for each in (matrix(head), replace(matrix(head - centre), centre=centre, input_scales=scales)):
        assert argmax(CpuKernels("int8", 3, isa), inputs, each) == expected


@each_weight_dtype
@pytest.mark.parametrize("normed", [False, True])
@emulated(normed=[False])
def test_input_scales_round_as_if_the_inputs_had_them(isa, dtype, normed):
    weights, scales = random_matrix(40, 70), (-2.0) ** torch.randint(-3, 4, [70])
    inputs, norm = torch.randn(9, 70), random_norm(70) if normed else None

    def product(weights, inputs, norm):
        def operation(kernels, ops, rows):
            return ops.linear(rows, kernels.pack(weights), norm)

        return run(CpuKernels(dtype, 2, isa), inputs, operation, whole(9))[0]

    scaled = (inputs, norm._replace(gain=norm.gain / scales)) if normed else (inputs / scales, None)
    expected = product(matrix(weights.read(0, 40) * scales, weights.bias), *scaled)
    assert torch.equal(product(replace(weights, input_scales=scales), inputs, norm), expected)
    with pytest.raises(ValueError, match="each column or channel needs a value"):
        product(replace(weights, input_scales=scales[1:]), inputs, norm)


@each_weight_dtype
@emulated
def test_argmax_never_picks_padding_and_reports_nan(isa, dtype):
    head = matrix(torch.zeros(3, 8), torch.tensor([-3.0, -1.0, -2.0]))
    inputs = torch.ones(2, 8)
    inputs[1, 5] = math.nan
    for kernels in (CpuKernels(dtype, 2, isa), ReferenceKernels(dtype)):
        assert argmax(kernels, inputs, head) == [1, -1]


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
