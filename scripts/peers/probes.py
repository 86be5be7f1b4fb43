"""The SUT that measure_limits.py measures with."""

from dataclasses import asdict
from typing import Any

from peers.limit import Peaks
from sut.backends import CpuSUT
from sut.engine.kernels.cpu import CpuKernels
from sut.system import host


class MeasuredCpuSUT(CpuSUT):
    """Also measures the machine's peaks, straight after the run and in its process: a shared host's vary."""

    def describe(self) -> dict[str, Any]:
        memory = host.peak_memory()  # before the bandwidth's buffer adds to it
        tries = [Peaks.measure(CpuKernels(self.dtype, self.threads)) for _ in range(3)]
        best = Peaks(max(each.operations for each in tries), max(each.bandwidth for each in tries))
        return super().describe() | {"peaks": asdict(best), "peak_memory_bytes": memory}
