"""What a submission says of the rounding, held to what each instruction set's kernels do."""

import re

import pytest
import torch

from sut.engine.kernels.cpu import CpuKernels, account, extension, supported_isas
from sut.engine.kernels.formats import FORMATS, INTEGERS
from sut.engine.kernels.quantisers import rotate
from tests.engine.operations import matrix, run, whole

each_isa = pytest.mark.parametrize("isa", supported_isas())


def product(isa, dtype, inputs, weights):
    """Both are given, and rounded, as they are after the rotation."""

    def operation(kernels, ops, rows):
        return ops.linear(rows, kernels.pack(matrix(rotate(weights))), None)

    kernels = CpuKernels(dtype, 1, isa)
    kernels.has_trellis = False
    return run(kernels, rotate(inputs), operation, whole(len(inputs)))[0]


@each_isa
def test_int4_tries_the_scales_that_it_states(isa):
    stated = re.search(r"of (\d+) that put level -8 at (\d+)% to (\d+)%", account("int4", isa))
    count, most, least = map(int, stated.groups())
    # Each channel has a largest value of -1, and its others lie on the levels of one scale.
    percents = torch.arange(50, 116, 5)
    weights = (torch.arange(128) % 14 - 6) * percents[:, None] / 800
    weights[:, 0] = -1
    held = product(isa, "int4", torch.eye(128), weights).T
    steps = [row[row > 1e-3].min() for row in held]
    chosen = {5 * round(160 * float(step)) for step in steps}  # the rounded inputs are a little off
    assert chosen == set(torch.linspace(least, most, count).round().int().tolist())


@each_isa
@pytest.mark.parametrize("dtype", INTEGERS)
def test_small_activations_are_lost_only_where_a_token_is_said_to_have_one_scale_of_a_byte(isa, dtype):
    inputs, weights = torch.zeros(1, 256), torch.zeros(1, 256)
    inputs[0, 0], inputs[0, 200], weights[0, [8, 9, 72, 136, 200]] = 1, 1 / 300, 1
    lost = float(product(isa, dtype, inputs, weights)) < 0.5 / 300
    assert lost == bool(re.search(r"\b[78].bits?, with one scale per token\.", account(dtype, isa)))


def test_every_format_of_the_cpu_has_kernels():
    assert {name for name in FORMATS if not extension().rounding("portable", name)} == {
        "float16",
        "fp8",
        "int4_trellis",
    }


def test_kernels_of_another_machine_are_not_described():
    assert "not described" in account("int8", "risc-v")


@each_isa
def test_the_rotation_is_as_wide_as_stated(isa):
    """A lone value is rounded without error to its neighbours, unless its span has other values."""
    widest = int(re.search(r"transforms of up to (\d+) points", account("int8", isa))[1])
    weights = torch.full((1, 2 * widest), 1e-9)  # zeros would count as pruned
    weights[0, :64] = torch.arange(64.0).square().sin()
    weights[0, [widest // 2, widest]] = 3

    def operation(kernels, ops, rows):
        return ops.linear(rows, kernels.pack(matrix(weights)), None)

    inputs = torch.eye(2 * widest)[[first + at for first in (widest // 2, widest) for at in range(1, 64)]]
    before, after = run(CpuKernels("int8", 1, isa), inputs, operation, whole(126))[0].abs().chunk(2)
    assert before.max() > 1e-5 > after.max()
