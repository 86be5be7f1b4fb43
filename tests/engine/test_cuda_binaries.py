"""The kernels compiled for real GPUs, from the launches of a real pass over tensors that have only shapes.

Such tensors cannot be read, so this also shows that a pass never waits for the GPU, as a graph demands.
"""

import re
import subprocess
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
import triton

from sut.engine.cache import LayerGroup
from sut.engine.kernels import CacheGroup, CacheSpec
from sut.engine.kernels.cuda.kernels import CudaKernels
from sut.engine.kernels.cuda.metadata import Bucket, buckets
from sut.engine.kernels.cuda.switches import ALL_SWITCHES, NO_SWITCHES
from sut.engine.models import read_config
from sut.engine.models.config import LayerKind
from sut.engine.models.decoder import Model
from sut.engine.runner import ModelRunner
from sut.engine.speculative.dflash import DFlashDrafter
from sut.engine.speculative.dflash_config import DFlashConfig
from sut.engine.weights.checkpoint import RandomWeights
from sut.model_files import ModelFiles
from tests import gpus
from tests.cache import FOLDER

SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}  # the most that one program may have
KERNELS = {"_prepare", "_rope_and_write", "_attend", "_merge", "_argmax"}
ENDS = [Bucket(4096, 1024, True), Bucket(16, 1, False)]
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(autouse=True)
def kept_binaries(monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(FOLDER / "triton"))


def config_of_8b(patch, **changes):
    """With two layers, whose weights are never read."""
    config = ModelFiles(str(Path(__file__).parents[2] / "scripts/shapes/llama-3.1-8b.json")).settings
    patch.setattr("sut.engine.kernels.matrix.Matrix.pieces", lambda self: [(0, torch.zeros(1, self.width))])
    return replace(read_config(config), **{"layer_kinds": (LayerKind(),) * 2, "tied": True} | changes)


def compiled(patch, capability, dtype, kv_dtype, sizes=ENDS, switches=NO_SWITCHES, **changes):
    model_config = config_of_8b(patch, **changes)
    gpu = gpus.Compiler(patch, capability)
    kernels = CudaKernels(gpu, dtype, kv_dtype, switches=switches)
    cache = CacheSpec(
        [
            CacheGroup(
                model_config.heads,
                model_config.kv_heads,
                model_config.head_dim,
                20_000,
                torch.ones(2000, model_config.head_dim),
            )
        ],
    )
    kernels.build(
        partial(Model(model_config, RandomWeights(), kernels).forward, eos=[1]), cache, 4096
    ).capture(sizes)
    binaries = list(gpu.kernels.values())
    assert {binary.name for binary in binaries} == KERNELS
    for binary in binaries:
        assert f".target sm_{capability}" in binary.asm["ptx"]
        assert binary.metadata.shared <= SHARED_KIB[capability] * 1024, binary.name
    return binaries


def spilled_bytes(binary, folder):
    (folder / "kernel.cubin").write_bytes(binary.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", folder / "kernel.cubin"]
    return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


@pytest.mark.parametrize(
    ("capability", "dtype", "kv_dtype"),
    [
        (90, "fp8", "fp8"),
        slow(90, "bfloat16", None),
        slow(90, "float16", None),
        slow(80, "bfloat16", None),
        slow(80, "float16", None),
        slow(89, "fp8", "fp8"),
    ],
)
def test_the_8b_shape_compiles_to_tensor_cores_and_overlapped_loads(
    monkeypatch, tmp_path, capability, dtype, kv_dtype
):
    for binary in compiled(monkeypatch, capability, dtype, kv_dtype):
        assert spilled_bytes(binary, tmp_path) <= 64, binary.name
        if binary.name == "_attend":
            hopper_prefill = capability == 90 and binary.metadata.num_warps == 8
            assert ("wgmma.mma_async" if hopper_prefill else "mma.sync") in binary.asm["ptx"]
            assert len(re.findall(r"local_alloc : \(\) -> \S*<[23]x64x128x", binary.asm["ttgir"])) == 2
        else:
            assert "ld.global.v4" in binary.asm["ptx"], binary.name


@pytest.mark.slow
def test_the_switches_keep_the_loads_wide_and_overlapped(monkeypatch, tmp_path):
    for binary in compiled(monkeypatch, 90, "fp8", "fp8", switches=ALL_SWITCHES):
        assert spilled_bytes(binary, tmp_path) <= 64, binary.name
        if binary.name == "_attend":
            buffers = re.findall(r"local_alloc : \(\) -> \S*<[23]x(64x128|128x64)xf8", binary.asm["ttgir"])
            assert sorted(buffers) == ["128x64", "64x128"]
        else:
            assert "ld.global.v4" in binary.asm["ptx"], binary.name


@pytest.mark.parametrize(
    ("capability", "dtype", "kv_dtype", "changes"),
    [
        slow(90, "float32", None, {"head_dim": 24}),
        slow(86, "float32", None, {"head_dim": 256}),
        slow(86, "bfloat16", None, {"head_dim": 256, "heads": 56}),
        slow(
            90,
            "fp8",
            "fp8",
            {"head_dim": 80, "head_norms": True, "qkv_bias": True, "layer_kinds": (LayerKind(99),) * 2},
        ),
        slow(90, "bfloat16", None, {"hidden": 576, "intermediate": 28672, "heads": 24, "head_dim": 12}),
        slow(100, "fp8", "fp8", {}),
        slow(120, "bfloat16", "fp8", {}),
    ],
)
def test_other_shapes_and_gpus_compile_within_shared_memory(
    monkeypatch, capability, dtype, kv_dtype, changes
):
    assert len(compiled(monkeypatch, capability, dtype, kv_dtype, **changes)) >= len(KERNELS)


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "dtype"), [(80, "bfloat16"), (90, "fp8")])
def test_a_dflash_draft_and_sampling_compile(monkeypatch, tmp_path, capability, dtype):
    model_config = config_of_8b(monkeypatch)
    kernels = CudaKernels(gpu := gpus.Compiler(monkeypatch, capability), dtype, greedy=False)
    model = Model(model_config, RandomWeights(), kernels)
    own = replace(model_config, head_norms=True)
    draft = DFlashDrafter(DFlashConfig(model=own, target_layers=(0,), mask_token=1), RandomWeights(), model)
    draft.build(groups := [LayerGroup(132)], 2000, 64)
    runner = ModelRunner(model, groups=groups, longest=2000, step_tokens=64, eos=[1], reader=draft)
    for step in (runner.forward_pass, draft.forward_pass):
        step.capture([Bucket(64, 64, True)])
    assert sum(binary.name == "_attend" for binary in gpu.kernels.values()) == 4
    assert [spilled_bytes(each, tmp_path) for each in gpu.kernels.values() if each.name == "_draw"] == [0]
    assert all(binary.metadata.shared <= SHARED_KIB[capability] * 1024 for binary in gpu.kernels.values())


@pytest.mark.slow
def test_all_graphs_share_a_few_binaries(monkeypatch):
    assert len(compiled(monkeypatch, 90, "fp8", "fp8", buckets(4096, 1024))) == 11
