"""How many machines a service needs: the search of `sut tune`, over the rates that one of them would get."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from sut.commands.sweep.choice import SMALL_GAIN, best_point, gain
from sut.commands.sweep.estimates import FEWEST_FOR_A_PROOF
from sut.commands.sweep.trial import LEAST_SHARE, Trial
from sut.commands.tune.search import highest_passing
from sut.options.sweep import TRIAL_REQUESTS, SweepOptions
from sut.records.sweep import Point

SPARE = 1.03  # a machine is tried at this much over its share, since no trial sees a smaller overload
SETTLED = 1.15  # the proven machines over the fewest that may do
# So many times the likely count are soon proven, or soon refuted.
TO_PROVE, TO_REFUTE = 1.06, 0.955
STEEP, MOST_OFF = 5, 1.1  # to guess the true rate: a p99 grows about as this power of the rate, nearby
LONG = 24_000  # requests, which a trial may take once the first search has ended
MOST_UNDECIDED = 3  # trials that may use up their whole time
MOST_LEAP = 1.5  # from the proven rate. A server takes long to work off a flood, which tells little
TIE_LOOKS = 2
FIRST_SHARE = 0.8  # of the best rate of users who wait for their answers
EASY_SHARE = 0.4  # of that. If one machine is plenty, this proves it sooner than the service's own rate
BACK_OFFS = (1.15, 1.2, 1.3, 1.5)  # small at first, since a lower rate takes longer to prove
USUAL_TRIALS, USUAL_REQUESTS = 6, 70_000  # for the estimate of the time, which more machines do not add to


def machines_for(target_qps: float, rate: float) -> int:
    return math.ceil(round(SPARE * target_qps / rate, 6))


def likely_machines(best: Point, target_qps: float) -> int:
    return machines_for(target_qps, _likely_rate(best))


def least_machines(points: Sequence[Point], target_qps: float) -> int:
    """The fewest that one configuration's points do not rule out. A few are counted with their spare."""
    need = target_qps / _too_high(points)
    return math.floor(round(need if need * SETTLED >= need + 1 else SPARE * need, 6)) + 1


def proven_machines(points: Iterable[Point], target_qps: float) -> float:
    counts = (machines_for(target_qps, point.rate) for point in points if point.rate and point.proven)
    return min(counts, default=math.inf)


def is_settled(least: int, proven: float) -> bool:
    return proven <= SETTLED * least


def _too_high(points: Sequence[Point]) -> float:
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

    def run(self, hold: Callable[[float, float], Point]) -> None:
        """`hold` takes a rate and its most seconds. Longer trials follow until the count is settled."""
        points: dict[float, Point] = {}
        given: dict[float, float] = {}  # each rate's seconds
        patience, requests, undecided = self.options.first_trial, 2 * FEWEST_FOR_A_PROOF, 0

        def most(rate: float) -> float:
            return self.options.trial_seconds(rate, self.answer_seconds)

        def seconds(rate: float) -> float:
            return min(max(patience, requests / rate), most(rate))

        def attempt(rate: float) -> Point:
            given[rate] = seconds(rate)
            points[rate] = hold(rate, given[rate])
            return points[rate]

        def passes(near: float) -> bool:
            """Only a whole number of machines can be bought, so other rates are not worth a trial."""
            near = next(
                (end for end in (self.least, self.most) if math.isclose(near, end, rel_tol=1e-3)), near
            )
            machines = machines_for(self.target_qps, near)
            if machines >= proven_machines(points.values(), self.target_qps):
                return True
            rate = near if machines == 1 else max(SPARE * self.target_qps / machines, self.least)
            return all(points[each].proven or each > rate for each in points) and attempt(rate).proven

        highest_passing(passes, self.start, self.least, self.most, BACK_OFFS)
        patience, requests = 2 * patience, LONG
        while True:
            # Of so many trials one may pass by luck, so the answer must not rest on a short one.
            best = max((rate for rate in points if points[rate].proven), default=0)
            is_short = best and points[best].requests < int(LEAST_SHARE * min(LONG, best * most(best)))
            wanted = (undecided < MOST_UNDECIDED and self._open_rate(points), is_short and best)
            if not (
                rate := next((each for each in wanted if each and seconds(each) > given.get(each, 0)), 0)
            ):
                break
            if not ((point := attempt(rate)).proven or point.refuted):
                undecided += given[rate] == most(rate)
                patience, requests = 2 * patience, 2 * requests
        if self._open_rate(points):  # a range, whose upper end may have been lost with a short proof
            highest_passing(passes, self.start, self.least, self.most, BACK_OFFS)

    def _excess(self, point: Point) -> float:
        """About how many times the true rate an undecided trial had."""
        load = max(point.p99_ms(name) / ms for name, ms in self.options.limits_ms.items())
        return min(max(float(load ** (1 / STEEP)), 1 / (MOST_OFF if point.steady else SPARE)), MOST_OFF)

    def _open_rate(self, points: Mapping[float, Point]) -> float | None:
        """The next to try, until the count is settled. One near the true rate would never be decided."""
        known, whole = [*self.curve, *points.values()], SPARE * self.target_qps
        least = least_machines(known, self.target_qps)
        high = proven_machines(points.values(), self.target_qps)
        high = min(high, self.to_beat, math.floor(round(whole / self.least, 6)) + 1)
        if is_settled(least, high):
            return None
        low = math.floor(round(whole / _too_high(known), 6)) + 1  # with the spare, as the others are
        near = [rate for rate in points if low <= machines_for(self.target_qps, rate) < high]
        counts = [whole / rate * self._excess(points[rate]) for rate in near]
        likely = max(min(math.sqrt(low * high), low * MOST_OFF), high / MOST_LEAP)
        if near:
            likely = fmean(counts, [points[rate].requests for rate in near])
        if high / (likely * TO_PROVE) > likely * TO_REFUTE / low:
            count = max(round(likely * TO_PROVE), math.floor(SETTLED * least))
        else:
            count = min(round(likely * TO_REFUTE), math.ceil(SPARE * (math.ceil(high / SETTLED) - 1)))
        return whole / min(max(count, low), high - 1)
