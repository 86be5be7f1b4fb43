"""Any causal model on transformers: batched continuously if it can be, and else padded, by `generate`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
import transformers

from sut.engine.config import EngineConfig
from sut.engine.devices.cuda import Cuda
from sut.engine.forced_answers import forced_parts
from sut.engine.hf.attention import check_fused_attention
from sut.engine.hf.choice import choose, refuse_broken_logits
from sut.engine.hf.continuous import ContinuousBatch, batches_continuously
from sut.engine.hf.loader import load_model
from sut.engine.hf.placement import load_on_gpus
from sut.engine.kernels import LOGIT_ROWS, Prediction
from sut.engine.traces import torch_trace
from sut.engine.weights.compression import is_compressed, quant_method
from sut.model_files import ModelFiles
from sut.request import Inbox, Request, StopRules, serve_in_batches


class _Report(transformers.StoppingCriteria):
    """`generate` asks this after every token, which is when requests hear of it."""

    def __init__(self, batch: list[Request]) -> None:
        self._batch = batch

    def __call__(self, input_ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        for request, token in zip(self._batch, input_ids[:, -1].tolist(), strict=True):
            request.add(token)
        return torch.tensor([request.done for request in self._batch], device=input_ids.device)


class _Alive(transformers.LogitsProcessor):
    """Keeps the watchdog quiet through a beam search, which gives no token before its end."""

    def __init__(self, request: Request) -> None:
        self._request = request

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self._request.alive()
        return scores


class TransformersEngine:
    def __init__(self, config: EngineConfig, files: ModelFiles) -> None:
        self._batch_size, self._device, self._longest = config.batch_size, config.device, config.longest
        self._context = files.context or math.inf
        self._facts: dict[str, Any] = {}
        if is_compressed(files.settings):
            self._facts["checkpoint"] = quant_method(files.settings)
        check_fused_attention()
        if isinstance(config.device, Cuda):
            model = load_on_gpus(files, config.dtype, config.random_weights, config.device)
            self._facts |= {
                "attention": model.config._attn_implementation,
                "gpus_used": len({parameter.device for parameter in model.parameters()}),
            }
        else:
            model = load_model(files, config.dtype, config.random_weights)
        self.model = model
        rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
        is_long = rope.get("rope_type") == "longrope"
        self._longest_short = rope["original_max_position_embeddings"] if is_long else None
        # A checkpoint's own defaults may sample or penalise repetition. Only the benchmark decides that.
        model.generation_config = transformers.GenerationConfig()
        self._facts["batching"] = "continuous" if batches_continuously(model) else "padded"

    def serve(self, inbox: Inbox) -> None:
        self._device.select()
        if inbox.wait() and (first := inbox.peek()) and first.rules.decoding.method == "beams":
            self._facts["batching"] = "padded"
        if self._facts["batching"] == "continuous":
            ContinuousBatch(self.model, self._batch_size, longest=self._longest).serve(inbox)
        else:
            serve_in_batches(inbox, self._batch_size, self._answer)

    def predict(self, prompt: list[int], answer: list[int], rules: StopRules) -> Iterator[Prediction]:
        for part in forced_parts(prompt, answer, rules, self._longest_short):
            yield from self._predict(*part)

    def _predict(self, prompt: list[int], answer: list[int], rules: StopRules) -> Iterator[Prediction]:
        tokens = torch.tensor([[*prompt, *answer[:-1]]], device=self.model.device)
        with torch.inference_mode():
            whole = self.model(tokens, use_cache=False, logits_to_keep=len(answer)).logits[0, -len(answer) :]
        for done in range(0, len(answer), LOGIT_ROWS):
            logits = whole[done : done + LOGIT_ROWS].float().cpu().numpy()
            allowed = logits.copy()
            allowed[: max(rules.min_new_tokens - done, 0), sorted(rules.eos)] = -math.inf
            yield Prediction(allowed.argmax(1).tolist(), logits)

    def describe(self) -> dict[str, Any]:
        return self._device.describe() | self._facts

    def trace(self, path: Path) -> AbstractContextManager[None]:
        return torch_trace(self.model, "forward", path)

    def _answer(self, batch: list[Request]) -> None:
        # The longest answer first, since it decides how long the batch runs.
        waiting = sorted(batch, key=lambda request: -request.rules.max_new_tokens)
        while waiting := [request for request in waiting if not request.done]:
            fitting = [waiting[0], *(other for other in waiting[1:] if self._may_join(waiting[0], other))]
            self._generate(fitting)
            for request in fitting:
                request.finish()

    def _may_join(self, first: Request, other: Request) -> bool:
        # Finished rows are computed too, and must not run past the end of a table of positions.
        steps, lengths = first.rules.max_new_tokens, (len(first.prompt), len(other.prompt))
        # LongRoPE's factors follow a batch's longest row, so all must stay on one side of its change.
        short = self._longest_short or 0
        one_side = min(lengths) > short or max(lengths) + steps <= short
        return one_side and len(other.prompt) + steps <= self._context

    def _generate(self, batch: list[Request]) -> None:
        """Each request may have rules of its own, except in a beam search."""
        rules, width = batch[0].rules, max(len(request.prompt) for request in batch)
        tokens, mask = torch.zeros(2, len(batch), width, dtype=torch.long)
        for row, request in enumerate(batch):
            tokens[row, -len(request.prompt) :] = torch.tensor(request.prompt)
            mask[row, -len(request.prompt) :] = 1
        method = rules.decoding.method
        search: dict[str, Any]
        if method == "beams":
            search = {
                "num_beams": rules.decoding.beams,
                "early_stopping": True,
                "min_new_tokens": min(rules.min_new_tokens, rules.max_new_tokens) if rules.eos else None,
                "eos_token_id": sorted(rules.eos) or None,
                "logits_processor": transformers.LogitsProcessorList([_Alive(batch[0])]),
            }
        else:
            search = {
                "stopping_criteria": transformers.StoppingCriteriaList([_Report(batch)]),
                "logits_processor": transformers.LogitsProcessorList(
                    [lambda _, logits: choose(batch, logits)]
                ),
            }
        # A logits processor would see them only after the ban on EOS has hidden some.
        check = self.model.register_forward_hook(
            lambda _, __, out: refuse_broken_logits(batch, out.logits[:, -1])
        )
        with torch.inference_mode(), check:
            sequences = self.model.generate(
                input_ids=tokens.to(self.model.device),
                attention_mask=mask.to(self.model.device),
                do_sample=False,
                use_cache=True,
                max_new_tokens=max(request.rules.max_new_tokens for request in batch),
                pad_token_id=0,
                **search,
            )
        if method == "beams":  # which beam wins, and so even the first token, is known only now
            for request, output in zip(batch, sequences[:, width:].tolist(), strict=True):
                request.extend(output)
