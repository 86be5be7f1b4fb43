"""Numbers as people read them."""

from __future__ import annotations

from decimal import Decimal
from typing import TYPE_CHECKING

import numpy as np

from qsl.wording import counted

if TYPE_CHECKING:
    from accuracy import Bound


def figure(value: float) -> str:
    """Three digits, or all those before the point, and never an exponent."""
    if abs(value) >= 100:
        return f"{value:,.0f}"
    return np.format_float_positional(value, precision=3, fractional=False, trim="-")


def in_full(value: float) -> str:
    """For a setting or a limit, whose digits all count. Only an absurd size gets an exponent."""
    if not 1e-9 <= abs(value) < 1e15:
        return f"{value:g}"
    return f"{Decimal(f'{value:.10g}'):,f}"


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
