"""The host's processors, through the native engine or transformers."""

from sut.backends.engine_sut import EngineSUT
from sut.engine.devices.cpu import Cpu
from sut.options import RunOptions


class CpuSUT(EngineSUT):
    @classmethod
    def _device(cls, options: RunOptions) -> Cpu:
        return Cpu(options.threads)
