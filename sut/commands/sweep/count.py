"""The trials that count one configuration's machines: at which rates, in which order, and for how long."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from statistics import fmean

from sut.commands.sweep.estimates import FEWEST_FOR_A_PROOF
from sut.commands.sweep.machines import (
    SETTLED,
    SPARE,
    Search,
    is_settled,
    least_machines,
    machines_for,
    proven_machines,
    too_high,
)
from sut.commands.sweep.trial import LEAST_SHARE
from sut.commands.tune.search import highest_passing
from sut.records.sweep import Point

BACK_OFFS = (1.15, 1.2, 1.3, 1.5)  # small at first, since a lower rate takes longer to prove
# So many times the likely count are soon proven, or soon refuted.
TO_PROVE, TO_REFUTE = 1.05, 0.955
APART = 1.02  # counts that are closer fare alike
STEEP, MOST_OFF = 5, 1.1  # to guess the true rate: a p99 grows about as this power of the rate, nearby
MOST_LEAP = 1.5  # from the proven rate. A server takes long to work off a flood, which tells little
LONG = 24_000  # requests, which a trial may take once the first search has ended
# Among few machines a close call decides much of the cost, so it gets so many times the usual time.
# For one machine that is up to so many requests, since a small service wants its answer in minutes.
CLOSE_CALL_TIMES, LONG_FOR_ONE = 4, 3000
WORTH_REPEATING = 1.5  # times as long as the trial that decided nothing
KEPT_TRIALS = 3  # short ones, for which time is kept in case the long ones prove nothing


class Count:
    """Short trials find about the highest rate. Long ones then prove one below it, and refute one above."""

    def __init__(
        self, search: Search, hold: Callable[[float, float], Point], earlier: Iterable[Point] = ()
    ) -> None:
        """`hold` takes a rate and its most seconds. The `earlier` trials are those of an interrupted run."""
        self._search, self._options, self._hold = search, search.options, hold
        self._target, self._whole = search.target_qps, SPARE * search.target_qps
        self._points = {point.rate: point for point in earlier if point.rate}
        self._given = {rate: point.requests / rate for rate, point in self._points.items()}  # seconds
        self._left = self._options.counting_seconds - sum(self._given.values())

    def run(self) -> None:
        self._run_down_to(self._search.least)
        if not self._best() and self._search.to_beat == math.inf:  # a wide range is better than no count
            self._run_down_to(max(self._search.least / 2, FEWEST_FOR_A_PROOF / self._options.longest_trial))

    def _run_down_to(self, least: float) -> None:
        self._search = search = replace(self._search, least=least)
        highest_passing(self._passes, search.start, least, search.most, BACK_OFFS, SETTLED)
        while any(self._attempt(each, self._long(each), KEPT_TRIALS) for each in self._open_rates()):
            pass

    def _passes(self, near: float) -> bool:
        """Only a whole number of machines can be bought, so other rates are not worth a trial."""
        points, ends = self._points, (self._search.least, self._search.most)
        near = next((end for end in ends if math.isclose(near, end, rel_tol=1e-3)), near)
        machines = machines_for(self._target, near)
        if machines >= proven_machines(points.values(), self._target):
            return True
        rate = near if machines == 1 else max(self._whole / machines, self._search.least)
        is_open = all(points[each].proven or each > rate for each in points)
        return is_open and self._attempt(rate, self._short(rate)) and points[rate].proven

    def _attempt(self, rate: float, seconds: float, kept_trials: int = 0) -> bool:
        """Whether it was tried. It is not if it has had so long already, or too little time is left."""
        left = self._left - kept_trials * self._short(rate)
        if seconds <= self._given.get(rate, 0) or left < seconds / 2:
            return False
        self._points[rate], self._given[rate] = self._hold(rate, min(seconds, left)), seconds
        self._left -= self._points[rate].requests / rate
        return True

    def _usual(self, rate: float) -> float:
        return self._options.trial_seconds(rate, self._search.answer_seconds)

    def _most(self, rate: float) -> float:
        usual, requests = self._usual(rate), LONG if machines_for(self._target, rate) > 1 else LONG_FOR_ONE
        return max(usual, min(CLOSE_CALL_TIMES * usual, requests / rate, self._options.longest_trial))

    def _short(self, rate: float) -> float:
        return min(max(self._options.first_trial, 2 * FEWEST_FOR_A_PROOF / rate), self._usual(rate))

    def _long(self, rate: float) -> float:
        """It has twice the requests of any trial that decided nothing. A flood shows in a short one."""
        seconds = max(2 * self._options.first_trial, LONG / rate)
        if rate == self._best():
            return min(seconds, self._usual(rate))
        if rate not in self._points and rate > SETTLED * min(self._too_close(), default=math.inf):
            return self._short(rate)
        doubled = (2 * each * self._given[each] / rate for each in self._undecided())
        return min(max([seconds, *doubled]), self._most(rate))

    def _best(self) -> float:
        return max((rate for rate, point in self._points.items() if point.proven), default=0)

    def _undecided(self) -> list[float]:
        best = self._best()
        return [rate for rate, point in self._points.items() if rate > best and not point.refuted]

    def _too_close(self) -> list[float]:
        """To call: the rates that have had their time, and decided nothing."""
        return [rate for rate in self._undecided() if WORTH_REPEATING * self._given[rate] > self._most(rate)]

    def _open_rates(self) -> list[float]:
        """Those worth a long trial, the most useful first. One near the true rate would never be decided."""
        search, whole = self._search, self._whole
        known = [*search.curve, *self._points.values()]
        least = least_machines(known, self._target)
        high = proven_machines(self._points.values(), self._target)
        high = min(high, search.to_beat, math.floor(round(whole / search.least, 6)) + 1)
        if is_settled(least, high):
            return self._weak()
        low = math.floor(round(whole / too_high(known), 6)) + 1  # with the spare, as the others are
        likely, close = self._likely(low, high), [whole / rate for rate in self._too_close()]
        step = APART ** len(close)  # the more trials decide nothing, the wider the band of such counts
        above = [math.ceil(step * each) for each in close if step * each < high - 1]
        below = [math.floor(each / step) for each in close]
        prove = max(round(likely * TO_PROVE), math.floor(SETTLED * least), *above)
        refute = min(round(likely * TO_REFUTE), math.ceil(SPARE * (math.ceil(high / SETTLED) - 1)), *below)

        def rates(*counts: int) -> list[float]:
            within = (min(max(count, low), high - 1) for count in counts)
            return [whole / n for n in within if all(max(n / each, each / n) >= APART for each in close)]

        # The proven count is the one to buy, so it comes before the range's lower end.
        first = [prove] * (prove * APART <= high)
        later = (refute, prove) if refute >= low * APART else (prove, refute)
        return rates(*first) + self._weak() + rates(*later)

    def _weak(self) -> list[float]:
        """Of so many trials one may pass by luck, so the answer must not rest on a short one, or on none."""
        if best := self._best():
            enough = int(LEAST_SHARE * min(LONG, best * self._usual(best)))
            return [best] * (self._points[best].requests < enough)
        is_alone = self._search.to_beat == math.inf
        return [rate for rate in sorted(self._undecided())[:is_alone] if rate not in self._too_close()]

    def _likely(self, low: int, high: float) -> float:
        """The true count, by the p99s of the trials that are nearest to it."""
        counts, weights = [], []
        for rate, point in self._points.items():
            if low - 1 <= machines_for(self._target, rate) <= high:
                load = max(point.p99_ms(name) / ms for name, ms in self._options.limits_ms.items())
                excess = min(max(load ** (1 / STEEP), 1 / (MOST_OFF if point.steady else SPARE)), MOST_OFF)
                counts.append(self._whole / rate * excess)
                weights.append(point.requests)
        if counts:
            return fmean(counts, weights)
        return max(min(math.sqrt(low * high), low * MOST_OFF), high / MOST_LEAP)
