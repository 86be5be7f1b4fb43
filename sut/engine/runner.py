"""The model runner: chunks in, token ids out. It owns the KV cache, a GPU's graphs, and sampling."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

from sut.engine.kernels import Chunk, StepSizes
from sut.engine.models.decoder import Model, cache_spec
from sut.engine.sampling import choose_token
from sut.engine.speculative.dflash import DFlashModel
from sut.progress import Watcher
from sut.request import Request


class ModelRunner:
    def __init__(
        self,
        model: Model,
        *,
        pages: int,
        longest: int,
        step_tokens: int,
        eos: Iterable[int] = (),
        greedy: bool = True,
        draft: DFlashModel | None = None,
    ) -> None:
        """`longest` bounds a prompt plus its output."""
        self._kernels, self._greedy, self._draft = model.kernels, greedy, draft
        # Sampling happens on the host, which must have a step's tokens before it can launch the next.
        self.steps_ahead = model.kernels.steps_ahead if greedy else 0
        if draft:  # first, since the model's pass writes into the draft's cache
            cache = cache_spec(draft.config, pages, longest, causal=False)
            draft.forward_pass = model.kernels.build(draft.forward, cache, step_tokens)
        forward = partial(model.forward, eos=sorted(eos), greedy=greedy, draft=draft)
        self.forward_pass = model.kernels.build(
            forward, cache_spec(model.config, pages, longest), step_tokens
        )

    def prepare(self, sizes: StepSizes, watcher: Watcher) -> None:
        """Call this once, before the first step."""
        self.forward_pass.prepare(sizes, watcher)
        if self._draft:
            self._draft.forward_pass.prepare(sizes._replace(only_blocks=True, busy_pages=0), watcher)

    def run(self, chunks: Sequence[Chunk], requests: Sequence[Request]) -> Iterable[int]:
        """Launches a step. Gives a token for each sampled row, or -1 where its logits are not numbers.

        Each chunk's request says how to sample. Reading the tokens is what waits for the device.
        """
        results = self.forward_pass(chunks)
        return results if self._greedy else _sample(iter(results), chunks, requests)

    def describe(self) -> dict[str, Any]:
        return self._kernels.describe() | self.forward_pass.describe()


def _sample(logits: Iterator[Any], chunks: Sequence[Chunk], requests: Sequence[Request]) -> Iterator[int]:
    for chunk, request in zip(chunks, requests, strict=True):
        draft = chunk.tokens[len(chunk.tokens) - chunk.samples + 1 :]
        tokens: list[int] = []
        for row in islice(logits, chunk.samples):
            # Nothing reads the rows after a drafted token that was wrong, and sampling one is slow.
            needed = tokens == draft[: len(tokens)]
            tokens.append(choose_token(row, request, tokens) if needed else 0)
        yield from tokens
    next(logits, None)  # waits for the device, even if no chunk samples
