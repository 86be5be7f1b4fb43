"""From a config and the model's files to an engine."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

from sut.engine.config import EngineConfig, NativeConfig
from sut.engine.kernels import Prediction
from sut.model_files import ModelFiles
from sut.progress import Watcher
from sut.request import Inbox, StopRules

logger = logging.getLogger(__name__)


class Engine(Protocol):
    def serve(self, inbox: Inbox) -> None:
        """Answer requests until the inbox is closed and empty."""

    def predict(self, prompt: list[int], answer: list[int], rules: StopRules) -> Iterator[Prediction]:
        """Teacher forcing, while no request is being answered. A step within the prompt predicts nothing."""

    def describe(self) -> dict[str, Any]:
        """Facts for the result."""

    def trace(self, path: Path) -> AbstractContextManager[None]:
        """Writes the steps that run within it to a file that Perfetto opens."""


def build_engine(config: EngineConfig, files: ModelFiles, watcher: Watcher | None = None) -> Engine:
    """Loads the weights, and compiles whatever needs it."""
    import torch

    logger.debug("Building the %s engine for %s.", config.engine, files.name)
    device = config.device
    device.select()
    if isinstance(config, NativeConfig):
        from sut.engine.native import NativeEngine

        torch.set_num_threads(min(device.threads, device.reading_threads))
        return NativeEngine(config, files, watcher or Watcher())

    from sut.engine.hf.engine import TransformersEngine

    torch.set_num_threads(device.threads)
    return TransformersEngine(config, files)
