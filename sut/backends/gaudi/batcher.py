"""Forms static batches. In Server it ends one early, so that waiting queries get a first token in time."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sut.backends.gaudi.shapes import FEWEST_STEPS, Shape, Shapes
from sut.progress import Watcher
from sut.request import Inbox, Request

TTFT_SHARE = 0.8  # of the limit; the rest is for whatever warm-up's timings do not foresee
NOT_A_NUMBER = -1  # the token of a sequence whose logits are broken


@dataclass(frozen=True)
class Batch:
    """What a card needs for one call of `generate`."""

    prompts: list[np.ndarray]
    shape: Shape
    room: int  # the most steps
    steps_without_eos: list[int]  # for each prompt, to reach the minimum length


OnStep = Callable[[list[int]], bool]  # hears a token for each prompt, and says whether to go on
Generate = Callable[[Batch, OnStep], object]


class Cost(NamedTuple):
    """Seconds."""

    prefill: float
    step: float


def _length(request: Request) -> int:
    return len(request.prompt) + len(request.output)


class Batcher:
    def __init__(
        self,
        shapes: Shapes,
        generate: Generate,
        ttft: float | None = None,
        tpot: float | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.costs: dict[Shape, Cost] = {}
        self.ttft_budget = ttft and TTFT_SHARE * ttft
        self.batches = self.resumed = 0
        self.sample: Batch | None = None  # for --profile: the latest of the fullest batches
        self._shapes, self._generate, self._clock = shapes, generate, clock
        self._tpot = tpot
        self._empty_at = clock()  # when the inbox was last seen empty: no waiting request is older

    def warm_up(self, vocab_size: int, watcher: Watcher) -> None:
        """Compile every shape, and then time it."""
        for done, shape in enumerate(shapes := self._shapes.all):
            watcher.progress("Compiling shapes", done, len(shapes))
            prompts = [np.arange(shape.width) % vocab_size] * shape.batch_size
            batch = Batch(prompts, shape, self._shapes.room(shape.width), [0] * shape.batch_size)
            try:
                self._time_steps(batch, self._shapes.warm_up_steps(shape.width))
                seconds = self._time_steps(batch, FEWEST_STEPS)
                if self.ttft_budget:  # one stalled prefill would rule this shape out for the whole run
                    seconds[0] = min(seconds[0], self._time_steps(batch, FEWEST_STEPS)[0])
            except RuntimeError as error:
                raise RuntimeError(
                    f"{error} (at {shape.batch_size} prompts of {shape.width} tokens; if memory ran out, "
                    "lower --batch-size)"
                ) from error
            self.costs[shape] = Cost(seconds[0], min(seconds[1:], default=0))

    def _time_steps(self, batch: Batch, steps: int) -> list[float]:
        """Run a batch whose tokens nobody wants. Returns the seconds of each step."""
        times = [self._clock()]

        def on_step(_: list[int]) -> bool:
            times.append(self._clock())
            return len(times) <= steps

        self._generate(batch, on_step)
        return [end - start for start, end in itertools.pairwise(times)]

    def serve(self, inbox: Inbox) -> None:
        requests: list[Request] = []
        while requests or inbox.wait():
            if self._paces:
                requests += self._admit(inbox, requests)
            else:
                requests += inbox.take(self._shapes.batch_sizes[-1] - len(requests))
            requests = self._run(requests, inbox)

    @property
    def _paces(self) -> bool:
        return bool(self.ttft_budget and self.costs)

    def _shape(self, requests: list[Request]) -> Shape:
        return self._shapes.holding(len(requests), max(map(_length, requests)))

    def _admit(self, inbox: Inbox, present: list[Request]) -> list[Request]:
        admitted: list[Request] = []
        now = self._clock()
        while request := inbox.peek():
            if not self._within_limits([*present, *admitted, request]):
                return admitted
            admitted += inbox.take(1)
        self._empty_at = now
        return admitted

    def _within_limits(self, requests: list[Request]) -> bool:
        """Whether a batch of these requests can keep to the TTFT and TPOT limits.

        At worst a query waits for another batch's prefill, then for decoding that lasts as long, and then for
        its own prefill: three prefills in all. As at least half of the time goes to decoding, the mean time
        per token is at most two steps.
        """
        if len(requests) == 1:
            return True
        if len(requests) > self._shapes.batch_sizes[-1]:
            return False
        cost = self.costs[self._shape(requests)]
        return 3 * cost.prefill <= (self.ttft_budget or np.inf) and 2 * cost.step <= (self._tpot or np.inf)

    def _run(self, requests: list[Request], inbox: Inbox) -> list[Request]:
        """One call of `generate`. Returns the requests that it left open, and those admitted meanwhile."""
        joining: list[Request] = []
        started, prefilled, arrived = self._clock(), 0.0, 0.0
        batch = self._batch(requests)

        def on_step(tokens: list[int]) -> bool:
            nonlocal prefilled, arrived
            for request, token in zip(requests, tokens, strict=True):
                if token == NOT_A_NUMBER and not request.done:
                    raise FloatingPointError(f"the logits of sample {request.index} are not numbers")
                request.add(token)
            unfinished = [request for request in requests if not request.done]
            if not (unfinished and self._paces):
                return bool(unfinished)
            now = self._clock()
            prefilled = prefilled or now
            arrived = arrived if joining else self._empty_at
            joining.extend(self._admit(inbox, unfinished + joining))
            if not joining or now - prefilled < prefilled - started:
                return True
            # Each new batch computes the unfinished sequences again, so it starts as late as it may.
            delay = self.costs[batch.shape].step + self.costs[self._shape(unfinished + joining)].prefill
            return now + delay < arrived + (self.ttft_budget or 0)

        self._generate(batch, on_step)
        return [request for request in requests if not request.done] + joining

    def _batch(self, requests: list[Request]) -> Batch:
        shape = self._shape(requests)
        batch = Batch(
            [np.concatenate([each.prompt, np.array(each.output, np.int64)]) for each in requests],
            shape,
            self._shapes.room(shape.width),
            [each.rules.min_new_tokens - len(each.output) for each in requests],
        )
        self.batches += 1
        self.resumed += sum(bool(request.output) for request in requests)
        if not self.sample or len(requests) >= len(self.sample.prompts):
            self.sample = batch
        return batch
