"""Intel Gaudi, through optimum-habana. This process forms the batches, and each card has one of its own."""

from __future__ import annotations

import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from qsl import InputError
from sut.backends.base import SUT, Setup
from sut.backends.gaudi.batcher import Batch, Batcher, OnStep
from sut.backends.gaudi.loader import Loading
from sut.backends.gaudi.quant_config import QuantConfig
from sut.backends.gaudi.ranks import Ranks
from sut.backends.gaudi.shapes import SLICED_MODELS, Shapes
from sut.engine.resolving import refuse_kv_flags
from sut.engine.weights.compression import is_compressed
from sut.progress import Watcher
from sut.request import Inbox
from sut.system import host

TRACE_FOLDER = "hpu_trace"
TRACE_STEPS = 6  # a prefill and five decode steps
_CARD = "sut.backends.gaudi.card:Card"


class GaudiSUT(SUT):
    needs_weights = True
    engine, accelerator = "optimum-habana", "hpu"
    flags = ("quant_config", "tensor_parallel", "profile")

    @classmethod
    def check_setup(cls, setup: Setup) -> None:
        super().check_setup(setup)
        cls(setup)._plan()

    @classmethod
    def probe_setup(cls, setup: Setup) -> None:
        """Only a process that has imported Intel's software can tell the cards and the models it runs."""
        sut = cls(replace(setup, watcher=Watcher()))
        sut._plan()
        ranks = Ranks(_CARD, sut._rank_environments[:1])
        try:
            ranks.call("check", sut._loading(Path()))
        finally:
            ranks.close()

    def _plan(self) -> None:
        """Decides the precision and the shapes, and refuses what a Gaudi cannot run."""
        setup, options, model = self.setup, self.setup.options, self.setup.model
        self._quant_config = QuantConfig.of(options)
        self._measures = bool(self._quant_config and self._quant_config.measures)
        self._cards = options.tensor_parallel or 1
        self._check_flags()
        self._unquantised_dtype = self._loaded_dtype()
        self.dtype = "fp8" if self._quant_config and not self._measures else self._unquantised_dtype
        refuse_kv_flags(options, self._unquantised_dtype, "A Gaudi")
        if options.scenario == "SingleStream":
            self.batch_size = 1
        self._shapes = Shapes.plan(
            setup.prompt_lengths,
            setup.rules.max_new_tokens,
            self.batch_size,
            server=options.scenario in ("Server", "Interactive"),
            sliced=model.config.model_type in SLICED_MODELS,
            context=model.context,
        )
        self._check_model()
        self._rank_environments = self._environments()

    def _loading(self, scratch: Path) -> Loading:
        model, random_weights = self.setup.model, self.setup.options.random_weights
        source = model.name if model.is_local else str(model.folder)
        return Loading(
            source,
            self._unquantised_dtype,
            random_weights,
            self._quant_config,
            self._cards,
            scratch / "ranks",
        )

    def load(self) -> None:
        setup = self.setup
        self._plan()
        self._ranks = Ranks(_CARD, self._rank_environments)
        self._scratch = tempfile.TemporaryDirectory(prefix="sut-gaudi-")
        loading = self._loading(Path(self._scratch.name))
        self._ranks.call("load", loading, setup.rules.eos, self._shapes.slice_tokens)
        self._batcher = Batcher(self._shapes, self._generate, setup.ttft, setup.tpot)
        if self._measures:  # warm-up's synthetic prompts would be measured too
            setup.watcher.notice("This run measures for FP8 and compiles as it goes, so it gives no speed.")
        else:
            self._batcher.warm_up(setup.model.vocab_size, setup.watcher)

    def _check_flags(self) -> None:
        options = self.setup.options
        if options.engine != "auto":
            raise InputError(f"A Gaudi runs optimum-habana. Drop --engine {options.engine}.")
        if self._cards > 8:
            raise InputError(f"--tensor-parallel must be at most 8 on Gaudi, not {self._cards}.")
        if options.trust_remote_code:
            raise InputError("optimum-habana runs only its own models' code. Drop --trust-remote-code.")

    def _check_model(self) -> None:
        """optimum-habana runs the first two without a word, and its tokens are not the model's."""
        name, config = self.setup.model.name, self.setup.model.config
        if self.setup.options.random_weights and is_compressed(self.setup.model.settings):
            raise InputError(
                f"{name} is quantised, and random weights would be dense. Drop --random-weights."
            )
        rope = getattr(config, "rope_scaling", None) or {}
        if rope.get("rope_type", rope.get("type")) == "linear":
            raise InputError(f"{name} has linear RoPE scaling, which optimum-habana applies twice.")
        if (window := getattr(config, "sliding_window", None)) and window < self._shapes.length:
            raise InputError(
                f"{name} attends to a window of {window} tokens, and this run's buffers hold "
                f"{self._shapes.length}. optimum-habana does not follow the window on a static cache."
            )
        heads = getattr(config, "num_key_value_heads", None) or getattr(config, "num_attention_heads", 0)
        if heads % self._cards:
            raise InputError(f"--tensor-parallel {self._cards} does not divide the model's {heads} KV heads.")

    def _loaded_dtype(self) -> str:
        asked, stored = self.setup.options.dtype, self.setup.model.stored_dtype
        if self._quant_config:
            return "bfloat16"
        if asked not in ("auto", "float32", "bfloat16"):
            raise InputError(f"A Gaudi runs float32, bfloat16 and fp8, not {asked}. Set --dtype.")
        if asked == "auto" and stored not in ("float32", "bfloat16"):
            self.setup.watcher.notice(f"The checkpoint is {stored}, and runs in bfloat16 on a Gaudi.")
            return "bfloat16"
        return stored if asked == "auto" else asked

    def _environments(self) -> list[dict[str, str]]:
        modules = [each.strip() for each in os.environ.get("HABANA_VISIBLE_MODULES", "").split(",") if each]
        if 0 < len(modules) < self._cards:
            raise InputError(
                f"{self._cards} cards are needed, and HABANA_VISIBLE_MODULES lists {len(modules)}."
            )
        threads = self.setup.options.threads or host.default_threads()
        shared = {
            "PT_HPU_LAZY_MODE": "1",  # HPU graphs need it
            "PT_HPUGRAPH_DISABLE_TENSOR_CACHE": "1" if self._shapes.slice_tokens else "0",
            "OMP_NUM_THREADS": str(max(threads // self._cards, 1)),
            # optimum-habana asks the first pip on the path for the bridge's version.
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]),
        }
        if self._quant_config:
            # Shared weights would keep their bfloat16 copies on the card.
            shared |= {"QUANT_CONFIG": str(self._quant_config.path), "PT_HPU_WEIGHT_SHARING": "0"}
        environments = [dict(shared) for _ in range(self._cards)]
        for rank, environment in enumerate(environments):
            if modules:
                environment["HLS_MODULE_ID"] = modules[rank]
            if self._cards > 1:
                environment |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(self._cards)}
                environment["PT_HPU_ENABLE_LAZY_COLLECTIVES"] = "true"
        return environments

    def _generate(self, batch: Batch, on_step: OnStep) -> None:
        self._ranks.call("generate", batch, answer=on_step)

    def serve(self, inbox: Inbox) -> None:
        self._batcher.serve(inbox)
        if self._measures:  # not in `close`, whose failure would only be noted
            self._ranks.call("save_measurements")

    def describe(self) -> dict[str, Any]:
        batcher = self._batcher
        return super().describe() | {
            "cards": self._ranks.call("describe"),
            "versions": self._ranks.call("versions")[0],
            "shapes": [
                {"rows": shape.batch_size, "width": shape.width}
                | {f"{name}_ms": round(1000 * s, 3) for name, s in cost._asdict().items()}
                for shape, cost in batcher.costs.items()
            ],
            "ttft_budget_ms": batcher.ttft_budget and round(1000 * batcher.ttft_budget, 3),
            "batches": batcher.batches,
            "resumed": batcher.resumed,
            "calibrating": self._measures,
            "quant_config": self._quant_config and self._quant_config.settings,
        }

    def close(self) -> None:
        if self.setup.options.profile and self._batcher.sample:
            self._trace(self._batcher.sample)
        self._ranks.close()
        self._scratch.cleanup()

    def _trace(self, batch: Batch) -> None:
        """One of the run's batches over again, so that the profiler slows nothing that is timed."""
        folder = (self.setup.out or Path.cwd()) / TRACE_FOLDER
        self.setup.watcher.progress("Writing the HPU trace")
        more = iter([True] * (TRACE_STEPS - 1))
        self._ranks.call("trace", batch, TRACE_STEPS, str(folder), answer=lambda _: next(more, False))
        self.setup.watcher.inform(f"The HPU trace is in {folder}.")
