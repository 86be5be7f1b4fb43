"""How many machines a service needs: the search of `sut tune`, over the rates that one of them would get."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sut.commands.sweep.choice import SMALL_GAIN, best_point, gain
from sut.commands.sweep.estimates import FEWEST_FOR_A_PROOF
from sut.commands.tune.search import highest_passing
from sut.records.sweep import Point

CLOSE_ENOUGH = 1.03  # closer than a tuning, since the proof and the spare have their share of 15%
SPARE = 1.03  # a machine is tried at this much over its share, since no trial sees a smaller overload
FIRST_SHARE = 0.8  # of the best rate of users who wait for their answers
EASY_SHARE = 0.4  # of that. If one machine is plenty, this proves it sooner than the service's own rate
BACK_OFFS = (1.15, 1.2, 1.3, 1.5)  # small at first, since a lower rate takes longer to prove


def machines_for(target_qps: float, rate: float) -> int:
    return math.ceil(round(SPARE * target_qps / rate, 6))


def likely_machines(best: Point, target_qps: float) -> int:
    return machines_for(target_qps, _likely_rate(best))


def _likely_rate(best: Point) -> float:
    return best.rate or FIRST_SHARE * best.requests_per_second


def _ceiling(users: Sequence[Point]) -> float:
    """The rate that no load passes, if the last doubling of the users gained little."""
    halves = [point for point in users if 2 * point.concurrency <= users[-1].concurrency]
    if not halves or gain(halves[-1], users[-1]) >= SMALL_GAIN:
        return math.inf
    top = max(users, key=lambda point: point.requests_per_second)
    high = top.intervals.get("tokens_per_second", (None, None))[1] or 0
    return top.requests_per_second * max(1 + SMALL_GAIN, high / top.tokens_per_second)


@dataclass(frozen=True)
class Search:
    """In requests per second of one machine."""

    target_qps: float
    start: float
    least: float
    most: float
    answer_seconds: float

    @classmethod
    def after(
        cls, curve: Sequence[Point], target_qps: float, seconds: float, most_machines: int | None = None
    ) -> Search | None:
        """None if this curve shows that no rate can be proven in `seconds`, or on so few machines."""
        best = best_point(curve)
        if not best or best.lacks_tpot or most_machines == 0:
            return None
        whole, users = SPARE * target_qps, [point for point in curve if not point.rate]
        least = max(FEWEST_FOR_A_PROOF / seconds, whole / (most_machines or math.inf))
        most = min(max(whole, least, EASY_SHARE * best.requests_per_second), _ceiling(users))
        start = min(max(_likely_rate(best), least), most)
        return cls(target_qps, start, least, most, best.answer_seconds) if least <= most else None

    def run(self, hold: Callable[[float], Point]) -> None:
        """Only a whole number of machines can be bought, so other rates are not worth a trial."""
        tried: dict[float, bool] = {}

        def passes(near: float) -> bool:
            near = next(
                (end for end in (self.least, self.most) if math.isclose(near, end, rel_tol=1e-3)), near
            )
            machines = machines_for(self.target_qps, near)
            if any(machines_for(self.target_qps, rate) <= machines for rate in tried if tried[rate]):
                return True
            rate = near if machines == 1 else max(SPARE * self.target_qps / machines, self.least)
            if all(tried[each] or each > rate for each in tried):
                tried[rate] = hold(rate).proven
            return tried.get(rate, False)

        highest_passing(passes, self.start, self.least, self.most, BACK_OFFS, CLOSE_ENOUGH)
