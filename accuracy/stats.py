"""Every percentile, interval and test of chance. `doubt` is how often an interval may miss the truth."""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

DOUBT = 0.05
Interval = tuple[float | None, float | None]  # an end is None if the values are too few to place it
_NORMAL = 10**6  # degrees of freedom from which Student's distribution is the normal one
_MOST_ENUMERATED = 200  # changes. With more, Student's test is as good as the exact one


def percentile(values: ArrayLike, percent: float) -> float:
    """By nearest rank, so it is always one of the values."""
    return float(np.percentile(np.asarray(values), percent, method="inverted_cdf"))


def percentile_interval(values: ArrayLike, percent: float) -> Interval:
    """Two of the values, between which the true percentile lies whatever their distribution."""
    ordered = np.sort(values)
    low, high = _ranks_around(len(ordered), percent / 100)
    return float(ordered[low - 1]) if low else None, float(ordered[high]) if high < len(ordered) else None


@functools.lru_cache(256)
def _ranks_around(count: int, share: float) -> list[int]:
    at_most = functools.partial(binomial_cdf, trials=count, share=share)
    return [bisect.bisect_left(range(count), tail, key=at_most) for tail in (DOUBT / 2, 1 - DOUBT / 2)]


def standard_error(values: ArrayLike) -> float:
    """Of their mean."""
    return float(np.std(np.asarray(values), ddof=1) / math.sqrt(np.size(values)))


def by_block(samples: np.ndarray, blocks: int, statistic: Callable[[np.ndarray], float]) -> np.ndarray:
    """Two rows of a statistic's logarithm: of each block of neighbouring samples, and the jackknife's."""
    parts = np.array_split(np.arange(len(samples)), blocks)
    alone = [statistic(samples[part]) for part in parts]
    without = [statistic(np.delete(samples, part, axis=0)) for part in parts]
    return np.log(np.maximum([alone, without], 1e-9)) * [[1], [blocks - 1]]


def block_margin(estimates: np.ndarray, doubt: float = DOUBT) -> float:
    """Half the interval, from `by_block`. The jackknife sees one bad block, and the other row is steadier."""
    return student_t(estimates.shape[1] - 1, doubt) * max(map(standard_error, estimates))


@functools.lru_cache(1024)
def student_t(freedom: float, doubt: float = DOUBT) -> float:
    """Half the interval of a mean, in standard errors."""
    freedom = min(freedom, _NORMAL)
    share = _solve(lambda share: _beta_cdf(share, freedom / 2, 0.5), doubt)
    return math.sqrt(freedom * (1 - share) / share)


def binomial_cdf(hits: int, trials: int, share: float) -> float:
    """The chance of at most so many hits."""
    return 1.0 if hits >= trials else _beta_cdf(1 - share, trials - hits, hits + 1)


@functools.lru_cache(1024)
def share_interval(hits: float, trials: float, doubt: float = DOUBT) -> tuple[float, float]:
    """Clopper and Pearson's, which is exact."""

    def least(hits: float) -> float:
        return _solve(lambda share: _beta_cdf(share, hits, trials - hits + 1), doubt / 2) if hits > 0 else 0

    return least(hits), 1 - least(trials - hits)


def ratio_interval(sums: np.ndarray, counts: np.ndarray) -> Interval:
    """Of the mean over all items, from each row's sum and count. Only the rows are independent."""
    if len(counts) < 2:
        return None, None
    mean = float(sums.sum() / counts.sum())
    half = student_t(len(counts) - 1) * standard_error((sums - mean * counts) / counts.mean())
    return mean - half, mean + half


def ratio_share_interval(hits: np.ndarray, counts: np.ndarray) -> Interval:
    """The same for a share: Korn and Graubard's, with as many trials as the rows' spread is worth."""
    share, (low, high) = float(hits.sum() / counts.sum()), ratio_interval(hits, counts)
    if low is None or high is None:
        return None, None
    spread = ((high - low) / 2 / student_t(math.inf)) ** 2
    trials = min(share * (1 - share) / spread, float(counts.sum())) if spread else len(counts)
    return share_interval(share * trials, trials)


def score_interval(scores: Sequence[float], weights: Sequence[float]) -> tuple[float, float] | None:
    """For scores from 0 to 100. The weights add up to the number of different questions."""
    questions, mean = math.fsum(weights), float(np.average(scores, weights=weights))
    if set(scores) <= {0, 100}:  # Wilson's, which has a width even if every answer is right
        share, spread = mean / 100, student_t(math.inf) ** 2 / questions
        middle = 100 * (share + spread / 2) / (1 + spread)
        half = 100 * math.sqrt(max(spread * share * (1 - share), 0) + spread**2 / 4) / (1 + spread)
    elif questions >= 2:
        variance = np.average((np.array(scores) - mean) ** 2, weights=weights)
        middle, half = mean, student_t(int(questions) - 1) * math.sqrt(variance / (questions - 1))
    else:
        return None
    return round(max(0.0, middle - half), 2), round(min(100.0, middle + half), 2)


def gain_interval(gains: Sequence[float], doubt: float = DOUBT) -> tuple[float, float]:
    """Of the mean change of scores from 0 to 100. It holds 0 unless an exact test rules that out."""
    changes, mean = [gain for gain in gains if gain], float(np.mean(gains))
    if len(changes) < 2 or set(changes) <= {-100, 100}:  # the sign test, times the share that changed
        rising = share_interval(sum(gain > 0 for gain in changes), len(changes), doubt)
        changing = share_interval(len(changes), len(gains), doubt)
        ends = [100 * changed * (2 * rose - 1) for changed in changing for rose in rising]
        return min(ends), max(ends)
    half = student_t(len(gains) - 1, doubt) * standard_error(gains)
    if abs(mean) > half and len(changes) <= _MOST_ENUMERATED and _chance_of_signs(changes) > doubt:
        half = abs(mean)
    return mean - half, mean + half


def _chance_of_signs(changes: Sequence[float]) -> float:
    """How often their sum would be as far from 0 if a coin gave each its sign."""
    steps = np.rint(100 * np.array(changes) / np.abs(changes).max()).astype(int)
    chances = np.ones(1)  # of each sum of the positive ones
    for step in abs(steps):
        chances = (np.pad(chances, (0, step)) + np.pad(chances, (step, 0))) / 2
    return 2 * float(chances[: min(steps[steps > 0].sum(), -steps[steps < 0].sum()) + 1].sum())


def _solve(rising: Callable[[float], float], target: float) -> float:
    """Where, between 0 and 1, the function reaches the target."""
    steps = 1 << 52
    return bisect.bisect_left(range(steps), target, 1, key=lambda step: rising(step / steps)) / steps


def _beta_cdf(x: float, a: float, b: float) -> float:
    """The regularised incomplete beta function, by its continued fraction (DLMF 8.17.22)."""
    if x > (a + 1) / (a + b + 2):  # where it converges slowly
        return 1 - _beta_cdf(1 - x, b, a)
    if x <= 0:
        return 0.0
    fraction, above, below, term = 1.0, 1.0, 0.0, 0
    while abs(above * below - 1) > 1e-13:
        term += 1
        m = term // 2
        part = x * (-(a + m) * (a + b + m) if term % 2 else m * (b - m)) / ((a + term - 1) * (a + term))
        above, below = (1 + part / above) or 1e-300, 1 / ((1 + part * below) or 1e-300)
        fraction *= above * below
    scale = math.lgamma(a + b) - math.lgamma(a) - math.lgamma(b) + a * math.log(x) + b * math.log1p(-x)
    return math.exp(scale) / (a * fraction)
