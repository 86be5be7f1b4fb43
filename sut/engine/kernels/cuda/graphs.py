"""Runs steps as CUDA graphs, without the host ever waiting for the step that it has just launched."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import cycle
from typing import Any

import torch

from sut.engine.kernels import Chunk, ForwardPass, Operations, StepOutput, StepSizes
from sut.engine.kernels.cuda.attention import Attention
from sut.engine.kernels.cuda.gpu import Gpu, Work
from sut.engine.kernels.cuda.metadata import AttentionMetadata, Bucket, buckets
from sut.engine.kernels.cuda.operations import CudaOperations
from sut.engine.kernels.cuda.support import require_supported
from sut.progress import Watcher

STEPS_AHEAD = 1  # a chunk can name only the tokens of the step just before its own


class CudaPass(ForwardPass):
    def __init__(
        self,
        gpu: Gpu,
        forward: Callable[[Operations], None],
        attention: Attention,
        max_rows: int,
        pages: int,
        greedy: bool,
        late_scales: bool,
    ) -> None:
        self._gpu, self._forward, self.attention, self._greedy = gpu, forward, attention, greedy
        length = AttentionMetadata.length(max_rows, pages)
        self._metadata = AttentionMetadata(
            torch.zeros(length, dtype=torch.int32, device=gpu.device), max_rows
        )
        self._operations = CudaOperations(self._metadata, attention, 0 if greedy else pages, late_scales)
        # One for each step under way: the host writes a step's metadata before the GPU has read the last's.
        self._host_buffers = cycle(
            [
                (AttentionMetadata(gpu.pinned(length), max_rows), gpu.pinned(len(self._metadata.tokens)))
                for _ in range(STEPS_AHEAD + 1)
            ]
        )
        self.graphs: dict[Bucket, Work] = {}  # smallest first

    def prepare(self, sizes: StepSizes, watcher: Watcher) -> None:
        needed, stage = buckets(sizes.rows, sizes.sequences, sizes.block_size), "Capturing CUDA graphs"
        if sizes.only_blocks:  # all of a block's rows but one are sampled
            samples = min(sizes.sequences * sizes.block_size, sizes.rows)
            blocks = {size._replace(sequences=size.rows) for size in needed if size.prefills}
            needed, stage = {size for size in blocks if size.rows < 2 * samples + 32}, "Capturing the draft"
        self.capture(needed, partial(watcher.progress, stage))

    def describe(self) -> dict[str, Any]:
        return {"cuda_graphs": len(self.graphs)}

    def capture(
        self, sizes: Collection[Bucket], progress: Callable[[int, int], None] = lambda done, total: None
    ) -> None:
        """Compiles, allocates and records all that steps of these sizes need. None may be under way."""
        list(self._launch([], lambda: None))  # the passes below then have only padding to work on
        for done, bucket in enumerate(sorted(sizes, reverse=True), 1):
            self.graphs[bucket] = self._gpu.capture(partial(self._pass, bucket))
            progress(done, len(sizes))
        self.graphs = dict(sorted(self.graphs.items()))

    def __call__(self, chunks: Sequence[Chunk]) -> StepOutput:
        require_supported(*chunks)
        require_supported(*(sampling := [row for chunk in chunks for row in chunk.sampling]))
        if self._greedy and sampling:
            raise ValueError(
                "a request asks for sampling, and the GPU's graphs were captured for greedy decoding"
            )
        size = Bucket.of(chunks)
        graph = next(graph for bucket, graph in self.graphs.items() if bucket.holds(size))
        count = sum(chunk.samples for chunk in chunks)
        return StepOutput(
            self._launch(chunks, graph),
            partial(self._operations.read_logits, count),
            states=lambda: self._operations.states["kept"][: size.rows].clone(),
        )

    def _pass(self, bucket: Bucket) -> None:
        self._forward(self._operations.begin(bucket))

    def _launch(self, chunks: Sequence[Chunk], graph: Work) -> Iterator[int]:
        metadata, sampled = next(self._host_buffers)
        metadata.write(chunks, self.attention.tile_tokens)

        def work() -> None:
            self._metadata.buffer.copy_(metadata.buffer, non_blocking=True)
            if given := [chunk.states for chunk in chunks if chunk.states is not None]:
                buffer = self._operations.state_buffer("given", given[0].shape[1])
                torch.cat(given, out=buffer[: sum(map(len, given))])
            graph()
            sampled.copy_(self._operations.sampled, non_blocking=True)

        def tokens(wait: Work, count: int) -> Iterator[int]:
            wait()
            yield from sampled[:count].tolist()

        return tokens(self._gpu.submit(work), sum(chunk.samples for chunk in chunks))
