"""All that only a real GPU can run: its memory, graphs and events. Tests put a stand-in in its place."""

from __future__ import annotations

import gc
from collections.abc import Callable
from functools import cached_property

import torch

Work = Callable[[], None]


class Gpu:
    """Reading its properties takes none of the GPU's memory. Anything else needs `select` first."""

    def __init__(self, index: int) -> None:
        self.device = torch.device("cuda", index)
        # NVIDIA's containers turn on TF32, with which float32 would keep only ten bits.
        torch.set_float32_matmul_precision("highest")
        properties = torch.cuda.get_device_properties(self.device)
        self.name: str = properties.name
        self.capability: tuple[int, int] = (properties.major, properties.minor)
        self.processors: int = properties.multi_processor_count
        self.total_bytes: int = properties.total_memory
        # Destroying a graph breaks a capture under way, and frees the cuBLAS workspace of its stream. So any
        # earlier ones go now, and ours stay as long as this object.
        gc.collect()
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._pool = torch.cuda.graph_pool_handle()

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)

    def select(self) -> None:
        """Makes this the calling thread's GPU. A new thread starts on the first."""
        torch.cuda.set_device(self.device)

    def free_bytes(self) -> int:
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.device)[0]

    def free_bytes_of_all(self) -> list[int]:
        """Of each visible GPU."""
        return [torch.cuda.mem_get_info(index)[0] for index in range(torch.cuda.device_count())]

    def total_bytes_of_all(self) -> list[int]:
        return [
            torch.cuda.get_device_properties(each).total_memory for each in range(torch.cuda.device_count())
        ]

    def pinned(self, length: int) -> torch.Tensor:
        """Host integers that the GPU copies to and from without the host waiting."""
        return torch.zeros(length, dtype=torch.int32, pin_memory=True)

    def capture(self, work: Work) -> Work:
        """`work` as a CUDA graph. All graphs share their temporary memory, so the largest should be first."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            work()  # compiling, loading kernels and lasting allocations cannot happen during a capture
        graph = torch.cuda.CUDAGraph()
        self._graphs.append(graph)
        with torch.cuda.graph(graph, pool=self._pool, stream=self._stream):
            work()
        graph.replay()  # the first launch also uploads the graph
        torch.cuda.synchronize()
        return graph.replay

    def submit(self, work: Work) -> Work:
        """Queues `work` behind all earlier work, and returns the function that waits for it."""
        work()
        done = torch.cuda.Event()
        done.record()
        return done.synchronize
