"""Which concurrencies make a legal curve, and how long each must run."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from qsl import InputError

FEWEST_POINTS, MOST_POINTS, SCORED_POINTS = 7, 32, 4
ULTRA_LOW = 32  # the highest concurrency of the first region
SHORT_SECONDS, LONG_SECONDS, LONG_AGENTIC_SECONDS = 600, 1200, 2400
MARGIN = 1.1  # a run that ends too early is lost, so it aims this much longer


@dataclass(frozen=True)
class Plan:
    concurrencies: list[int]  # ascending. Unless it is agentic, the last is elected as the Offline point too
    scored: list[int]  # those that an accuracy run follows: one in each region

    @classmethod
    def between(cls, lowest: int, highest: int) -> Plan:
        """The ends of the regions, and then the middles of the widest gaps on a logarithmic scale."""
        points = {lowest, *(region[-1] for region in _regions(lowest, highest).values())}
        while len(points) < FEWEST_POINTS:
            gaps = [(high / low, low, high) for low, high in pairwise(sorted(points)) if high - low > 1]
            if not gaps:
                raise InputError(f"{FEWEST_POINTS} points do not fit between {lowest} and {highest}.")
            _, low, high = max(gaps)
            points.add(min(max(round(math.sqrt(low * high)), low + 1), high - 1))
        return cls.of(list(points))

    @classmethod
    def of(cls, concurrencies: Sequence[int]) -> Plan:
        points = sorted(set(concurrencies))
        if not FEWEST_POINTS <= len(points) <= MOST_POINTS:
            raise InputError(
                f"A curve has {FEWEST_POINTS} to {MOST_POINTS} concurrencies, not {len(points)}."
            )
        scored = [points[0]]
        for name, region in _regions(points[0], points[-1]).items():
            if not (inside := [point for point in points if point in region]):
                raise InputError(f"The {name} region, {region[0]} to {region[-1]}, needs a concurrency.")
            scored.append(inside[-1])
        return cls(points, scored)

    def region_of(self, concurrency: int) -> str:
        """As point.yaml spells it. The lowest point is a region of its own."""
        regions = _regions(self.concurrencies[0], self.concurrencies[-1]).values()
        named = zip(("low_concurrency", "med_concurrency", "high_concurrency"), regions, strict=True)
        return next((name for name, region in named if concurrency in region), "low_latency")


def _regions(lowest: int, highest: int) -> dict[str, range]:
    if not lowest <= ULTRA_LOW < highest:
        raise InputError(
            f"The lowest concurrency must be at most {ULTRA_LOW}, and the highest above it. "
            f"They are {lowest} and {highest}."
        )
    third = math.log2(highest - lowest) / 3
    ends = [lowest, round(lowest + 2**third), round(lowest + 2 ** (2 * third)), highest]
    regions = [range(below + 1, end + 1) for below, end in pairwise(ends)]
    if not all(regions):
        raise InputError(f"Concurrencies from {lowest} to {highest} leave a region empty. Widen the range.")
    return dict(zip(("Low", "Medium", "High"), regions, strict=True))


def official_seconds(concurrency: int, agentic: bool = False) -> int:
    return SHORT_SECONDS if concurrency <= ULTRA_LOW else LONG_AGENTIC_SECONDS if agentic else LONG_SECONDS


def passes_for(
    concurrency: int, seconds: float, rows: int, rates: Mapping[int, float], conversations: int = 0
) -> int:
    """Whole passes that last `seconds`, by the requests/s seen at this concurrency or at lower ones.

    Throughput grows ever more slowly with concurrency, so carrying its last growth on errs towards long runs.
    Of `conversations`, the timing ends when the first user finds none left, and the others' are not counted.
    """
    known, rate = sorted(each for each in rates if each <= concurrency), 0.0
    if known:
        last, growth = known[-1], 1.0
        if len(known) > 1:
            growth = math.log(rates[last] / rates[known[-2]]) / math.log(last / known[-2])
        rate = rates[last] * (concurrency / last) ** min(max(growth, 0), 1)
    untimed = (concurrency - 1) / conversations if conversations else 0
    return math.ceil(max(MARGIN * rate * seconds, concurrency) / rows + untimed)
