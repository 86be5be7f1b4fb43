"""The native engine's loop. A step is: schedule, run, record."""

from __future__ import annotations

import time
from collections import deque
from typing import TYPE_CHECKING, NamedTuple

from sut.engine.costs import PrefillBudget, StepCosts
from sut.engine.kernels import Chunk, StepOutput
from sut.engine.scheduler import Scheduler, Step
from sut.engine.speculative.drafter import Drafter
from sut.request import Inbox

if TYPE_CHECKING:
    from sut.engine.runner import ModelRunner


class Launch(NamedTuple):
    step: Step
    chunks: list[Chunk]
    output: StepOutput
    start: float


class StepLoop:
    def __init__(
        self,
        runner: ModelRunner,
        scheduler: Scheduler,
        drafter: Drafter | None = None,
        tpot: float | None = None,
        expert_share: float = 1,
    ) -> None:
        """`tpot`, in seconds, is the limit that prefill must not make any sequence miss."""
        self.runner, self.scheduler = runner, scheduler
        self.drafter = drafter if drafter and drafter.config.block_size > 1 else None
        self._budget = PrefillBudget(tpot, expert_share) if tpot else None
        self._costs = self._budget or (StepCosts(expert_share) if self.drafter else None)
        # A drafter must have a step's tokens before it can guess the next ones.
        self._steps_ahead = 0 if self.drafter else runner.steps_ahead

    def serve(self, inbox: Inbox) -> None:
        """Answer requests until the inbox is closed and empty."""
        scheduler, budget, costs = self.scheduler, self._budget, self._costs
        launched: deque[Launch] = deque()
        ended = 0.0
        while launched or not scheduler.idle or inbox.wait():
            start = time.perf_counter()
            prefill = scheduler.step_tokens
            if budget:
                busy = sum(budget.seconds(each.chunks) for each in launched)
                prefill = budget.tokens(scheduler.running, prefill, start + busy, scheduler.decode_rows)
            if step := scheduler.schedule(inbox, prefill):
                if self._speculate(step):
                    start = time.perf_counter()  # drafting is no part of what a step costs
                chunks = [chunk for _, chunk in step]
                output = self.runner.run(chunks, [sequence.request for sequence, _ in step])
                launched.append(Launch(step, chunks, output, start))
                scheduler.advance(step)
            # A device that works on its own has its next step queued before the host waits for this one.
            while len(launched) > (self._steps_ahead if step else 0):
                oldest = launched.popleft()
                scheduler.record(oldest.step, oldest.output)
                began, ended = max(oldest.start, ended), time.perf_counter()
                if costs:
                    costs.observe(oldest.chunks, ended - began)
                if self.drafter:
                    self.drafter.follow(oldest.step, oldest.output)
                inbox.alive()

    def _speculate(self, step: Step) -> bool:
        """Adds drafts. A step with prefill is bound by arithmetic, so it gets only those that rules fix."""
        if not (self.drafter and self._costs):
            return False
        if not self.drafter.config.fixed and any(len(chunk.tokens) > 1 for _, chunk in step):
            return False
        cost = self._costs.draft_cost([chunk for _, chunk in step])
        if drafting := self.scheduler.reserve_drafts(step, self.drafter.config.block_size):
            self.drafter.propose(list(drafting.values()), cost)
            self.scheduler.add_drafts(step, drafting)
        return True
