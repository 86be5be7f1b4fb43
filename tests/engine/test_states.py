"""Handing hidden states from one pass to another."""

import pytest
import torch
from torch.nn.functional import rms_norm

from sut.engine.kernels import Chunk
from sut.engine.kernels.cpu import CpuKernels
from sut.engine.kernels.cuda.kernels import CudaKernels
from sut.engine.kernels.cuda.metadata import Bucket
from sut.engine.kernels.reference import ReferenceKernels
from tests import gpus
from tests.engine.operations import cache_spec, matrix, random_norm

gpu = gpus.gpu


@pytest.mark.parametrize("device", ["cpu", "reference", "cuda"])
def test_given_states_are_joined_and_outlast_the_next_step(request, device):
    kernels = {
        "cpu": lambda: CpuKernels("float32", 2),
        "reference": lambda: ReferenceKernels("float32"),
        "cuda": lambda: CudaKernels(request.getfixturevalue("gpu"), "float32"),
    }[device]()
    vectors, norm, offset = torch.randn(9, 20), random_norm(37), torch.zeros(20)
    table = kernels.pack(matrix(vectors))

    def forward(ops):
        ops.keep_states(ops.join((ops.embed(table, offset), None), (ops.given_states(37), norm)))

    step, states = kernels.build(forward, cache_spec(head_dim=16), 16), torch.randn(5, 37)
    expected = torch.cat([vectors[[4, 1, 1, 8, 0]], rms_norm(states, [37], *norm)], dim=1)
    if device == "cuda":
        step.capture([Bucket(16, 2, True)])
        states = states.to(kernels.gpu.device)

    def kept(states):
        chunks = [Chunk([4, 1, 1], 0, [[0]], 0, False), Chunk([8, 0], 0, [[1]], 0, False)]
        output = step([chunks[0]._replace(states=states[:3]), chunks[1]._replace(states=states[3:])])
        list(output.tokens)
        return output.states()

    first, _ = kept(states), kept(-states)
    torch.testing.assert_close(torch.as_tensor(first).cpu()[:5], expected)


def test_states_of_another_size_are_refused():
    step = CpuKernels("float32", 1).build(lambda ops: ops.given_states(4), cache_spec(), 16)
    for states in (None, torch.ones(1, 4), torch.ones(2, 5)):
        with pytest.raises(ValueError, match="states"):
            step([Chunk([0, 0], 0, [[0]], 0, False, states=states)])
