"""DFlash drafts: a small network fills a block of masked positions in one pass, reading the target's states.

Its keys and values of the context come from the target's hidden states, so the target's step computes them
and writes them into the draft's cache. That cache has the same pages as the target's. The draft's own step
then puts a block behind the context, where the target's next step overwrites it.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from sut.engine.kernels import Chunk, ForwardPass, Operations, Rows
from sut.engine.kernels.matrix import Matrix
from sut.engine.models.attention import qkv_matrices
from sut.engine.models.decoder import Layer, Model
from sut.engine.speculative.dflash_config import DFlashConfig
from sut.engine.speculative.drafter import AcceptanceRates, DraftCost, Drafter, DraftRequest
from sut.engine.weights.checkpoint import Checkpoint
from sut.engine.weights.loader import Loader

FIRST_ESTIMATE = 0.75  # that a token is right if those before it are; about what published drafts reach
PROBING_SHARE = 0.02  # of the time, spent on drafts that are not expected to pay, to learn whether they would


class DFlashModel:
    forward_pass: ForwardPass  # the model runner builds it, over a cache with as many pages as the target's

    def __init__(self, config: DFlashConfig, checkpoint: Checkpoint, target: Model) -> None:
        self.config, self._target = config.model, target
        own, loader, pack = config.model, Loader(checkpoint, target.kernels), target.kernels.pack
        # A matmul with the joined states is the sum of each state's matmul with its own columns.
        joined = loader.matrix("fc", own.hidden, len(config.target_layers) * own.hidden)
        self._state_weights = [
            (layer, pack(_columns(joined, part, own.hidden)))
            for part, layer in enumerate(config.target_layers)
        ]
        self._context_norm = loader.norm("hidden_norm", own.hidden, own.epsilon)
        self._layers = [Layer.load(own, loader, index) for index in range(own.layers)]
        self._context_weights = [pack(*qkv_matrices(own, loader, index)[1:]) for index in range(own.layers)]
        self._norm = loader.norm(own.names.final_norm, own.hidden, own.epsilon)

    def read_state(self, ops: Operations, layer: int, hidden: Rows, context: Rows | None) -> Rows | None:
        """Part of the target's pass: adds what one of its layers gave to the context."""
        for weight in (weight for source, weight in self._state_weights if source == layer):
            if context is None:
                context = ops.linear(hidden, weight, None)
            else:
                ops.add_linear(context, hidden, weight)
        return context

    def keep_context(self, ops: Operations, context: Rows) -> None:
        for weight, layer in zip(self._context_weights, self._layers, strict=True):
            kv = ops.linear(context, weight, self._context_norm)
            ops.write_kv(kv, self.forward_pass, layer.attention.spec)
            del kv  # the CPU reuses a buffer once nothing refers to it

    def forward(self, ops: Operations) -> None:
        """Each masked position's row predicts the token at that same position."""
        hidden = ops.embed(self._target.embedding, self._target.embedding_offset)
        for layer in self._layers:
            hidden = layer.forward(ops, hidden, last=layer is self._layers[-1])
        ops.sample_linear(hidden, self._target.lm_head, self._norm, ())


def _columns(matrix: Matrix, part: int, width: int) -> Matrix:
    columns = slice(part * width, (part + 1) * width)
    return replace(matrix, width=width, read=lambda *channels: matrix.read(*channels)[:, columns])


class DFlashDrafter(Drafter):
    """Runs the draft model where that is expected to save more time than it takes."""

    def __init__(self, name: str, block_size: int, mask_token: int, forward_pass: ForwardPass) -> None:
        super().__init__(name, block_size)
        self._mask, self.forward_pass = mask_token, forward_pass
        self._rates = AcceptanceRates([FIRST_ESTIMATE] * (block_size - 1))
        self._seconds = 0.0  # that the last draft took
        self._credit = 0.0  # seconds saved up for a draft that is not expected to pay

    def propose(self, requests: Sequence[DraftRequest], cost: DraftCost) -> list[list[int]]:
        for history, tokens, _, _ in requests:
            self._rates.learn(0, history.guess, tokens[history.known :])
            history.guess = []
        overhead = self._seconds / cost.step_seconds if cost.step_seconds else 0
        chances = self._rates.worth_drafting(0, self.block_size - 1, cost.least_chance, overhead)
        saved = sum(chance - cost.least_chance for chance in chances) * cost.step_seconds
        if saved < self._seconds:
            self._credit += PROBING_SHARE * cost.step_seconds
            if self._credit < self._seconds - saved:
                return super().propose(requests, cost)
            self._credit = 0
        start = time.perf_counter()
        chunks = [
            Chunk([tokens[-1]] + [self._mask] * (block - 1), len(tokens) - 1, [block_table], block - 1, False)
            for _, tokens, block_table, block in requests
        ]
        guesses = iter(list(self.forward_pass(chunks).tokens))
        self._seconds = time.perf_counter() - start
        for history, tokens, _, block in requests:
            # A draft whose logits are not numbers is only a bad guess.
            history.guess = [max(token, 0) for token in islice(guesses, block - 1)]
            history.known = len(tokens)
        return [request.history.guess[: len(chances)] for request in requests]
