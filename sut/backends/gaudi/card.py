"""One card's work, through optimum-habana's `generate`. Runs in the card's process."""

from __future__ import annotations

from typing import Any

import torch

from sut.backends.gaudi import loader
from sut.backends.gaudi.batcher import NOT_A_NUMBER, Batch, OnStep
from sut.system import host

LIBRARIES = ("optimum-habana", "habana-torch-plugin", "neural-compressor-pt", "deepspeed")


class _Steps:
    """The logits processor, streamer and stopping criterion of one call of `generate`."""

    def __init__(
        self, prompts: int, eos: torch.Tensor, steps_without_eos: torch.Tensor, on_step: OnStep
    ) -> None:
        self._prompts, self._on_step = prompts, on_step
        self._eos, self._steps_without_eos = eos, steps_without_eos
        self._broken: torch.Tensor | None = None
        self._stop = False

    def process(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """Bans EOS until each answer has its minimum length.

        transformers' `min_new_tokens` cannot, since it counts by the buffer's width, which never changes
        here. Our count is kept on the card, so that every step is the same graph.
        """
        self._broken = ~(scores < torch.inf).all(dim=1)  # a NaN, or an overflow
        banned = self._eos & (self._steps_without_eos > 0)
        self._steps_without_eos.sub_(1)
        return scores.masked_fill(banned, -torch.inf)

    def put(self, tokens: torch.Tensor) -> None:
        if self._broken is not None:  # transformers first calls this with the prompts, before any step
            checked = tokens.masked_fill(self._broken.cpu(), NOT_A_NUMBER)
            self._stop = not self._on_step(checked[: self._prompts].tolist())

    def end(self) -> None:
        pass

    def stops(self, *_: Any, **__: Any) -> bool:
        return self._stop


class Card:
    def __init__(self, on_step: OnStep) -> None:
        self._on_step = on_step

    def check(self, what: loader.Loading) -> None:
        loader.check(what)

    def load(self, what: loader.Loading, eos: frozenset[int], slice_tokens: int | None) -> None:
        self._model = loader.load(what)
        from optimum.habana.transformers.generation import GaudiGenerationConfig

        # A checkpoint's own defaults may sample or penalise repetition. Only the benchmark decides that.
        self._model.generation_config = GaudiGenerationConfig()
        self._config = GaudiGenerationConfig(
            do_sample=False,
            use_cache=True,
            pad_token_id=0,
            ignore_eos=True,  # our stop rules end a batch; the library's own can blank unfinished answers
            static_shapes=True,
            bucket_size=slice_tokens or -1,
            bucket_internal=bool(slice_tokens),
            limit_hpu_graphs=True,  # a prefill's graph would keep its activations on the card
            trim_logits=True,
            use_flash_attention=True,
            flash_attention_recompute=True,
        )
        is_eos = torch.zeros(self._model.config.vocab_size, dtype=torch.bool)
        is_eos[sorted(eos)] = True
        self._eos = is_eos.to(self._model.device)

    def generate(self, batch: Batch, profiler: Any = None) -> None:
        from transformers import LogitsProcessorList, StoppingCriteriaList

        device, count = self._model.device, len(batch.prompts)
        # A short batch is filled with copies of its prompts, which keeps synthetic values out of FP8's
        # measurements.
        sources = [slot % count for slot in range(batch.shape.batch_size)]
        tokens, mask = (torch.zeros(batch.shape, dtype=torch.long) for _ in range(2))
        for slot, source in enumerate(sources):
            prompt = batch.prompts[source]
            tokens[slot, -len(prompt) :], mask[slot, -len(prompt) :] = torch.from_numpy(prompt), 1
        waits = torch.tensor([[batch.steps_without_eos[source]] for source in sources])
        steps = _Steps(count, self._eos, waits.to(device), self._on_step)
        self._config.max_new_tokens = batch.room
        self._model.generate(
            input_ids=tokens.to(device),
            attention_mask=mask.to(device),
            generation_config=self._config,
            use_model_defaults=False,
            lazy_mode=True,
            hpu_graphs=True,
            logits_processor=LogitsProcessorList([steps.process]),
            streamer=steps,
            stopping_criteria=StoppingCriteriaList([steps.stops]),
            profiler=profiler,
        )

    def trace(self, batch: Batch, steps: int, folder: str) -> None:
        from optimum.habana.utils import HabanaProfile

        profiler = HabanaProfile(warmup=0, active=steps, output_dir=folder)
        self.generate(batch, profiler)
        profiler.stop()  # `generate` stops it only if the KV is sliced

    def save_measurements(self) -> None:
        loader.require("neural_compressor.torch.quantization").finalize_calibration(self._model)

    def describe(self) -> dict[str, Any]:
        from habana_frameworks.torch import hpu

        memory = hpu.memory_stats()
        return {
            "name": hpu.get_device_name(),
            "memory_bytes": memory["Limit"],
            "memory_in_use_bytes": memory["InUse"],
            "memory_peak_bytes": memory["MaxInUse"],
            "host_peak_bytes": host.peak_memory(),
        }

    def versions(self) -> dict[str, str]:
        return host.installed_versions(LIBRARIES)
