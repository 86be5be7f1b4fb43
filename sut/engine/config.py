"""What will run. It is decided from flags and config files alone, so it needs neither weights nor torch."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import ClassVar

from sut.engine.devices.base import Device
from sut.engine.models.config import ModelConfig
from sut.engine.speculative.config import DraftConfig
from sut.engine.weights.compression import Compression
from sut.request import StopRules


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """All that the transformers engine needs."""

    engine: ClassVar[str] = "transformers"

    device: Device
    dtype: str
    batch_size: int  # the most sequences at once
    random_weights: bool = False
    longest: int = 0  # tokens of a prompt with its output


@dataclass(frozen=True, kw_only=True)
class NativeConfig(EngineConfig):
    engine: ClassVar[str] = "native"

    model: ModelConfig = field(repr=False)
    compression: Compression | None
    draft: DraftConfig | None
    rules: StopRules
    kv_dtype: str
    kv_limit: float  # bytes
    prefix_cache: bool
    length_flags: str  # those of the user's command that set `longest`, for advice
    step_tokens: int
    busy_tokens: int  # that the KV cache is expected to hold soon after the start
    tpot: float | None  # the Server limit, in seconds
    prefill_first: bool
    greedy: bool  # whether every request will be
    keeps_logits: bool

    @property
    def block_size(self) -> int:
        return self.draft.block_size if self.draft else 1
