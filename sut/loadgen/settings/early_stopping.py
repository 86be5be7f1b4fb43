"""LoadGen's early-stopping test: are so few queries late that the percentile holds, with 99% confidence?"""

from __future__ import annotations

import bisect

from accuracy.stats import binomial_cdf

DOUBT = 0.01


def passes(queries: int, late: int, percentile: float) -> bool:
    """Whether a system that only just meets the percentile would rarely have as few late queries."""
    share = 1 - percentile
    return late < queries * share and binomial_cdf(late, queries, share) < DOUBT


def fewest_queries(late: int, percentile: float) -> int:
    return bisect.bisect_left(range(1 << 40), True, key=lambda queries: passes(queries, late, percentile))


def most_late(queries: int, percentile: float) -> int:
    """How many of the queries may be late. -1 if they are too few to pass even with none late."""
    return (
        bisect.bisect_left(range(queries), True, key=lambda late: not passes(queries, late, percentile)) - 1
    )
