"""The gated delta net's kernel, and the slots of its state."""

import random
from dataclasses import replace

import pytest
import torch

from sut.engine.kernels import Chunk, DeltaNetSpec, Norm, StateSlots
from sut.engine.kernels.cpu import CpuKernels, supported_isas
from tests.engine.operations import assert_like_reference, cache_spec, matrix, run

TOKENS, DRAFTS = 150, 40
SHAPE = replace(cache_spec(), slots=4, drafts=DRAFTS)
each_isa = pytest.mark.parametrize("isa", supported_isas())


def delta_net(key_heads=2, heads=4, key_dim=19, value_dim=70, taps=4):
    """Inputs, and an operation that splits them into the two kinds of rows."""
    torch.manual_seed(0)
    channels, values = 2 * key_heads * key_dim + heads * value_dim, heads * value_dim
    rates, norm = torch.logspace(-2, 2, heads), Norm(1 + 0.3 * torch.randn(values), 1e-5)
    spec = DeltaNetSpec(0, key_heads, heads, key_dim, value_dim, torch.randn(channels, taps), rates, norm)
    parts = torch.eye(channels + values + 2 * heads).split(channels + values)

    def operation(kernels, ops, rows):
        return ops.delta_net(*(ops.linear(rows, kernels.pack(matrix(part)), None) for part in parts), spec)

    return torch.randn(TOKENS, parts[0].shape[1]), operation


def chunk(start, end, *slots, tokens=None):
    return Chunk(tokens or [*range(start, end)], start, [range(16)], 0, False, slots=StateSlots(*slots))


@each_isa
@pytest.mark.parametrize(
    "sizes", [(2, 4, 19, 70, 4), (1, 3, 128, 128, 4), (3, 3, 2, 5, 1), (1, 2, 33, 16, 2)]
)
def test_it_equals_the_reference(isa, sizes):
    steps = [[chunk(0, 70, 1, None, [(32, 2)]), chunk(0, 1, 0)], [chunk(70, 71, 1), chunk(32, 40, 0, 2)]]
    assert_like_reference(isa, "float32", *delta_net(*sizes), steps, SHAPE, tolerance=1e-4)


@each_isa
def test_no_bit_depends_on_chunks_copies_or_tokens_that_were_taken_back(isa):
    arguments, generator = delta_net(), random.Random(0)
    whole, _ = run(CpuKernels("float32", 1, isa), *arguments, [[chunk(0, TOKENS, 0)]], SHAPE)
    steps, positions, start, own, source = [], [], 0, 0, None
    while len(steps) < 80:
        end = min(start + generator.choice([1, 1, 2, 5, 33, 70]), TOKENS)
        wrong = generator.choices(range(TOKENS), k=generator.choice([0, 0, 1, 3, DRAFTS - 2]))
        saved, others = generator.randint(start + 1, end), sorted({0, 1, 2, 3} - {own, source})
        slots = own, source, [(saved, others[0])], len(wrong) + generator.randint(0, 2)
        steps.append([chunk(start, end, *slots, tokens=[*range(start, end), *wrong])])
        positions += [*range(start, end), *[-1] * len(wrong)]
        start, source = generator.choice([(end, None), (saved, others[0])])
        start %= TOKENS
    found, _ = run(CpuKernels("float32", 3, isa), *arguments, steps, SHAPE)
    positions = torch.tensor(positions)
    assert torch.equal(found[positions >= 0], whole[positions[positions >= 0]])


def test_a_draft_of_several_steps_is_taken_back():
    kernels, arguments = CpuKernels("float32", 2), delta_net()
    wrong = [
        [chunk(10 + at, 11 + at, 0, None, (), at + 1, tokens=[10 if at == 0 else 99])] for at in range(4)
    ]
    found, _ = run(kernels, *arguments, [[chunk(0, 10, 0)], *wrong, [chunk(11, 20, 0)]], SHAPE)
    assert torch.equal(found[-9:], run(kernels, *arguments, [[chunk(0, 20, 0)]], SHAPE)[0][-9:])


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ([chunk(9, 12, 0)], "not that of the chunk's start"),
        ([chunk(11, 12, 0)], "not that of the chunk's start"),
        ([chunk(10, 12, 1)], "not that of the chunk's start"),
        ([chunk(10, 12, 4)], "outside the cache"),
        ([chunk(10, 12, 1, -1)], "outside the cache"),
        ([chunk(10, 12, 0)._replace(slots=None)], "outside the cache"),
        ([chunk(10, 12, 0), chunk(0, 1, 0)], "twice"),
        ([chunk(10, 12, 1, 0), chunk(0, 1, 0)], "a state that it copies"),
        ([chunk(10, 12, 0, None, [(13, 1)])], "outside its chunk"),
        ([chunk(10, 12, 0, None, (), DRAFTS + 1)], "no room"),
    ],
)
def test_a_step_that_would_read_a_wrong_state_is_refused(step, message):
    with pytest.raises(ValueError, match=message):
        run(CpuKernels("float32", 1), *delta_net(), [[chunk(0, 10, 0)], step], SHAPE)


@each_isa
@pytest.mark.parametrize("gates", [1, 37])
def test_the_sigmoid_gate_equals_the_reference(isa, gates):
    weight = matrix(3 * torch.randn(gates, 37, generator=torch.Generator().manual_seed(0)) / 6)

    def operation(kernels, ops, rows):
        ops.sigmoid_gate(rows, ops.linear(rows, kernels.pack_exact(weight), None))
        return rows

    assert_like_reference(isa, "float32", torch.randn(9, 37), operation, [[chunk(0, 9, 0)]])
