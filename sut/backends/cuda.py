"""NVIDIA GPUs, through the native engine or transformers."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from qsl import InputError
from sut.backends.base import Setup
from sut.backends.engine_sut import EngineSUT
from sut.options import RunOptions
from sut.request import Inbox

if TYPE_CHECKING:
    from sut.engine.devices.cuda import Cuda
    from sut.engine.kernels.cuda.gpu import Gpu

DEVICE = re.compile(r"cuda(?::([0-9]+))?", re.IGNORECASE)
DRIVER_FILES = (Path("/dev/nvidiactl"), Path("/dev/dxg"))  # Linux, and Windows's subsystem for it


def has_driver() -> bool:
    """Tells, without importing torch, whether asking it for a GPU is worth the time."""
    return any(path.exists() for path in DRIVER_FILES)


def unusable(index: int = 0) -> str | None:
    """Why torch cannot use this GPU, if it cannot."""
    import torch

    if torch.version.cuda is None:
        return f"the installed torch, {torch.__version__}, is built without CUDA"
    if not torch.cuda.is_available():
        return (
            f"torch finds no GPU. Check nvidia-smi, CUDA_VISIBLE_DEVICES, and that the driver supports "
            f"CUDA {torch.version.cuda}"
        )
    if index >= torch.cuda.device_count():
        return f"the last visible GPU is cuda:{torch.cuda.device_count() - 1}"
    return None


def chosen_index(device: str) -> int | None:
    """The N of `--device cuda:N`."""
    match = DEVICE.fullmatch(device)
    return int(match[1]) if match and match[1] else None


def require_gpu(device: str) -> None:
    if cause := unusable(chosen_index(device) or 0):
        raise InputError(f"--device {device} cannot be used: {cause}.")


class CudaSUT(EngineSUT):
    accelerator = "cuda"

    @classmethod
    def _open_gpu(cls, device: str) -> Gpu:
        from sut.engine.kernels.cuda.gpu import Gpu

        require_gpu(device)
        return Gpu(chosen_index(device) or 0)

    @classmethod
    def _device(cls, options: RunOptions) -> Cuda:
        from sut.engine.devices.cuda import Cuda

        return Cuda(cls._open_gpu(options.device), options.threads, chosen_index(options.device) is None)

    @classmethod
    def check_setup(cls, setup: Setup) -> None:
        with _naming_the_setting(cls):
            super().check_setup(setup)

    def load(self) -> None:
        with _naming_the_setting(self):
            super().load()

    def serve(self, inbox: Inbox) -> None:
        with _naming_the_setting(self):
            super().serve(inbox)


@contextmanager
def _naming_the_setting(sut: CudaSUT | type[CudaSUT]) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # torch's allocator, the driver, Triton and cuBLAS each have an error of their own.
        if not re.search("out of memory|ALLOC_FAILED", str(error)):
            raise
        advice = {
            "native": f"Cap the KV cache with --kv-memory, or lower --batch-size from {sut.batch_size}",
            "transformers": f"Lower --batch-size from {sut.batch_size}, or use a smaller --dtype",
        }.get(sut.engine, "Choose another with --device cuda:N")
        raise InputError(
            f"The GPU ran out of memory. {advice}. nvidia-smi shows whether other programs hold some."
        ) from error
