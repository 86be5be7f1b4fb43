"""Drafts from a smaller model with the same vocabulary."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import takewhile
from operator import eq

from sut.engine.cache import LayerGroup
from sut.engine.kernels import Chunk, StepOutput, StepSizes
from sut.engine.models.decoder import Model, cache_spec
from sut.engine.sampling_params import sampling_params
from sut.engine.speculative.acceptance import Guess
from sut.engine.speculative.config import DraftConfig
from sut.engine.speculative.drafter import Drafter, RunningSequence
from sut.progress import Watcher


class ModelDrafter(Drafter):
    """It reads a prompt only when it first drafts for it, so it costs nothing where it does not pay.

    A pass also holds ngram's continuation, and so gives several guesses where the two agree. It draws with
    the model's own random numbers. A draft's `state` is the guesses that lie in the cache behind `cached`.
    """

    def __init__(self, config: DraftConfig, model: Model, target: Model) -> None:
        super().__init__(config, model.config.parameters / target.config.parameters)
        self._model, self._page_tokens = model, model.kernels.page_tokens
        self._last_token = min(model.config.vocab, target.config.vocab) - 1  # either may be padded
        self._keys: dict[int, bytes] = {}  # of the whole pages that this cache holds, which others may share

    def build(self, groups: Sequence[LayerGroup], longest: int, step_tokens: int) -> None:
        cache, self._rows = cache_spec(self._model.config, groups[:1], longest), step_tokens
        self.forward_pass = self._model.kernels.build(
            partial(self._model.forward, eos=()), cache, step_tokens
        )

    def prepare(self, sizes: StepSizes, watcher: Watcher) -> None:
        self.forward_pass.prepare(sizes._replace(busy_pages=0), watcher)

    def follow(self, step: Sequence[tuple[RunningSequence, Chunk]], output: StepOutput) -> None:
        for sequence, _ in step:
            if (draft := sequence.draft).state:
                draft.cached += _common(draft.state, sequence.tokens[draft.cached : -1])
                draft.state = None

    def backlog(self, sequence: RunningSequence) -> int:
        draft, keys, size = sequence.draft, sequence.keys, self._page_tokens
        for page in range(draft.cached // size, min(len(keys or ()), (len(sequence.tokens) - 1) // size)):
            if keys and self._keys.get(sequence.tables[0][page]) != keys[page]:
                break
            draft.cached = (page + 1) * size
        behind = len(sequence.tokens) - 1 - draft.cached
        return behind if behind > self.config.block_size else 0  # a pass takes a round's tokens along

    def catch_up(self, sequences: Sequence[RunningSequence]) -> None:
        for sequence in sequences:
            while behind := self.backlog(sequence):
                start, count = sequence.draft.cached, min(behind, self._rows)
                chunk = self._chunk(sequence, start, sequence.tokens[start : start + count], 0)
                list(self.forward_pass([chunk]).tokens)  # waits for the device

    def guess(self, sequences: Sequence[RunningSequence]) -> list[list[Guess]]:
        chunks, hints = [], [each.draft.lookup.continuation(each.draft.room - 1) for each in sequences]
        for sequence, hint in zip(sequences, hints, strict=True):
            draft = sequence.draft
            ahead = sequence.tokens[draft.cached :] + draft.guess
            del hint[max(self._rows - len(ahead), 0) :]
            same, draft.state = _common(draft.state or [], ahead[:-1]), draft.guess + hint
            chunks.append(self._chunk(sequence, draft.cached + same, ahead[same:] + hint, 1 + len(hint)))
        tokens = self._run(chunks)
        # Logits that are not numbers give only a bad guess.
        return [
            [Guess(min(max(next(tokens), 0), self._last_token), None, assumed) for assumed in [*hint, None]]
            for hint in hints
        ]

    def _chunk(self, sequence: RunningSequence, start: int, tokens: list[int], samples: int) -> Chunk:
        """It must run before any later one."""
        table, size, end = sequence.tables[0], self._page_tokens, start + len(tokens)
        sequence.draft.cached = min(end, len(sequence.tokens))
        whole = min(len(sequence.keys or ()), sequence.draft.cached // size)
        for page in range(start // size, -(-end // size)):
            if sequence.keys and page < whole:
                self._keys[table[page]] = sequence.keys[page]
            else:
                self._keys.pop(table[page], None)
        draws = sampling_params(sequence.request, end - samples + 1, samples)
        return Chunk(
            [min(token, self._last_token) for token in tokens], start, [table], samples, False, draws
        )

    def _run(self, chunks: list[Chunk]) -> Iterator[int]:
        """In as few passes as hold them."""
        first = rows = 0
        for index, chunk in enumerate(chunks):
            if (rows := rows + len(chunk.tokens)) > self._rows:
                yield from self.forward_pass(chunks[first:index]).tokens
                first, rows = index, len(chunk.tokens)
        yield from self.forward_pass(chunks[first:]).tokens


def _common(first: list[int], second: list[int]) -> int:
    return sum(takewhile(bool, map(eq, first, second)))
