"""An EAGLE3 head: a layer that reads a few of the model's residual streams."""

from __future__ import annotations

from dataclasses import replace

from qsl import InputError
from sut.engine.kernels import Norm, Operations, Rows
from sut.engine.models.attention import SelfAttention
from sut.engine.models.decoder import Layer, Model
from sut.engine.models.mlp import GatedMlp
from sut.engine.speculative.head import HeadDrafter
from sut.engine.speculative.head_config import Eagle3Config
from sut.engine.weights.checkpoint import Safetensors
from sut.engine.weights.loader import Loader

FOR_TRAINING = ("t2d", "verifier_", "inv_freq")  # parts of the names of tensors that guessing does not need


class Eagle3Drafter(HeadDrafter):
    def __init__(self, config: Eagle3Config, checkpoint: Safetensors, target: Model) -> None:
        super().__init__(config, target)
        self.reader, self.reads_last = self, target.config.layers in config.taps
        self._config, loader, stored = config, Loader(checkpoint, self.kernels), checkpoint.names()
        layer = "midlayer." if "midlayer.hidden_norm.weight" in stored else "layers.{}."
        own = replace(config.model, names=replace(config.model.names, layer=layer))
        width, taps, vocab = target.config.hidden, len(config.taps), target.config.vocab

        def norm(name: str, width: int = own.hidden) -> Norm:
            return own.norm(loader, name, width=width)

        self._tap_norms = {
            tap: norm(f"fc_norm.{index}", width) if config.fc_norm else None
            for index, tap in enumerate(config.taps)
        }
        self._input_norm = norm("input_norm", taps * width) if config.norm_before_fc else None
        # The taps differ widely in size, so each is rounded on its own unless one norm spans them all.
        fc = loader.matrix("fc", own.hidden, taps * width).split(1 if self._input_norm else taps)
        self._fc = list(map(self.kernels.pack, fc))

        self._embedding = target.embedding, target.embedding_offset
        if "embed_tokens.weight" in stored or own.hidden != width:
            self._embedding = loader.vocabulary(
                loader.matrix("embed_tokens", vocab, own.hidden), is_head=False
            )
        self._hidden_norm = norm(layer.format(0) + "hidden_norm")
        self._attention = SelfAttention(own, loader, 0, width=2 * own.hidden)
        self._mlp = GatedMlp(own, loader, 0)
        self._later = [Layer.load(own, loader, index) for index in range(1, own.layers)]
        self._norm, self._lm_head = norm("norm"), target.lm_head
        if "lm_head.weight" in stored or (own.vocab, own.hidden) != (vocab, width):
            self._lm_head, _ = loader.vocabulary(
                loader.matrix("lm_head", own.vocab, own.hidden), is_head=True
            )
        if "d2t" in stored or own.vocab != vocab:
            self.tokens = [at + offset for at, offset in enumerate(checkpoint.integers("d2t", own.vocab))]
            if not 0 <= min(self.tokens) <= max(self.tokens) < vocab:
                raise InputError(f"The draft {config.name} cannot be used: its d2t leaves the vocabulary.")
        # A head that is only partly understood still gives right answers, so nothing else would show it.
        if unknown := [name for name in checkpoint.unread() if not any(map(name.count, FOR_TRAINING))]:
            raise InputError(
                f"The draft {config.name} cannot be used: it holds {unknown[0]}, which its config.json does "
                "not account for, or which is not implemented."
            )

    def read_state(self, ops: Operations, layer: int, hidden: Rows, taps: list[Rows] | None) -> Rows | None:
        if layer + 1 not in self._tap_norms:
            return taps
        return [*(taps or ()), ops.join((hidden, self._tap_norms[layer + 1]))]

    def keep_context(self, ops: Operations, taps: list[Rows]) -> None:
        first, *others = [ops.join(*((tap, None) for tap in taps))] if self._input_norm else taps
        states = ops.linear(first, self._fc[0], self._input_norm)
        for tap, weight in zip(others, self._fc[1:], strict=True):
            ops.add_linear(states, tap, weight)
        ops.keep_states(states)

    def forward(self, ops: Operations, states: Rows) -> None:
        normed = states, self._hidden_norm
        inputs = ops.join((ops.embed(*self._embedding), self._attention.norm), normed)
        hidden = ops.join(normed) if self._config.norm_before_residual else states
        hidden = self._mlp.forward(ops, self._attention.forward(ops, hidden, not self._later, inputs))
        for layer in self._later:
            hidden = layer.forward(ops, hidden, last=layer is self._later[-1])
        ops.keep_states(ops.join((hidden, self._norm)) if self._config.norm_output else hidden)
        ops.sample_linear(hidden, self._lm_head, self._norm, ())
