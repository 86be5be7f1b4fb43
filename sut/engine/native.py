"""Our own engine, put together from its config and the model's files."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from sut.engine import memory
from sut.engine.cache import CacheManager
from sut.engine.config import NativeConfig
from sut.engine.forced_answers import forced_parts
from sut.engine.kernels import LOGIT_ROWS, Chunk, Prediction, StateSlots, StepSizes
from sut.engine.kernels.formats import INTEGERS
from sut.engine.loop import StepLoop
from sut.engine.models.decoder import Model, as_stored
from sut.engine.runner import ModelRunner
from sut.engine.scheduler import Scheduler
from sut.engine.smoothing import cached_scales
from sut.engine.speculative.acceptance import acceptance_facts
from sut.engine.speculative.build import build_drafter
from sut.engine.speculative.config import DraftConfig, DraftModelConfig
from sut.engine.speculative.draft_model import ModelDrafter
from sut.engine.speculative.head import HeadDrafter
from sut.engine.weights.checkpoint import Checkpoint, RandomWeights, Safetensors
from sut.engine.weights.compressed import CompressedTensors
from sut.model_files import ModelFiles
from sut.progress import Watcher
from sut.request import Inbox, StopRules

logger = logging.getLogger(__name__)


class NativeEngine:
    def __init__(self, config: NativeConfig, files: ModelFiles, watcher: Watcher) -> None:
        self.config, device, draft = config, config.device, config.draft
        model = _load_model(config, files, watcher)
        load_draft = partial(_load_draft, config, model, watcher)
        open_target = partial(_open_checkpoint, config, files)
        self.drafter = build_drafter(draft, model, open_target, load_draft, watcher) if draft else None
        self._model = model
        self._weight_bytes = device.weight_bytes(model.config, config.dtype)

        groups = memory.kv_pages(config, device.free_bytes())
        cache = CacheManager(groups, model.kernels.page_tokens, config.prefix_cache)
        logger.debug("The KV cache has these groups of layers: %s.", groups)
        self.scheduler = Scheduler(
            cache,
            config.batch_size,
            config.step_tokens,
            config.prefill_first,
            model.config.rope.longest_short,
            self.drafter.lookahead if self.drafter else 0,
            draft.decode_rows if draft else 1,
        )
        if self.drafter:  # first, since the model's pass may write into its cache
            self.drafter.build(groups, config.longest, config.step_tokens)
        self.runner = ModelRunner(
            model,
            groups=groups,
            longest=config.longest,
            step_tokens=config.step_tokens,
            eos=config.rules.eos,
            reader=self.drafter.reader if self.drafter else None,
            logits=config.keeps_logits,
        )
        busy_pages = min(cache.pools[0].needed(config.busy_tokens), groups[0].pages)
        sizes = StepSizes(config.step_tokens, config.batch_size, config.block_size, busy_pages=busy_pages)
        self.runner.prepare(sizes, watcher)
        if self.drafter:
            self.drafter.prepare(sizes, watcher)
        self._loop = StepLoop(
            self.runner, self.scheduler, self.drafter, config.tpot, model.config.expert_share
        )

    def serve(self, inbox: Inbox) -> None:
        self.config.device.select()
        self._loop.serve(inbox)

    def predict(self, prompt: list[int], answer: list[int], rules: StopRules) -> Iterator[Prediction]:
        for part in forced_parts(prompt, answer, rules, self.config.model.rope.longest_short):
            yield from self._predict(*part)

    def _predict(self, prompt: list[int], answer: list[int], rules: StopRules) -> Iterator[Prediction]:
        config, cache, tokens = self.config, self.scheduler.cache, [*prompt, *answer[:-1]]
        short = config.model.rope.longest_short or len(tokens)
        config.device.select()
        first, start, tables = len(prompt) - 1, 0, cache.admit(len(tokens))
        free = first + rules.min_new_tokens * bool(rules.eos)  # a ban on EOS holds for a whole chunk
        slots = StateSlots(cache.states.pool.take()) if cache.states else None
        while start < len(tokens):
            end = next(end for end in (first, free, len(tokens)) if end > start)
            most = config.step_tokens if start < first else min(LOGIT_ROWS, config.batch_size)
            cache.slide(tables, start)
            count = cache.fit(tables, start, min(end - start, len(tokens) - start, most))
            chunk = Chunk(
                tokens[start : start + count], start, tables, count * (start >= first), start < free
            )
            output = self.runner.forward_pass([chunk._replace(long_rope=len(tokens) > short, slots=slots)])
            assert output.logits, "the config does not keep logits"
            yield Prediction(list(output.tokens), output.logits())
            start += count
        cache.free(tables)
        if cache.states and slots:
            cache.states.pool.release([slots.own])

    def describe(self) -> dict[str, Any]:
        config, pools = self.config, self.scheduler.cache.all_pools
        facts = {
            "kv_dtype": config.kv_dtype,
            "weight_bytes": self._weight_bytes,
            "kv_pool_bytes": sum(pool.total * pool.page_bytes for pool in pools),
            "kv_peak_bytes": sum(pool.touched * pool.page_bytes for pool in pools),
            "preemptions": self.scheduler.preemptions,
        }
        if config.draft:
            facts |= config.draft.describe() | acceptance_facts([self.scheduler.rounds])
        if config.draft and config.draft.model:
            facts["draft_weights"] = self._draft_weights(config.draft)
        if self._model.smoothed:
            facts["smoothed"] = True
        if config.compression and config.compression.name:
            facts["checkpoint"] = config.compression.name
        return facts | config.device.describe() | self.runner.describe()

    def _draft_weights(self, draft: DraftConfig) -> dict[str, Any]:
        """What a submission needs to tell how they were rounded."""
        whole = self.drafter.model if isinstance(self.drafter, ModelDrafter) else None
        kernels = (self.drafter if isinstance(self.drafter, HeadDrafter) else whole or self._model).kernels
        compression = draft.compression if isinstance(draft, DraftModelConfig) else None
        return {key: value for key, value in kernels.describe().items() if key in ("pruned", "trellis")} | {
            "smoothed": bool(whole and whole.smoothed),
            "compression": compression and compression.dtype,
            "kv_dtype": draft.kv_dtype,
        }

    def trace(self, path: Path) -> AbstractContextManager[None]:
        return self.config.device.trace(self.runner, path)


def _load_model(
    config: NativeConfig, files: ModelFiles, watcher: Watcher, beside: Model | None = None
) -> Model:
    """A draft model shares the threads of the model that it is loaded `beside`."""
    checkpoint, device = _open_checkpoint(config, files), config.device
    stored = as_stored(config.model, checkpoint)
    stored_int4 = bool(config.compression and config.compression.dtype == "int4")
    if beside:
        kernels = beside.kernels.with_dtype(config.dtype, config.kv_dtype, stored_int4)
    else:
        kernels = device.kernels(stored, config.dtype, config.kv_dtype, stored_int4, config.greedy, watcher)
    memory.require_weights(config, stored, device.free_bytes())
    scales = None
    # Random weights are as fast without smoothing, and a compressed checkpoint keeps its own values.
    if config.dtype in INTEGERS and not (config.random_weights or config.compression):
        scales = cached_scales(stored, checkpoint, files.weight_files, config.dtype, device.threads, watcher)
    model = Model(stored, checkpoint, kernels, partial(watcher.progress, "Packing layers"), scales)
    if kernels.describe().get("pruned") and not beside:
        watcher.notice("The weights are pruned, so a result belongs to the open division.")
    return model


def _load_draft(config: NativeConfig, target: Model, watcher: Watcher, draft: DraftModelConfig) -> Model:
    own = replace(
        config, model=draft.model, dtype=draft.dtype, kv_dtype=draft.kv_dtype, compression=draft.compression
    )
    return _load_model(replace(own, draft=None), draft.files, watcher, target)


def _open_checkpoint(config: NativeConfig, files: ModelFiles) -> Checkpoint:
    compression = config.compression
    if config.random_weights and compression:
        return RandomWeights(compression.sparsity, compression.two_of_four, compression.int4_group)
    if config.random_weights:
        return RandomWeights()
    return (
        CompressedTensors(files.weight_files, compression) if compression else Safetensors(files.weight_files)
    )
