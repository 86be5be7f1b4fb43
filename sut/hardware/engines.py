"""What the CPU and the GPU share: choosing between the two engines, loading one, and serving through it."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from qsl import InputError
from sut import host
from sut.hardware.base import SUT
from sut.model_files import ModelFiles
from sut.progress import Watcher
from sut.records.result import TRACE_FILE
from sut.request import DECODINGS, Inbox, Listener, Request

if TYPE_CHECKING:
    from sut.engine.architecture import Architecture
    from sut.engine.checkpoint import Checkpoint
    from sut.engine.compressed import Scheme
    from sut.engine.drafting import Drafter
    from sut.engine.kernels import Kernels
    from sut.engine.model import Model
    from sut.engine.native import NativeEngine

GIB = 2**30
TRACED_SAMPLES, TRACED_TOKENS = 32, 16


class _Tracing(Listener):
    """Shows the watchdog that a slow trace goes on."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher

    def alive(self) -> None:
        self._watcher.progress("Writing the trace")

    token = alive


class EngineSUT(SUT):
    needs_weights = True
    decodings = DECODINGS
    flags = ("profile", "draft")
    _hardware: str  # as messages call it
    _quantised: tuple[str, ...]  # the precisions that only its native engine has
    _kv_dtypes: tuple[str, ...]
    _reading_threads = 1  # torch's, which only read the native engine's weights, and spin when idle
    _native: NativeEngine | None = None

    def _kernel_obstacle(self) -> str | None:
        """Why this installation cannot use its kernels, if it cannot."""
        raise NotImplementedError

    def _load_native(self, shape: Architecture, checkpoint: Checkpoint) -> NativeEngine:
        raise NotImplementedError

    def _load_transformers(self) -> Any:
        raise NotImplementedError

    def load(self) -> None:
        import torch

        options = self.setup.options
        self.threads = options.threads or host.default_threads()
        self.engine, self.dtype = self._choose()
        if options.draft and self.engine != "native":
            raise InputError("--draft needs the native engine, and this run would use transformers.")
        if self.engine == "native":
            if options.kv_dtype not in ("auto", *self._kv_dtypes):
                raise InputError(
                    f"On {self._hardware} --kv-dtype is one of {', '.join(self._kv_dtypes)}, "
                    f"not {options.kv_dtype}."
                )
            self.sorts_by_length = False  # there is no padding to save
            torch.set_num_threads(min(self.threads, self._reading_threads))
            self._native = self._load_native(*self._open_checkpoint())
            return

        from sut.engine.padded import PaddedEngine

        if options.kv_dtype != "auto" or options.kv_memory:
            self.setup.watcher.notice("--kv-dtype and --kv-memory have no effect on the transformers engine.")
        torch.set_num_threads(self.threads)
        if not options.batch_size:  # each beam has a KV cache of its own
            self.batch_size = max(1, self.batch_size // self.setup.rules.decoding.beams)
        self._padded = PaddedEngine(self._load_transformers())

    def _choose(self) -> tuple[str, str]:
        from sut.engine.padded import DTYPES

        options, notice = self.setup.options, self.setup.watcher.notice
        stored = self.setup.model.stored_dtype
        dtype = stored if options.dtype == "auto" else options.dtype
        if dtype not in (choices := (*DTYPES, *self._quantised)):
            raise InputError(
                f"On {self._hardware} --dtype is one of {', '.join(choices)}, not {dtype}. "
                "Set --dtype or --device."
            )
        if options.engine != "transformers":
            model_obstacle = self._model_obstacle()
            obstacle = model_obstacle or self._kernel_obstacle()
            if not obstacle:
                return "native", self._stored_precision(dtype) if options.dtype == "auto" else dtype
            if options.engine == "native" or (model_obstacle and dtype not in DTYPES):
                raise InputError(f"This run needs the native engine, which cannot be used: {obstacle}.")
            notice(f"Using the slower transformers engine. The native engine cannot be used: {obstacle}.")
            if dtype not in DTYPES:
                dtype = stored if stored in DTYPES else "float32"
                notice(f"Running in {dtype}, not {options.dtype}, which only the native engine has.")
        if dtype not in DTYPES:
            raise InputError(
                f"Only the native engine runs {dtype}. Drop --engine transformers, or change --dtype."
            )
        return "transformers", dtype

    @cached_property
    def _scheme(self) -> Scheme | None:
        from sut.engine.compressed import Scheme

        return Scheme.of(self.setup.model.config)

    def _runs(self, quantised: str) -> bool:
        return quantised in self._quantised

    def _stored_precision(self, unquantised: str) -> str:
        scheme, notice = self._scheme, self.setup.watcher.notice
        if not (scheme and scheme.dtype):
            return unquantised
        if self._runs(scheme.dtype):
            notice(f"The model is {scheme.name}, so it runs in {scheme.dtype}, with 8-bit activations.")
            return scheme.dtype
        notice(f"The model is {scheme.name}, which this hardware cannot multiply, so it is expanded.")
        return unquantised

    def _model_obstacle(self) -> str | None:
        from sut.engine.architecture import unsupported

        options, model = self.setup.options, self.setup.model
        if self.setup.rules.decoding.method == "beams":
            return "this run asks for beams, which it lacks"
        if not options.random_weights and model.weight_files[0].suffix != ".safetensors":
            return "it reads only safetensors checkpoints"
        return unsupported(model.config)

    def _open_checkpoint(self) -> tuple[Architecture, Checkpoint]:
        from sut.engine.architecture import Architecture
        from sut.engine.checkpoint import RandomWeights, Safetensors
        from sut.engine.compressed import CompressedTensors

        shape, scheme = Architecture.of(self.setup.model.config), self._scheme
        if self.setup.options.random_weights:
            return shape, RandomWeights(scheme.sparsity, scheme.two_of_four) if scheme else RandomWeights()
        files = self.setup.model.weight_files
        stored = CompressedTensors(files, scheme) if scheme else Safetensors(files)
        return stored.reconcile(shape), stored

    def _drafter(self, model: Model) -> Drafter | None:
        from sut.engine.checkpoint import Safetensors
        from sut.engine.dflash import DFlash, DraftConfig
        from sut.engine.drafting import Drafter
        from sut.engine.ngram import BLOCK_SIZE, NgramDrafter

        name, block_size = self.setup.options.draft, self.setup.options.block_size
        if not name:
            return None
        if name == "ngram":
            return NgramDrafter(block_size or BLOCK_SIZE)
        files = ModelFiles(name)
        config = DraftConfig.of(files.config, model.shape, name)
        if block_size == 1:
            return Drafter(name, block_size)
        self.setup.watcher.progress("Loading the draft")
        return DFlash(name, config, Safetensors(files.weight_files), model, block_size or config.block_size)

    @property
    def _greedy(self) -> bool:
        return self.setup.rules.decoding.needs == ["greedy"]

    @property
    def _asked_kv_dtype(self) -> str | None:
        return None if self.setup.options.kv_dtype == "auto" else self.setup.options.kv_dtype

    def _pack(
        self, shape: Architecture, checkpoint: Checkpoint, kernels: Kernels, free: int, advice: str = ""
    ) -> Model:
        from sut.engine.model import Model

        self._weight_bytes, self._kv_dtype = kernels.weight_bytes(shape), kernels.kv_dtype
        if self._weight_bytes > free:
            raise InputError(
                f"In {self.dtype} the weights need {self._weight_bytes / GIB:.1f} GiB, and "
                f"{free / GIB:.1f} GiB are free. Use a smaller --dtype or model{advice}."
            )
        return Model(shape, checkpoint, kernels, partial(self.setup.watcher.progress, "Packing layers"))

    def _engine(
        self, model: Model, drafter: Drafter | None, kv_bytes: float, step_tokens: int
    ) -> NativeEngine:
        from sut.engine.native import NativeEngine

        setup = self.setup
        return NativeEngine(
            model,
            eos=setup.rules.eos,
            longest=int(setup.prompt_lengths.max()) + setup.rules.max_new_tokens,
            kv_bytes=int(min(kv_bytes, (setup.options.kv_memory or float("inf")) * GIB)),
            max_sequences=self.batch_size,
            step_tokens=step_tokens,
            tpot=setup.tpot,
            prefill_first=setup.options.mode == "bench",
            greedy=self._greedy,
            drafter=drafter,
        )

    def generate(self, batch: list[Request]) -> None:
        self._padded.generate(batch)

    def serve(self, inbox: Inbox) -> None:
        if self._native:
            self._native.serve(inbox)
        else:
            super().serve(inbox)

    def describe(self) -> dict[str, Any]:
        if self._native is None:
            return super().describe()
        scheduler, page_bytes = self._native.scheduler, self._native.page_bytes
        return super().describe() | {
            "kv_dtype": self._kv_dtype,
            "weight_bytes": self._weight_bytes,
            "kv_pool_bytes": scheduler.pages.total * page_bytes,
            "kv_peak_bytes": scheduler.pages.touched * page_bytes,
            "preemptions": scheduler.preemptions,
            **(scheduler.drafter.describe(self.setup.rules.max_new_tokens) if scheduler.drafter else {}),
            **({"checkpoint": self._scheme.name} if self._scheme and self._scheme.name else {}),
        }

    def close(self) -> None:
        """With --profile, traces one more short batch, so that the profiler slows nothing that is timed."""
        setup = self.setup
        if not (setup.options.profile and setup.out):
            return
        count = 1 if setup.options.scenario == "SingleStream" else min(self.batch_size, TRACED_SAMPLES)
        rules = replace(setup.rules, max_new_tokens=min(setup.rules.max_new_tokens, TRACED_TOKENS))
        generator, lengths = np.random.default_rng(0), setup.prompt_lengths[:count]
        prompts = [generator.integers(setup.model.vocab_size, size=int(length)) for length in lengths]
        inbox = Inbox(pulse := _Tracing(setup.watcher))
        inbox.put(Request(row, prompt, rules, pulse) for row, prompt in enumerate(prompts))
        inbox.close()
        setup.out.mkdir(parents=True, exist_ok=True)  # a replica has a folder of its own
        with self._trace(path := setup.out / TRACE_FILE):
            self.serve(inbox)
        setup.watcher.inform(f"The trace is {path}. Open it in Perfetto.")

    def _trace(self, path: Path) -> AbstractContextManager[None]:
        from sut.engine.tracing import torch_trace

        if self._native:
            return torch_trace(self._native, "run_step", path)
        return torch_trace(self._padded.model, "forward", path)
