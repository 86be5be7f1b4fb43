"""What the CPU's and the GPU's SUT share: they hand the work to one of our engines."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from sut.backends.base import SUT, Setup
from sut.backends.occupancy import KnowsOccupancy, Occupancy
from sut.engine.build import build_engine
from sut.engine.config import EngineConfig
from sut.engine.devices.base import Device
from sut.engine.kernels import Prediction
from sut.engine.resolving import Traffic, check_memory, resolve_config
from sut.options import RunOptions
from sut.progress import Watcher
from sut.records.result import TRACE_FILE
from sut.request import DECODINGS, EXTRAS, Inbox, Listener, Request

if TYPE_CHECKING:
    from sut.engine.native import NativeEngine

TRACED_SAMPLES, TRACED_TOKENS = 32, 16

logger = logging.getLogger(__name__)


class _Tracing(Listener):
    """Shows the watchdog that a slow trace goes on."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher

    def alive(self) -> None:
        self._watcher.progress("Writing the trace")

    def tokens(self, count: int) -> None:
        self.alive()


class EngineSUT(SUT, KnowsOccupancy):
    needs_weights = True
    decodings: tuple[str, ...] = DECODINGS
    flags = ("profile", "draft")

    @classmethod
    def _device(cls, options: RunOptions) -> Device:
        raise NotImplementedError

    @classmethod
    def _resolve(cls, setup: Setup, padded_batch: int) -> EngineConfig:
        traffic = Traffic(setup.rules, setup.prompt_lengths, setup.tpot)
        device = cls._device(setup.options)
        config = resolve_config(setup.options, setup.model, device, traffic, setup.watcher, padded_batch)
        logger.debug("What will run: %s", config)
        return config

    @classmethod
    def check_setup(cls, setup: Setup) -> None:
        super().check_setup(setup)
        config = cls._resolve(setup, cls.batch_size)
        setup.watcher.inform(f"The {config.engine} engine would run, in {config.dtype}.")
        if not setup.options.ray_address:  # a cluster's nodes have memory of their own
            check_memory(config, setup.model, setup.options.replica_count)

    def load(self) -> None:
        config = self._resolve(self.setup, self.batch_size)
        self.engine, self.dtype, self.batch_size = config.engine, config.dtype, config.batch_size
        self.threads = config.device.threads
        lacking = config.device.lacking_decodings if self.engine == "native" else [EXTRAS["scores_prompt"]]
        self.decodings = tuple(each for each in DECODINGS if each not in lacking)
        if self.engine == "native":
            self.sorts_by_length = False  # there is no padding to save
        self._engine = build_engine(config, self.setup.model, self.setup.watcher)

    def serve(self, inbox: Inbox) -> None:
        self._engine.serve(inbox)

    def predict(self, prompt: list[int], answer: list[int]) -> Iterator[Prediction]:
        return self._engine.predict(prompt, answer, self.setup.rules)

    def occupancy(self) -> Occupancy | None:
        if self.engine != "native":
            return None
        scheduler = cast("NativeEngine", self._engine).scheduler
        share = max(1 - pool.free / pool.total for pool in scheduler.cache.pools if pool.total)
        return Occupancy(len(scheduler.running), share)

    def describe(self) -> dict[str, Any]:
        return super().describe() | self._engine.describe()

    def close(self) -> None:
        """With --profile, traces one more short batch, so that the profiler slows nothing that is timed."""
        setup = self.setup
        if not (setup.options.profile and setup.out):
            return
        count = 1 if setup.options.scenario == "SingleStream" else min(self.batch_size, TRACED_SAMPLES)
        rules = replace(
            setup.rules, max_new_tokens=min(setup.rules.max_new_tokens, TRACED_TOKENS), is_warm_up=True
        )
        generator, lengths = np.random.default_rng(0), setup.prompt_lengths[:count]
        prompts = [generator.integers(setup.model.vocab_size, size=int(length)) for length in lengths]
        inbox = Inbox(heartbeat := _Tracing(setup.watcher))
        inbox.put(Request(row, prompt, rules, heartbeat) for row, prompt in enumerate(prompts))
        inbox.close()
        setup.out.mkdir(parents=True, exist_ok=True)  # a replica has a folder of its own
        with self._engine.trace(path := setup.out / TRACE_FILE):
            self.serve(inbox)
        setup.watcher.inform(f"The trace is {path}. Open it in Perfetto.")
