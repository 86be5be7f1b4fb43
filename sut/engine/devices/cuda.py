"""An NVIDIA GPU."""

from __future__ import annotations

import importlib.util
import os
import shutil
import sysconfig
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch

from qsl import InputError
from sut.engine.devices.base import Device
from sut.engine.kernels import Kernels, plain_dtype
from sut.engine.kernels.cuda.gpu import Gpu
from sut.engine.kernels.cuda.metadata import PAGE_TOKENS
from sut.engine.kernels.cuda.support import unsupported
from sut.engine.kernels.cuda.switches import Switches
from sut.engine.kernels.formats import VALUE_BYTES
from sut.engine.models.config import ModelConfig
from sut.engine.traces import torch_trace
from sut.progress import Watcher
from sut.request import ADJUSTMENTS, EXTRAS

# Enough rows to keep a large GPU's matmuls compute-bound, and few enough for an 8B model's TPOT limit.
STEP_TOKENS = 4096
SEQUENCES = 1024
NATIVE_CAPABILITY, FP8_CAPABILITY = (8, 0), (8, 9)


class Cuda(Device):
    name = "a GPU"
    quantised_dtypes = ("fp8",)
    kv_dtypes = ("float32", "bfloat16", "float16", "fp8")
    lacking_decodings = (ADJUSTMENTS["logit_bias"], *EXTRAS.values())
    has_float16 = True
    kv_share = 0.95
    page_tokens = PAGE_TOKENS
    reading_threads = 8
    advice_for_large_models = ", or --engine transformers, which can use several GPUs"

    def __init__(self, gpu: Gpu, threads: int | None = None, may_spread: bool = False) -> None:
        """With `may_spread`, transformers uses every visible GPU for a model that does not fit this one."""
        super().__init__(threads)
        self.gpu, self.may_spread = gpu, may_spread

    def check_dtypes(self, dtype: str, kv_dtype: str) -> None:
        if "fp8" in (dtype, kv_dtype) and not self.multiplies("fp8"):
            raise InputError(
                f"FP8 needs a GPU of compute capability 8.9 or more, such as an L4 or H100, and "
                f"{self._capability}. Use bfloat16 for --dtype and --kv-dtype."
            )

    def model_obstacle(self, model: ModelConfig) -> str | None:
        long_rope = ["LongRoPE"] if model.rope.longest_short else []
        if names := unsupported([model]) + unsupported(model.layer_kinds) + long_rope:
            return (
                f"it has this model's {', '.join(names).replace('_', ' ')} only on a CPU. "
                "On GPUs, a serving engine such as vLLM is the fast way"
            )
        return None

    def check_model(self, model: ModelConfig, dtype: str) -> None:
        Switches.from_environment()  # refuses an unknown name
        if obstacle := self.model_obstacle(model):  # a draft model cannot fall back to transformers
            raise InputError(f"The native engine cannot run the draft: {obstacle}.")
        for channels, width in model.layer_matrices if dtype == "fp8" else ():
            if channels % 16 or width % 16:
                raise InputError(
                    f"FP8 needs matrices whose sides are multiples of 16, and this model has one of "
                    f"{channels} by {width}. Use --dtype bfloat16."
                )

    def multiplies(self, quantised: str) -> bool:
        return super().multiplies(quantised) and self.gpu.capability >= FP8_CAPABILITY

    @property
    def _capability(self) -> str:
        return "the {} has {}.{}".format(self.gpu.name, *self.gpu.capability)

    def kernel_obstacle(self) -> str | None:
        if self.gpu.capability < NATIVE_CAPABILITY:
            return f"it needs a GPU of compute capability 8.0 or more, and {self._capability}"
        if not importlib.util.find_spec("triton"):
            return "Triton, which the CUDA build of torch brings on Linux, is not installed"
        compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
        if not compiler or not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
            return "Triton needs a C compiler and Python's headers (on Debian, gcc and python3-dev)"
        return None

    def step_limits(self, model: ModelConfig, batch_size: int | None) -> tuple[int, int]:
        return min(batch_size or SEQUENCES, STEP_TOKENS), STEP_TOKENS

    def page_bytes(self, model: ModelConfig, kv_dtype: str) -> int:
        scale = 4 if kv_dtype == "fp8" else 0
        return 2 * PAGE_TOKENS * model.kv_heads * int(model.head_dim * VALUE_BYTES[kv_dtype] + scale)

    def weight_bytes(self, model: ModelConfig, dtype: str) -> int:
        vocabulary = model.parameters - model.layer_parameters
        return int(model.layer_parameters * VALUE_BYTES[dtype] + vocabulary * VALUE_BYTES[plain_dtype(dtype)])

    def working_bytes(
        self, model: ModelConfig, dtype: str, rows: int, sampled_rows: int, greedy: bool
    ) -> int:
        per_row = 3 * model.intermediate + 4 * model.hidden + 2 * model.qkv_width
        values = rows * per_row + sampled_rows * model.vocab
        scores = 0 if greedy else 4 * sampled_rows * model.vocab
        # Twice, for the graphs' pool and for the pass before each capture. Then the graphs and kernels.
        return 2 * int(values * VALUE_BYTES[plain_dtype(dtype)] + scores) + (512 + 32 * model.layers) * 2**20

    def free_bytes(self) -> int:
        self.select()
        return self.gpu.free_bytes()

    def expected_bytes(self, replicas: int | None) -> int:
        # Asking what is free would leave this process with a context on the GPU, beside the run's own.
        return self.gpu.total_bytes

    def select(self) -> None:
        self.gpu.select()

    def kernels(
        self, model: ModelConfig, dtype: str, kv_dtype: str, stored_int4: bool, greedy: bool, watcher: Watcher
    ) -> Kernels:
        from sut.engine.devices.cuda_check import check
        from sut.engine.kernels.cuda.kernels import CudaKernels

        kernels = CudaKernels(self.gpu, dtype, kv_dtype, greedy, Switches.from_environment())
        watcher.progress("Compiling and checking the kernels")
        kernels.errors = check(kernels, model)
        return kernels

    def trace(self, runner: Any, path: Path) -> AbstractContextManager[None]:
        return torch_trace(runner, "forward_pass", path)

    def describe(self) -> dict[str, Any]:
        return {
            "gpu": self.gpu.name,
            "gpu_memory_bytes": self.gpu.total_bytes,
            "compute_capability": "{}.{}".format(*self.gpu.capability),
            "device_peak_bytes": torch.cuda.max_memory_allocated(self.gpu.device.index),
            "cuda": torch.version.cuda,
        }
