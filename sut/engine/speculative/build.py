"""From a draft's config to its drafter."""

from __future__ import annotations

from collections.abc import Callable

from sut.engine.models.decoder import Model
from sut.engine.speculative.config import DraftConfig, DraftModelConfig
from sut.engine.speculative.dflash import DFlashDrafter
from sut.engine.speculative.dflash_config import DFlashConfig
from sut.engine.speculative.draft_model import ModelDrafter
from sut.engine.speculative.drafter import Drafter
from sut.engine.weights.checkpoint import Safetensors
from sut.progress import Watcher


def build_drafter(
    config: DraftConfig, target: Model, load_model: Callable[[DraftModelConfig], Model], watcher: Watcher
) -> Drafter:
    if not config.files:
        return Drafter(config)
    watcher.progress("Loading the draft")
    if isinstance(config, DFlashConfig):
        return DFlashDrafter(config, Safetensors(config.files.weight_files), target)
    assert isinstance(config, DraftModelConfig)
    return ModelDrafter(config, load_model(config), target)
