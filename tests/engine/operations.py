"""Running one operation on the C++ kernels and on their reference."""

import math

import pytest
import torch

from sut.engine.kernels import CacheGroup, CacheSpec, Chunk, Norm
from sut.engine.kernels.cpu import CpuKernels
from sut.engine.kernels.matrix import Matrix
from sut.engine.kernels.reference import ReferenceKernels

DTYPES = ["float32", "bfloat16", "int8"]
# Relative to a row's size. bfloat16 activations are rounded on one instruction set and not on the others;
# in int8 a value that lies between two steps may round either way.
TOLERANCE = {"float32": 1e-5, "bfloat16": 1e-2, "int8": 4e-3, "int7": 8e-3, "int4": 4e-3}

each_dtype = pytest.mark.parametrize("dtype", DTYPES)
each_weight_dtype = pytest.mark.parametrize("dtype", [*DTYPES, "int7", "int4"])


def matrix(values, bias=None):
    return Matrix(*values.shape, lambda first, end: values[first:end], bias)


def random_matrix(channels, width):
    return matrix(torch.randn(channels, width) / math.sqrt(width), torch.randn(channels))


def random_norm(width):
    return Norm(1 + 0.3 * torch.randn(width), 1e-5)


def cache_spec(heads=1, kv_heads=1, head_dim=2, pages=16, latent=0, positions=512):
    angles = torch.rand(positions, (head_dim - latent) // 2, generator=torch.Generator().manual_seed(0)) * 6
    return CacheSpec(
        [CacheGroup(heads, kv_heads, head_dim, pages, torch.cat([angles.cos(), angles.sin()], dim=1), latent)]
    )


def whole(rows):
    return [[Chunk(list(range(rows)), 0, [list(range(16))], True, False)]]


def run(kernels, inputs, operation, steps, shape=None):
    """Feeds rows of `inputs`, by token, to operation(kernels, ops, rows). Returns rows and tokens."""
    native = isinstance(kernels, CpuKernels)
    exact = CpuKernels("float32", 1, kernels.isa) if native else ReferenceKernels("float32")
    table, outputs = exact.pack(matrix(inputs)), []

    def forward(ops):
        outputs[:] = [operation(kernels, ops, ops.embed(table, torch.zeros(inputs.shape[1])))]

    step = kernels.build(forward, shape or cache_spec(), 512)
    rows, tokens = [], []
    for chunks in steps:
        tokens += step(chunks).tokens
        if outputs[0] is not None:
            rows.append(torch.from_numpy(step.read(outputs[0])) if native else outputs[0])
    return torch.cat(rows) if rows else None, tokens


def assert_like_reference(isa, dtype, *arguments, tolerance=None):
    kernels = CpuKernels(dtype, 3, isa)
    wide_inputs = kernels.short_sums or isa == "portable"
    sparse = kernels.expands_sparse, kernels.gathers_sparse
    reference = ReferenceKernels(dtype, None, wide_inputs, *sparse, kernels.short_sums, kernels.has_trellis)
    (found, _), (expected, _) = run(kernels, *arguments), run(reference, *arguments)
    assert found.shape == expected.shape
    has_int7_inputs = dtype == "int4" and kernels.has_trellis
    tolerance = (tolerance or TOLERANCE[dtype]) * (2 if has_int7_inputs else 1)
    sizes = expected.norm(dim=1).clamp(min=expected.norm(dim=1).mean())
    assert ((found - expected).norm(dim=1) / sizes).max() < tolerance
    return kernels
