"""transformers' continuous batching, stepped by our thread, so that no request waits for its batch."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import transformers

from sut.engine.hf.choice import choose, refuse_broken_logits, tokens_of
from sut.request import Inbox, Request, StopRules

PAGE_TOKENS, STEP_TOKENS = 32, 1024
# The cache grows as it is needed, and starts with so much for each sequence's prompt and answer.
FIRST_PROMPT_TOKENS, FIRST_ANSWER_TOKENS = 1024, 512
TRIAL_STEP_TOKENS, TRIAL_WINDOW = 8, 4

log = logging.getLogger(__name__)


class ContinuousBatch:
    def __init__(self, model: Any, batch_size: int, step_tokens: int = STEP_TOKENS, longest: int = 0) -> None:
        """The first cache allows for samples of `longest` tokens, or warm-up would leave it too small."""
        self._longest_pages = longest // PAGE_TOKENS + 1
        self._model, self._batch_size, self._step_tokens = model, batch_size, step_tokens
        self._manager: Any = None
        self._pages = 0
        self._running: dict[str, Request] = {}
        self._names = map(str, itertools.count())
        self.on_logits: Callable[[list[Request], torch.Tensor], None] = refuse_broken_logits

    def serve(self, inbox: Inbox) -> None:
        with torch.inference_mode(), self._own_attention():
            while self._running or inbox.wait():
                self._admit(inbox.take(self._batch_size - len(self._running)))
                self._step()
                inbox.alive()

    @contextmanager
    def _own_attention(self) -> Iterator[None]:
        """The manager may switch the model to an attention that works only with its pages."""
        attention = self._model.config._attn_implementation
        try:
            yield
        finally:
            if self._model.config._attn_implementation != attention:
                self._model.set_attn_implementation(attention)

    def _admit(self, arrived: list[Request]) -> None:
        wanted = [*self._running.values(), *arrived]
        needs = [_pages_for(request) for request in wanted]
        if sum(needs) > self._pages:  # a cache cannot be enlarged, so all start again from their tokens
            most = max(*needs, self._longest_pages)
            usual = min(most, (FIRST_PROMPT_TOKENS + FIRST_ANSWER_TOKENS) // PAGE_TOKENS)
            self._start(max(sum(needs) * 3 // 2, usual * self._batch_size))
            arrived = wanted
        for request in arrived:
            self._running[name := next(self._names)] = request
            # Only the request's own rules end it.
            self._manager.add_request(tokens_of(request), name, max_new_tokens=2**30, eos_token_id=-1)

    def _start(self, pages: int) -> None:
        self._manager, self._pages, self._running = None, pages, {}
        settings = transformers.ContinuousBatchingConfig(
            page_size=PAGE_TOKENS,
            num_blocks=pages,
            max_batch_tokens=max(self._step_tokens, self._batch_size),
            max_requests_per_batch=self._batch_size,
            safety_margin=0.0,
            allow_block_sharing=False,  # MLPerf forbids sharing work between samples
            auto_switch_to_flash=False,
            use_async_batching=False,  # this and graphs would bypass the hook that chooses tokens
            use_cuda_graph=False,
        )
        greedy = transformers.GenerationConfig(do_sample=False, eos_token_id=-1)
        self._manager = self._model.init_continuous_batching(greedy, settings)
        self._manager.warmup()

    def _step(self) -> None:
        processor = self._manager.batch_processor
        if stepped := processor.prepare_next_batch():
            with self._model.register_forward_hook(self._add_tokens, with_kwargs=True):
                processor._generation_step(self._model)
            processor.update_batch()
        if not (ended := self._manager.output_router.output_queue).empty():
            raise RuntimeError(f"transformers gave up a request: {ended.get().error}")
        if self._running and not stepped:  # the loop would spin, and keep the watchdog quiet
            raise RuntimeError("transformers schedules none of the requests that it was given")
        for name in [name for name, request in self._running.items() if request.done]:
            self._manager.cancel_request(name)
            del self._running[name]

    def _add_tokens(self, model: Any, arguments: Any, inputs: dict[str, Any], output: Any) -> None:
        """transformers then takes the same tokens, from the logits that this leaves it."""
        chunks = self._manager.batch_processor.inputs_and_outputs.requests_in_batch
        batch = [self._running[chunk.state.request_id] for chunk in chunks if chunk.has_new_token]
        if not batch:
            return
        rows = slice(len(batch)) if "logits_to_keep" in inputs else inputs["logits_indices"][: len(batch)]
        logits = output.logits[0, rows].float()
        self.on_logits(batch, logits)
        output.logits[0, rows] = (chosen := choose(batch, logits)).to(output.logits.dtype)
        for request, token in zip(batch, chosen.argmax(1).tolist(), strict=True):
            request.add(token)


def _pages_for(request: Request) -> int:
    answer = max(len(request.output) + 1, min(request.rules.max_new_tokens, FIRST_ANSWER_TOKENS))
    return (len(request.prompt) + answer) // PAGE_TOKENS + 1


def batches_continuously(model: Any) -> bool:
    """transformers lists no such models, and some would mix up their sequences. So this tries a few."""
    if not getattr(model, "_supports_attention_backend", False) or getattr(model, "_is_stateful", False):
        return False
    ropes = " ".join(str(getattr(module, "rope_type", "")) for module in model.modules())
    if "dynamic" in ropes or "longrope" in ropes:  # they follow a step's highest position, so chunks matter
        return False
    # Its pages follow a config's window even if the model does not, so the trial must outgrow the window.
    parts = model.config.get_text_config(), *model.modules()
    windows = [(part, window) for part in parts if (window := vars(part).get("sliding_window"))]
    try:
        for part, _ in windows:
            part.sliding_window = TRIAL_WINDOW
        return _passes_trial(model)
    finally:
        for part, window in windows:
            part.sliding_window = window


def _passes_trial(model: Any) -> bool:
    random, vocabulary = np.random.default_rng(0), model.get_input_embeddings().num_embeddings
    requests = [Request(0, random.integers(vocabulary, size=size), StopRules(3)) for size in (3, 11, 2)]
    trial, last = ContinuousBatch(model, 2, TRIAL_STEP_TOKENS), dict[Request, torch.Tensor]()
    trial.on_logits = lambda batch, logits: last.update(zip(batch, logits.clone(), strict=True))
    try:
        trial.serve(Inbox.holding(requests))
    except Exception:  # it has no error of its own for a model, or a version, that it does not fit
        log.debug("transformers cannot batch this model continuously", exc_info=True)
        return False
    tolerance = 1e-3 if model.dtype == torch.float32 else 0.1
    for request in requests:
        with torch.inference_mode():
            alone = model(torch.tensor([tokens_of(request)[:-1]], device=model.device), use_cache=False)
        expected = alone.logits[0, -1].float()
        if not (last[request] - expected).std() <= tolerance * expected.std():
            return False
    return True
