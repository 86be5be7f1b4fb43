"""A model's own head for multi-token prediction. It has the model's embedding and lm_head."""

from __future__ import annotations

from sut.engine.kernels import Operations, Rows
from sut.engine.models.decoder import Layer, Model, with_stored_experts
from sut.engine.speculative.head import HeadDrafter
from sut.engine.speculative.head_config import MtpConfig
from sut.engine.weights.checkpoint import Checkpoint
from sut.engine.weights.loader import Loader


class MtpDrafter(HeadDrafter):
    reads_last = True

    def __init__(self, config: MtpConfig, checkpoint: Checkpoint, target: Model) -> None:
        super().__init__(config, target)
        self.reader, self._target, names = self, target, config.names
        own, loader = with_stored_experts(config.model, checkpoint), Loader(checkpoint, self.kernels)
        self._embedding_norm, self._state_norm, self._norm = (
            own.norm(loader, name) for name in (names.embedding_norm, names.state_norm, names.final_norm)
        )
        self._join = self.kernels.pack(loader.matrix(names.join, own.hidden, 2 * own.hidden))
        self._layer = Layer.load(own, loader, 0)

    def read_state(self, ops: Operations, layer: int, hidden: Rows, context: Rows | None) -> Rows:
        return hidden

    def keep_context(self, ops: Operations, hidden: Rows) -> None:
        ops.keep_states(ops.join((hidden, self._target.norm)))

    def forward(self, ops: Operations, states: Rows) -> None:
        embedded = ops.embed(self._target.embedding, self._target.embedding_offset)
        joined = ops.join((embedded, self._embedding_norm), (states, self._state_norm))
        hidden = self._layer.forward(ops, ops.linear(joined, self._join, None), last=True)
        ops.keep_states(ops.join((hidden, self._norm)))
        ops.sample_linear(hidden, self._target.lm_head, self._norm, ())
