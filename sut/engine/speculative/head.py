"""The loop that EAGLE3 and MTP heads share.

A head's row i takes the model's state at position i and the embedding of token i + 1, and guesses token
i + 2. Each further guess takes the head's own state and its last guess instead.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, zip_longest
from typing import NamedTuple

from sut.engine.cache import LayerGroup
from sut.engine.kernels import Chunk, Kernels, Operations, Rows, States, StepOutput, StepSizes
from sut.engine.models.decoder import Model, cache_spec
from sut.engine.speculative.acceptance import Guess
from sut.engine.speculative.drafter import Drafter, RunningSequence
from sut.engine.speculative.head_config import HeadConfig
from sut.progress import Watcher


class LastStates(NamedTuple):
    """A row of each, for one sequence."""

    model: States  # of its last cached token
    head: States | None = None  # that gave its last guess


class HeadDrafter(Drafter):
    """After each step of the model it caches that step's accepted rows, which takes no more than their keys
    and values. So its cache is always as long as the model's, and shares and drops the same pages."""

    lookahead = 1
    tokens: Sequence[int]  # the model's token for each channel of the head's lm_head

    def __init__(self, config: HeadConfig, target: Model) -> None:
        super().__init__(config, config.parameters / target.config.parameters)
        self._model, self.tokens = config.model, range(target.config.vocab)
        self.kernels: Kernels = target.kernels.with_dtype(config.dtype, config.kv_dtype)

    def forward(self, ops: Operations, states: Rows) -> None:
        """Gives each sampled row's guess, and keeps the state that the next guess takes."""
        raise NotImplementedError

    def build(self, groups: Sequence[LayerGroup], longest: int, step_tokens: int) -> None:
        self.forward_pass = self.kernels.build(
            lambda ops: self.forward(ops, ops.given_states(self._model.hidden)),
            cache_spec(self._model, groups[:1], longest),
            step_tokens,
        )

    def prepare(self, sizes: StepSizes, watcher: Watcher) -> None:
        self.forward_pass.prepare(sizes._replace(block_size=1), watcher)

    def follow(self, step: Sequence[tuple[RunningSequence, Chunk]], output: StepOutput) -> None:
        assert output.states
        states, chunks = output.states(), []
        firsts = accumulate((len(chunk.tokens) for _, chunk in step), initial=0)
        for (sequence, chunk), first in zip(step, firsts, strict=False):
            following = sequence.tokens[chunk.start + 1 : min(sequence.cached + 1, sequence.known)]
            # Of a sequence that has ended, only the pages that others may share still matter.
            if following and (sequence.tables or sequence.keys):
                own = states[first : first + len(following)]
                chunks.append(Chunk(following, chunk.start, chunk.tables[:1], 0, False, states=own))
                sequence.draft.state = LastStates(own[-1:] + 0)  # a view would keep the whole step's alive
        if chunks:
            list(self.forward_pass(chunks).tokens)  # waits for the device

    def guess(self, sequences: Sequence[RunningSequence]) -> list[list[Guess]]:
        guesses = self._guesses([each for each in sequences if each.draft.state])
        for sequence in sequences:
            if not sequence.draft.state:  # it was preempted, and then found all its pages in the prefix cache
                sequence.draft.room = 0
        return [[next(guesses)] if each.draft.state else [] for each in sequences]

    def _guesses(self, sequences: Sequence[RunningSequence]) -> Iterator[Guess]:
        top = 0 if self.config.confidence and not self.config.fixed else None
        output = self.forward_pass([_next_row(each)._replace(logprobs=top) for each in sequences])
        channels = list(output.tokens)
        assert output.states
        states = output.states()
        for row, (sequence, channel, score) in enumerate(zip_longest(sequences, channels, output.logprobs)):
            sequence.draft.state = sequence.draft.state._replace(head=states[row : row + 1])
            # Logits that are not numbers give only a bad guess.
            yield (
                Guess(0, 0) if channel < 0 else Guess(self.tokens[channel], score and math.exp(score.logprob))
            )


def _next_row(sequence: RunningSequence) -> Chunk:
    guess, (model, head) = sequence.draft.guess, sequence.draft.state
    tokens, start = (guess or sequence.tokens)[-1:], sequence.cached - 1 + len(guess)
    return Chunk(tokens, start, sequence.tables[:1], 1, False, states=head if guess else model)
