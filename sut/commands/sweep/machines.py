"""How many machines a service needs: what trials prove or rule out, and the rates that are worth one."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from sut.commands.sweep.choice import SMALL_GAIN, best_point, gain
from sut.commands.sweep.estimates import FEWEST_FOR_A_PROOF
from sut.commands.sweep.trial import LEAST_SHARE, Trial
from sut.options.sweep import TRIAL_REQUESTS, SweepOptions
from sut.records.sweep import Point

SPARE = 1.03  # a machine is tried at this much over its share, since no trial sees a smaller overload
SETTLED = 1.15  # the proven machines over the fewest that may do
TIE_LOOKS = 2
FIRST_SHARE = 0.8  # of the best rate of users who wait for their answers
EASY_SHARE = 0.4  # of that. If one machine is plenty, this proves it sooner than the service's own rate
USUAL_TRIALS, USUAL_REQUESTS = 6, 70_000  # for the estimate of the time, which more machines do not add to


def machines_for(target_qps: float, rate: float) -> int:
    return math.ceil(round(SPARE * target_qps / rate, 6))


def likely_machines(best: Point, target_qps: float) -> int:
    return machines_for(target_qps, _likely_rate(best))


def least_machines(points: Sequence[Point], target_qps: float) -> int:
    """The fewest that one configuration's points do not rule out. A few are counted with their spare."""
    need = target_qps / too_high(points)
    return math.floor(round(need if need * SETTLED >= need + 1 else SPARE * need, 6)) + 1


def proven_machines(points: Iterable[Point], target_qps: float) -> float:
    counts = (machines_for(target_qps, point.rate) for point in points if point.rate and point.proven)
    return min(counts, default=math.inf)


def is_settled(least: int, proven: float) -> bool:
    return proven <= SETTLED * least


def too_high(points: Sequence[Point]) -> float:
    """The lowest rate that is known not to hold."""
    proven = max((point.rate for point in points if point.rate and point.proven), default=0)
    rates = [point.rate or 0 for point in points if point.refuted]
    rates.append(_ceiling([point for point in points if not point.rate]))
    return min((rate for rate in rates if rate > proven), default=math.inf)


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

    options: SweepOptions
    curve: Sequence[Point]
    target_qps: float
    start: float
    least: float
    most: float
    answer_seconds: float
    to_beat: float  # machines, which another configuration has proven

    @classmethod
    def after(
        cls, curve: Sequence[Point], options: SweepOptions, to_beat: float = math.inf, wins_ties: bool = False
    ) -> Search | None:
        """None if this curve shows that no rate can be proven in time, or on so few machines."""
        best, target, too_many = best_point(curve), options.target_qps, to_beat + wins_ties
        if not (best and target) or best.lacks_tpot or too_many == 1:
            return None
        whole, users = SPARE * target, [point for point in curve if not point.rate]
        least = min(FEWEST_FOR_A_PROOF / options.proof_seconds, EASY_SHARE * best.requests_per_second)
        least = max(least, FEWEST_FOR_A_PROOF / options.longest_trial, whole / (too_many - 1))
        most = min(max(whole, least, EASY_SHARE * best.requests_per_second), _ceiling(users))
        start = min(max(_likely_rate(best), least), most)
        search = cls(options, curve, target, start, least, most, best.answer_seconds, to_beat)
        return search if least <= most else None

    @property
    def usual_seconds(self) -> float:
        machines = machines_for(self.target_qps, self.start)
        first = min(self.options.trial_seconds(self.start, self.answer_seconds), self.options.first_trial)
        requests = min(max(machines, machines**2 / 2) * TRIAL_REQUESTS, USUAL_REQUESTS)
        seconds = min(machines, USUAL_TRIALS) * LEAST_SHARE * first + requests / self.start
        return min(seconds, USUAL_TRIALS * self.options.longest_trial)

    def trial(self, rate: float, seconds: float) -> Trial:
        """A tie saves no machine. It needs as good a proof as any, but a close call is not waited for."""
        looks = TIE_LOOKS if machines_for(self.target_qps, rate) >= self.to_beat else None
        return Trial(rate, self.options.limits_ms, self.options.durations[0], seconds, True, looks)
