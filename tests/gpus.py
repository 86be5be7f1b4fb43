"""What runs the CUDA path in tests: a real GPU where there is one, and otherwise Triton's interpreter."""

import warnings
from collections import defaultdict, deque
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import driver, interpreter
from triton.runtime.jit import JITFunction

from sut.backends import CudaSUT
from sut.engine.kernels.cuda.gpu import Gpu

REAL = torch.cuda.is_available()
FLOATS = {
    tl.float32: torch.float32,
    tl.float16: torch.float16,
    tl.bfloat16: torch.bfloat16,
    tl.float8e4nv: torch.float8_e4m3fn,
}


class StandIn:
    """A `Gpu` on the host. Work runs as late as a real one may run it: when something waits for it."""

    name, capability, processors, total_bytes = "stand-in", (9, 0), 3, 2**31
    device = torch.device("cpu")

    def __init__(self):
        self._queue = deque()

    def select(self):
        pass

    def free_bytes(self):
        return self.total_bytes

    def free_bytes_of_all(self):
        return [self.total_bytes]

    def total_bytes_of_all(self):
        return [self.total_bytes]

    def pinned(self, length):
        return torch.zeros(length, dtype=torch.int32)

    def capture(self, work):
        return work

    def submit(self, work):
        def wait():
            while work in self._queue:
                self._queue.popleft()()

        self._queue.append(work)
        return wait


def _converted(data, source, target, rounding=None):
    values = torch.from_numpy(np.ascontiguousarray(data).copy()).view(FLOATS[source]).float()
    bits = {32: torch.uint32, 16: torch.uint16, 8: torch.uint8}[target.primitive_bitwidth]
    return values.to(FLOATS[target]).view(bits).numpy()


def _dot(builder, left, right, total, *_):
    left, right = (_converted(x.data, x.dtype.scalar, tl.float32).view(np.float32) for x in (left, right))
    return interpreter.TensorHandle(left @ right + total.data, total.dtype.scalar)


def interpret(patch):
    """Runs Triton's kernels on the host's tensors.

    TRITON_INTERPRET would have to be set before anything imports Triton, and would then keep the same process
    from compiling. So kernels are handed to the interpreter here.
    """
    interpreted = cache(interpreter.InterpretedFunction)

    def run(kernel, *arguments, **options):
        scope = interpreter._patch_lang(tl.sum.fn)  # for the functions of Triton's own that kernels call
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", RuntimeWarning)  # numpy's, about the NaNs of padding
                interpreted(kernel.fn).run(*arguments, **options)
        finally:
            scope.restore()

    def patch_tensor(tensor, scope, original=interpreter._patch_lang_tensor):
        original(tensor, scope)
        # Triton 3.6 turns a loop's bounds into integers in a way that numpy 2.4 refuses.
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    patch.setattr(interpreter, "_patch_lang_tensor", patch_tensor)
    patch.setattr(JITFunction, "run", run)
    patch.setattr(JITFunction, "__call__", lambda self, *a, **k: interpreted(self.fn).rewrite()(*a, **k))
    # The interpreter rounds wrongly to bfloat16 and FP8, and multiplies bfloat16's bits as integers.
    patch.setattr(interpreter, "_convert_float", _converted)
    patch.setattr(interpreter.InterpreterBuilder, "create_dot", _dot)
    # It also widens every integer operation for an overflow check that it never makes.
    builder = interpreter.interpreter_builder
    patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))


@pytest.fixture
def gpu(monkeypatch):
    if REAL:
        yield Gpu(0)
        return
    interpret(monkeypatch)
    # This fills new tensors with NaN, which shows any use of them unwritten.
    torch.use_deterministic_algorithms(True)
    yield StandIn()
    torch.use_deterministic_algorithms(False)


def needs(gpu, *dtypes):
    if "fp8" in dtypes and gpu.capability < (8, 9):
        pytest.skip(f"the {gpu.name} has no FP8")


class InterpretedSUT(CudaSUT):
    """For `--device`, in a process of its own."""

    @classmethod
    def _open_gpu(cls, device):
        if REAL:
            return super()._open_gpu(device)
        interpret(pytest.MonkeyPatch())
        return StandIn()


class Compiler(StandIn):
    """A `Gpu` whose tensors have only shapes, and on which launching a kernel builds its binary."""

    device, processors = torch.device("meta"), 132

    def __init__(self, patch, capability):
        super().__init__()
        self.kernels, launch, caches = {}, JITFunction.run, {}
        target = GPUTarget("cuda", capability, 32)
        absent = SimpleNamespace(
            get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )

        def build(kernel, *arguments, warmup, **options):
            own = caches.setdefault(kernel.fn, defaultdict(kernel.create_binder))
            patch.setattr(kernel, "device_caches", own)
            built = launch(kernel, *arguments, warmup=True, **options)
            self.kernels[built.hash] = built

        patch.setattr(driver, "_active", absent)
        patch.setattr(JITFunction, "run", build)

    def capture(self, work):
        work()
        return work

    def submit(self, work):
        return lambda: None
