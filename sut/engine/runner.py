"""The model runner: chunks in, a StepOutput out. It owns the KV cache and a GPU's graphs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from sut.engine.cache import LayerGroup
from sut.engine.kernels import Chunk, StepOutput, StepSizes
from sut.engine.models.decoder import Model, StateReader, cache_spec
from sut.engine.sampling_params import sampling_params
from sut.progress import Watcher
from sut.request import Request


class ModelRunner:
    def __init__(
        self,
        model: Model,
        *,
        groups: Sequence[LayerGroup],
        longest: int,
        step_tokens: int,
        eos: Iterable[int] = (),
        reader: StateReader | None = None,
        logits: bool = False,
    ) -> None:
        """`longest` bounds a prompt plus its output."""
        self._kernels, self.steps_ahead = model.kernels, model.kernels.steps_ahead
        forward = partial(model.forward, eos=sorted(eos), reader=reader, logits=logits)
        self.forward_pass = model.kernels.build(
            forward, cache_spec(model.config, groups, longest), step_tokens
        )

    def prepare(self, sizes: StepSizes, watcher: Watcher) -> None:
        """Call this once, before the first step."""
        self.forward_pass.prepare(sizes, watcher)

    def run(self, chunks: Sequence[Chunk], requests: Sequence[Request]) -> StepOutput:
        """Launches a step. Gives a token for each sampled row, or -1 where its logits are not numbers.

        Each chunk's request says how to sample. Reading the tokens is what waits for the device.
        """
        return self.forward_pass(list(map(_with_sampling, chunks, requests)))

    def describe(self) -> dict[str, Any]:
        return self._kernels.describe() | self.forward_pass.describe()


def _with_sampling(chunk: Chunk, request: Request) -> Chunk:
    draws = sampling_params(request, chunk.start + len(chunk.tokens) - chunk.samples + 1, chunk.samples)
    return chunk._replace(sampling=draws) if draws else chunk
