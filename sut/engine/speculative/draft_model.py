"""Drafts from a smaller model with the same vocabulary."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, takewhile, zip_longest
from operator import eq

from sut.engine.cache import LayerGroup
from sut.engine.kernels import Chunk, StateSlots, StepOutput, StepSizes
from sut.engine.models.decoder import Model, cache_spec
from sut.engine.sampling_params import sampling_params
from sut.engine.speculative.acceptance import Guess
from sut.engine.speculative.config import STATE_SLOTS, DraftConfig
from sut.engine.speculative.drafter import Draft, Drafter, RunningSequence
from sut.progress import Watcher


class ModelDrafter(Drafter):
    """It reads a prompt only when it first drafts for it, so it costs nothing where it does not pay.

    A pass also holds ngram's continuation, and so gives several guesses where the two agree. It draws with
    the model's own random numbers. A draft's `state` is the guesses that lie in the cache behind `cached`.
    """

    def __init__(self, config: DraftConfig, model: Model, target: Model) -> None:
        super().__init__(config, model.config.parameters / target.config.parameters)
        self.model, self._page_tokens = model, model.kernels.page_tokens
        self._last_token = min(model.config.vocab, target.config.vocab) - 1  # either may be padded
        self._keys: dict[int, bytes] = {}  # of the whole pages that this cache holds, which others may share
        self._recurrent = bool(model.config.delta_net)
        self._slots: dict[Draft, tuple[int, RunningSequence]] = {}  # of the recurrent layers' states

    def build(self, groups: Sequence[LayerGroup], longest: int, step_tokens: int) -> None:
        states = [
            LayerGroup(STATE_SLOTS, recurrent=True, drafts=self.config.block_size - 1)
        ] * self._recurrent
        cache, self._rows = cache_spec(self.model.config, [groups[0], *states], longest), step_tokens
        self.forward_pass = self.model.kernels.build(partial(self.model.forward, eos=()), cache, step_tokens)

    def prepare(self, sizes: StepSizes, watcher: Watcher) -> None:
        self.forward_pass.prepare(sizes._replace(busy_pages=0), watcher)

    def follow(self, step: Sequence[tuple[RunningSequence, Chunk]], output: StepOutput) -> None:
        for sequence, _ in step:
            if (draft := sequence.draft).state:
                draft.cached += _common(draft.state, sequence.tokens[draft.cached : -1])
                draft.state = None

    def admit(self, sequence: RunningSequence) -> bool:
        if not self._recurrent or sequence.draft in self._slots:
            return True
        self._slots = {
            draft: held for draft, held in self._slots.items() if held[1].tables and held[1].draft is draft
        }
        if free := set(range(STATE_SLOTS)) - {slot for slot, _ in self._slots.values()}:
            self._slots[sequence.draft] = min(free), sequence
        return bool(free)

    def backlog(self, sequence: RunningSequence) -> int:
        # A recurrent state cannot skip the pages that another sequence has filled.
        draft, keys, size = sequence.draft, None if self._recurrent else sequence.keys, self._page_tokens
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
        # A row costs the draft a good part of a pass, and a short match seldom goes on for long.
        drafts, chunks = [each.draft for each in sequences], []
        hints = [each.lookup.continuation(min(each.room - 1, 2 * each.lookup.matched)) for each in drafts]
        for sequence, hint in zip(sequences, hints, strict=True):
            draft = sequence.draft
            ahead = sequence.tokens[draft.cached :] + draft.guess
            same, draft.state = _common(draft.state or [], ahead[:-1]), draft.guess + hint
            chunks.append(self._chunk(sequence, draft.cached + same, ahead[same:] + hint, 1 + len(hint)))
        guesses = self._run(chunks)
        return [[Guess(*next(guesses), assumed) for assumed in [*hint, None]] for hint in hints]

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
        if draws and draws[0].bias:  # it may name tokens that only the model has
            bias = tuple(each for each in draws[0].bias if each[0] <= self._last_token)
            draws = [draw._replace(bias=bias) for draw in draws]
        tokens, top = (
            [min(token, self._last_token) for token in tokens],
            0 if self.config.confidence else None,
        )
        slot = self._slots.get(sequence.draft)
        slots = StateSlots(slot[0], drafted=end - sequence.draft.cached) if slot else None
        return Chunk(tokens, start, [table], samples, False, draws, slots=slots, logprobs=top)

    def _run(self, chunks: list[Chunk]) -> Iterator[tuple[int, float | None]]:
        """Each sampled row's token and probability, from as few passes as hold the chunks."""
        while chunks:
            count = bisect_right(list(accumulate(len(chunk.tokens) for chunk in chunks)), self._rows)
            output, chunks = self.forward_pass(chunks[:count]), chunks[count:]
            for token, score in zip_longest(list(output.tokens), output.logprobs):
                if token < 0 or token > self._last_token:  # logits that are not numbers give only a bad guess
                    yield 0, 0.0
                else:
                    yield token, score and math.exp(score.logprob)


def _common(first: list[int], second: list[int]) -> int:
    return sum(takewhile(bool, map(eq, first, second)))
