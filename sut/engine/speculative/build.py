"""From a draft's config to its drafter."""

from __future__ import annotations

from collections.abc import Callable

from sut.engine.models.decoder import Model
from sut.engine.speculative.config import DraftConfig, DraftModelConfig
from sut.engine.speculative.dflash import DFlashDrafter
from sut.engine.speculative.dflash_config import DFlashConfig
from sut.engine.speculative.draft_model import ModelDrafter
from sut.engine.speculative.drafter import Drafter
from sut.engine.speculative.eagle3 import Eagle3Drafter
from sut.engine.speculative.head_config import Eagle3Config, MtpConfig
from sut.engine.speculative.mtp import MtpDrafter
from sut.engine.weights.checkpoint import Checkpoint, Safetensors, TorchFiles
from sut.progress import Watcher


def build_drafter(
    config: DraftConfig,
    target: Model,
    open_target: Callable[[], Checkpoint],
    load_model: Callable[[DraftModelConfig], Model],
    watcher: Watcher,
) -> Drafter:
    if not config.model:
        return Drafter(config)
    watcher.progress("Loading the draft")
    if isinstance(config, MtpConfig):
        return MtpDrafter(config, open_target(), target)
    assert config.files
    if isinstance(config, Eagle3Config):
        kind = Safetensors if config.files.has_safetensors else TorchFiles
        return Eagle3Drafter(config, kind(config.files.weight_files), target)
    if isinstance(config, DFlashConfig):
        return DFlashDrafter(config, Safetensors(config.files.weight_files), target)
    assert isinstance(config, DraftModelConfig)
    return ModelDrafter(config, load_model(config), target)
