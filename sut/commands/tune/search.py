"""Finding the highest rate that passes, in few tries."""

import math
from collections.abc import Callable, Iterable

from sut.wording import rounded

CLOSE_ENOUGH = 1.052  # failing rate over passing rate, at which the passing one is within 5% of the best
# Three such steps cross a factor of ten, and four halvings narrow one to CLOSE_ENOUGH: eight tries in all.
STEP = 2.17


def highest_passing(
    passes: Callable[[float], bool],
    start: float,
    least: float,
    most: float,
    back_offs: Iterable[float] = (),
    close_enough: float = CLOSE_ENOUGH,
) -> float | None:
    """None if even `least` fails. Until a rate passes, it is divided by each of `back_offs`, then by STEP."""
    steps_down = iter(back_offs)
    passed, failed, rate = 0.0, math.inf, min(max(start, least), most)
    while True:
        if passes(rounded(rate, 4)):
            passed = rate
        else:
            failed = rate
        if failed <= least:
            return None
        if passed >= most or failed <= close_enough * passed:
            return rounded(passed, 4)
        if not passed:
            rate = max(failed / next(steps_down, STEP), least)
        elif failed == math.inf:
            rate = min(passed * STEP, most)
        else:
            rate = math.sqrt(passed * failed)
