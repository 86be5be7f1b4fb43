"""DFlash drafts: a small network fills a block of masked positions in one pass, reading the target's states.

Its keys and values of the context come from the target's hidden states, so the target's step computes them
and writes them into the draft's cache. That cache has the same pages as the target's. The draft's own step
then puts a block behind the context, where the target's next step overwrites it.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice

from sut.engine.cache import LayerGroup
from sut.engine.kernels import Chunk, Operations, Rows, StepSizes
from sut.engine.models.attention import SelfAttention, qkv_matrices
from sut.engine.models.decoder import Layer, Model, cache_spec
from sut.engine.speculative.acceptance import Guess
from sut.engine.speculative.dflash_config import DFlashConfig
from sut.engine.speculative.drafter import Drafter, RunningSequence
from sut.engine.weights.checkpoint import Checkpoint
from sut.engine.weights.loader import Loader
from sut.progress import Watcher


class DFlashDrafter(Drafter):
    most_passes = 1
    reads_last = False

    def __init__(self, config: DFlashConfig, checkpoint: Checkpoint, target: Model) -> None:
        super().__init__(config)
        self.reader, self._target, self._model, self._mask = self, target, config.model, config.mask_token
        own, loader, pack = config.model, Loader(checkpoint, target.kernels), target.kernels.pack
        layers = config.target_layers
        parts = loader.matrix("fc", own.hidden, len(layers) * own.hidden).split(len(layers))
        self._state_weights = list(zip(layers, map(pack, parts), strict=True))
        self._context_norm = loader.norm("hidden_norm", own.hidden, own.epsilon)
        self._layers = [Layer.load(own, loader, index) for index in range(own.layers)]
        self._context_weights = [pack(*qkv_matrices(own, loader, index)[1:]) for index in range(own.layers)]
        self._norm = loader.norm(own.names.final_norm, own.hidden, own.epsilon)

    def build(self, groups: Sequence[LayerGroup], longest: int, step_tokens: int) -> None:
        cache = cache_spec(self._model, groups[:1], longest, causal=False)
        self.forward_pass = self._target.kernels.build(self._forward, cache, step_tokens)

    def prepare(self, sizes: StepSizes, watcher: Watcher) -> None:
        self.forward_pass.prepare(sizes._replace(only_blocks=True, busy_pages=0), watcher)

    def guess(self, sequences: Sequence[RunningSequence]) -> list[list[Guess]]:
        chunks = [
            Chunk(
                [each.tokens[-1]] + [self._mask] * masks, len(each.tokens) - 1, each.tables[:1], masks, False
            )
            for each in sequences
            for masks in [each.draft.block - 1]
        ]
        # A draft whose logits are not numbers is only a bad guess.
        guesses = (Guess(max(token, 0)) for token in list(self.forward_pass(chunks).tokens))
        return [list(islice(guesses, chunk.samples)) for chunk in chunks]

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
            assert isinstance(layer.attention, SelfAttention)
            kv = ops.linear(context, weight, self._context_norm)
            ops.write_kv(kv, self.forward_pass, layer.attention.spec)
            del kv  # the CPU reuses a buffer once nothing refers to it

    def _forward(self, ops: Operations) -> None:
        """Each masked position's row predicts the token at that same position."""
        hidden = ops.embed(self._target.embedding, self._target.embedding_offset, self._model.embedding_scale)
        for layer in self._layers:
            hidden = layer.forward(ops, hidden, last=layer is self._layers[-1])
        ops.sample_linear(hidden, self._target.lm_head, self._norm, ())
