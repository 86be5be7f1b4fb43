"""What will draft. Like the engine's config, it needs neither weights nor torch."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from sut.engine.devices.base import Device
from sut.engine.models.config import ModelConfig
from sut.engine.weights.compression import Compression
from sut.model_files import ModelFiles

BLOCK_SIZE = 12  # the rows of one register tile
STATE_SLOTS = 16  # of a draft model with recurrent layers. In larger batches drafts seldom pay


@dataclass(frozen=True, kw_only=True)
class DraftConfig:
    """As it is, it has no network. Each kind of network has a subclass."""

    name: str = "ngram"
    block_size: int = BLOCK_SIZE  # the most rows of a round: the last token, and guesses
    lookup: bool = True  # whether ngram's guesses join the network's
    fixed: bool = False  # whether every draft fills its block, likely or not
    confidence: bool = False  # whether the device gives the probability of a guess
    # The network's layers. Their KV cache has the same pages as the model's first group.
    model: ModelConfig | None = field(default=None, repr=False)
    files: ModelFiles | None = None
    dtype: str = ""
    kv_dtype: str = ""
    rounded: bool = False  # whether its weights have less precision than they were published in

    @property
    def decode_rows(self) -> int:
        """The least that a step has for each decoding sequence."""
        return self.block_size if self.fixed else 1

    def working_bytes(self, device: Device, rows: int, sampled_rows: int, greedy: bool) -> int:
        """What it takes besides its weights and pages. A probability needs all the logits."""
        if not self.model:
            return 0
        return device.working_bytes(
            self.model, self.dtype, rows, sampled_rows, greedy and not self.confidence
        )

    def weight_bytes(self, device: Device) -> int:
        """Of a network that borrows the model's embedding and lm_head."""
        return device.weight_bytes(replace(self.model, vocab=0), self.dtype) if self.model else 0

    def page_bytes(self, device: Device) -> int:
        layers = [self.model.of_layer(layer) for layer in self.model.kv_layers] if self.model else []
        return sum(device.page_bytes(layer, self.kv_dtype) for layer in layers)

    def describe(self) -> dict[str, Any]:
        """Facts for the result."""
        facts: dict[str, Any] = {"speculation": self.name, "block_size": self.block_size}
        if not self.model:
            return facts
        return facts | {
            "draft_dtype": self.dtype,
            "draft_tokens": self.block_size - 1,
            "draft_lookup": self.lookup,
            "draft_is_adaptive": not self.fixed,
            "draft_is_rounded": self.rounded,
            "draft_is_unnamed": bool(self.files and self.files.is_local),
        }


@dataclass(frozen=True, kw_only=True)
class DraftModelConfig(DraftConfig):
    """A whole model, with the same vocabulary."""

    model: ModelConfig = field(repr=False)
    files: ModelFiles
    compression: Compression | None

    def weight_bytes(self, device: Device) -> int:
        return device.weight_bytes(self.model, self.dtype)

    def working_bytes(self, device: Device, rows: int, sampled_rows: int, greedy: bool) -> int:
        states = STATE_SLOTS * device.state_bytes(self.model, self.block_size - 1)
        return super().working_bytes(device, rows, sampled_rows, greedy) + states
