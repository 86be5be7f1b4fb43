"""What a step will cost, and how much prefill it can take on without any sequence missing the TPOT limit."""

from collections.abc import Iterable
from operator import mul
from typing import Any

import numpy as np

from sut.engine.kernels import Chunk
from sut.engine.scheduler import Sequence
from sut.engine.speculative.drafter import SURPRISE, DraftCost

# The share of the limit that is planned with. The rest absorbs errors of prediction and a noisy machine.
MARGIN = 0.8
# Under overload no choice meets the limit, and prefill must still advance.
LEAST_PREFILL = 16
MEMORY = 0.995  # per step
MEMORY_IF_REFUTED = 0.25
LEAST_SECONDS = 1e-6  # of a step, so that none is free on a coarse clock


class StepCosts:
    """Predicts a step's duration from the steps so far.

    It is a least-squares fit over: a constant (reading the weights), the step's tokens, the keys that decode
    reads, the query-key pairs of prefill, and the share of the experts that the step is expected to read.
    """

    # With caches cold from the weights, a fit takes 4% of a small model's step.
    MOST_STEPS_PER_FIT = 32

    def __init__(self, expert_share: float = 1) -> None:
        """`expert_share` of a layer's experts take each row."""
        self._passed_over = 1 - expert_share
        self._gram = np.zeros((5, 5))
        self._moments = np.zeros(5)
        self._costs = [0.0] * 5
        self._unfitted: list[list[float]] = []  # each step's work, then its seconds
        self._steps, self._quickest, self._kept, self._stalled = 0, np.inf, 1.0, False

    def observe(self, chunks: Iterable[Chunk], seconds: float) -> None:
        """A step far slower than expected has stalled. A far quicker one shows that the fit was misled."""
        work, seconds = self._work_of(chunks), max(seconds, LEAST_SECONDS)
        self._steps, self._quickest = self._steps + 1, min(self._quickest, seconds)
        expected = max(self._seconds_for(work), self._quickest)
        after_stall, self._stalled = self._stalled, seconds > SURPRISE * expected
        if after_stall and seconds < expected:  # a device that works on its own did some of it meanwhile
            return
        self._kept *= MEMORY_IF_REFUTED if SURPRISE * seconds < expected else MEMORY
        self._unfitted.append([*work, min(seconds, SURPRISE * expected)])
        # The first steps teach the most, so they are fitted soonest.
        if len(self._unfitted) >= min(self._steps / 8, self.MOST_STEPS_PER_FIT):
            self._fit()

    def seconds(self, chunks: Iterable[Chunk]) -> float:
        return self._seconds_for(self._work_of(chunks))

    def draft_cost(self, chunks: list[Chunk]) -> DraftCost:
        """For these decodes. A drafted row pays if it is expected to save as much of a step as it costs."""
        costs, work = self._costs, self._work_of(chunks)
        rows, step = costs[1] * work[1] + costs[3] * work[2], self._seconds_for(work)
        rows += costs[4] * (self._experts_read(2 * work[1]) - work[4])
        # After a stall the fit can put all cost on prefill, and call a decode free.
        return DraftCost(rows / step if rows < step else 1, max(step, self._quickest))

    def _work_of(self, chunks: Iterable[Chunk]) -> list[float]:
        return self._work((chunk.start, len(chunk.tokens)) for chunk in chunks)

    def _work(self, chunks: Iterable[tuple[int, int]]) -> list[float]:
        work = [1.0, 0.0, 0.0, 0.0]
        for start, tokens in chunks:
            work[1] += tokens
            work[2 if tokens == 1 else 3] += tokens * (start + tokens / 2)
        return [*work, self._experts_read(work[1])]

    def _experts_read(self, rows: Any) -> Any:
        """Beyond those of the first row, which the constant covers. So it is 0 for a dense model."""
        return self._passed_over - self._passed_over ** (rows + (rows == 0))

    def _seconds_for(self, work: list[float]) -> float:
        return sum(map(mul, self._costs, work))

    def _fit(self) -> None:
        steps, self._unfitted = np.array(self._unfitted), []
        work, seconds, kept, self._kept = steps[:, :-1], steps[:, -1], self._kept, 1.0
        self._gram = kept * self._gram + work.T @ work
        self._moments = kept * self._moments + seconds @ work
        # A slight ridge keeps the fit sane while steps look alike. No kind of work can save time.
        ridge = np.diag(np.diag(self._gram) * 1e-3 + 1e-9)
        self._costs = np.linalg.solve(self._gram + ridge, self._moments).clip(min=0).tolist()


class PrefillBudget(StepCosts):
    """LoadGen's TPOT is a sample's mean, so a sequence that has been served quickly can afford a long step.

    Any token may be its last, which makes token n due at n times the limit after the first.
    """

    MOST_STEPS_PER_FIT = 1  # a limit is at stake

    def __init__(self, tpot: float, expert_share: float = 1) -> None:
        super().__init__(expert_share)
        self._per_token = tpot * MARGIN

    def tokens(self, running: list[Sequence], limit: int, now: float, rows: int = 1) -> int:
        """The prefill that the next step may hold, beside `rows` for each decoding sequence.

        `now` is when the step will begin, which is also when a first token on its way will come.
        """
        due = [
            (each.request.first_token_at if each.request.output else now) + answered * self._per_token
            for each in running
            if (answered := each.answered)
        ]
        if not due:
            return limit
        allowed = min(due) - now
        costs = self._costs
        decode = self._work((each.cached, rows) for each in running if each.pending == 1)
        start = max((sequence.cached for sequence in running if sequence.pending > 1), default=0)
        tokens = np.arange(1, limit + 1)
        seconds = self._seconds_for(decode) + tokens * (costs[1] + costs[3] * (start + tokens / 2))
        seconds += costs[4] * (self._experts_read(decode[1] + tokens) - decode[4])
        return max(LEAST_PREFILL, int(np.searchsorted(seconds, allowed)))
