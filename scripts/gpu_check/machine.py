"""The host, the GPU, and the ceilings against which the engine's times are read."""

from __future__ import annotations

import shutil
import subprocess
from functools import partial
from importlib.metadata import version

import torch
from torch.utils.benchmark import Timer

from sut.engine.kernels.cuda.rows import FP8
from sut.engine.models import read_config
from sut.model_files import ModelFiles
from sut.system import host

from .devices import open_gpu
from .plan import CheckSettings, Findings

MATMULS = ("qkv", "out", "gate and up", "down")
COPY_SHARE = 1 / 64  # of the GPU's memory, which is far more than its caches hold


def describe(settings: CheckSettings, findings: Findings) -> None:
    device = open_gpu(settings, findings)
    processor, gpu = host.describe() | {"usable_cores": host.default_threads()}, device.gpu
    findings.add("{processor}, {usable_cores} usable cores".format(**processor), {"host": processor})
    findings.add(f"{gpu.name}, {gpu.total_bytes / 2**30:.0f} GiB", {"gpu": device.describe()})
    versions = host.versions() | {"triton": version("triton")}
    findings.add(", ".join(map(" ".join, versions.items())), {"versions": versions})
    for program in filter(shutil.which, ("lscpu", "nvidia-smi")):  # for the log
        subprocess.call([program])
    if obstacle := device.kernel_obstacle():
        findings.add(f"The native engine cannot run: {obstacle}.", passed=False)

    source = torch.rand(int(COPY_SHARE * gpu.total_bytes) // 4, device=gpu.device)
    rate = 2 * source.nbytes / _seconds(partial(torch.empty_like(source).copy_, source))
    findings.add(f"A copy reads and writes {rate / 1e9:,.0f} GB/s", {"copy_bytes_per_second": rate})

    model, rows = read_config(ModelFiles(settings.model).settings), settings.step_tokens
    for name, (channels, width) in zip(MATMULS, model.layer_matrices, strict=True):
        left, right = (torch.randn(count, width, device=gpu.device) for count in (rows, channels))
        ways = {"bfloat16": partial(torch.mm, left.bfloat16(), right.bfloat16().t())}
        if device.multiplies("fp8"):
            scaled = partial(
                torch._scaled_mm,
                left.to(FP8),
                right.to(FP8).t(),
                out_dtype=torch.bfloat16,
                use_fast_accum=True,
            )
            ways["FP8 by row"] = partial(scaled, left.new_ones(rows, 1), left.new_ones(1, channels))
            ways["FP8 by tensor"] = partial(scaled, left.new_ones(()), left.new_ones(()))
        rates = {way: 2e-12 * rows * channels * width / _seconds(work) for way, work in ways.items()}
        shown = ", ".join(f"{way} {rate:,.0f}" for way, rate in rates.items())
        findings.add(f"TFLOP/s of {name}, {rows} rows: {shown}", {f"tflops of {name}": rates})


def _seconds(work: partial[torch.Tensor]) -> float:
    """torch's timer warms up, and waits for the GPU."""
    return Timer("work()", globals={"work": work}).blocked_autorange(min_run_time=0.2).median
