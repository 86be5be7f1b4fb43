"""Numbers as people read them."""

from __future__ import annotations

from collections.abc import Sequence
from decimal import Decimal
from typing import TYPE_CHECKING

from qsl.wording import counted

if TYPE_CHECKING:
    from accuracy import Bound


def figure(value: float, digits: int = 3) -> str:
    """So many digits, or all those before the point, and never an exponent."""
    if not abs(value) < 10 ** (digits - 1):
        return f"{value:,.0f}"
    return f"{Decimal(f'{value:.{digits}g}'):,f}"


def rounded(value: float, digits: int = 3) -> float:
    return float(f"{value:.{digits}g}")


def in_full(value: float) -> str:
    """For a setting or a limit, whose digits all count. Only an absurd size gets an exponent."""
    return figure(value, 10) if 1e-9 <= abs(value) < 1e15 else f"{value:g}"


def queries(count: float) -> str:
    return counted(count, "query", "queries")


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{figure(seconds)} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours:,} h {minutes} min" if hours else f"{minutes} min"


def bound_text(bound: Bound) -> str:
    if bound.minimum is not None and bound.maximum is not None:
        return f"{bound.minimum:.10g} to {bound.maximum:.10g}"
    if bound.minimum is not None:
        return f"at least {bound.minimum:.10g}"
    return "any" if bound.maximum is None else f"at most {bound.maximum:.10g}"


def interval_text(ends: Sequence[float]) -> str:
    return f"95% interval {ends[0]:g} to {ends[1]:g}"
