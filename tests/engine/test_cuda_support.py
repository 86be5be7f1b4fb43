"""A field that the GPU's kernels do not list is refused, unless it has its default."""

from collections import namedtuple
from dataclasses import is_dataclass, make_dataclass, replace

import pytest
import torch

from qsl import InputError
from sut.engine.devices.cuda import Cuda
from sut.engine.kernels import (
    AttentionSpec,
    CacheGroup,
    CacheSpec,
    Chunk,
    Norm,
    NotOnThisDevice,
    SamplingParams,
)
from sut.engine.kernels.cuda.kernels import CudaKernels
from sut.engine.kernels.cuda.metadata import Bucket
from sut.engine.models import read_config
from tests import gpus
from tests.engine.operations import matrix

gpu = gpus.gpu


def with_new_field(value, cap):
    """As it would be if its class gained `cap`, whose default is 0."""
    kind = type(value)
    if is_dataclass(kind):
        wider = make_dataclass(kind.__name__, [("cap", float, 0)], bases=(kind,), frozen=True)
        return wider(**vars(value), cap=cap)
    return namedtuple(kind.__name__, [*kind._fields, "cap"], defaults=[*kind._field_defaults.values(), 0])(
        *value, cap
    )


def test_a_model_with_a_new_field_is_left_to_transformers(gpu):
    cuda, plain = Cuda(gpu), read_config({"model_type": "llama"})
    assert cuda.model_obstacle(with_new_field(plain, 0)) is None
    kinds = tuple(with_new_field(kind, 30 * (at == 5)) for at, kind in enumerate(plain.layer_kinds))
    for model in (with_new_field(plain, 30), replace(plain, layer_kinds=kinds)):
        assert "cap only on a CPU" in cuda.model_obstacle(model)
        with pytest.raises(InputError, match="cap only on a CPU"):
            cuda.check_model(model, "bfloat16")


def step(gpu, change):
    """Uses each thing that the kernels are given, after `change`."""
    kernels, gain = CudaKernels(gpu, "float32", greedy=False), torch.ones(16)
    table = kernels.pack_vocabulary(change(matrix(torch.randn(2, 48))), is_head=False)
    norm, offset = change(Norm(gain, 1e-5)), torch.zeros(48)
    spec = change(AttentionSpec(0, None, norm, norm))
    cache = change(CacheSpec([change(CacheGroup(1, 1, 16, 1, torch.rand(4, 16)))]))
    forward_pass = kernels.build(lambda ops: ops.attention(ops.embed(table, offset), spec), cache, 16)
    forward_pass.capture([Bucket(16, 1, False)])
    list(
        forward_pass(
            [change(Chunk([0], 0, [[0]], 1, False, [change(SamplingParams(1, 0, 1, 1, 0.5))]))]
        ).tokens
    )


def test_a_new_field_at_its_default_changes_nothing(gpu):
    step(gpu, lambda value: with_new_field(value, 0))


@pytest.mark.parametrize(
    "name", ["Matrix", "Norm", "AttentionSpec", "CacheSpec", "CacheGroup", "Chunk", "SamplingParams"]
)
def test_the_kernels_refuse_a_new_field(gpu, name):
    with pytest.raises(NotOnThisDevice, match=f"{name}'s cap"):
        step(gpu, lambda value: with_new_field(value, 30) if type(value).__name__ == name else value)


@pytest.mark.parametrize("field", [{"scale": 0.1}, {"sinks": torch.zeros(1)}, {"factor": 0.5}])
def test_what_only_the_cpus_kernels_have_is_refused(gpu, field):
    (name,) = field
    with pytest.raises(NotOnThisDevice, match=name):
        step(gpu, lambda value: replace(value, **field) if hasattr(value, name) else value)
