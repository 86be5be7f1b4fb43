"""What will run. It is decided from flags and config files alone, so it needs neither weights nor torch."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import ClassVar

from sut.engine.devices.base import Device
from sut.engine.models.config import ModelConfig
from sut.engine.speculative.dflash_config import DFlashConfig
from sut.engine.weights.compression import Compression
from sut.model_files import ModelFiles
from sut.request import StopRules


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """All that the transformers engine needs."""

    engine: ClassVar[str] = "transformers"

    device: Device
    dtype: str
    batch_size: int  # the most sequences at once
    random_weights: bool = False


@dataclass(frozen=True)
class DraftChoice:
    name: str
    block_size: int  # the most rows of a round: the last token, and drafts
    # Of a draft model. There is none for ngram, or where the block size of 1 leaves it nothing to do.
    dflash: DFlashConfig | None = None
    files: ModelFiles | None = None


@dataclass(frozen=True, kw_only=True)
class NativeConfig(EngineConfig):
    engine: ClassVar[str] = "native"

    model: ModelConfig = field(repr=False)
    compression: Compression | None
    draft: DraftChoice | None
    rules: StopRules
    kv_dtype: str
    kv_limit: float  # bytes
    prefix_cache: bool
    longest: int  # tokens of a prompt with its output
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

    @property
    def models(self) -> list[ModelConfig]:
        """The model, and its draft model if it has one."""
        return [self.model, *([self.draft.dflash.model] if self.draft and self.draft.dflash else [])]
