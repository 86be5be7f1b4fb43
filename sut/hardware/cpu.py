"""The host's processors, through the native engine or transformers."""

from __future__ import annotations

from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from sut import host
from sut.hardware.engines import EngineSUT

if TYPE_CHECKING:
    from sut.engine.architecture import Architecture
    from sut.engine.checkpoint import Checkpoint
    from sut.engine.kernels.cpu import CpuStep
    from sut.engine.native import NativeEngine

KV_SHARE = 0.8  # of the memory left once the weights are loaded
PRUNED_BYTES = 0.1  # the share of the weights held sparse, from which a model counts as pruned


def step_tokens(threads: int) -> int:
    """Rows in a full step: enough for every thread to amortise the weights, few enough to stay in cache."""
    return min(max(512, 32 * threads), 2048)


class CpuSUT(EngineSUT):
    _hardware, _quantised, _kv_dtypes = "the CPU", ("int8", "int4"), ("float32", "bfloat16", "int8")

    def _choose(self) -> tuple[str, str]:
        choice = super()._choose()
        if choice != ("native", "float16"):
            return choice
        self.setup.watcher.notice(
            "The checkpoint is float16, which the native engine holds exactly as float32."
        )
        return "native", "float32"

    def _model_obstacle(self) -> str | None:
        if self.setup.options.dtype == "float16":
            return "it has no float16 kernels"
        return super()._model_obstacle()

    def _kernel_obstacle(self) -> str | None:
        from sut.engine.kernels import cpu

        return cpu.missing()

    def _load_transformers(self) -> Any:
        from sut.engine.padded import load_model

        return load_model(self.setup.model, self.dtype, self.setup.options.random_weights)

    def _load_native(self, shape: Architecture, checkpoint: Checkpoint) -> NativeEngine:
        from sut.engine.kernels.cpu import CpuKernels

        options, rows = self.setup.options, step_tokens(self.threads)
        stored_int4 = bool(self._scheme and self._scheme.dtype == "int4")
        self._kernels = CpuKernels(
            self.dtype, self.threads, None, self._asked_kv_dtype, stored_int4, self._greedy
        )
        model = self._pack(shape, checkpoint, self._kernels, host.available_memory())
        drafter = self._drafter(model)
        if self._pruned:
            self.setup.watcher.notice("The weights are pruned, so a result belongs to the open division.")
        self.batch_size = options.batch_size or rows // 2
        engine = self._engine(
            model, drafter, KV_SHARE * host.available_memory(), max(rows, min(self.batch_size, 4096))
        )
        if options.scenario == "Offline":
            self._commit_cache(engine)
        return engine

    @property
    def _pruned(self) -> bool:
        """Rounding around an outlier can leave one matrix of a dense model mostly zeros."""
        from sut.engine.kernels.storage import SPARSE_STORAGE

        sizes = self._kernels.packed_bytes
        return sum(sizes[form] for form in SPARSE_STORAGE) > PRUNED_BYTES * sizes.total()

    def _commit_cache(self, engine: NativeEngine) -> None:
        """Take now the KV memory that Offline will soon fill, so that its page faults are not timed.

        Answers may end early, so this assumes short ones and leaves the rest until it is needed.
        """
        lengths, scheduler = self.setup.prompt_lengths, engine.scheduler
        prompt, answer = lengths.mean(), min(0.75 * self.setup.rules.max_new_tokens, 128)
        in_flight = min(
            len(lengths), scheduler.max_sequences, scheduler.step_tokens * answer / (prompt + answer)
        )
        pages = scheduler.pages.needed(int(in_flight * (prompt + answer / 2)))
        cast("CpuStep", engine.run_step).commit_pages(min(pages, scheduler.pages.total))

    def describe(self) -> dict[str, Any]:
        facts = super().describe() | {"threads": self.threads}
        if self._native is None:
            return facts
        costs = cast("CpuStep", self._native.run_step).costs()
        return facts | {
            "isa": self._kernels.isa,
            "weight_bytes": self._kernels.packed_bytes.total(),
            "pruned": self._pruned,
            "operation_seconds": {name: round(seconds, 3) for name, (seconds, _) in costs.items()},
        }

    def _trace(self, path: Path) -> AbstractContextManager[None]:
        from sut.engine.tracing import cpu_trace

        return cpu_trace(self._native, path) if self._native else super()._trace(path)
